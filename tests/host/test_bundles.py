"""Bundlers such as PyInstaller include only the modules that an import statement names."""

import ast
from pathlib import Path

import batchproc

PACKAGE = Path(batchproc.__file__).parent
# The commands, the zero-code start and the shared stores need an installed environment anyway.
EXEMPT = ("cli", "daemon", "__main__.py", "zero_code.py", "configuration.py", "shared_server.py")
EXEMPT += ("imports.py",)  # it names only modules that are already loaded


def test_the_library_imports_no_module_by_its_name_alone():
    found = [
        f"{path.name}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if set(EXEMPT).isdisjoint(path.relative_to(PACKAGE).parts)
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__"))
    ]
    assert found == []
