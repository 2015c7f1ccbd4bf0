"""The command line where only the library's dependencies are installed."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest

PROGRAM = """
import sys
extra = "typer click rich httptools msgspec prometheus_client uvloop tomli backports".split()
sys.modules.update(dict.fromkeys(extra))
from batchproc.__main__ import main
main()
"""


def run(*arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_version_and_the_help_are_shown():
    assert run("--version").stdout == f"batchproc {version('batchproc')}\n"
    result = run("--help")
    assert result.returncode == 0 and all(word in result.stdout for word in ("run", "check", "[daemon]"))


def test_an_application_can_be_checked(each_backend, env):
    env(ENDPOINT=each_backend.url, PROTOCOL=each_backend.protocol, HEADERS="key=hush")
    result = run("check", "--app")
    assert (
        result.returncode == 0 and f"OK {each_backend.url}" in result.stdout and "hush" not in result.stdout
    )
    each_backend.stop()
    result = run("check", "--json", "--signal", "Logs")
    assert (result.returncode, json.loads(result.stdout)["destinations"][0]["problem"]) == (3, "refused")


@pytest.mark.parametrize("command", ["serve", "spool list", "check", "check --app --to out.jsonl"])
def test_any_other_command_says_what_to_install(command):
    result = run(*command.split())
    assert result.returncode == 1 and "pip install 'batchproc[daemon]'" in result.stderr
