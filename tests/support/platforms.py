"""What this platform lacks. A test that needs one of these things has its marker, and is then skipped."""

import os
import sys

WINDOWS = sys.platform == "win32"
# `make test-unmapped` sets the variable. The build is not asked, so that a wrong build fails tests.
UNMAPPED = sys.platform != "linux" or "UNMAPPED" in os.environ

EMULATED = "EMULATED" in os.environ  # `make test-arm` sets it

LACKS = {"full_speed": EMULATED, "fork": WINDOWS, "signals": WINDOWS, "mapped": UNMAPPED, "proc": UNMAPPED}
