"""What the child processes import. Only a drain delivers their spans, since the timer never fires."""

import os
import signal
import time

from opentelemetry.sdk.trace import TracerProvider

from batchproc import BatchSpanProcessor


class Traced:
    def __init__(self, exporter=None, *, provider=None, **options):
        self.provider = provider or TracerProvider()
        self.processor = BatchSpanProcessor(exporter, schedule_delay_millis=3_600_000, **options)
        self.provider.add_span_processor(self.processor)
        self.tracer = self.provider.get_tracer("child")

    def end(self, count=1, prefix="span"):
        for number in range(count):
            self.tracer.start_span(f"{prefix}-{number}").end()


class Stuck:
    """An exporter that never returns."""

    def export(self, spans):
        time.sleep(3600)

    def shutdown(self):
        time.sleep(3600)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def idle():
    print("ready")
    while True:
        time.sleep(3600)


def our_threads():
    names = []
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/comm") as file:
                names.append(file.read().strip())
        except OSError:
            pass
    return [name for name in names if name.startswith("batchproc")]
