"""Telling apart programs that have no service name, so that none sends another's backlog."""

import contextlib
import hashlib
import os
import sys


def is_unnamed(service: str) -> bool:
    """The SDK's default name is `unknown_service`, perhaps followed by a colon and the interpreter's."""
    return service.partition(":")[0] in ("", "unknown_service")


def _describe() -> tuple[str, str]:
    """The program as it was started, and the working directory."""
    folder = ""
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    arguments, original = getattr(sys, "argv", None) or [""], sys.orig_argv
    if arguments[0] in ("-c", "-m") and len(original) > len(arguments):
        code = original[-len(arguments)].encode(errors="replace")
        return f"{arguments[0]} {hashlib.sha256(code).hexdigest()[:16]}", folder
    return os.path.normpath(os.path.join(folder, arguments[0])), folder


_program, _folder = _describe()  # at import, since the application may change both


def program_name() -> str:
    """The script's path. Many applications share a launcher such as gunicorn, so that adds the directory."""
    installed = os.path.dirname(_program) == os.path.dirname(sys.executable or "") or "-packages" in _program
    return f"{_program} in {_folder}" if installed else _program
