"""Uses one tracing library as its own manual says, with or without `batchproc.install()`.

Run it as `programs.py LIBRARY URL`, in that library's environment. Each line of input is a command.
Every library sends only to the URL, and has its own telemetry and resource detectors off.
"""

import os
import sys

SECRET = "4111-1111-1111-1111"
MASK = "[masked]"


def through_the_global_provider():
    from opentelemetry import trace

    start = trace.get_tracer("test").start_as_current_span
    return lambda name, text: start(name, attributes={"text": text}), trace.get_tracer_provider().force_flush


def langfuse(url):
    from langfuse import Langfuse
    from langfuse.types import MaskOtelSpansResult, OtelSpanPatch

    def patch(span):
        secret = [key for key, value in span.attributes.items() if SECRET in str(value)]
        return OtelSpanPatch(set_attributes=dict.fromkeys(secret, MASK))

    def mask(*, params):
        return MaskOtelSpansResult(span_patches={key: patch(span) for key, span in params.spans.items()})

    masking = {} if os.environ.get("UNMASKED") else {"mask_otel_spans": mask}
    client = Langfuse(public_key="pk-test", secret_key="sk-test", base_url=url, **masking)
    return lambda name, text: client.start_as_current_observation(name=name, input=text), client.flush


def phoenix(url):
    from openinference.instrumentation import TraceConfig
    from phoenix.otel import register

    config = TraceConfig(hide_outputs=True)
    provider = register(endpoint=f"{url}/v1/traces", batch=True, verbose=False, config=config)
    tracer = provider.get_tracer("test")

    def span(name, text):
        key = "output.value" if SECRET in text else "input.value"
        return tracer.start_as_current_span(name, attributes={key: text})

    return span, provider.force_flush


def traceloop(url):
    from traceloop.sdk import Traceloop

    def mask(span):
        if SECRET in span.attributes["text"]:
            span._attributes = {**span.attributes, "text": MASK}

    os.environ.update(TRACELOOP_TELEMETRY="false", TRACELOOP_METRICS_ENABLED="false")
    Traceloop.init("test", url, api_key="key", instruments=set(), span_postprocess_callback=mask)
    return through_the_global_provider()


def mlflow(url):
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_TRACKING_URI=url,
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{url}/v1/traces",
        OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf",
    )
    import mlflow
    from mlflow.tracing.provider import provider

    def mask(span):
        if SECRET in str(span.attributes.get("text")):
            span.set_attribute("text", MASK)

    mlflow.tracing.configure(span_processors=[mask])

    def flush():
        provider.get().force_flush()

    return lambda name, text: mlflow.start_span(name, attributes={"text": text}), flush


def sentry(url):
    import sentry_sdk
    from sentry_sdk.integrations.otlp import OTLPIntegration

    dsn = url.replace("://", "://key@") + "/1"
    sentry_sdk.init(
        dsn, integrations=[OTLPIntegration()], default_integrations=False, auto_session_tracking=False
    )
    return through_the_global_provider()


def logfire(url):
    import logfire

    logfire.configure(
        token="test",
        send_to_logfire=True,
        console=False,
        metrics=False,
        inspect_arguments=False,
        scrubbing=logfire.ScrubbingOptions(extra_patterns=["my card"]),
        advanced=logfire.AdvancedOptions(base_url=url),
    )
    return lambda name, text: logfire.span(name, text=text), logfire.force_flush


def start(library, url, install):
    """Gives a function that opens a span with a name and a text, and the library's flush."""
    if install:
        import batchproc

        batchproc.install()
    return globals()[library](url)


def main():
    replies, sys.stdout = sys.stdout, sys.stderr  # some libraries print
    span, flush = start(*sys.argv[1:], install="INSTALL" in os.environ)
    for line in sys.stdin:
        match line.split():
            case ["trace"]:
                with span("root", "question"), span("child", f"my card is {SECRET}"):
                    pass
            case ["burst", prefix, count]:
                for number in range(int(count)):
                    with span(f"{prefix}-{number}", "text"):
                        pass
            case ["hang"]:
                with span("root", "question"), span("child", f"my card is {SECRET}"):
                    print("hang", file=replies, flush=True)
                    sys.stdin.readline()
            case ["flush"]:
                flush()
            case ["paths"]:
                line = " ".join(one.path for one in sys.modules["batchproc"].stats() if one.received)
        print(line.strip(), file=replies, flush=True)


if __name__ == "__main__":
    main()
