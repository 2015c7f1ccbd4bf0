"""What `install` saves a program whose tracing library builds its own processor."""

import contextlib
import os
import subprocess

import pytest

from benchmarks.machine import ROOT
from benchmarks.sink import serve
from benchmarks.trial import Sample


class Program(contextlib.AbstractContextManager):
    def __init__(self, library, sink, folder, **variables):
        self._sink = sink
        python = ROOT / "build" / "libraries" / library / "bin" / "python"
        self._command = [python, "-m", "benchmarks.llm_traces", library, sink.url]
        self._variables = {"BATCHPROC_SPOOL": str(folder / "spool"), "HOME": str(folder), **variables}

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(self._command, cwd=ROOT, env=os.environ | self._variables, **pipes)
        self.round()  # the first loads what sending needs
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def round(self):
        before = self._sink.count
        print(file=self._process.stdin, flush=True)
        sent, cpu = self._process.stdout.readline().split()
        assert self._sink.count - before == int(sent) > 0
        return Sample(int(sent), float(cpu), delivered=int(sent))


@pytest.mark.parametrize("library", ["langfuse", "phoenix"])
def test_llm_traces(bench, library, tmp_path):
    with serve("http") as sink:
        programs = [Program(library, sink, tmp_path, INSTALL="1"), Program(library, sink, tmp_path)]
        ours, stock = (samples.median("cost") for samples in bench.interleave(programs, rounds=7))
    bench.report(f"LLM traces through {library.title()}", "µs/span", ours, stock, times=3)
