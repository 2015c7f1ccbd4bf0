"""Kafka receiver: a consumer of the topics that the Collector's Kafka exporter fills."""

import asyncio
import contextlib
import math
import re
from collections import deque
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from queue import Empty, SimpleQueue
from typing import Any

from batchproc.daemon.authenticator import Authenticator
from batchproc.daemon.decoding import Body, decode
from batchproc.daemon.errors import RequestError
from batchproc.daemon.router import Router
from batchproc.daemon.routes import Route, routes
from batchproc.daemon.stores import largest_request
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Latch, spawn
from batchproc.otlp.json_text import is_json
from batchproc.otlp.payloads import Encoded
from batchproc.otlp.requests import request_type
from batchproc.otlp.sender import Tenant
from batchproc.settings.daemon import Settings
from batchproc.settings.files import SettingsError
from batchproc.signals import Signal
from batchproc.stores.contract import Batch, Priority, StoreError
from batchproc.stores.shared_server import queue_name

TOPICS = {"traces": "otlp_spans", "logs": "otlp_logs", "metrics": "otlp_metrics"}
POLL_SECONDS, STORE_SECONDS, FAULT_PAUSE = 0.1, 5.0, 1.0
BURST = 256
KEPT_BYTES = 1 << 20  # the most that a dead letter keeps of a message that cannot be read at all

_DEFAULTS = {
    "client.id": "batchproc",
    "auto.offset.reset": "earliest",
    "auto.commit.interval.ms": 1000,
    "queued.max.messages.kbytes": 16384,
    "topic.metadata.refresh.interval.ms": 10_000,  # how soon a topic that is created later is found
    "log_level": 0,  # errors come by callback, and are throttled
}
# The library commits in the background, and on a rebalance or close, but only the offsets that we give it.
_FIXED = {"enable.auto.commit": True, "enable.auto.offset.store": False}


class KafkaReceiver:
    """After `start`, its own thread owns all the state, but for what `configure` and `stop` set."""

    def __init__(self, settings: Settings, router: Router) -> None:
        self._signals, config = subscription(settings)
        self._kafka: Any = import_module("confluent_kafka")
        self._settings = settings
        self._router = router
        self.configure(settings)
        self._authenticator = Authenticator(replace(settings, token=None, token_file=None))
        self._config = config | {"error_cb": self._on_error}
        self._consumer: Any = None
        self._waiting: dict[str, deque[Any]] = {topic: deque() for topic in self._signals}
        """Messages that were read, for which there has been no room yet."""
        self._paused: set[tuple[str, int]] = set()
        self._taken: dict[tuple[str, int], int] = {}
        """The offsets to commit, once all that was taken is stored."""
        self._deadline = math.inf
        self._ended: Latch | None = None
        self._log = diagnostics.Throttle()

    def configure(self, settings: Settings) -> None:
        self._max_bytes = largest_request(settings)

    async def start(self) -> str:
        try:
            self._consumer = self._kafka.Consumer(self._config)
        except (self._kafka.KafkaException, TypeError, ValueError) as error:
            raise SettingsError(f"{self._settings.source('kafka_option')}: {self._cause(error)}") from None
        self._ended = spawn("batchproc-kafka", self._run)
        return f"Kafka at {self._settings.kafka} in the group {self._config['group.id']}"

    async def stop(self, deadline: float) -> None:
        self._deadline = min(self._deadline, deadline)
        while self._ended and not self._ended.is_set and clock.monotonic() < self._deadline:
            await asyncio.to_thread(self._ended.wait, clock.monotonic() + POLL_SECONDS)

    def _run(self) -> None:
        while self._deadline == math.inf:
            try:
                if self._consumer is None:
                    self._consumer = self._kafka.Consumer(self._config)
                self._consume()
            except Exception as error:  # a new consumer starts again from what was committed
                line = f"the Kafka consumer failed, and will start again: {self._cause(error)}"
                self._log.warn("fault", line)
                Latch().wait(clock.monotonic() + FAULT_PAUSE)
            if self._consumer is not None:
                with contextlib.suppress(Exception):
                    self._consumer.close()
            self._consumer = None
            self._forget(None)

    def _consume(self) -> None:
        self._consumer.subscribe(list(self._signals), on_revoke=self._on_revoke, on_lost=self._on_revoke)
        while self._deadline == math.inf:
            for message in self._consumer.consume(BURST, POLL_SECONDS):
                if (error := message.error()) is None:
                    self._waiting[message.topic()].append(message)
                elif error.fatal():
                    raise self._kafka.KafkaException(error)
                else:
                    self._on_error(error)
            for messages in self._waiting.values():
                while messages and self._take(message := messages[0]):
                    self._taken[message.topic(), message.partition()] = message.offset() + 1
                    messages.popleft()
            self._pause_backed_up()
            self._commit_stored()

    def _on_error(self, error: Any) -> None:
        self._log.warn(error.name(), f"Kafka: {self._cause(error)}")

    def _cause(self, error: Any) -> str:
        """The error's text without secrets. librdkafka quotes a bad value, which may hold a password."""
        if isinstance(error, self._kafka.KafkaException):
            error = error.args[0]
        text = error.str() if isinstance(error, self._kafka.KafkaError) else repr(error)
        for name, value in self._settings.kafka_option:
            if value and ("=" in value or re.search("password|secret|key", name)):
                text = text.replace(value, "***")
        return diagnostics.printable(text)

    def _on_revoke(self, _: Any, partitions: list[Any]) -> None:
        self._commit_stored()
        self._consumer.resume(partitions)  # or they would still be paused if they came back
        self._forget({(one.topic, one.partition) for one in partitions})

    def _forget(self, gone: set[tuple[str, int]] | None) -> None:
        """Drop the state of these partitions (None means all). Their next owner rereads from the commit."""

        def stays(key: tuple[str, int]) -> bool:
            return gone is not None and key not in gone

        self._taken = {key: offset for key, offset in self._taken.items() if stays(key)}
        self._paused = set(filter(stays, self._paused))
        for topic, messages in self._waiting.items():
            self._waiting[topic] = deque(one for one in messages if stays((topic, one.partition())))

    def _pause_backed_up(self) -> None:
        """Pause the partitions whose messages wait for room. Polling goes on, so we stay in the group."""
        wanted = {(topic, one.partition()) for topic, messages in self._waiting.items() for one in messages}
        wanted |= {key for key in self._paused if self._waiting[key[0]]}
        if pause := wanted - self._paused:
            self._consumer.pause([self._kafka.TopicPartition(*key) for key in pause])
        if resume := self._paused - wanted:
            self._consumer.resume([self._kafka.TopicPartition(*key) for key in resume])
        self._paused = wanted

    def _take(self, message: Any) -> bool:
        """Whether the message is now queued or dead-lettered."""
        signal, data = self._signals[message.topic()], message.value() or b""
        if len(data) <= self._max_bytes and not self._router.has_room(signal, len(data)):
            return False
        tenant: Tenant = ()
        try:
            headers = message.headers() if self._settings.forward_header else None
            by_name = {name.lower().encode(): value or b"" for name, value in headers or ()}
            tenant = self._authenticator.admit(by_name)
            body = Body(signal, data, 0, is_json(data))
            request = decode(body, self._max_bytes, self._settings.max_reading_bytes)
        except (RequestError, ValueError) as error:
            cause = getattr(error, "message", "a header's name is not UTF-8")
            return self._dead_letter(message, tenant, f"was refused: {cause}", KEPT_BYTES)
        # The rejected records may be anywhere in the message, so all of it is kept. Waiting for room first
        # keeps a full store from getting the same dead letter at each try.
        if (rejection := request.rejection) and not (
            self._router.has_room(signal, len(request.payload))
            and self._dead_letter(message, tenant, f"was rejected in part: {rejection.message}", len(data))
        ):
            return False
        try:
            return self._router.take(request, tenant, lambda _: None, self._max_bytes)
        except RequestError as error:
            return self._dead_letter(message, tenant, f"was refused: {error.message}", KEPT_BYTES)

    def _dead_letter(self, message: Any, tenant: Tenant, fate: str, most_bytes: int) -> bool:
        """A store holds only valid requests, so the message is kept as the body of a log record."""
        place = f"{message.topic()}, partition {message.partition()}, offset {message.offset()}"
        reason = diagnostics.printable(f"the Kafka message at {place} {fate}", 1000)
        if self._router.rules(self._signals[message.topic()]).compiled:
            most_bytes = 0
            reason += ". Its bytes are not kept, since the rules cannot be applied to them"
        kept = (message.value() or b"")[: min(most_bytes, self._settings.options.max_spool_bytes // 32)]
        record = {
            "observed_time_unix_nano": (now := clock.time_ns()),
            "body": {"bytes_value": kept},
            "attributes": [{"key": "error.message", "value": {"string_value": reason}}],
        }
        request: Any = request_type(Signal.LOGS)
        payload = request(resource_logs=[{"scope_logs": [{"log_records": [record]}]}]).SerializeToString()
        batch = Batch(Encoded.of(Signal.LOGS, payload), Priority.NORMAL, now, tenant=tenant)
        pipeline = next(
            one.pipeline for one in self._router.queues.open if one.pipeline.signal is Signal.LOGS
        )
        try:
            pipeline.submit_dead_letter(batch, reason)
        except StoreError:
            return False
        return True

    def _commit_stored(self) -> None:
        """Have the offsets committed if all that was taken is stored, whatever --sync says.

        If it is not, the pipelines still have it, so a later call can succeed with nothing taken twice.
        """
        deadline = min(clock.monotonic() + STORE_SECONDS, self._deadline)
        answer: SimpleQueue[bool] = SimpleQueue()
        self._router.sync({self._signals[topic] for topic, _ in self._taken}, answer.put)
        try:
            stored = answer.get(timeout=max(deadline - clock.monotonic(), 0))
        except Empty:
            return
        if self._taken and stored:
            offsets = [self._kafka.TopicPartition(*key, offset) for key, offset in self._taken.items()]
            self._taken = {}
            with contextlib.suppress(self._kafka.KafkaException):  # the partitions are no longer ours
                self._consumer.store_offsets(offsets=offsets)


def subscription(settings: Settings) -> tuple[dict[str, Signal], dict[str, Any]]:
    """Each topic's signal, and the consumer's properties. Raises `SettingsError`."""
    if not find_spec("confluent_kafka"):
        raise SettingsError(f'{settings.source("kafka")} needs the "kafka" extra of batchproc')
    named, source = TOPICS | dict(settings.kafka_topic), settings.source("kafka_topic")
    topics = {label: name for label, name in named.items() if name != "off"}
    signals = {name: Signal[label.upper()] for label, name in topics.items()}
    if len(signals) < len(topics) or not topics:
        raise SettingsError(f"{source} must leave each signal a topic of its own")
    found = routes(settings)
    signals = {name: one for name, one in signals.items() if any(one in route.targets for route in found)}
    if not signals:
        raise SettingsError(f"{source} has no topic for the destinations' signals")
    group = settings.kafka_group or _default_group(found)
    fixed = {**_FIXED, "bootstrap.servers": settings.kafka, "group.id": group}
    if clash := fixed.keys() & dict(settings.kafka_option):
        raise SettingsError(f"{settings.source('kafka_option')} cannot set {min(clash)}; remove it")
    return signals, {**_DEFAULTS, **dict(settings.kafka_option), **fixed}


def _default_group(found: list[Route]) -> str:
    """Daemons for different destinations must not share a group, or each would get only part of the data."""
    identities = sorted(route.identity(min(route.targets)).hex() for route in found)
    return "batchproc-" + queue_name(Signal.TRACES, " ".join(identities).encode(), "kafka")[-16:]
