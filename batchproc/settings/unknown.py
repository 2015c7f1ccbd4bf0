"""Warns of `BATCHPROC_*` variables that name no setting."""

import os
import re

from batchproc.host.diagnostics import printable, warn_once
from batchproc.settings.options import OPTIONS, variable

# Kubernetes sets these for a service whose name begins with ours.
_SERVICE_LINK = r"(.*_)?(service_host|service_port(_.*)?|port(_\d+_.*)?)"
_PREFIX = variable("")


def warn_of_unknown_variables() -> None:
    options = set(map(variable, [*OPTIONS, "accelerate"]))
    for key in list(os.environ):
        name = key[len(_PREFIX) :].lower()
        if not key.upper().startswith(_PREFIX) or key in options or re.fullmatch(_SERVICE_LINK, name):
            continue
        from difflib import get_close_matches

        from batchproc.settings.daemon import DECLARED

        known = [*OPTIONS, *DECLARED, "accelerate", "distro"]  # `install` and the zero-code start read these
        if key not in map(variable, known):
            close = get_close_matches(name, known, 1)
            advice = f"did you mean {variable(close[0])}?" if close else "batchproc has no such setting"
            warn_once(f"ignoring {printable(key)}; {advice}")
