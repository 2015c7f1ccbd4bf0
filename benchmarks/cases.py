"""The dimensions of the table."""

import itertools
from dataclasses import dataclass, replace

from benchmarks.shapes import SHAPES

_VALUES = {
    "protocol": ("http", "grpc"),
    "tls": (False, True),
    "gzip": (False, True),
    "threads": (1, 8),
    "shape": tuple(SHAPES),
}


@dataclass(frozen=True)
class Case:
    protocol: str = "http"
    shape: str = "typical"
    threads: int = 1
    gzip: bool = False
    tls: bool = False

    def __str__(self) -> str:
        threads = f"{self.threads} threads" if self.threads > 1 else ""
        parts = (self.protocol, self.shape, threads, "gzip" * self.gzip, "TLS" * self.tls)
        return ", ".join(filter(None, parts))

    @property
    def replay_target(self) -> int:
        """Times cheaper than stock. Copying large values is much the same work for both."""
        return 2 if self.shape == "20 KB values" else 15

    @property
    def setting(self) -> str:
        """All but the shape."""
        return str(replace(self, shape="")) or "1 thread"

    @property
    def id(self) -> str:
        """For `-k`, which takes no spaces."""
        return str(self).replace(", ", "-").replace(" ", "_")


def every(**values: tuple[object, ...]) -> list[Case]:
    """Every combination of the dimensions. *values* narrows one."""
    axes = _VALUES | values
    return [Case(**dict(zip(axes, each, strict=True))) for each in itertools.product(*axes.values())]
