"""`make demo`: the stock processor and batchproc side by side, then a process that is killed."""

import tempfile

from benchmarks import scenarios, whole
from benchmarks.apps import Contender
from benchmarks.sink import Sink, serve
from benchmarks.table import align
from benchmarks.trial import Trial
from tests.support.backend import Backend

BURST = 30_000
UNSENT = 300


def show(stock: tuple[str, ...], ours: tuple[str, ...], labels: tuple[str, ...]) -> None:
    for line in align([("", "stock", "batchproc"), *zip(labels, stock, ours, strict=True)]):
        print(f"   {line}")
    print()


def burst(sink: Sink, contender: Contender) -> tuple[str, ...]:
    with Trial(scenarios.tight_loop, sink, contender, "typical", BURST, lossy=True) as trial:
        sample = trial.round()
    return f"{sample.delivered:,}", f"{sample.lost:,}", f"{sample.cpu:.2f} s", f"{sample.cost:.0f} µs"


def cost(sink: Sink, contender: Contender) -> float:
    with Trial(whole.spans, sink, contender) as trial:
        return sorted(trial.round().cost for _ in range(3))[1]


def crash(sink: Sink, contender: Contender) -> None:
    before = sink.count
    with Trial(scenarios.leave_unsent, sink, contender, UNSENT):
        print(f"   A process ends {UNSENT} spans, and is killed before it sends them.")
    print(f"   The receiver has {sink.count - before}.")
    print("   The next process starts, and ends 1 span of its own.")
    with Trial(scenarios.recover, sink, contender, UNSENT - (sink.count - before)) as trial:
        trial.round()
    print(f"   The receiver has {sink.count - before}: the dead process's spans were waiting in the spool.\n")


def interrupted(contender: Contender) -> None:
    with Backend() as backend:
        sink = Sink("http")
        sink.url = backend.url
        with Trial(scenarios.die_in_a_request, sink, contender):
            print("   A process is killed while it serves a request. The next one sends this trace:\n")
        with Trial(scenarios.leave_unsent, sink, contender, 1):
            backend.wait_for(3)
    depths = {b"": -1}
    for span in sorted(backend.spans, key=lambda span: span.start_time_unix_nano)[:3]:
        depths[span.span_id] = depth = depths[span.parent_span_id] + 1
        print(f"   {'  ' * depth + span.name:16} {span.status.message or 'ended'}")
    print()


def main() -> None:
    with serve("http") as sink, tempfile.TemporaryDirectory() as folder:
        stock, ours = Contender(), Contender(spool=f"{folder}/burst", installs=True)
        print(f"\nAn OTLP receiver is listening at {sink.url}. The programs differ only by install().\n")

        print(f"1. A burst: {BURST:,} HTTP server spans, as fast as they can be made\n")
        labels = ("Delivered", "Lost", "CPU, with making the spans", "  per delivered span")
        show(burst(sink, stock), burst(sink, ours), labels)

        print("2. The whole cost of a span, from its start to the receiver, at a pace that neither drops\n")
        theirs, mine = cost(sink, stock), cost(sink, Contender(spool=f"{folder}/cost", installs=True))
        show((f"{theirs:.1f} µs", ""), (f"{mine:.1f} µs", f"{theirs / mine:.0f}x less"), ("CPU per span", ""))

        print("3. kill -9, with batchproc\n")
        crash(sink, Contender(spool=f"{folder}/crash"))

        print("4. kill -9 in the middle of a request, with batchproc\n")
        interrupted(Contender(spool=f"{folder}/request", installs=True))


if __name__ == "__main__":
    main()
