"""`batchproc status`"""

import contextlib
import http.client
import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchproc.cli import output
from batchproc.cli.flags import AsJson, duration_option, with_settings
from batchproc.cli.output import Exit, fail
from batchproc.host.diagnostics import counted
from batchproc.pipeline.ledger import REASONS, Stats
from batchproc.settings.daemon import Settings
from batchproc.settings.values import Address

if TYPE_CHECKING:
    from rich.console import Group

TIMEOUT_SECONDS = 5.0
MAX_ANSWER_BYTES = 4 << 20

Status = dict[str, Any]
"""The admin port's /status. A report adds `healthy`, and each pipeline's `per_second` and `failing`."""


class _NoStatus(Exception):
    pass


@with_settings("admin")
def status(
    settings: Settings,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Report again until interrupted.")] = False,
    interval_millis: Annotated[
        float, duration_option("The time that rates are taken over.", 10, 3_600_000)
    ] = 1000,
    as_json: AsJson = False,
) -> None:
    """Show a running daemon's rates, backlog, drops and last error."""
    if settings.admin is None:
        fail(f"{settings.source('admin')} is off, and the status comes from that port", Exit.USAGE)
    reports = _reports(settings.admin, interval_millis / 1000)
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(reports, as_json=as_json)
        return
    report = next(reports)
    if as_json:
        output.print_json(report)
    if "error" in report:
        fail(report["error"], Exit.UNREACHABLE)
    if not as_json:
        output.console().print(_view(report))
    raise typer.Exit(Exit.OK if report["healthy"] else Exit.FAILED)


def _watch(reports: Iterator[Status], *, as_json: bool) -> None:
    if as_json:
        for report in reports:
            output.print_json(report)
    elif sys.stdout.isatty():
        from rich.live import Live

        with Live(console=output.console(), auto_refresh=False) as live:
            for report in reports:
                live.update(_view(report), refresh=True)
    else:
        for report in reports:
            output.console().print(_view(report), "")


def _reports(admin: Address, interval: float) -> Iterator[Status]:
    """Yield a report for each interval. It carries on when the daemon is down or restarts."""
    before = None
    while True:
        try:
            now = _fetch(admin)
            if before and before["pid"] == now["pid"] and before["uptime_seconds"] < now["uptime_seconds"]:
                yield _report(before, now)
            before = now
        except _NoStatus as error:
            before = None
            yield {"healthy": False, "error": str(error)}
        time.sleep(interval)


def _fetch(admin: Address) -> Status:
    # A wildcard address can be listened on, but not connected to.
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(admin.host, admin.host)
    try:
        connection = http.client.HTTPConnection(host, admin.port, timeout=TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request("GET", "/status")
            found: Status = json.loads(connection.getresponse().read(MAX_ANSWER_BYTES))
        _report(found, found | {"uptime_seconds": found["uptime_seconds"] + 1})  # raises if a key is missing
    except (http.client.HTTPException, ValueError, LookupError, TypeError):
        raise _NoStatus(f"{admin} is not a batchproc daemon's admin port; --admin names it") from None
    except OSError as error:
        cause = error.strerror or error
        raise _NoStatus(f"no daemon answers at {admin} ({cause}); --admin names its admin port") from None
    return found


def _stats(pipeline: Status) -> Stats:
    """Ignores the fields that only a newer daemon knows."""
    names = vars(Stats()).keys() - {"signal", "destination"}  # the pipeline itself has these two
    return Stats(**{name: value for name, value in pipeline["stats"].items() if name in names})


def _report(before: Status, now: Status) -> Status:
    seconds = now["uptime_seconds"] - before["uptime_seconds"]
    pipelines = []
    earlier = {pipeline["id"]: _stats(pipeline) for pipeline in before["pipelines"]}
    for pipeline in now["pipelines"]:
        old, new = earlier.get(pipeline["id"], Stats()), _stats(pipeline)  # a reload may have added it
        names = "received", "exported", "retried", "dead_lettered"
        grown = {name: getattr(new, name) - getattr(old, name) for name in names}
        grown["dropped"] = sum(new.dropped.values()) - sum(old.dropped.values())
        # A quiet daemon, or one that is backing off, can go a whole interval without an attempt.
        stuck = new.last_error and new.backlog_age_millis > seconds * 1000 and not grown["exported"]
        errors = grown["retried"] or grown["dead_lettered"] or grown["dropped"]
        failing = bool(pipeline["last_attempt_failed"] or not pipeline["has_room"] or stuck or errors)
        rates = {name: round(count / seconds, 1) for name, count in grown.items()}
        pipelines.append(pipeline | {"per_second": rates, "failing": failing})
    requests = now["requests"]
    grown = {name: requests[name] - before["requests"][name] for name in ("received", "refused")}
    rates = {name: round(count / seconds, 1) for name, count in grown.items()}
    refusing = requests["last_refused_as"] if grown["refused"] == grown["received"] else None
    for reason, count in requests["refused_by_reason"].items():  # or most were, among a few that were not
        more = count - before["requests"]["refused_by_reason"].get(reason, 0)
        refusing = reason if more > grown["received"] / 2 > grown["refused"] / 2 else refusing
    return now | {
        "healthy": now["ready"] and not refusing and not any(one["failing"] for one in pipelines),
        "requests": requests | {"per_second": rates, "failing": bool(refusing), "refusing_as": refusing},
        "pipelines": pipelines,
    }


def _view(report: Status) -> "Group":
    from rich.console import Group

    if "error" in report:
        return Group(output.text(report["error"], "red"))
    requests = report["requests"]
    state = "healthy" if report["healthy"] else "failing" if report["ready"] else "not ready"
    summary = (
        f", process {report['pid']}, up {output.duration(report['uptime_seconds'])}, "
        f"{counted(requests['received'], 'requests')} ({requests['per_second']['received']:,.0f}/s)"
    )
    style = "bold green" if report["healthy"] else "bold red"
    parts: list[Any] = [output.text(state, style) + output.text(summary)]
    if requests["failing"]:
        parts.append(output.indented(f"requests are being refused: {requests['refusing_as']}"))
    for reason, count in requests["refused_by_reason"].items():
        parts.append(output.indented(f"refused {counted(count, 'requests')}: {reason}"))
    destinations: dict[str, list[Status]] = {}
    for pipeline in report["pipelines"]:
        name = pipeline["destination"].removesuffix(f"/v1/{pipeline['signal']}")
        destinations.setdefault(name, []).append(pipeline)
    headings = ("", ">In/s", ">Out/s", ">Exported", ">Pending", ">Backlog", ">Oldest", ">Dead", ">Dropped")
    for name, pipelines in destinations.items():
        parts += ["", output.text(name, "bold"), output.table(headings, map(_row, pipelines))]
        parts += [output.indented(line) for pipeline in pipelines for line in _troubles(pipeline)]
    notes = [
        f"{signal} filtered out {count:,}: {name}"
        for signal, counts in report["filtered"].items()
        for name, count in counts.items()
    ]
    for backlog in report["stranded"]:
        records = counted(backlog["records"], backlog["noun"])
        notes.append(f"{records} for {backlog['endpoint']}, no longer a destination: {backlog['replay']}")
    return Group(*parts, *([""] if notes else []), *map(output.text, notes))


def _row(pipeline: Status) -> list[object]:
    stats, rates = _stats(pipeline), pipeline["per_second"]
    return [
        output.text(pipeline["signal"], "red" if pipeline["failing"] else ""),
        *(f"{n:,.0f}" for n in (rates["received"], rates["exported"], stats.exported, stats.pending)),
        output.size(stats.backlog_bytes),
        output.duration(stats.backlog_age_millis / 1000) if stats.backlog_age_millis else "-",
        *(f"{n:,}" for n in (stats.dead_lettered, sum(stats.dropped.values()))),
    ]


def _troubles(pipeline: Status) -> Iterator[str]:
    stats, signal = _stats(pipeline), pipeline["signal"]
    for reason, count in stats.dropped.items():
        yield f"{signal} dropped {count:,}: {reason}" + (f" ({REASONS[reason]})" if reason in REASONS else "")
    if not pipeline["has_room"]:
        yield f"{signal}: the store is full or unavailable"
    if stats.last_error:
        yield f"{signal} last error: {stats.last_error}"
