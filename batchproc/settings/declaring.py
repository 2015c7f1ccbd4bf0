"""How a setting is declared. Its variable, flag and TOML key follow from its name."""

from collections.abc import Callable
from dataclasses import field, fields
from typing import Any, NamedTuple

from batchproc.settings.values import size


class Setting(NamedTuple):
    default: Any
    parse: Callable[[Any], Any]
    """It takes a value or its text."""
    meaning: str
    form: str = ""
    """What stands for the value in the daemon's help."""
    group: str | None = None
    many: bool = False
    """The flag repeats, the variable is a comma-separated list, and the value is a tuple."""
    mask: Callable[[Any], str] | None = None
    """Shows a value that may hold a secret."""
    stock: str = ""
    """The end of the name of the SDK's variable for the same thing."""
    daemon: dict[str, Any] | None = None
    """For an option that the daemon takes too, the fields that differ there."""

    def shown(self, value: Any) -> str:
        if self.many:
            return ", ".join(map(self.mask or str, value))
        if value is None:
            return "off" if self.default else ""
        if self.mask:
            return self.mask(value)
        if self.parse is size and value % (1 << 20) == 0:
            return f"{value >> 20}MiB"
        return f"{value:.15g}" if isinstance(value, float) else str(value)


def setting(default: Any, *about: Any, **more: Any) -> Any:
    """A dataclass field. The arguments are `Setting`'s."""
    return field(default=default, metadata={"setting": Setting(default, *about, **more)})


def declared_in(cls: Any) -> dict[str, Setting]:
    return {one.name: one.metadata["setting"] for one in fields(cls) if one.metadata}


def variable(name: str) -> str:
    return f"BATCHPROC_{name.upper()}"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
