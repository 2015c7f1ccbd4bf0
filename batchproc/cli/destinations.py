"""Where a command sends: the daemon's `--to`, or else an application's OTEL_EXPORTER_OTLP_* variables."""

from batchproc.daemon.routes import Route, routes
from batchproc.otlp import environment
from batchproc.otlp.destination import resolve
from batchproc.otlp.lines import STDOUT, LinesTarget
from batchproc.settings.daemon import PER_DESTINATION, Settings
from batchproc.settings.files import SettingsError
from batchproc.signals import Signal

_LIMITS = ("export_timeout_millis", "max_batch_bytes", "max_export_batch_size", "workers")
SENDING_FLAGS = (
    "to",
    *(name for name in PER_DESTINATION if name not in ("backlog_name", "best_effort")),
    *_LIMITS,
)


def signals_with_endpoints() -> list[Signal]:
    return [signal for signal in Signal if environment.variable(signal, "ENDPOINT")[1]]


def application_route(settings: Settings, signals: list[Signal]) -> Route:
    """Where the library's processors would send if they were given no exporter."""
    if stray := [name for name in PER_DESTINATION if settings.sources.get(name, "").startswith("--")]:
        raise SettingsError(f"{settings.source(stray[0])} goes with --to, not with OTEL_EXPORTER_OTLP_*")
    millis = settings.options.export_timeout_millis
    try:
        return Route({signal: resolve(None, signal, timeout=millis and millis / 1000) for signal in signals})
    except ValueError as error:
        raise SettingsError(str(error)) from None


def all_routes(settings: Settings) -> list[Route]:
    """The configured destinations. It raises rather than use a default. A route may lack some signals."""
    if settings.to:
        return routes(settings)
    if signals := signals_with_endpoints():
        return [application_route(settings, signals)]
    raise SettingsError("say where to send, with --to URL, --config FILE or OTEL_EXPORTER_OTLP_ENDPOINT")


def one_route(settings: Settings) -> Route:
    first, *others = all_routes(settings)
    if others:
        raise SettingsError(f"{settings.source('to')} names several destinations; choose one with --to")
    return first


def is_stdout(route: Route) -> bool:
    """Whether data goes to standard output. If so, a command's report goes to standard error."""
    return any(isinstance(target, LinesTarget) and target.path == STDOUT for target in route.targets.values())
