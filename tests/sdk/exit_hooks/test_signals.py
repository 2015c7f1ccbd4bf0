"""Logs and metrics end as spans do, and one drain serves all three."""

import pytest

from tests.sdk.exit_hooks.cases import KILLED, assert_arrived, each_setup
from tests.support import logs

pytestmark = logs.needs_logs

ALL_THREE = f"""
    import batchproc, multiprocessing
    from {logs.sdk.__name__} import LoggerProvider
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    app = Traced(provider=TracerProvider(shutdown_on_exit=False))
    loggers = LoggerProvider(shutdown_on_exit=False)
    loggers.add_log_record_processor(batchproc.BatchLogRecordProcessor(schedule_delay_millis=3_600_000))
    reader = PeriodicExportingMetricReader(batchproc.MetricExporter(), float("inf"))
    meter = MeterProvider([reader], shutdown_on_exit=False).get_meter("child")

    def work():
        app.end(5)
        for number in range(5):
            loggers.get_logger("child").emit(body=f"log-{{number}}")
            meter.create_counter(f"metric-{{number}}").add(1)
"""
IN_A_CHILD = "(child := multiprocessing.get_context('fork').Process(target=work)).start(); child.join()"


@each_setup
@pytest.mark.parametrize(
    ("ending", "status"),
    [("work()", 0), ("work(); terminate(); idle()", KILLED), (IN_A_CHILD, 0)],
    ids=["exit", "sigterm", "multiprocessing"],
)
def test_every_signal_is_drained(run, backend, ending, status):
    assert run(ALL_THREE, ending).finish()[::2] == (status, "")
    assert_arrived(backend, 5, ("span", "log", "metric"))
