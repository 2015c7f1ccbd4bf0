"""What the options of `batchproc view` accept, and what they add."""

import os

import pytest
from rich.cells import cell_len

from tests.cli.running import finish, run, start
from tests.view.samples import attributes, drawn, log, logs, outline, span, spans

ID = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.mark.parametrize("typed", [" 4BF92F\n", "4bf9 2f35", "4bf92f35-77b3-4da6-a3ce-929d0e0e4736"])
def test_a_trace_id_may_be_typed_in_groups(tmp_path, typed):
    data = spans(span("wanted", trace=ID), span("other"))
    assert outline(drawn(tmp_path, data, "--trace", typed)) == ["wanted"]


def test_with_standard_input_closed_it_asks_for_a_source():
    result = finish(start("view", preexec_fn=lambda: os.close(0)), None)
    assert result.code == 2 and "name the files" in result.err
