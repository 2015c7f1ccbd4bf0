"""Every option, declared once. Its variable and its daemon flag follow from its name."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from batchproc.host import diagnostics
from batchproc.host.once import warn_once
from batchproc.otlp.route import first_set

_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_LARGEST = 1 << 56

OTHER_SETTINGS = """distro config to protocol compression header certificate_file client_certificate_file
    client_key_file backlog_name forward_header grpc http admin tls_certificate_file tls_key_file
    tls_client_ca_file token token_file max_request_bytes max_reading_bytes max_connections
    read_timeout_millis store sync lease_margin_millis kafka kafka_group kafka_topic kafka_option"""
"""The zero-code start's and the daemon's, whose variables share our prefix."""
# Kubernetes sets these for a service whose name begins with ours.
_SERVICE_LINK = r"(.*_)?(service_host|service_port(_.*)?|port(_\d+_.*)?)"


def count(value: object) -> int:
    """A positive whole number."""
    number = millis(value)
    if number < 1 or math.isinf(number) or number != int(number):
        raise ValueError("must be a positive integer")
    return min(int(number), _LARGEST)


def size(value: object) -> int:
    """Bytes, as a number or as text such as "64MiB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"([\d_]+(?:\.\d+)?)\s*(?:([kmg]i?)b?|b?)", value.strip().lower())
        if match is None:
            raise ValueError('must be a number of bytes, or a size such as "64MiB"')
        value = int(min(float(match[1]) * _UNITS[match[2] or ""], _LARGEST))
    return count(value)


def millis(value: object) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not number >= 0:
        raise ValueError("must be a number, and not negative")
    return number


def positive_millis(value: object) -> float:
    if (number := millis(value)) == 0:
        raise ValueError("must be positive")
    return number


def _overflow(value: object) -> str:
    if (word := str(value).strip().lower()) not in ("drop", "block"):
        raise ValueError('must be "drop" or "block"')
    return word


def _spool(value: object) -> str:
    if not isinstance(value, str | os.PathLike | bool) or not str(value).strip():
        raise ValueError('must be a folder, or "off"')
    if not isinstance(value, os.PathLike):
        word = str(value).strip().lower()
        if word in ("off", "false", "no", "none", "0"):
            return "off"
        if word in ("on", "true", "yes", "1"):
            return "on"
        value = str(value).strip()
    try:
        return os.path.abspath(os.path.expanduser(os.fsdecode(value)))
    except OSError:
        raise ValueError("must be an absolute path, since the working directory is gone") from None


def _function(value: object) -> object:
    if not callable(value):
        raise ValueError("must be a function of the record, given in code")
    return value


def option(default: Any, parse: Callable[[object], object], meaning: str, *, stock: str = "") -> Any:
    """*parse* takes a value or its text; *stock* ends the name of the SDK's variable for the same thing."""
    return field(default=default, metadata={"parse": parse, "meaning": meaning, "stock": stock})


@dataclass(frozen=True, eq=False, repr=False)
class Options:
    """As they were given. `Limits` fills in the defaults that depend on the destination."""

    max_queue_size: int | None = option(None, count, "Most items waiting in memory", stock="MAX_QUEUE_SIZE")
    schedule_delay_millis: float = option(
        5000.0, millis, "Longest wait before a partial batch is sent", stock="SCHEDULE_DELAY"
    )
    max_export_batch_size: int | None = option(
        None, count, "Most items in one request", stock="MAX_EXPORT_BATCH_SIZE"
    )
    export_timeout_millis: float | None = option(
        None, positive_millis, "Longest wait for one attempt", stock="EXPORT_TIMEOUT"
    )
    workers: int | None = option(None, count, "Concurrent exports")
    max_memory_bytes: int = option(64 << 20, size, "Most data held in memory, in flight included")
    max_batch_bytes: int = option(3 << 20, size, "Largest request, before compression")
    overflow: str = option("drop", _overflow, 'When full: "drop" the least important data, or "block"')
    priority: Callable[[Any], str] | None = option(  # noqa: RUF009
        None, _function, 'Gives a record "high", "normal" or "low"'
    )
    spool: str = option("on", _spool, 'The folder for data that outlives the process, or "off"')
    max_spool_bytes: int = option(256 << 20, size, "Most data in the whole spool folder")
    max_age_millis: float = option(24 * 3600e3, positive_millis, "Age at which undelivered data is dropped")
    max_attempts: int | None = option(None, count, "Attempts before a batch is given up")
    drain_millis: float = option(5000.0, millis, "Longest drain on SIGTERM, or on exit without shutdown")
    grace_millis: float = option(10000.0, millis, "How long the platform waits between SIGTERM and SIGKILL")


def variable(name: str) -> str:
    return f"BATCHPROC_{name.upper()}"


def warn_of_unknown_variables() -> None:
    """Log each `BATCHPROC_*` variable that nothing reads, with the name that may have been meant."""
    known = [*(option.name for option in fields(Options)), *OTHER_SETTINGS.split()]
    for key in list(os.environ):
        if not key.upper().startswith(variable("")) or key in map(variable, known):
            continue
        if not re.fullmatch(_SERVICE_LINK, name := key[len(variable("")) :].lower()):
            from difflib import get_close_matches

            close = get_close_matches(name, known, 1)
            advice = f"did you mean {variable(close[0])}?" if close else "batchproc has no such setting"
            warn_once(f"ignoring {diagnostics.printable(key)}; {advice}")


def read_options(given: Mapping[str, object], stock_prefix: str = "", **defaults: Any) -> Options:
    """Each option is the first that is set of: argument, our variable, the SDK's variable, default.

    A bad argument raises. A bad variable is reported and ignored, so that it cannot stop an application.
    """
    declared = {option.name: option.metadata for option in fields(Options)}
    if unknown := given.keys() - declared.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(declared)}")
    values = dict(defaults)
    for name, about in declared.items():
        if given.get(name) is not None:
            try:
                values[name] = about["parse"](given[name])
            except ValueError as error:
                raise ValueError(f"{name} {error}, not {given[name]!r}") from None
            continue
        for key in (variable(name), stock_prefix and about["stock"] and stock_prefix + about["stock"]):
            if key and (text := first_set(key)[1]):
                try:
                    values[name] = about["parse"](text)
                    break
                except ValueError as error:
                    diagnostics.warn(f'ignoring {key}="{diagnostics.printable(text)}": it {error}')
    sizes = ("max_export_batch_size", "max_queue_size")
    if all(given.get(name) is not None for name in sizes) and values[sizes[0]] > values[sizes[1]]:
        raise ValueError("max_export_batch_size must be less than or equal to max_queue_size")
    return Options(**values)
