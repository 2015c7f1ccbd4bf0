"""Reading a TOML file of settings or rules."""

import os
import stat
import sys
from collections.abc import Mapping
from typing import Any


class SettingsError(ValueError):
    """An invalid setting. The message names the setting and the fix, and holds no secret."""


_from_pipes: dict[str, str] = {}


def read_text(path: str, most: int = -1) -> str:
    """A pipe can be read only once, so its text is kept for a reload. Raises OSError or ValueError."""
    if path in _from_pipes:
        return _from_pipes[path]
    with open(path, encoding="utf-8-sig") as file:
        text = file.read(most)
        if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            _from_pipes[path] = text
    return text


def read(path: str, source: str, names: list[str]) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        try:
            import tomli as tomllib
        except ImportError:
            raise SettingsError(f"reading {path} needs tomli; run: pip install 'batchproc[rules]'") from None
    try:
        table = tomllib.loads(read_text(path))
    except OSError as error:
        raise SettingsError(f"{source}: cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SettingsError(f"{path} is not valid TOML in UTF-8: {error}") from None
    return known(table, names, path)


def known(table: Mapping[Any, Any], names: list[str], place: str) -> dict[str, Any]:
    """The table with its keys normalised to *names*. An unknown or repeated key raises."""
    found = {}
    for key, value in table.items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in names:
            import difflib

            close = difflib.get_close_matches(name, names, 1)
            hint = f"did you mean {close[0]}?" if close else f"it may hold {', '.join(names)}"
            raise SettingsError(f"{place} has an unknown setting {key!r}; {hint}")
        if name in found:
            raise SettingsError(f"{place} sets {name} twice; remove one")
        found[name] = value
    return found
