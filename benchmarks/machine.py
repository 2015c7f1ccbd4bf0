"""The hardware and the versions that a run had."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("batchproc", "opentelemetry-sdk", "protobuf", "grpcio", "urllib3", "rotel")


def versions() -> dict[str, str]:
    installed = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    pinned = re.findall(
        r"^(ddtrace|fastotel|otlp-proto)==(.+)", (ROOT / "benchmarks" / "peers.txt").read_text(), re.M
    )
    modules = (ROOT / "tests" / "collector" / "go.mod").read_text()
    return installed | dict(pinned) | {"Collector": re.findall(r"collector/otelcol v(\S+)", modules)[0]}


def describe(machine_info: dict) -> list[str]:
    """*machine_info* is pytest-benchmark's."""
    cpu = machine_info["cpu"].get("brand_raw", "unknown CPU")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return [
        f"{cpu}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()} {platform.machine()}, "
        f"{platform.python_implementation()} {platform.python_version()}.",
        ", ".join(f"{name} {number}" for name, number in versions().items()) + ".",
    ]
