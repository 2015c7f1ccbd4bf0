"""The manual's Python examples run, its links lead somewhere, and its tables match the code."""

import re
from dataclasses import fields

import pytest

from batchproc import Stats
from batchproc.pipeline.ledger import REASONS
from batchproc.settings.options import OPTIONS
from tests.support.backend import Backend
from tests.support.manual import PAGES, blocks
from tests.support.processes import Children

EXAMPLES = [
    pytest.param(code, id=f"{page}-{number}")
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"))
    if page != "recipes.md"  # applications/ runs those
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_cleanly_and_what_it_records_arrives(code, tmp_path):
    protocol = "http/protobuf" if "proto.http" in code else "grpc"
    with (
        Backend(protocol) as backend,
        Children(tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=backend.url) as children,
    ):
        code = re.sub(r"https?://[\w.]+\.example(:\d+)?", backend.url, code)
        assert children.python("-W", "error", children.write("example.py", code)).finish() == (0, "", "")
        recorded = [] if "InMemory" in code else re.findall(r"_span\(|\.emit\(|\.add\(", code)
        assert len(backend.names) == len(recorded)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"(docs/{page})" not in PAGES["README.md"].read_text()] == ["README.md"]


def test_the_settings_page_has_every_option_statistic_and_reason():
    text = PAGES["settings.md"].read_text()
    names = [*OPTIONS, *(field.name for field in fields(Stats)), *REASONS]
    assert [name for name in names if f"`{name}`" not in text] == []


def flags_of(command):
    flags = {flag for parameter in command.params for flag in parameter.opts}
    return flags.union(*map(flags_of, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("name", ["daemon.md", "commands.md", "fleet.md"])
def test_every_flag_in_the_manual_exists(name):
    typer = pytest.importorskip("typer.main")
    pytest.importorskip("grpc")
    from batchproc.cli.main import app

    mentioned = set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", PAGES[name].read_text()))
    assert mentioned - {"--help"} <= flags_of(typer.get_command(app))
