"""How a setting is declared. Its variable, flag and TOML key follow from its name."""

from collections.abc import Callable
from dataclasses import field, fields
from typing import Any, NamedTuple

from batchproc.settings.values import size


class Setting(NamedTuple):
    default: Any
    parse: Callable[[Any], Any]
    """Takes a value or its text, and raises ValueError if it is invalid."""
    meaning: str
    form: str = ""
    """The placeholder for the value in `--help`, if not the usual one for its parser."""
    group: str | None = None
    mask: Callable[[Any], str] | None = None
    """Formats a value that may hold a secret, with the secret hidden."""
    stock: str = ""
    """The suffix of the SDK's equivalent variable, such as SCHEDULE_DELAY in OTEL_BSP_SCHEDULE_DELAY."""
    daemon: dict[str, Any] | None = None
    """None for a library-only option. Otherwise, the fields above that the daemon overrides."""

    @property
    def many(self) -> bool:
        """Whether the flag repeats, the variable is a comma-separated list, and the value is a tuple."""
        return bool(self.default == ())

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
