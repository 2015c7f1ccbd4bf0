"""The application in the soak. It traces and logs steadily, and flushes, forks and loses children.

Its arguments are the backend's URL and protocol, and records a second. After a line on stdin it drains,
and prints for each signal what it made and the ledgers of all its processes.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import select
import signal
import sys
import threading
import time

from batchproc import Destination
from tests.support.app import App, assert_balanced, eventually
from tests.support.logs import LogApp

PADDING = 800
CHILD_RECORDS = 100


class Producer:
    def __init__(self, destination):
        # The timer is long, so that a child which is killed has sent nothing.
        self.traces = App(destination, schedule_delay_millis=10_000)
        self.logs = LogApp(destination, schedule_delay_millis=10_000)
        self.apps = {"traces": self.traces, "logs": self.logs}
        self.steady = self.children = 0
        self.ledgers = {label: [] for label in self.apps}
        self.orphans = dict.fromkeys(self.apps, 0)
        self.stopping = threading.Event()

    def make(self, source, number):
        name, error = f"{source}-{number}", number % 50 == 0
        self.traces.end(name, size=PADDING, error=error)
        severity = "ERROR" if error else "DEBUG" if number % 3 else "INFO"
        self.logs.emit(name, severity, attributes={"pad": "x" * PADDING})

    def produce(self, rate):
        started = time.monotonic()
        while not self.stopping.wait(0.05):
            while self.steady < (time.monotonic() - started) * rate:
                self.make("parent", self.steady)
                self.steady += 1

    def flush(self):
        for app in self.apps.values():
            app.flush(1000)
            assert_balanced(app.stats())

    def has_recovered_all(self):
        return all(app.stats().recovered == self.orphans[label] for label, app in self.apps.items())

    def stop(self):
        for app in self.apps.values():
            app.shutdown()
        return {label: dataclasses.asdict(app.stats()) for label, app in self.apps.items()}

    def fork(self, *, crash):
        if not self.has_recovered_all():  # or the child might, and take its count of them to the grave
            return
        if crash and any(app.stats().backlog_bytes > 1 << 20 for app in self.apps.values()):
            return  # a full spool has no room for a newcomer's ring
        self.children += 1
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                for number in range(CHILD_RECORDS):
                    self.make(f"child{self.children}", number)
                if crash:
                    os.kill(os.getpid(), signal.SIGKILL)
                os.write(writing, json.dumps(self.stop()).encode())
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading) as pipe:
            report = pipe.read()
        os.waitpid(pid, 0)
        for label in self.apps:
            # What a killed child made, it has in effect handed over.
            ledger = (
                {"received": CHILD_RECORDS, "handed_over": CHILD_RECORDS}
                if crash
                else json.loads(report)[label]
            )
            self.ledgers[label].append(ledger)
            self.orphans[label] += ledger["handed_over"] - ledger.get("recovered", 0)


def main(url, protocol, rate):
    producer = Producer(Destination(url, protocol=protocol))
    steady = threading.Thread(target=producer.produce, args=(int(rate),), daemon=True)
    steady.start()
    print("ready")
    turns = (producer.flush, lambda: producer.fork(crash=False), lambda: producer.fork(crash=True))
    for turn in itertools.cycle(turns):
        if select.select([sys.stdin], [], [], 2.3)[0]:
            break
        turn()
    with contextlib.suppress(AssertionError):  # the ledgers will show it
        eventually(producer.has_recovered_all)
    producer.stopping.set()
    steady.join()
    for label, ledger in producer.stop().items():
        producer.ledgers[label].append(ledger)
    made = producer.steady + producer.children * CHILD_RECORDS
    print(json.dumps({label: [made, ledgers] for label, ledgers in producer.ledgers.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
