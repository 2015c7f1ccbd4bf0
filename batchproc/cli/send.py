"""`batchproc send`"""

import contextlib
import os
import stat
import sys
from collections import Counter
from typing import Annotated

import typer

from batchproc.cli import flags, output
from batchproc.cli.blocking_sender import BlockingSender, Tally, Unreachable, pipeline_notes
from batchproc.cli.destinations import SENDING_FLAGS, is_stdout, one_route
from batchproc.cli.flags import GIVE_UP_MILLIS, AsJson, GiveUpMillis, with_settings
from batchproc.cli.output import Exit, fail
from batchproc.daemon.routes import Route
from batchproc.host.diagnostics import counted
from batchproc.otlp.lines import LinesTarget
from batchproc.otlp.rules.compiled import RuleSet
from batchproc.settings.daemon import Settings
from batchproc.signals import Signal

MAX_LISTED_FAULTS = 1000


class _Sending:
    def __init__(self, route: Route, settings: Settings, give_up_millis: float) -> None:
        self._route = route
        self._options = settings.options
        self._give_up_ms = give_up_millis
        self.rules = {signal: RuleSet(settings.rules, signal) for signal in route.targets}
        self.senders: dict[Signal, BlockingSender] = {}
        self.faults: list[dict[str, str]] = []
        self.fault_count = 0
        self.reached: str | None = None
        """The place of the last request read, or None once all the input is read."""

    def send_file(self, path: str, signal: Signal | None, advance: output.Advance) -> None:
        from batchproc.cli import inputs  # it loads protobuf and zstd

        def fault(place: str, cause: str) -> None:
            output.note(inputs.Fault(place, cause).in_file(path))
            self.fault_count += 1
            if len(self.faults) < MAX_LISTED_FAULTS:
                self.faults.append({"file": inputs.name_of(path), "place": place, "cause": cause})

        for found in inputs.read_file(path, signal, advance):
            if isinstance(found, inputs.Fault):
                fault(*found)
                continue
            request = found.valid
            if request.signal in self._route.targets:
                self.reached = f"{inputs.name_of(path)}, {found.place}"
                request, dropped = self.rules[request.signal].apply_to(request)
                self.rules[request.signal].count(dropped)
                self._sender(request.signal).submit(request.payload, request.counts)
            else:
                fault(found.place, f"no endpoint is set for {request.signal.label}")
            if request.rejection:
                fault(found.place, request.rejection.message)

    def _sender(self, signal: Signal) -> BlockingSender:
        if signal not in self.senders:
            target = self._route.targets[signal]
            self.senders[signal] = BlockingSender(signal, target, self._options, self._give_up_ms, Tally())
        return self.senders[signal]


@with_settings(*SENDING_FLAGS, "rules")
def send(
    settings: Settings,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help="With none, or for -, standard input.")
    ] = None,
    signal: Annotated[str | None, flags.signal_option("What the files hold, if it cannot be told.")] = None,
    patience_millis: GiveUpMillis = GIVE_UP_MILLIS,
    as_json: AsJson = False,
) -> None:
    """Send OTLP files (JSON, JSON lines or protobuf), or traces saved from Tempo or Jaeger.

    A bad line is named, and the rest is sent.
    """
    route = one_route(settings)
    if not files and sys.stdin.isatty():
        fail("name the files to send, or pipe one in", Exit.USAGE)
    paths = files or ["-"]
    sizes = [_size_of(path, route) for path in paths]
    sending, code, error = _Sending(route, settings, patience_millis), Exit.OK, None
    with pipeline_notes():
        try:
            with output.progress("Sending", sum(sizes) if all(sizes) else None) as advance:
                for path in paths:
                    sending.send_file(path, Signal[signal.upper()] if signal else None, advance)
            sending.reached = None
            with output.progress("Waiting for the destination", None):
                for sender in sending.senders.values():
                    sender.drain()
        except Unreachable as cause:
            code, error = cause.code, str(cause)
        except KeyboardInterrupt:
            code, error = Exit.INTERRUPTED, "interrupted"
        finally:
            for sender in sending.senders.values():
                sender.close()
    _report(sending, error, as_json=as_json, stderr=is_stdout(route))
    lost = any(sender.tally.rejected or sender.tally.refused for sender in sending.senders.values())
    raise typer.Exit(code or (Exit.FAILED if lost or sending.fault_count else Exit.OK))


def _size_of(path: str, route: Route) -> int:
    """Zero for a pipe. A mistaken name stops the command before anything is sent."""
    from batchproc.cli import inputs

    status = inputs.status_of(path)
    if stat.S_ISDIR(status.st_mode):
        fail(f"{path} is a folder; name the files in it, or use `batchproc spool replay`", Exit.USAGE)
    if not stat.S_ISREG(status.st_mode):
        return 0
    target = route.first_target
    with contextlib.suppress(OSError):
        written = isinstance(target, LinesTarget) and os.stat(1 if is_stdout(route) else target.path)
        if written and os.path.samestat(status, written):
            fail(f"{path} is also the destination", Exit.USAGE)
    return status.st_size


def _report(sending: _Sending, error: str | None, *, as_json: bool, stderr: bool) -> None:
    if error:
        output.note(error + (f"; nothing after {sending.reached} was read" if sending.reached else ""))
    filtered = sum((Counter(rules.filtered()) for rules in sending.rules.values()), Counter[str]())
    if as_json:
        document = {
            "signals": {signal.label: vars(sender.tally) for signal, sender in sending.senders.items()},
            "filtered": filtered,
            "fault_count": sending.fault_count,
            "faults": sending.faults,
            "error": error,
            "stopped_after": sending.reached,
        }
        output.print_json(document, stderr=stderr)
        return
    lines = [line for signal, one in sorted(sending.senders.items()) for line in one.tally.lines(signal)]
    lines += [f"{counted(count, 'records')} filtered out: {name}" for name, count in filtered.items()]
    if sending.fault_count:
        lines.append(f"{counted(sending.fault_count, 'faults')} in the input")
    for line in lines or ["There were no records to send"]:
        output.say(line, stderr=stderr)
