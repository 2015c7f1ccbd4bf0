"""Requests in OTLP/JSON, from short descriptions. Ids are numbers, and times are milliseconds."""

import json
import re

from tests.cli.running import run

EPOCH = 1_700_000_000_000


def nanos(millis):
    return str(round(millis * 10**6) + EPOCH * 10**6)


def trace_id(number):
    return number if isinstance(number, str) else f"{number:x}".ljust(32, "f")


def value(item):
    return {{str: "stringValue", bool: "boolValue", int: "intValue"}[type(item)]: item}


def attributes(pairs):
    return [{"key": key, "value": value(item)} for key, item in pairs.items()]


def span(name, number=1, parent=0, start=0, end=100, *, trace=1, error=None, **fields):
    ids = {
        "traceId": trace_id(trace),
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" * bool(parent),
    }
    status = {} if error is None else {"status": {"code": 2, "message": error}}
    times = {"startTimeUnixNano": nanos(start), "endTimeUnixNano": nanos(end)}
    return {"name": name} | ids | status | times | fields


def exception(kind, message, stack=""):
    about = {"exception.type": kind, "exception.message": message, "exception.stacktrace": stack}
    return {"name": "exception", "attributes": attributes(about)}


def log(body, span=0, at=1, *, trace=None, severity=9, **fields):
    trace = trace or (1 if span else None)
    ids = {"traceId": trace_id(trace) if trace else "", "spanId": f"{span:016x}" * bool(span)}
    return {"body": value(body), "severityNumber": severity, "timeUnixNano": nanos(at)} | ids | fields


def _request(kind, key, records, service):
    entry = {
        "resource": {"attributes": attributes({"service.name": service})},
        f"scope{kind}": [{key: records}],
    }
    return json.dumps({f"resource{kind}": [entry]}).encode() + b"\n"


def spans(*records, service="shop"):
    return _request("Spans", "spans", records, service)


def logs(*records, service="shop"):
    return _request("Logs", "logRecords", records, service)


def metrics(*records, service="shop"):
    return _request("Metrics", "metrics", records, service)


def drawn(folder, data, *flags, columns=100):
    """The lines that `view` draws for a file."""
    (file := folder / "input").write_bytes(data)
    result = run("view", file, *flags, env={"COLUMNS": str(columns), "TERM": "xterm", "FORCE_COLOR": None})
    assert result.code == 0, result.err
    return result.out.splitlines()


def outline(lines):
    """The lines other than headings, without services, durations and bars."""
    rest = (line for line in lines if line and not line.startswith("trace "))
    return [re.sub(r"(?<=\S) +(?:shop +|bank +)?[\d.]+ [nµm]?s(?: [ ━╍╸╺]*)?$", "", line) for line in rest]
