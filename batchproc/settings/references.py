"""`${env:NAME}`, `${env:NAME:-default}` and `${file:PATH}` in a setting's value."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from batchproc.host import diagnostics
from batchproc.settings.files import SettingsError, read_text

MAX_FILE_CHARACTERS = 1 << 16

_REFERENCE = re.compile(
    r"\$\$\{|\$\{\s*(?:(?P<kind>\w+)\s*:(?!-)|(?=\w+\s*(?:\}|:-)))(?P<rest>[^{}]*)(?P<end>\}?)"
)
T = TypeVar("T")


def expand(value: Any, source: str) -> Any:
    """*value*, with the references in all its text replaced. What they bring in is not searched again."""
    if isinstance(value, Mapping):
        return {key: expand(inner, source) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [expand(inner, source) for inner in value]
    return _REFERENCE.sub(lambda match: _resolve(match, source), value) if isinstance(value, str) else value


def names_a_file(value: object) -> bool:
    return any(_kind(match) == "file" for match in _REFERENCE.finditer(str(value)))


def _kind(match: re.Match[str]) -> str:
    return (match["kind"] or "env").lower()


def _resolve(match: re.Match[str], source: str) -> str:
    if match[0] == "$${":
        return "${"
    if not match["end"]:
        if _kind(match) not in ("env", "file"):
            return match[0]
        raise SettingsError(f"{source} has a reference with no closing }}")
    if _kind(match) == "file":
        return read_secret(os.path.expanduser(match["rest"].strip()), source)
    if _kind(match) != "env":
        raise SettingsError(
            f"{source} has a reference that is neither ${{env:NAME}} nor ${{file:PATH}}; "
            "for the text ${, write $${"
        )
    name, has_default, default = map(str.strip, match["rest"].partition(":-"))
    if not (text := os.environ.get(name, "").strip()) and not has_default:
        state = "empty" if name in os.environ else "not set"
        raise SettingsError(f"{source} uses the variable {name}, which is {state}")
    return text or default


def read_secret(path: str, source: str) -> str:
    """The file's text without the space around it."""
    try:
        text = read_text(path, MAX_FILE_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise SettingsError(f"{source}: cannot read {path}: {cause}") from None
    if len(text) > MAX_FILE_CHARACTERS:
        raise SettingsError(f"{source}: {path} is over {MAX_FILE_CHARACTERS:,} characters")
    if not text.strip():
        raise SettingsError(f"{source}: {path} is empty")
    return text.strip()


class Rotating(Generic[T]):
    """A secret from files that may change. Any thread may call `read`; a race only keeps an older value."""

    def __init__(self, written: str, load: Callable[[], T]) -> None:
        """*load* raises `SettingsError`, and here so do we."""
        self.written = written  # the setting as it was given, which stays the same when the secret changes
        self._load = load
        self._last = load()
        self._log = diagnostics.Throttle()

    def read(self) -> T:
        """The last valid value is kept while a file is missing, empty or invalid."""
        try:
            self._last = self._load()
        except SettingsError as error:
            self._log.warn("read", diagnostics.printable(f"keeping the previous secret. {error}", 1000))
        return self._last
