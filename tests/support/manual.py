"""The manual's pages, the examples in them, and a shell in which to follow them."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.processes import Children

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}

_SET_UP = r"(pip install|opentelemetry-bootstrap|make) [^;&|]*"
_OUT_OF_REACH = r"\.example|localhost|0\.0\.0\.0|:(4317|4318|8000|13133)\b|/(var|etc|opt|data|home)/"
_claimed = set()


def blocks(page, language):
    """The text of each fenced block. *language* is a pattern."""
    return re.findall(rf"^```(?:{language})\n(.*?)^```", PAGES[page].read_text("utf-8"), re.S | re.M)


def commands(page):
    """Each line of the shell blocks, and any command that has a prompt or is merely indented."""
    lines = "".join(blocks(page, "sh|bash|shell")).splitlines()
    lines += re.findall(r"^(?:\$ |    (?=batchproc ))(.*)", PAGES[page].read_text("utf-8"), re.M)
    return [command for line in lines if (command := re.sub(r"(^|\s+)#.*", "", line))]


def script(page, *patterns):
    """The page's one command that matches each pattern. The caller is to run them."""
    lines = []
    for pattern in patterns:
        found = [line for line in commands(page) if re.search(pattern, line)]
        assert len(found) == 1, f"in {page}, {pattern!r} matches {found}"
        _claimed.add((page, *found))
        lines += found
    return "\n".join(lines)


def runs(page, *patterns):
    """Gives a test those commands as its argument `example`."""
    return pytest.mark.parametrize("example", [script(page, *patterns)], ids=[page])


def untested(page):
    """The commands, other than steps that install or make, that no imported test has asked for."""
    return [
        line for line in commands(page) if (page, line) not in _claimed and not re.fullmatch(_SET_UP, line)
    ]


class Shell(Children):
    """Its home is *folder*. `places` maps the manual's hosts, ports and folders to the test's own."""

    def __init__(self, folder, places, programs=None, **environment):
        path = f"{programs or Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        super().__init__(folder, PATH=path, HOME=str(folder), XDG_RUNTIME_DIR=str(folder), **environment)
        self.places = places

    def adapt(self, text):
        """It refuses an example that would still reach for something that the test did not set up."""
        known = "|".join(map(re.escape, self.places))
        assert not re.search(_OUT_OF_REACH, re.sub(known, "", text)), f"a place has no substitute in {text!r}"
        return re.sub(known, lambda match: str(self.places[match[0]]), text)

    def save(self, page, language=r"\w+"):
        """Write each block whose first line is a comment that names a file."""
        for text in blocks(page, language):
            if name := re.match(r"# (\S+)\n", text):
                self.write(name[1], text if name[1].endswith(".py") else self.adapt(text))

    def arguments(self, example):
        """The last command replaces the shell, so that it gets the signals."""
        *first, last = self.adapt(example).splitlines()
        return ["bash", "-e", "-o", "pipefail", "-c", "\n".join([*first, f"exec {last}"])]

    def begin(self, example, pass_fds=(), **environment):
        return self.start(self.arguments(example), pass_fds, **environment)

    def run(self, example, status=0, **environment):
        """Returns its standard output."""
        code, printed, log = self.begin(example, **environment).finish()
        assert code == status, printed + log
        return printed
