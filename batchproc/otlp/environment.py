"""The OTEL_EXPORTER_OTLP_* variables. Blank means unset; a bad optional value is ignored with a warning."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote

from batchproc.host.diagnostics import printable, warn
from batchproc.otlp.headers import Headers, checked
from batchproc.otlp.urls import first_set
from batchproc.signals import Signal

COMPRESSIONS = ("none", "gzip", "deflate")
_PLAUSIBLE_SECONDS = 600


class VariableError(ValueError):
    """A variable, not an argument, makes the destination unusable. It must not stop an application."""


class PastedKeyError(VariableError):
    """A variable holds PEM text where a path belongs. A stock exporter would log that text."""


@contextlib.contextmanager
def blaming_variables(condition: bool = True) -> Iterator[None]:
    """If *condition* holds, turn a `ValueError` into a `VariableError`."""
    try:
        yield
    except ValueError as error:
        if not condition or isinstance(error, VariableError):
            raise
        raise VariableError(printable(str(error))) from None


def variable(signal: Signal, setting: str, prefix: str = "OTEL_EXPORTER_OTLP") -> tuple[str, str]:
    """The name and value of the signal's own variable or, failing that, of the general one."""
    return first_set(f"{prefix}_{signal.name}_{setting}", f"{prefix}_{setting}")


def timeout(signal: Signal) -> float:
    """In seconds, as the Python SDK reads it. Zero means no limit."""
    for setting in (f"{signal.name}_TIMEOUT", "TIMEOUT"):
        name, text = first_set(f"OTEL_EXPORTER_OTLP_{setting}")
        with contextlib.suppress(ValueError):
            if (seconds := float(text)) >= 0:
                if _PLAUSIBLE_SECONDS < seconds < math.inf:
                    warn(f"{name}={text} is read as seconds in Python; did you mean {seconds / 1000:g}?")
                return seconds
        if text:
            warn(f"ignoring {name}={printable(text)}: it must be a number of seconds")
    return 10.0


def compression(signal: Signal) -> str:
    name, text = variable(signal, "COMPRESSION")
    if text.lower() in COMPRESSIONS:
        return text.lower()
    if text:
        warn(f"ignoring {name}={printable(text)}: it must be gzip, deflate or none")
    return "none"


def headers(signal: Signal) -> Headers:
    name, text = variable(signal, "HEADERS")
    result: Headers = {}
    for position, entry in enumerate(text.split(","), 1):
        key, equals, value = entry.partition("=")
        try:
            if equals:
                # As in the SDK, a value with a space in it was plainly not percent-encoded.
                result |= checked({unquote(key): value if " " in value.strip() else unquote(value)})
            elif entry.strip():
                raise ValueError("it must be name=value")
        except ValueError as error:
            warn(f"ignoring entry {position} of {name}: {error}")
    return result


def retryable_codes(known: Collection[str]) -> frozenset[str] | None:
    name, text = first_set("OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES")
    codes = frozenset(text.upper().replace(",", " ").split())
    if unknown := codes.difference(known):
        warn(f"ignoring {name}: {printable(min(unknown))} is not a gRPC status")
        return None
    return codes or None


def provided_credentials(signal: Signal, protocol: str) -> Any:
    """What the named credential provider returns, checked, or None if none is named."""
    prefix = f"OTEL_PYTHON_EXPORTER_OTLP_{protocol[:4].upper()}"
    name, provider = variable(signal, "CREDENTIAL_PROVIDER", prefix)
    if not provider:
        return None
    from importlib import metadata

    kind: type
    if protocol == "grpc":
        from grpc import ChannelCredentials as kind
    else:
        from requests import Session as kind
    for entry in metadata.entry_points(group="opentelemetry_otlp_credential_provider", name=provider):
        try:
            credentials = entry.load()()
        except Exception as error:  # its message may hold a secret
            raise VariableError(f"{name}: {provider!r} raised {type(error).__name__}") from None
        if not isinstance(credentials, kind):
            wanted = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
            raise VariableError(f"{name}: {provider!r} gave a {type(credentials).__name__}, not a {wanted}")
        return credentials
    raise VariableError(f"{name}: no credential provider called {provider!r} is installed")
