"""Gathers the rows of one run or several, and writes them into docs/."""

import dataclasses
import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path

from benchmarks import chart, table
from benchmarks.table import Row

ROOT = Path(__file__).parents[1]
KEPT = ROOT / "build" / "bench-rows.json"
PAGE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "chart.svg"
START, END = "<!-- table: written by make bench -->", "<!-- end of table -->"

PACKAGES = ("batchproc", "opentelemetry-sdk", "protobuf", "grpcio", "urllib3", "rotel")
SECTIONS = {
    "cost": "Spans",
    "import": "Starting up",
    "web": "A web application",
    "pressure": "Spans under pressure",
    "logs": "Logs",
    "exporters": "Another exporter",
    "metrics": "Metrics",
    "daemon": "Daemon",
    "fleet": "Shared stores",
    "commands": "Commands",
    "soak": "Long runs",
}
"""By the name of a test file. Any other file follows, under its own name."""


def versions() -> dict[str, str]:
    installed = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    pinned = re.findall(r"^(ddtrace|otlp-proto)==(.+)", (ROOT / "benchmarks" / "peers.txt").read_text(), re.M)
    modules = (ROOT / "tests" / "collector" / "go.mod").read_text()
    return installed | dict(pinned) | {"Collector": re.findall(r"collector/otelcol v(\S+)", modules)[0]}


def setting(cpu: str) -> list[str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return [
        f"{cpu}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()} {platform.machine()}, "
        f"{platform.python_implementation()} {platform.python_version()}.",
        ", ".join(f"{name} {number}" for name, number in versions().items()) + ".",
    ]


def publish(fresh: dict[str, list[Row]], setting: list[str]) -> str:
    """*fresh* has every test. One without rows keeps those of an earlier run in the same *setting*."""
    kept = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    earlier = kept["rows"] if kept.get("setting") == setting else {}
    tests = {test: rows or [Row(**row) for row in earlier.get(test, ())] for test, rows in fresh.items()}
    KEPT.write_text(json.dumps({"setting": setting, "rows": earlier | tests}, default=dataclasses.asdict))

    sections: dict[str, list[Row]] = {title: [] for title in SECTIONS.values()}
    for test, rows in tests.items():
        name = re.findall(r"test_(\w+)\.py", test)[0]
        sections.setdefault(SECTIONS.get(name, name.replace("_", " ").capitalize()), []).extend(rows)
    sections = {title: rows for title, rows in sections.items() if rows}
    everything = [row for rows in sections.values() for row in rows]
    absent = sum(not rows for rows in tests.values())
    summary = table.tally(everything) + (f" Not run: {absent} of {len(tests)} benchmarks." if absent else "")

    before, rest = PAGE.read_text(encoding="utf-8").split(START)
    lines = [
        before + START,
        *setting,
        "",
        summary,
        *table.markdown(sections),
        "",
        END + rest.split(END)[1],
    ]
    PAGE.write_text("\n".join(lines), encoding="utf-8")
    if drawing := chart.draw(everything, setting[0]):
        CHART.write_text(drawing, encoding="utf-8")
    return f"Wrote {PAGE.relative_to(ROOT)}. {summary}"
