"""Checking the settings, at the start and again on SIGHUP."""

from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from batchproc.daemon.authenticator import Authenticator
from batchproc.daemon.kafka import subscription
from batchproc.daemon.listening import refuse_loops
from batchproc.daemon.routes import Route, routes
from batchproc.otlp.target import OtlpTarget
from batchproc.settings.daemon import DECLARED, PER_DESTINATION, Settings, load
from batchproc.settings.files import SettingsError

RELOADED = ("to", *PER_DESTINATION, "rules", "token", "token_file")
_NEVER_DROPPED = {
    ("to",): 'a destination; to print the data, write to = "-"',
    ("rules",): "rules; to have none, write rules = []",
    ("token", "token_file"): "a token; only a restart lets every client send",
}


class Checked(NamedTuple):
    settings: Settings
    routes: list[Route]
    authenticator: Authenticator
    subscription: object  # Kafka's topics and properties


def checked(settings: Settings) -> Checked:
    """Raises `SettingsError`. It opens no port and no store."""
    found = routes(settings)
    refuse_loops(settings, found)
    if not (settings.grpc or settings.http or settings.kafka):
        raise SettingsError("--grpc and --http are both off, so nothing can be received; turn one on")
    if settings.grpc and not find_spec("grpc"):
        raise SettingsError("gRPC needs grpcio, which has no free-threaded build; give --grpc off")
    return Checked(settings, found, Authenticator(settings), settings.kafka and subscription(settings))


def reread(before: Checked) -> tuple[Checked, list[str]]:
    """The running settings with those of `RELOADED` read again, and the names of others that have changed."""
    read = load((running := before.settings).flags)
    for names, advice in _NEVER_DROPPED.items():  # the file may have been caught while it was being written
        if running.sources.keys() & names and not read.sources.keys() & names:
            raise SettingsError(f"{read.config} no longer has {advice}")
    sources = {name: source for name, source in running.sources.items() if name not in RELOADED}
    sources |= {name: source for name, source in read.sources.items() if name in RELOADED}
    result = checked(replace(running, sources=sources, **{name: getattr(read, name) for name in RELOADED}))
    for target in (route.first_target for route in result.routes):
        try:
            if isinstance(target, OtlpTarget) and target.tls:
                target.tls.load()
        except OSError as error:
            raise SettingsError(f"{target.name}: {error}") from None
    if result.subscription != before.subscription:
        raise SettingsError(
            "these destinations would change Kafka's topics or its consumer group, which takes a restart; "
            "with kafka_group set, the group stays the same"
        )
    return result, [name for name in DECLARED if name not in RELOADED and read.get(name) != running.get(name)]
