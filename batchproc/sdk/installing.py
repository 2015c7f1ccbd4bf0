"""`install`, which puts our pipeline beneath the stock processors and exporters."""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from batchproc.host import diagnostics
from batchproc.host.lockfree import TryLock
from batchproc.internals import imports, stock_processors
from batchproc.internals.exporters import exporters_in, signal_of
from batchproc.internals.stock_processors import Callbacks
from batchproc.sdk import accelerating, enforcing, hooked_exporters, log_recursion, registry
from batchproc.settings.options import ACCELERATE, read_option, read_options
from batchproc.settings.rules import add_installed, for_application
from batchproc.signals import Signal

_PACKAGES = ("opentelemetry.sdk.", "opentelemetry.exporter.otlp.proto.")
_first_call, _first_acceleration = TryLock(), TryLock()
_options: dict[str, Any] = {}
_hooked: set[type] = set()


def install(*, accelerate: bool | None = None, **options: Any) -> None:
    """Run the SDK's batch processors and OTLP exporters on our pipeline, whoever builds them.

    Call it before the providers are built; the order of imports does not matter. The keyword *options* are
    those in docs/settings.md. Calling it again only adds options, for the pipelines that are built later;
    but `rules` also reach those that exist.
    Unless *accelerate* is False, the SDK's tracers and instruments also make their records in C.
    """
    read_options(_options | options)  # a bad one raises here, not in some library's constructor
    wanted = read_option("accelerate", ACCELERATE, accelerate)
    rules = options.pop("rules", None)
    _options.update(options)
    if rules is not None:
        add_installed(for_application(rules))
        for owner in registry.owners():
            owner._renew_rules()
    first = _first_call.try_acquire()
    if first or accelerate is not None:
        _accelerate(wanted is not False)
    if first:
        log_recursion.keep_our_lines_visible()
        imports.for_each_module(_PACKAGES, _hook_classes)


def _accelerate(wanted: bool) -> None:
    accelerating.switch["on"] = wanted
    if wanted and _first_acceleration.try_acquire():
        imports.for_each_module(tuple(accelerating.HOOKS), _hook_accelerator)


def _hook_accelerator(module: ModuleType) -> None:
    if hook := accelerating.HOOKS.get(module.__name__):
        hook()


def _hook_classes(module: ModuleType) -> None:
    for cls in list(vars(module).values()):
        own = isinstance(cls, type) and cls.__module__ == module.__name__
        if own and cls not in _hooked and (hook := _hook_for(cls)):
            _hooked.add(cls)
            try:
                hook(cls)
            except Exception as error:  # it must not break the application's import
                _warn(cls.__name__, f"this SDK's differs from those we know ({error!r}). Upgrade batchproc")


def _hook_for(cls: type) -> Callable[[Any], None] | None:
    if (signal := signal_of(cls)) is not None:
        return partial(hooked_exporters.hook, signal=signal, options=_options)
    hooks: dict[str, Callable[[Any], None]] = {
        "BatchSpanProcessor": partial(_hook_batch_processor, Signal.TRACES, "on_end"),
        "BatchLogRecordProcessor": partial(_hook_batch_processor, Signal.LOGS, "on_emit"),
        "SimpleSpanProcessor": partial(_hook_simple_processor, Signal.TRACES),
        "SimpleLogRecordProcessor": partial(_hook_simple_processor, Signal.LOGS),
        "PeriodicExportingMetricReader": partial(_prepare_at_construction, Signal.METRICS),
    }
    return hooks.get(cls.__name__)


def _hook_batch_processor(signal: Signal, entry: str, cls: type) -> None:
    existing = stock_processors.instances_of(cls)
    callbacks = Callbacks(partial(_build, signal), _left_stock, hooked_exporters.flush_within)
    stock_processors.hook(cls, entry, callbacks)
    for processor in existing:
        hooked_exporters.leave_alone(processor)
        _left_stock(processor, "it was built before batchproc.install(). Call that first")


def _build(signal: Signal, exporter: Any, arguments: dict[str, Any]) -> object:
    given = {name: value for name, value in arguments.items() if value is not None}
    if given.get("max_queue_size") == hooked_exporters.STOCK_QUEUE_SIZE:  # libraries spell the default out
        del given["max_queue_size"]
    processor: Any
    if signal is Signal.TRACES:
        from batchproc.sdk.spans import BatchSpanProcessor

        processor = BatchSpanProcessor(exporter, **_options | given)
    else:
        from batchproc.sdk.logs import BatchLogRecordProcessor

        processor = BatchLogRecordProcessor(exporter, **_options | given)
    handle = processor._handle
    hooked_exporters.hold_as_many_as_stock(handle, _options)
    if handle.calls_export:
        wrapped, cap = [exporter, *exporters_in(exporter)], handle.options.max_export_batch_size
        for inner in hooked_exporters.prepare(wrapped, max_export_batch_size=cap):
            handle.target.downstream.add_exporter(inner)
    return processor


def _left_stock(processor: object, cause: str) -> None:
    exporters = [type(one).__name__ for one in exporters_in(processor)[:1]]
    kind = f"{type(processor).__module__}.{type(processor).__qualname__}"
    _warn(f"{kind}({''.join(exporters)})", cause)


def _warn(name: str, cause: str) -> None:
    line = f"NOT in use for {name}, which stays on stock code, because {cause}"
    diagnostics.warn_once(diagnostics.printable(line, 1000))


def _hook_simple_processor(signal: Signal, cls: Any) -> None:
    """Its `force_flush` assumes that nothing is ever queued."""
    original = cls.force_flush

    @wraps(original)
    def force_flush(self: object, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        return hooked_exporters.flush_within(self, *args, **kwargs) and result

    cls.force_flush = force_flush
    _prepare_at_construction(signal, cls)


def _prepare_at_construction(signal: Signal, cls: Any) -> None:
    """A drain must know of a reader's exporter before the first collection."""
    original = cls.__init__

    @wraps(original)
    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        hooked_exporters.prepare(exporters_in(self))
        enforcing.note_if_beyond_reach(self, signal)

    cls.__init__ = __init__
