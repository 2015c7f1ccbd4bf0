"""Warnings about configuration, which every processor in a process would otherwise repeat."""

from functools import cache

from batchproc.host import diagnostics


@cache
def warn_once(line: str) -> None:
    diagnostics.warn(line)
