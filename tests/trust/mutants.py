"""Breaks the product, one fault at a time, to show that the tests notice. Run `make test-mutants`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
MUTANTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


@pytest.fixture
def tree(tmp_path):
    for name in ("batchproc", "docs", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def run(tree, *command):
    environment = os.environ | {"PYTHONPATH": str(tree)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=tree, env=environment, **options)


def run_tests(tree, selection):
    if selection == "tsan":
        return run(tree, "tests/trust/tsan", ".", "3")
    words = selection.split()
    files = [path for path in tree.glob("tests/**/test_*.py") if any(w in path.read_text() for w in words)]
    return run(tree, sys.executable, "-m", "pytest", "-qx", "--tb=short", "-k", " or ".join(words), *files)


def test_without_a_mutant_the_same_tests_pass(tree):
    selections = {mutant["caught_by"] for mutant in MUTANTS.values()}
    for selection in ("tsan", " ".join(selections - {"tsan"})):
        result = run_tests(tree, selection)
        assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", MUTANTS)
def test_caught(tree, name):
    mutant = MUTANTS[name]
    path = tree / "batchproc" / mutant["file"]
    source = path.read_text()
    assert source.count(mutant["old"]) == 1, "the code has changed: bring the mutant up to date"
    path.write_text(source.replace(mutant["old"], mutant["new"]))
    racy = mutant["caught_by"] == "tsan"
    if path.suffix == ".c" and not racy:
        build = run(tree, sys.executable, "setup.py", "-q", "build_ext", "-if")
        assert build.returncode == 0, build.stdout
    output = run_tests(tree, mutant["caught_by"]).stdout
    sign = "SUMMARY: ThreadSanitizer: data race" if racy else "FAILED "
    verdicts = [line for line in output.splitlines() if line.startswith(sign)]
    assert verdicts, f"it survived:\n{output}"
    print(verdicts[0])
