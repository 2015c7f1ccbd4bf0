"""`make bench`: runs the benchmarks behind the published rows, and rewrites their table and the chart."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks import chart, table
from benchmarks.machine import ROOT, describe
from benchmarks.table import Row, Runs

RUNS = 3
PAGE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "chart.svg"
START, END = "<!-- table: written by make bench -->", "<!-- end of table -->"

_WHOLE = "test_whole_cost.py::test_"
_VARIANTS = "events and a status", "8 threads", "off the fast path"


def _same(*labels: str) -> dict[str, str]:
    return {label: label for label in labels}


SECTIONS = {
    "The whole cost, under `install()`": {
        f"{_WHOLE}whole_span": _same("Whole span"),
        **{
            f"{_WHOLE}whole_span_variant[{name.replace(' ', '_')}]": _same(f"Whole span, {name}")
            for name in _VARIANTS
        },
        f"{_WHOLE}unsampled_span": _same("Unsampled span"),
        **{
            f"{_WHOLE}measurement[{kind}]": _same(f"Measurement, {kind}") for kind in ("counter", "histogram")
        },
        f"{_WHOLE}log_line": _same("Whole log line"),
    },
    "At a steady rate": {
        f"{_WHOLE}steady_rate[10]": _same("Whole span, 10 a second"),
        f"{_WHOLE}steady_rate[100]": _same("Whole span, 100 a second", "The processor alone, 100 a second"),
        f"{_WHOLE}steady_rate[1000]": _same("Whole span, 1,000 a second"),
    },
    "The processor alone": {
        "test_cost.py::test_replay[http-typical]": {"Replay, http, typical": "A span, HTTP"},
        "test_cost.py::test_replay[grpc-typical]": {"Replay, grpc, typical": "A span, gRPC"},
        "test_logs.py::test_log_replay[http-typical]": {"Log replay, http, typical": "A log record"},
        "test_metrics.py::test_metrics[http-typical]": {"Metrics, http, typical": "A metric data point"},
        "test_exporters.py::test_another_exporter[typical]": {
            "Another exporter's whole path, typical": "A span, another exporter"
        },
    },
    "In an application": {
        **{
            f"test_web.py::test_web[{name}]": _same(
                *(f"{name}, {figure}" for figure in ("telemetry's cost", "throughput", "p99 latency"))
            )
            for name in ("Flask", "FastAPI")
        },
        "test_libraries.py::test_llm_traces[langfuse]": {
            "LLM traces through Langfuse": "An LLM span, Langfuse under `install()`"
        },
        "test_libraries.py::test_llm_traces[phoenix]": {
            "LLM traces through Phoenix": "An LLM span, Phoenix under `install()`"
        },
        "test_cost.py::test_flush[grpc-1]": {"Flush of one span, grpc": "A flush of one span, gRPC"},
        "test_cost.py::test_short_script[http]": {
            "A short script, http, given the stock exporter": "A short script, given the stock exporter",
        },
    },
    "Rules and open spans": {
        "test_rules.py::test_daemon_with_rules": _same("Daemon, a rule of each kind"),
        "test_rules.py::test_library_with_rules[plain]": _same("Added by a rule of each kind but a pattern"),
        "test_rules.py::test_library_with_rules[pattern]": _same("Added by a rule of each kind"),
        "test_rules.py::test_open_spans_without_the_accelerator": _same(
            "Added by tracking open spans, without the accelerator"
        ),
    },
    "Under pressure": {
        "test_pressure.py::test_tight_loop[http-typical-200000]": {
            "Tight loop of 200,000, typical, http": "A burst of 200,000 spans"
        },
        "test_pressure.py::test_memory_in_an_outage[grpc]": {
            "Outage at 10x the memory budget, grpc": "Memory in an outage, gRPC"
        },
    },
    "The daemon": {
        "test_daemon.py::test_daemon_in_memory[http-typical-8_threads-gzip]": {
            "Memory, http, typical, 8 threads, gzip": "In memory, HTTP"
        },
        "test_daemon.py::test_daemon_in_memory[grpc-typical-8_threads-gzip]": {
            "Memory, grpc, typical, 8 threads, gzip": "In memory, gRPC"
        },
        "test_daemon.py::test_daemon_by_request[grpc-1-1000]": {
            "Memory, grpc requests of 1 to http, typical, 4 threads, gzip": "In memory, gRPC, 1 span each"
        },
        "test_daemon.py::test_daemon_on_durable_stores[http-typical-8_threads-gzip]": {
            "Disk, http, typical, 8 threads, gzip": "On disk, HTTP"
        },
        "test_fleet.py::test_throughput[redis]": {"Through redis": "Through Redis, no gzip"},
        "test_fleet.py::test_throughput[postgres]": {"Through postgres": "Through PostgreSQL, no gzip"},
    },
}
"""For each section and test, the rows to publish: the label that the test reports, and the page's."""


def run(report: Path) -> tuple[dict[str, Row], list[str]]:
    """Run every test once, in a new pytest. Returns the rows by label, and a description of the machine."""
    tests = [f"benchmarks/{test}" for section in SECTIONS.values() for test in section]
    options = ["-qx", "--tb=short", "--benchmark-quiet", f"--benchmark-json={report}"]
    if subprocess.run([sys.executable, "-m", "pytest", *options, *tests], cwd=ROOT).returncode:
        sys.exit("A benchmark failed, so docs/ is unchanged.")
    found = json.loads(report.read_text())
    rows = {label: Row(**row) for test in found["benchmarks"] for label, row in test["extra_info"].items()}
    return rows, describe(found["machine_info"])


def main() -> None:
    results = [run(ROOT / "build" / f"bench-{n + 1}.json") for n in range(RUNS)]
    runs, machine = [rows for rows, _ in results], results[0][1]
    by_label = {label: Runs([rows[label] for rows in runs]) for label in runs[0]}
    lines = list(machine)
    for title, tests in SECTIONS.items():
        body = [(name, *by_label[label].cells()) for rows in tests.values() for label, name in rows.items()]
        lines += ["", f"### {title}", *table.markdown([("Measure", *Runs.HEADING), *body])]
    before, rest = PAGE.read_text(encoding="utf-8").split(START)
    PAGE.write_text("\n".join([before + START, *lines, "", END + rest.split(END)[1]]), encoding="utf-8")
    CHART.write_text(chart.draw(by_label, machine[0]), encoding="utf-8")
    print(*lines, "", f"Wrote {PAGE} and {CHART}.", sep="\n")


if __name__ == "__main__":
    main()
