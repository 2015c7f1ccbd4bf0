"""How a setting is declared, and the pipeline's options. A setting's variable and flag follow from its name.

The options that are declared with `daemon=` are also settings of the daemon.
"""
# ruff: noqa: RUF009

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from batchproc.host import diagnostics
from batchproc.otlp.rules.model import Rules
from batchproc.otlp.urls import first_set
from batchproc.settings import rules as rule_settings
from batchproc.settings import values
from batchproc.settings.values import count, millis, positive_millis, size


class Setting(NamedTuple):
    default: Any
    parse: Callable[[Any], Any]  # takes a value or its text, and raises ValueError if it is invalid
    meaning: str
    form: str = ""  # the placeholder for the value in `--help`, if not the usual one for its parser
    group: str | None = None
    mask: Callable[[Any], str] | None = None  # formats a value that may hold a secret, with the secret hidden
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
        if self.parse is values.on_or_off:
            return "on" if value else "off"
        if self.parse is size and value % (1 << 20) == 0:
            return f"{value >> 20}MiB"
        if self.parse in (millis, positive_millis) and value and value % 3_600_000 == 0:
            return f"{value / 3_600_000:g}h"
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


@dataclass(frozen=True, eq=False, repr=False)
class Options:
    """The options as the user gave them. `Limits` fills in the defaults that depend on the destination."""

    max_queue_size: int | None = setting(None, count, "Most items waiting in memory", stock="MAX_QUEUE_SIZE")
    schedule_delay_millis: float = setting(
        5000.0,
        millis,
        "Longest wait before a partial batch is sent",
        stock="SCHEDULE_DELAY",
        daemon={"default": 200.0},
    )
    max_export_batch_size: int | None = setting(
        None, count, "Most items in one request", stock="MAX_EXPORT_BATCH_SIZE", daemon={}
    )
    export_timeout_millis: float | None = setting(
        None, positive_millis, "Longest wait for one attempt", stock="EXPORT_TIMEOUT", daemon={}
    )
    workers: int | None = setting(None, count, "Concurrent exports", daemon={})
    max_memory_bytes: int = setting(64 << 20, size, "Most data held in memory, in flight included", daemon={})
    max_batch_bytes: int = setting(3 << 20, size, "Largest request, before compression", daemon={})
    overflow: str = setting("drop", values.overflow, 'When full: "drop" the least important data, or "block"')
    priority: Callable[[Any], str] | None = setting(
        None, values.function, 'Gives a record "high", "normal" or "low"'
    )
    spool: str = setting("on", values.spool, 'The folder for data that outlives the process, or "off"')
    max_spool_bytes: int = setting(
        256 << 20, size, "Most data in the whole spool folder", daemon={"default": 1 << 30}
    )
    max_age_millis: float = setting(
        24 * 3600e3, positive_millis, "Age at which undelivered data is dropped", daemon={}
    )
    max_attempts: int | None = setting(None, count, "Attempts before a batch is given up", daemon={})
    drain_millis: float = setting(
        5000.0,
        millis,
        "Longest drain on SIGTERM, or on exit without shutdown",
        daemon={"default": 8000.0, "meaning": "Longest drain on SIGTERM"},
    )
    grace_millis: float = setting(10000.0, millis, "How long the platform waits between SIGTERM and SIGKILL")
    open_spans: bool = setting(True, values.on_or_off, "Whether to send the spans that are open at a death")
    rules: Rules = setting(
        Rules(), rule_settings.for_application, "What to drop and redact", mask=rule_settings.shown
    )
    min_queue_size: int = 0  # Not a setting. Under `install`, so many records may exceed the default budget.


OPTIONS = declared_in(Options)
ACCELERATE = Setting(True, values.on_or_off, "Whether `install` makes spans and measurements in C")


def read_option(name: str, about: Setting, given: object, stock_prefix: str = "") -> Any:
    """None if it is not set. See `read_options`."""
    if given is not None:
        try:
            return about.parse(given)
        except ValueError as error:
            raise ValueError(f"{name} {error}, not {given!r}") from None
    for key in (variable(name), stock_prefix and about.stock and stock_prefix + about.stock):
        if key and (text := first_set(key)[1]):
            try:
                return about.parse(text)
            except ValueError as error:
                diagnostics.warn(f'ignoring {key}="{diagnostics.printable(text)}": it {error}')
    return None


def read_options(given: Mapping[str, object], stock_prefix: str = "", **defaults: Any) -> Options:
    """Each option is the first that is set of: argument, our variable, the SDK's variable, default.

    A bad argument raises. A bad variable is reported and ignored, so that it cannot stop an application.
    """
    if unknown := given.keys() - OPTIONS.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(OPTIONS)}")
    chosen = dict(defaults)
    for name, about in OPTIONS.items():
        if name == "rules":  # every source counts
            own = given.get(name)
            chosen[name] = rule_settings.with_ambient(None if own is None else about.parse(own))
        elif (value := read_option(name, about, given.get(name), stock_prefix)) is not None:
            chosen[name] = value
    sizes = ("max_export_batch_size", "max_queue_size")
    if all(given.get(name) is not None for name in sizes) and chosen[sizes[0]] > chosen[sizes[1]]:
        raise ValueError("max_export_batch_size must be less than or equal to max_queue_size")
    return Options(**chosen)
