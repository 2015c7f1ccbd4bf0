"""Resolves the `to` setting into destinations."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any, cast
from urllib.parse import quote

from batchproc.otlp.destination import Destination, resolve
from batchproc.otlp.lines import STDOUT, LineFile, LinesTarget
from batchproc.otlp.sender import Target
from batchproc.settings.daemon import PER_DESTINATION, Settings
from batchproc.settings.files import SettingsError
from batchproc.settings.options import Options
from batchproc.settings.references import Rotating
from batchproc.settings.values import without_secrets
from batchproc.signals import Signal

DEFAULT_TIMEOUT_MILLIS = 10_000.0
_FOR_ONE_DESTINATION = ("header", "backlog_name")


@dataclass(frozen=True, eq=False)
class Route:
    """One destination."""

    targets: dict[Signal, Target]
    backlog_name: str | None = None
    best_effort: bool = False

    @property
    def first_target(self) -> Target:
        return next(iter(self.targets.values()))

    def identity(self, signal: Signal) -> bytes:
        """The key that its backlog is stored under. It may hold credentials."""
        if self.backlog_name:
            return b"named:" + self.backlog_name.encode(errors="replace")
        target = self.targets[signal]
        if getattr(target, "header_function", None):  # a header from a file counts as the file's name
            target = replace(cast(Any, target), header_function=None)
        return b"daemon:" + (target.identity() or target.name.encode())


def routes(settings: Settings) -> list[Route]:
    """One for each destination, or one to standard output if there is none. No connection is made."""
    if not settings.to and os.isatty(1):
        from batchproc.view.terminal import terminal_targets

        return [Route(terminal_targets(settings.signals or tuple(Signal)))]
    tables = settings.to or ({"endpoint": STDOUT},)
    backends = [table for table in tables if not _is_file(table["endpoint"])]
    for name in _FOR_ONE_DESTINATION:
        if getattr(settings, name) and sum(name not in table for table in backends) > 1:
            raise SettingsError(
                f"{settings.source(name)} would apply to several destinations; "
                f"give each its own {name} in a [[to]] table of the TOML file"
            )
    found: dict[tuple[Signal, bytes], Route] = {}
    for table in tables:
        shown = f"{settings.source('to')} {without_secrets(table['endpoint'])}"
        try:
            own = {name: getattr(settings, name) for name in PER_DESTINATION} | table
            signals, best_effort = own.pop("signals") or tuple(Signal), own.pop("best_effort")
            if table in backends:
                backlog_name, targets = own.pop("backlog_name"), _to_backend(settings, own, signals)
            else:
                backlog_name, targets = table.get("backlog_name"), _to_file(table, signals)
        except ValueError as error:
            raise SettingsError(f"{shown}: {error}") from None
        route = Route(targets, backlog_name, best_effort)
        if any(found.setdefault((one, route.identity(one)), route) is not route for one in signals):
            raise SettingsError(f"{shown} repeats a destination or a backlog name; remove one")
    return list(dict.fromkeys(found.values()))


def options_for(target: Target, options: Options) -> Options:
    """A file or terminal has one worker, so that its lines are in order."""
    return replace(options, workers=1) if target.protocol == LinesTarget.protocol else options


def _is_file(endpoint: str) -> bool:
    if endpoint == STDOUT or re.match(r"(?i)file://|[/.~]|[a-z]:\\", endpoint):
        return True
    if ":" in endpoint:
        return False
    # A bare word could be a host, and a typing mistake must not divert the data to a file.
    has_extension = re.search(r"(?i)\.(jsonl?|ndjson|log|txt|out)$", endpoint)
    return bool(has_extension) or os.path.isdir(os.path.dirname(endpoint))


def _to_file(table: dict[str, Any], signals: tuple[Signal, ...]) -> dict[Signal, Target]:
    path = re.sub(r"(?i)^file://", "", table["endpoint"])
    if path != STDOUT:
        path = os.path.abspath(os.path.expanduser(path))
        if os.path.isdir(path):
            raise ValueError("it is a folder; name a file in it")
        if not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
            raise ValueError("cannot write there; create the folder, or check its permissions")
    file = LineFile(path)
    return {signal: LinesTarget(file, signal) for signal in signals}


def _to_backend(settings: Settings, own: dict[str, Any], signals: tuple[Signal, ...]) -> dict[Signal, Target]:
    """Pass every argument, so that OTEL_EXPORTER_OTLP_* is unused: it may point at this daemon itself."""
    if ":" not in own["endpoint"]:
        raise ValueError("give a URL such as https://host:4318, or a file's path such as ./out.jsonl")
    if own["exact_url"] and len(signals) > 1:
        raise ValueError('an exact URL takes one signal; add signals = ["traces"] or --signals traces')
    headers = dict(own.pop("header"))
    if clash := headers.keys() & settings.forward_header:
        raise ValueError(f"the header {min(clash)} is both set and forwarded; choose one")
    timeout = settings.options.export_timeout_millis or DEFAULT_TIMEOUT_MILLIS
    rotating = {name: value for name, value in headers.items() if isinstance(value, Rotating)}
    headers |= {name: quote(value.written) for name, value in rotating.items()}
    destination = Destination(**own, headers=headers, timeout_millis=timeout)
    targets: dict[Signal, Any] = {signal: resolve(destination, signal) for signal in signals}

    def current() -> dict[str, str]:
        return {name: value.read() for name, value in rotating.items()}

    return {
        signal: replace(one, header_function=current) if rotating else one for signal, one in targets.items()
    }
