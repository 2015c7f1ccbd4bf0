from tests.support.installed import run, start  # noqa: F401
