"""Keeps the spool on the real filesystem in a test suite that uses pyfakefs, which cannot fake C code."""

import contextlib
import os
import sys


def opt_out() -> None:
    """Have pyfakefs leave our modules alone from its next start, as its `additional_skip_names` would."""
    with contextlib.suppress(KeyError, AttributeError):
        skipped = sys.modules["pyfakefs.fake_filesystem_unittest"].Patcher.SKIPNAMES
        skipped.update([name for name in sys.modules.copy() if name.startswith("batchproc.")])


def require_real() -> None:
    """Raises OSError while pyfakefs, started before `opt_out`, has replaced our modules' `os`."""
    if type(os).__module__.startswith("pyfakefs."):
        raise OSError("pyfakefs has replaced the filesystem")
