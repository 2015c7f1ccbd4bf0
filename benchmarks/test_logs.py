"""What each log processor costs the application."""

import logging
from dataclasses import replace
from time import process_time

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

import batchproc
from benchmarks.apps import CountingExporter, attributes_of
from benchmarks.cases import Case
from benchmarks.scenarios import bursts
from benchmarks.shapes import SHAPES, WITHOUT_EVENTS
from benchmarks.sink import Sink, serve
from benchmarks.trial import Sample, Trial
from tests.support import logs


class _Bystander(logs.sdk.LogRecordProcessor):
    def __init__(self, on_emit=lambda record: None):
        self.on_emit = on_emit

    def on_emit(self, log_record): ...
    def shutdown(self, **_): ...
    def force_flush(self, *_): ...


def _processor(contender, exporter, **options):
    logging.disable(logging.CRITICAL)  # loss is counted at the sink
    if contender.spool is None:
        return logs.stock.BatchLogRecordProcessor(exporter, **options)
    return batchproc.BatchLogRecordProcessor(exporter, spool=contender.spool, **options)


def _provider(*processors):
    provider = logs.sdk.LoggerProvider(Resource.create({"service.name": "benchmark"}))
    for processor in processors:
        provider.add_log_record_processor(processor)
    return provider


def _as_the_bridge_does(n):
    return {
        "code.file.path": "/srv/shop/orders/views.py",
        "code.function.name": "place_order",
        "code.line.number": 214,
        "order.id": n,
    }


def _emit(provider, count, shape="typical"):
    """Lines inside a span. A typical one has the attributes that the `logging` bridge gives."""
    loggers = [provider.get_logger(f"shop.module{n}") for n in range(SHAPES[shape].scopes)]
    usual = SHAPES[shape].start is SHAPES["typical"].start
    each = map(_as_the_bridge_does, range(count)) if usual else attributes_of(shape, count)
    with TracerProvider().get_tracer("shop").start_as_current_span("request"):
        for n, attributes in enumerate(each):
            loggers[n % len(loggers)].emit(
                timestamp=1_800_000_000_000_000_000 + n,
                severity_number=logs.api.SeverityNumber.INFO,
                severity_text="INFO",
                body=f"order {n} was placed by customer {n * 7919 % 10_007} and is waiting for payment",
                attributes=attributes,
            )


def replay(sink, contender, case, followed=False):
    """Ready-made records from the provider's chain to the backend's answer, with a flush after each burst."""
    exporter = contender.exporter(sink, "logs") if sink.url else CountingExporter(sink)
    provider = _provider(_processor(contender, exporter), *[_Bystander()] * followed)
    records, burst = [], SHAPES[case.shape].burst
    _emit(_provider(_Bystander(records.append)), burst, case.shape)
    _emit(provider, burst // 4, case.shape)
    provider.force_flush()
    yield from bursts(
        provider._multi_log_record_processor.on_emit, records, provider.force_flush, case.threads
    )


def tight_loop(sink, contender, count):
    provider = _provider(_processor(contender, contender.exporter(sink, "logs")))
    yield
    cpu = process_time()
    _emit(provider, count)
    provider.shutdown()
    yield Sample(count, process_time() - cpu)


def costs_of(bench, sink, contenders, case, *args):
    trials = [Trial(replay, sink, replace(each, gzip=case.gzip), case, *args) for each in contenders]
    return [samples.median("cost") for samples in bench.interleave(trials, 5)]


@pytest.mark.vary(shape=WITHOUT_EVENTS, short=[Case()])
def test_log_replay(bench, case, ours, stock):
    with serve(case.protocol, tls=case.tls) as sink:
        costs = costs_of(bench, sink, (ours, stock), case)
    target = {"times": 15, "floor": 5} if case == Case() else {"times": case.replay_target}
    bench.report(f"Log replay, {case}", "µs/record", *costs, **target)


def test_log_replay_with_a_later_processor(bench, ours, stock):
    with serve("http") as sink:
        costs = costs_of(bench, sink, (ours, stock), Case(), True)
    bench.report(f"Log replay, {Case()}, a later processor", "µs/record", *costs, times=15)


def test_logs_for_another_exporter(bench, ours, stock):
    costs = costs_of(bench, Sink(), (ours, stock), Case())
    bench.report("Logs for another exporter", "µs/record", *costs, times=1)


def test_log_tight_loop(bench, protocol, ours, stock):
    with serve(protocol) as sink:
        results = bench.afresh(
            lambda: [Trial(tight_loop, sink, each, 100_000, lossy=True) for each in (ours, stock)]
        )
    lost = (samples.median("lost") for samples in results)
    bench.report(f"Lost of 100,000 logs in a tight loop, {protocol}", "records", *lost, limit=0)
