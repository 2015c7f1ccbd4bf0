"""Replays LLM-shaped traces through a library's own processor. It runs in that library's environment.

Run it as `llm_traces.py LIBRARY URL`. For each line of input it prints the spans sent and the CPU seconds.
"""

import json
import os
import random
import sys
import time

from tests.libraries.programs import start

TRACES, SPANS_PER_TRACE = 25, 20
SMALLEST, LARGEST = 2_000, 50_000


def message(chance, words):
    """A chat message as JSON, of words that recur as they do in prose."""
    size = chance.randint(SMALLEST, LARGEST)
    text = " ".join(chance.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=size // 4))
    return json.dumps([{"role": "user", "content": text[:size]}])


def main():
    replies, sys.stdout = sys.stdout, sys.stderr
    os.environ["UNMASKED"] = "1"
    span, flush = start(*sys.argv[1:], install="INSTALL" in os.environ)
    from opentelemetry import trace

    chance = random.Random(1)
    words = ["".join(chance.choices("etaoinshrdlucmfwypvbg", k=chance.randint(2, 9))) for _ in range(5000)]
    chain, ended = trace.get_tracer_provider()._active_span_processor, []
    on_end, chain.on_end = chain.on_end, ended.append
    for _ in range(TRACES):
        with span("agent", message(chance, words)):
            for _ in range(SPANS_PER_TRACE - 1):
                with span("call", message(chance, words)):
                    pass
    for _ in sys.stdin:
        began = time.process_time()
        for one in ended:
            on_end(one)
        flush()
        print(len(ended), time.process_time() - began, file=replies, flush=True)


if __name__ == "__main__":
    main()
