"""Instrumented applications: six spans and a small JSON answer a request, and no I/O of their own.

TELEMETRY is "none", "stock" or "ours". The last two differ only in the call of `install`.
"""

import os
import time

from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import batchproc

TELEMETRY = os.environ["TELEMETRY"]
TABLES = () if TELEMETRY == "none" else ("orders", "customers", "items", "prices", "stock")

tracer = trace.get_tracer("shop")
providers = []
if TELEMETRY == "ours":
    batchproc.install()
if TELEMETRY != "none":
    exporter = OTLPMetricExporter(f"{os.environ['METRICS_URL']}/v1/metrics")
    providers = [TracerProvider(), MeterProvider([PeriodicExportingMetricReader(exporter)])]
    providers[0].add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(providers[0])
    metrics.set_meter_provider(providers[1])


def order(number: int):
    for table in TABLES:
        query = {"db.system.name": "postgresql", "db.query.text": f"SELECT * FROM {table} WHERE id = $1"}
        with tracer.start_as_current_span(f"SELECT {table}", kind=trace.SpanKind.CLIENT, attributes=query):
            pass
    return {"order": number, "items": [{"id": item, "price": item * 1.5} for item in range(10)]}


def flush():
    assert all(provider.force_flush() for provider in providers)
    return {"cpu": time.process_time()}


def flask():
    from flask import Flask
    from opentelemetry.instrumentation.flask import FlaskInstrumentor

    app = Flask(__name__)
    app.get("/orders/<int:number>")(order)
    app.get("/flush")(flush)
    if providers:
        FlaskInstrumentor().instrument_app(app, excluded_urls="flush")
    return app


def fastapi():
    from fastapi import FastAPI
    from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor

    async def order_in_the_loop(number: int):
        return order(number)

    app = FastAPI()
    app.get("/orders/{number}")(order_in_the_loop)
    app.get("/flush")(flush)
    if providers:
        FastAPIInstrumentor().instrument_app(app, excluded_urls="flush")
    return app
