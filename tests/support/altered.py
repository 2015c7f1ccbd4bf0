"""Copies of the installed SDK, changed as a later release might change it."""

import os
import re
import shutil
from pathlib import Path

import opentelemetry.sdk.version

from tests.support import logs

INSTALLED = Path(opentelemetry.sdk.version.__file__).parents[2]
LOGS_PACKAGE = logs.sdk.__name__.rpartition(".")[2]


def altered_sdk(folder, edits):
    """The environment in which a program imports the copy. An edit is (glob, pattern, replacement)."""
    copy = folder / "opentelemetry"
    for part in ("sdk", "attributes", "exporter"):
        shutil.copytree(INSTALLED / part, copy / part)
    for files, pattern, replacement in edits:
        count = 0
        for file in copy.glob(files):
            text, found = re.subn(pattern, replacement, file.read_text("utf-8"))
            if found:
                file.write_text(text, "utf-8")
            count += found
        assert count or (not logs.SUPPORTED and LOGS_PACKAGE in files), pattern
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}
