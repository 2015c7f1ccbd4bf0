"""`python -m benchmarks.view_picture` rewrites docs/view.svg with what `batchproc serve` draws."""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from html import escape
from pathlib import Path

from opentelemetry.instrumentation.logging.handler import LoggingHandler
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

import batchproc
from tests.support.logs import sdk as logs_sdk
from tests.view.terminals import Terminal

ROOT = Path(__file__).parent.parent
COLUMNS = 100
CELL, LINE, MARGIN = 8.4, 19, 16  # in pixels
TEXT, BACKGROUND = "#d7dae0", "#1b1e24"
COLORS = {"1": "#ffffff", "2": "#8b929e", "31": "#ff7b72", "32": "#7ee787", "33": "#e3b341"}
COLORS |= {"34": "#79b8ff", "35": "#d2a8ff", "36": "#56d4dd"}

# Line-drawing characters become shapes, as in most terminals, so that they join in any font.
# Each stroke is (left, top, right, bottom, thickness), in parts of a cell.
_ACROSS, _DOWN, _TO_RIGHT = (0, 0.5, 1, 0.5), (0.5, 0, 0.5, 1, 1), (0.5, 0.5, 1, 0.5)
STROKES = {
    "─": [(*_ACROSS, 1)],
    "│": [_DOWN],
    "├": [_DOWN, (*_TO_RIGHT, 1)],
    "└": [(0.5, 0, 0.5, 0.5, 1), (*_TO_RIGHT, 1)],
    "━": [(*_ACROSS, 5)],
    "╸": [(0, 0.5, 0.5, 0.5, 5)],
    "╺": [(*_TO_RIGHT, 5)],
    "╍": [(0.15, 0.5, 0.85, 0.5, 5)],
}


class Service:
    def __init__(self, name: str, url: str) -> None:
        self.resource, self.destination = Resource({"service.name": name}), batchproc.Destination(url)
        self.traces, logs = TracerProvider(resource=self.resource), logs_sdk.LoggerProvider(self.resource)
        self.traces.add_span_processor(batchproc.BatchSpanProcessor(self.destination))
        logs.add_log_record_processor(batchproc.BatchLogRecordProcessor(self.destination))
        self.log = logging.Logger(name, logging.INFO)
        self.log.addHandler(LoggingHandler(logger_provider=logs))

    @contextlib.contextmanager
    def span(self, name: str, millis: float) -> Iterator[None]:
        with self.traces.get_tracer("shop").start_as_current_span(name):
            time.sleep(millis / 1000)
            yield

    def work(self, name: str, millis: float) -> None:
        with self.span(name, millis):
            pass


def charge_card() -> None:
    raise TimeoutError("the card network did not answer")


def checkout(url: str) -> None:
    shop, stock, payments = (Service(name, url) for name in ("shop", "stock", "payments"))
    with shop.span("POST /checkout", 4):
        shop.work("load cart", 14)
        with shop.span("reserve items", 3), stock.span("POST /reservations", 3):
            stock.work("SELECT stock", 18)
            stock.log.warning("only 2 left of item 1042")
            stock.work("UPDATE stock", 25)
        with contextlib.suppress(TimeoutError), payments.span("charge card", 80):
            charge_card()
        shop.log.info("trying the payment again")
        payments.work("charge card", 45)
        shop.work("send receipt", 12)


def report(url: str) -> None:
    worker = Service("worker", url)
    with worker.span("monthly report", 5):
        worker.work("SELECT orders", 60)
        with worker.span("render PDF", 90):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(30)


def measure(url: str) -> None:
    reader = PeriodicExportingMetricReader(batchproc.MetricExporter(batchproc.Destination(url)))
    meter = MeterProvider([reader], Resource({"service.name": "shop"})).get_meter("shop")
    for route, seconds in (("/checkout", 0.21), ("/cart", 0.018), ("/cart", 0.024)):
        meter.create_histogram("http.server.request.duration", "s").record(seconds, {"http.route": route})
    meter.create_counter("orders.placed").add(1)


def capture() -> str:
    """Without the path of this clone, which the stack trace has."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Terminal(COLUMNS) as terminal,
        terminal.serve(folder) as daemon,
    ):
        for program, last in (("checkout", "receipt"), ("report", "PDF"), ("measure", "orders.placed")):
            command = [sys.executable, "-m", "benchmarks.view_picture", program, daemon.url("http")]
            subprocess.run(command, cwd=ROOT, env={"BATCHPROC_SPOOL": f"{folder}/spool"})
            terminal.wait_for(last)
        daemon.stop()
    return terminal.shown.replace(f"{ROOT}/benchmarks/", "")


def shapes(row: int, line: str) -> Iterator[str]:
    column, top = 0, MARGIN + row * LINE
    for style, styled, plain in re.findall(r"\x1b\[(\d+)m(.*?)\x1b\[0m|([^\x1b]+)", line):
        text, color, paths = styled or plain, COLORS.get(style, TEXT), dict[float, str]()
        for at, character in enumerate(text, column):
            for left, upper, right, lower, thickness in STROKES.get(character, ()):
                start = f"M{MARGIN + (at + left) * CELL:.1f} {top + upper * LINE:g}"
                step = f"l{(right - left) * CELL:.1f} {(lower - upper) * LINE:g}"
                paths[thickness] = paths.get(thickness, "") + start + step
        for thickness, path in paths.items():
            yield f'<path d="{path}" stroke="{color}" stroke-width="{thickness}"/>'
        for words in re.finditer(r"[^\s─-╿]+(?: [^\s─-╿]+)*", text):
            place = f'x="{MARGIN + (column + words.start()) * CELL:.1f}" y="{top + 14}"'
            look = f'textLength="{len(words[0]) * CELL:.1f}" fill="{color}"' + ' font-weight="bold"' * (
                style == "1"
            )
            yield f"<text {place} {look}>{escape(words[0])}</text>"
        column += len(text)


def picture(shown: str) -> str:
    lines = ["\x1b[2m$\x1b[0m batchproc serve", *shown.splitlines()]
    width, height = round(COLUMNS * CELL + 2 * MARGIN), len(lines) * LINE + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14">',
        "<title>Two traces and some metrics, drawn by batchproc serve</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>',
        *("".join(shapes(row, line)) for row, line in enumerate(lines)),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    if sys.argv[1:]:
        {"checkout": checkout, "report": report, "measure": measure}[sys.argv[1]](sys.argv[2])
    else:
        (ROOT / "docs" / "view.svg").write_text(picture(capture()), encoding="utf-8")
