"""The daemon's settings, and reading them from flags, variables and a TOML file."""
# ruff: noqa: RUF009

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any
from urllib.parse import unquote

from batchproc.otlp.rules.model import Rules
from batchproc.settings import files, references, values
from batchproc.settings import rules as rule_settings
from batchproc.settings.files import SettingsError
from batchproc.settings.options import OPTIONS, Options, declared_in, flag, setting, variable
from batchproc.settings.references import Rotating
from batchproc.settings.values import Address, address, count, positive_millis, size
from batchproc.signals import Signal

STORING, FLEET = "Storing and batching", "Shared stores and Kafka"
_sending = partial(setting, group="Sending")
_receiving = partial(setting, group="Receiving")
_storing = partial(setting, group=STORING)
_fleet = partial(setting, group=FLEET)


def _destination(value: object) -> dict[str, Any]:
    """A URL or path, or a TOML table of an `endpoint` and its own `PER_DESTINATION` settings."""
    if not isinstance(value, Mapping):
        return {"endpoint": values.text(references.expand(value, "a destination"))}
    table = files.known(value, ["endpoint", *PER_DESTINATION], "a [[to]] table")
    if "endpoint" not in table:
        raise SettingsError('a [[to]] table needs an endpoint, such as endpoint = "https://host:4318"')
    endpoint = values.text(references.expand(table.pop("endpoint"), "endpoint in a [[to]] table"))
    own = {name: _parse(name, given, f"{name} in a [[to]] table") for name, given in table.items()}
    return {"endpoint": endpoint, **own}


def _name_only(pair: tuple[str, object]) -> str:
    return f"{pair[0]}=***"


@dataclass(frozen=True, repr=False)
class Settings:
    config: str | None = setting(None, values.path, "A TOML file of settings")
    log_format: str = setting("text", values.one_of("text", "json"), "text or json", form="FORMAT")

    to: tuple[dict[str, Any], ...] = _sending(
        (),
        _destination,
        "A backend's URL, a file for JSON lines, or - to print them",
        form="URL",
        mask=lambda table: values.without_secrets(table["endpoint"]),
    )
    protocol: str | None = _sending(
        None,
        values.one_of("grpc", "http/protobuf", http="http/protobuf"),
        "grpc or http/protobuf. By default, gRPC for port 4317 and HTTP for any other",
    )
    compression: str = _sending("gzip", values.one_of("gzip", "none"), "gzip or none")
    header: tuple[tuple[str, str | Rotating[str]], ...] = _sending(
        (),
        values.header,
        "A header for the backend. For a secret one, write ${file:PATH} or ${env:NAME} as the value",
        mask=_name_only,
    )
    certificate_file: str | None = _sending(None, values.path, "Authorities to trust for the backend")
    client_certificate_file: str | None = _sending(
        None, values.path, "Our certificate, for mutual TLS with the backend"
    )
    client_key_file: str | None = _sending(None, values.path, "That certificate's key")
    backlog_name: str | None = _sending(
        None,
        values.text,
        "Names the destination's backlog, so that it is still sent after the URL or credentials change",
    )
    signals: tuple[Signal, ...] | None = _sending(
        None,
        values.signals,
        "What the destination gets, if not traces,logs,metrics",
        form="SIGNALS",
        mask=lambda signals: ",".join(signal.label for signal in signals),
    )
    exact_url: bool = _sending(False, values.on_or_off, "Send its one signal to the URL as it stands")
    best_effort: bool = _sending(
        False, values.on_or_off, "When its queue is full, drop its data rather than refuse clients"
    )
    rules: Rules = _sending(
        Rules(),
        rule_settings.for_daemon,
        "A TOML file of rules, which drop and redact data before it is stored",
        form="FILE",
        mask=rule_settings.shown,
    )
    forward_header: tuple[str, ...] = _sending(
        (), values.header_name, "A client's header that travels with its data"
    )

    grpc: Address | None = _receiving(Address("localhost", 4317), address, "Where to receive gRPC, or off")
    http: Address | None = _receiving(Address("localhost", 4318), address, "Where to receive HTTP, or off")
    admin: Address | None = _receiving(
        Address("localhost", 13133), address, "Where health, metrics and status are served, or off"
    )
    tls_certificate_file: str | None = _receiving(None, values.path, "Receive over TLS with this certificate")
    tls_key_file: str | None = _receiving(None, values.path, "That certificate's key")
    tls_client_ca_file: str | None = _receiving(
        None, values.path, "Require a client certificate from these authorities"
    )
    token: str | Rotating[str] | None = _receiving(
        None,
        values.text,
        "Require this bearer token. Prefer BATCHPROC_TOKEN or --token-file",
        form="TEXT",
        mask=lambda _: "***",
    )
    token_file: str | None = _receiving(None, values.path, "Require one of the bearer tokens in this file")
    cors_origin: tuple[str, ...] = _receiving(
        (), values.origin, "Let browsers send from pages at this origin, which may have a *", form="ORIGIN"
    )
    max_request_bytes: int = _receiving(64 << 20, size, "Largest request, decompressed")
    max_reading_bytes: int = _receiving(
        256 << 20, size, "Most memory for requests being read, and for decoding one"
    )
    max_connections: int = _receiving(1024, count, "Most connections to each receiver")
    read_timeout_millis: float = _receiving(
        30_000.0, positive_millis, "Longest time for a client to send one request"
    )

    store: str | None = _storing(
        None,
        values.store,
        "Where accepted data waits: a folder, memory, or a redis:// or postgresql:// URL. "
        "By default, in the user's state folder",
        form="FOLDER",
        mask=values.without_secrets,
    )
    sync: str = _storing(
        "always",
        values.one_of("always", "interval"),
        "always: acknowledge after an fsync. interval: acknowledge at once, and fsync every second",
        form="WHEN",
    )

    lease_margin_millis: float = _fleet(
        10_000.0, positive_millis, "How long a lease outlasts the export timeout"
    )
    kafka: str | None = _fleet(None, values.brokers, "Consume OTLP from these brokers", form="HOST:PORT,...")
    kafka_group: str | None = _fleet(
        None, values.text, "The consumer group. By default, one for each set of destinations"
    )
    kafka_topic: tuple[tuple[str, str], ...] = _fleet(
        (),
        values.topic,
        "A topic, or off, in place of traces=otlp_spans, logs=otlp_logs or metrics=otlp_metrics",
        form="SIGNAL=TOPIC",
        mask="=".join,
    )
    kafka_option: tuple[tuple[str, str], ...] = _fleet(
        (),
        values.pair,
        "A librdkafka property. Give a secret one in BATCHPROC_KAFKA_OPTION or the TOML file",
        mask=_name_only,
    )

    options: Options = field(default_factory=Options)
    """The options of every pipeline, filled from the settings in `PIPELINE`."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """The flag, variable or file that gave each setting that is not at its default."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    """What `load` was given, for a reload."""

    def get(self, name: str) -> Any:
        return getattr(self.options if name in PIPELINE else self, name)

    def shown(self) -> dict[str, str]:
        """Every setting's effective value as text, with secrets masked."""
        return {name: about.shown(self.get(name)) for name, about in DECLARED.items()}

    def source(self, name: str) -> str:
        """What to call a setting in a message."""
        return self.sources.get(name, flag(name))


ROUTING = ("signals", "exact_url", "best_effort")
_TLS_FILES = ("certificate_file", "client_certificate_file", "client_key_file")
PER_DESTINATION = ("protocol", "compression", "header", *_TLS_FILES, "backlog_name", *ROUTING)
_UNSAFE_IF_EMPTY = ("to", "token", "token_file")
"""A variable is often empty by mistake. By default data is only printed, and any client may send."""

PIPELINE = {
    name: about._replace(group=STORING, **about.daemon)
    for name, about in OPTIONS.items()
    if about.daemon is not None
}
"""The pipeline's options that the daemon takes."""
DECLARED = declared_in(Settings) | {"max_spool_bytes": PIPELINE["max_spool_bytes"]} | PIPELINE


def load(flags: Mapping[str, Any]) -> Settings:
    """Each setting is the first that is set of: flag, variable, TOML file, default."""
    found: dict[str, Any] = {}
    sources: dict[str, str] = {}
    file: dict[str, Any] = {}
    for name, about in DECLARED.items():
        if name == "rules":
            found[name] = _all_rules(flags.get(name) or (), file.get(name), sources)
            continue
        if flags.get(name) not in (None, [], (), False):
            given, sources[name] = flags[name], flag(name)
        elif text := os.environ.get(variable(name), "").strip():
            given, sources[name] = _entries(name, text) if about.many else text, variable(name)
        elif name in file:
            given, sources[name] = file[name], f"{name} in {found['config']}"
        elif name in _UNSAFE_IF_EMPTY and name in flags and variable(name) in os.environ:
            raise SettingsError(f"{variable(name)} is empty; give it a value, or unset it")
        else:
            found[name] = about.default
            continue
        found[name] = _parse(name, given, sources[name])
        if name == "to" and not found[name]:
            raise SettingsError(f"{sources[name]} names no destination")
        if name == "config":
            file = files.read(found[name], sources[name], [one for one in DECLARED if one != "config"])
    options = Options(
        **{name: found.pop(name) for name in PIPELINE},
        overflow="block",
        spool="off" if found["store"] == "memory" else "on",
    )
    return Settings(**found, options=options, sources=sources, flags=flags)


def _all_rules(flagged: Iterable[str], in_file: object, sources: dict[str, str]) -> Rules:
    """Unlike other settings, every source counts."""
    given: list[tuple[str, object]] = [(flag("rules"), path) for path in flagged]
    given += [(variable("rules"), text)] if (text := os.environ.get(variable("rules"), "").strip()) else []
    given += [] if in_file is None else [("the TOML file", references.expand(in_file, "the TOML file"))]
    sources |= {"rules": " and ".join(dict(given))} if given else {}
    return reduce(Rules.then, (rule_settings.for_daemon(one) for _, one in given), Rules())


def _entries(name: str, text: str) -> list[str]:
    entries = [entry for entry in re.split(r"[,\n]", text) if entry.strip()]
    # Headers are percent-encoded, as in OTEL_EXPORTER_OTLP_HEADERS.
    return list(map(unquote, entries)) if name == "header" else entries


def _parse(name: str, given: Any, source: str) -> Any:
    if not DECLARED[name].many:
        return _parse_entry(name, given, source)
    if name == "header" and isinstance(given, Mapping):
        given = [f"{key}={value}" for key, value in given.items()]
    return tuple(
        _parse_entry(name, one, source) for one in (given if isinstance(given, list | tuple) else [given])
    )


def _parse_entry(name: str, given: Any, source: str) -> Any:
    about = DECLARED[name]

    def read() -> Any:
        try:
            return about.parse(given if name == "to" else references.expand(given, source))
        except SettingsError:
            raise
        except ValueError as error:
            quoted = "" if about.mask or about.many or about.parse is values.path else f", not {given!r}"
            raise SettingsError(f"{source} {error}{quoted}") from None

    if name == "header" and references.names_a_file(given):
        return read()[0], Rotating(given, lambda: read()[1])
    return Rotating(given, read) if name == "token" and references.names_a_file(given) else read()
