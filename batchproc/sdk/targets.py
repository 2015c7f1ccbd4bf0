"""From what a processor was given to the target that its pipeline sends to."""

from typing import Any

from batchproc.otlp.destination import Destination, resolve
from batchproc.otlp.sender import Target
from batchproc.otlp.signals import Signal
from batchproc.pipeline.options import Options
from batchproc.sdk.adoption import adopt
from batchproc.sdk.exporters import ExporterTarget


def choose_target(signal: Signal, given: Any, options: Options, *, adopts: bool) -> tuple[Any, Target]:
    """The SDK exporter that is ours to shut down, if one was given, and the target."""
    timeout = options.export_timeout_millis / 1000 if options.export_timeout_millis else None
    if given is None or isinstance(given, Destination):
        return None, resolve(given, signal, timeout=timeout)
    if not callable(getattr(given, "export", None)):
        raise TypeError(f"expected an exporter, a Destination or None, not {type(given).__name__}")
    adopted = adopt(given, signal, timeout=timeout) if adopts else None
    return given, adopted or ExporterTarget(given, timeout)
