import pytest

from batchproc.internals.layout import SDK
from tests.support.installed import run, start  # noqa: F401


@pytest.fixture
def each_backend(each_backend):
    if each_backend.protocol == "grpc" and SDK < (1, 37):
        pytest.skip("an older gRPC exporter has no spool, and earns a warning")
    return each_backend
