import pytest


@pytest.fixture
def backend(each_backend):
    """Here, a test that does not make its own backend runs on both protocols."""
    return each_backend
