"""From what a processor was given to the target that its pipeline sends to."""

from contextlib import suppress
from typing import Any

from batchproc.host.diagnostics import warn_once
from batchproc.otlp.destination import Destination, protocol_from_environment, resolve
from batchproc.otlp.environment import PastedKeyError, VariableError
from batchproc.otlp.sender import Target
from batchproc.sdk.exporters import ExporterTarget
from batchproc.sdk.stock_exporters import target_of
from batchproc.settings.options import Options
from batchproc.signals import Signal


class NoDestination:
    """The exporter when the variables name no usable destination. Its records are counted as lost."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def export(self, records: object, **_: object) -> None:
        raise ValueError(self._cause)


def timeout_of(options: Options) -> float | None:
    return options.export_timeout_millis / 1000 if options.export_timeout_millis else None


def choose_target(signal: Signal, given: Any, options: Options) -> tuple[Any, Target]:
    """The SDK exporter that is ours to shut down, if there is one, and the target."""
    timeout = timeout_of(options)
    if given is None or isinstance(given, Destination):
        try:
            return None, resolve(given, signal, timeout=timeout)
        except VariableError as error:
            given = None if given or isinstance(error, PastedKeyError) else _stock_exporter(signal)
            if given is None:
                warn_once(f"{error}. No {signal.noun} can be sent until you correct that and restart")
                return None, ExporterTarget(NoDestination(str(error)), signal, timeout)
            warn_once(f"{error}. Check the variables; {signal.noun} go where the stock exporter sends them")
    if not callable(getattr(given, "export", None)):
        raise TypeError(f"expected an exporter, a Destination or None, not {type(given).__name__}")
    return given, target_of(given, signal, timeout=timeout) or ExporterTarget(given, signal, timeout)


def _stock_exporter(signal: Signal) -> Any:
    """The stock exporter for the variables, which accepts some that we do not. None if it refuses too."""
    from importlib.metadata import entry_points

    name = "otlp_proto_http" if protocol_from_environment(signal) == "http/protobuf" else "otlp_proto_grpc"
    with suppress(Exception):
        return entry_points(group=f"opentelemetry_{signal.label}_exporter")[name].load()()
    return None
