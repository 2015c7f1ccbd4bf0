"""The three kinds of telemetry."""

from enum import IntEnum


class Signal(IntEnum):
    """The values are shared with the C extension."""

    TRACES = 0
    LOGS = 1
    METRICS = 2

    @property
    def label(self) -> str:
        """The name in URLs, variables and folders."""
        return self.name.lower()

    @property
    def package(self) -> str:
        """The name in OTLP's protobuf packages and services."""
        return ("trace", "logs", "metrics")[self]

    @property
    def noun(self) -> str:
        """What the signal's records are called in messages."""
        return ("spans", "log records", "data points")[self]
