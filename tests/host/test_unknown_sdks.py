"""Against altered copies of the installed SDK: a difference may cost speed, but never data or the spool."""

import itertools
import signal

import pytest

from tests.host.comparing import compare, run
from tests.support import logs
from tests.support.altered import INSTALLED, LOGS_PACKAGE
from tests.support.backend import Reply

ENCODERS = "exporter/otlp/proto/common/_internal"

BUMPED = [("sdk/version/__init__.py", r'__version__ = ".*"', '__version__ = "2.0rc1"')]
ADDED_FIELDS = [
    ("sdk/trace/__init__.py", r"( +)self._kind = kind\n", r"\g<0>\1self._colour = 'red'\n"),
    (
        f"sdk/{LOGS_PACKAGE}/_internal/*.py",
        r"\n    limits: .*LogRecordLimits.*=.*\n",
        r"\g<0>    x: int = 0\n",
    ),
    ("sdk/metrics/_internal/point.py", r"    data: DataT\n", r"\g<0>    colour: str = 'red'\n"),
]
OTHER_ENCODING = [(f"{ENCODERS}/__init__.py", r"int_value=value\b", "int_value=value + 1")]
RENAMED_CONTENTS = [("attributes/__init__.py", r"\._dict\b", "._contents")]

THREE_SIGNALS = f"""
import batchproc
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

provider, tracer = traced(spans := batch_processor(http_exporter()))
metrics = batchproc.MetricExporter(batchproc.Destination(URL))
meters = MeterProvider([reader := PeriodicExportingMetricReader(metrics)])
fronts = [spans, metrics, batch_processor(http_exporter())]
tracer.start_span("span", attributes={{"n": 1}}).end()
meters.get_meter("host").create_counter("metric").add(1, {{"n": 1}})
reader.collect()
if {logs.SUPPORTED}:
    from {logs.sdk.__name__} import LoggerProvider
    fronts.append(batchproc.BatchLogRecordProcessor(batchproc.Destination(URL)))
    (loggers := LoggerProvider()).add_log_record_processor(fronts[-1])
    loggers.get_logger("host").emit(body="log", attributes={{"n": 1}})
print(*{{(one.force_flush(), one.stats().path, bool(one.stats().spool)) for one in fronts}})
"""
SIGNALS = 2 + logs.SUPPORTED


def test_a_new_version_number_changes_nothing(altered):
    ours = run(THREE_SIGNALS, env=altered(BUMPED))
    assert (ours.out, ours.err) == ("(True, 'native', True)\n", "")
    assert len({"span", "log", "metric"}.intersection(ours.names)) == SIGNALS  # 1.41 adds its own metrics


@pytest.mark.parametrize(
    ("edits", "n"),
    [(ADDED_FIELDS, 1), (OTHER_ENCODING, 2), (RENAMED_CONTENTS, 1)],
    ids=["added-field", "other-encoding", "renamed-field"],
)
def test_an_sdk_that_differs_is_encoded_by_stock_and_keeps_the_spool_and_retries(altered, edits, n):
    replies = itertools.chain([Reply.unavailable()], itertools.repeat(None))
    ours = run(THREE_SIGNALS, env=altered(BUMPED + edits), reply=lambda _: next(replies))
    assert ours.out == "(True, 'stock-encoder', True)\n", ours.err
    assert ours.err.count("the slower stock encoder") == SIGNALS
    backend = ours.backend
    records = [*backend.spans, *backend.logs, *backend.metrics[0].sum.data_points]
    assert [record.attributes[0].value.int_value for record in records] == [n] * SIGNALS


@pytest.mark.parametrize("field", ["_context", "_span_processors?"])
def test_a_kill_loses_nothing_when_a_private_field_is_renamed(altered, backend, field):
    env = altered([("sdk/trace/__init__.py", rf"\.({field})\b", r".\1_renamed")])
    env["OTEL_SERVICE_NAME"] = "shop"
    start = (
        f"URL = {backend.url!r}\nprovider, tracer = traced(processor := batch_processor(http_exporter()))\n"
    )
    killed = run(start + "tracer.start_span('before').end()\nos.kill(os.getpid(), 9)", env=env)
    assert killed.code == -signal.SIGKILL, killed.err
    program = """
import time
tracer.start_span("after").end()
while processor.stats().exported < 2:
    processor.force_flush()
    time.sleep(0.01)
"""
    run(start + program, env=env)
    assert sorted(backend.names) == ["after", "before"]


def test_a_record_that_the_stock_encoder_refuses_is_still_repaired(altered):
    program = """
    provider, tracer = traced(batch_processor(http_exporter(), max_memory_bytes="1MiB"))
    tracer.start_span("lone \\ud800").end()
    tracer.start_span("huge", attributes={"text": "x" * 2_000_000}).end()
    """
    ours = run(program, env=altered(ADDED_FIELDS))
    assert ours.names == ["lone \ufffd"]
    assert "max_memory_bytes" in ours.err


def test_a_patched_helper_of_the_stock_encoder_is_honoured():
    program = """
    from opentelemetry.exporter.otlp.proto.common._internal import trace_encoder
    def masking(span, encode=trace_encoder._encode_span):
        message = encode(span)
        message.name = message.name.replace("secret", "masked")
        return message
    trace_encoder._encode_span = masking
    provider, tracer = traced(batch_processor(http_exporter()))
    tracer.start_span("secret").end()
    """
    assert compare(program, withheld=["secret"]).names == ["masked"]


HTTP_EXPORTER = "exporter/otlp/proto/http/trace_exporter/__init__.py"
NEW_ATTRIBUTE = (HTTP_EXPORTER, r"( +)self._shutdown = False\n", r"\g<0>\1self._skipped = 'secret'\n")
USE_OF_IT = (
    HTTP_EXPORTER,
    r"encode_spans\((\w+)\)",
    r"encode_spans([x for x in \1 if x.name != self._skipped])",
)
UPDATE_OF_IT = (HTTP_EXPORTER, r"( +)serialized_data = encode_spans", r"\1self._skipped += '.'\n\g<0>")
TWO_SPANS = """
provider, tracer = traced(processor := batch_processor(http_exporter()))
tracer.start_span("secret").end()
tracer.start_span("plain").end()
if OURS:
    print(processor.stats().path, bool(processor.stats().spool), file=sys.stderr)
"""


def test_an_exporter_s_new_attribute_that_changes_nothing_keeps_the_native_path(altered):
    update = [UPDATE_OF_IT] if "serialized_data = encode" in (INSTALLED / HTTP_EXPORTER).read_text() else []
    ours = run(TWO_SPANS, env=altered([NEW_ATTRIBUTE, *update]))
    assert (ours.err, ours.names) == ("native True\n", ["secret", "plain"])


def test_an_exporter_s_new_setting_is_honoured_with_a_warning(altered):
    ours = compare(TWO_SPANS, env=altered([NEW_ATTRIBUTE, USE_OF_IT]), withheld=["secret"])
    assert ours.err.count("`_skipped`") == 1
