"""Imports inside the package point one way, and no files depend on each other in a cycle."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "batchproc"
NATIVE = PACKAGE / "_native"
LAYERS = "cli daemon view sdk pipeline wal stores settings otlp host internals signals _native".split()


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def package_of(path):
    return ".".join(path.parent.relative_to(PACKAGE.parent).parts)


def imported_names(source, package):
    """The absolute dotted name of all that *source* imports, inside functions and for type checking too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def upward_imports(source, package):
    """What *source* imports from a higher layer, or from the top-level package, which is above them all."""
    allowed = LAYERS[LAYERS.index(package.split(".")[1]) :]
    return [
        name
        for name in imported_names(source, package)
        if name.partition(".")[0] == "batchproc" and f"{name}.".split(".")[1] not in allowed
    ]


def python_graph(sources):
    """*sources* has each module's text and package."""
    return {
        module: {name if name in sources else name.rpartition(".")[0] for name in imported_names(*source)}
        for module, source in sources.items()
    }


def c_graph(sources):
    """A file depends on the headers that it includes, and on the files whose functions or types it uses."""
    code = {name: re.sub(r"(?s)/\*.*?\*/", "", text) for name, text in sources.items()}
    definition = r"(?m)^(?!static|extern|typedef)\w[\w *]*?(\w+)(?:\([^;{]*\)\s*\{|(?:\[\])? = )"
    homes = {symbol: name for name, text in code.items() for symbol in re.findall(definition, text)}
    graph = {name: set(re.findall(r'#include "(.*)"', text)) for name, text in code.items()}
    for name in filter(lambda name: name.endswith(".c"), code):
        graph[name] |= {homes[word] for word in re.findall(r"\w+", code[name]) if word in homes} - {name}
    return graph


def cycle_in(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_imports_point_down_the_layers():
    found = {path: upward_imports(path.read_bytes(), package_of(path)) for path in PACKAGE.glob("*/**/*.py")}
    assert found
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import batchproc",
        "import batchproc.sdk.spans",
        "from batchproc import BatchSpanProcessor",
        "from .. import pipeline",
        "def late():\n    from ..pipeline.ledger import Ledger",
    ],
)
def test_an_upward_import_is_noticed_however_it_is_spelled(source):
    assert upward_imports(source, "batchproc.stores")


def test_no_python_files_import_each_other():
    files = PACKAGE.glob("*/**/*.py")
    graph = python_graph({module_of(path): (path.read_bytes(), package_of(path)) for path in files})
    assert "batchproc.pipeline.wiring" in graph["batchproc.sdk.handle"]
    assert cycle_in(graph) is None


def test_no_c_files_depend_on_each_other():
    graph = c_graph(
        {path.relative_to(NATIVE).as_posix(): path.read_text() for path in NATIVE.rglob("*.[ch]")}
    )
    assert {"queue/open_spans.h", "queue/push.c"} <= graph["sdk/intake.c"]
    assert cycle_in(graph) is None


def test_a_cycle_is_noticed_in_either_language():
    python = {"p.a": ("def late():\n    from . import b", "p"), "p.b": ("from p.a import late", "p")}
    assert cycle_in(python_graph(python))
    assert cycle_in(c_graph({"a.c": "int a(void)\n{ b(); }", "b.c": "int b(void)\n{ a(); }"}))
    assert cycle_in(c_graph({"a.h": '#include "b.h"', "b.h": '#include "a.h"'}))
