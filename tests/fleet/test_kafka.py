import os
import re
import signal

import pytest

from batchproc.cli.selection import open_backlog
from batchproc.otlp.requests import parse
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal
from batchproc.stores.backlog import ItemState
from tests.cli.running import to
from tests.fleet.servers import Kafka, Redis
from tests.support.app import eventually
from tests.support.backend import Reply
from tests.support.daemon import Daemon, request_of
from tests.support.interrupted import stored_bytes

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("kafka"), pytest.mark.timeout(300)]

PARTITIONS = 4
QUICK = ("session.timeout.ms=4000", "heartbeat.interval.ms=200", "auto.commit.interval.ms=100")


@pytest.fixture(scope="module")
def broker():
    with Kafka() as running:
        yield running


class Topic:
    """A new topic of spans, and a new group for it."""

    def __init__(self, broker):
        import confluent_kafka

        self._kafka = confluent_kafka
        self.name = f"spans-{os.urandom(4).hex()}"
        config = {"bootstrap.servers": broker.address}
        self.producer = confluent_kafka.Producer(config)
        self.observer = confluent_kafka.Consumer(config | {"group.id": self.name})
        self.flags = ["--kafka", broker.address, "--kafka-group", self.name]
        self.flags += [f"--kafka-topic={one}" for one in (f"traces={self.name}", "logs=off", "metrics=off")]
        self.flags += [f"--kafka-option={option}" for option in QUICK]

    def produce(self, *values, topic=None, **options):
        for number, value in enumerate(values):
            self.producer.produce(topic or self.name, value, **{"partition": number % PARTITIONS} | options)
        assert self.producer.flush(60) == 0

    def spans(self, names, **options):
        self.produce(*(request_of([name], **options) for name in names))
        return names

    def committed(self):
        partitions = [self._kafka.TopicPartition(self.name, number) for number in range(PARTITIONS)]
        return sum(max(one.offset, 0) for one in self.observer.committed(partitions, 60))


@pytest.fixture
def topic(broker):
    made = Topic(broker)
    yield made
    made.observer.close()


def numbered(count, start=0):
    return [str(number) for number in range(start, start + count)]


def test_the_collectors_topics_reach_each_destination_in_full(broker, topic, backend, daemons):
    for kind, name in zip(Signal, ("otlp_spans", "otlp_logs", "otlp_metrics"), strict=True):
        topic.produce(request_of([name], kind), topic=name)
    destinations = [("one", "a"), ("one", "b"), ("other", "a")]
    for path, key in destinations:
        daemons("--to", f"{backend.url}/{path}", f"--header=api-key={key}", "--kafka", broker.address)
    backend.wait_for(9, 60)
    assert {(one.path, one.headers["api-key"], *one.names) for one in backend.requests} == {
        (f"/{path}/v1/{label}", key, f"otlp_{name}")
        for path, key in destinations
        for label, name in (("logs", "logs"), ("metrics", "metrics"), ("traces", "spans"))
    }


def test_a_named_backlog_keeps_its_group_when_its_key_changes(broker, topic, backend, daemons):
    flags = ["--to", backend.url, "--backlog-name=main", *topic.flags[:2], *topic.flags[4:]]
    lines = [daemons(*flags, f"--header=api-key={key}").wait_for_log("in the group") for key in "ab"]
    assert len({re.search(r"in the group (batchproc-\w+)", line)[1] for line in lines}) == 1


@pytest.mark.parametrize("kind", ["disk", "redis"])
def test_a_malformed_message_is_dead_lettered_and_passed(topic, backend, daemons, kind):
    topic.produce(request_of(["before"]), b"\xff not protobuf", None, request_of(["after"]), partition=0)
    with Redis() as redis:
        daemon = daemons("--to", backend.url, *topic.flags, store=redis.url if kind == "redis" else None)
        backend.wait_for(2, 60)
        assert daemon.stats(Signal.LOGS)["dead_lettered"] == 1
        assert (daemon.stop(), topic.committed(), sorted(backend.names)) == (0, 4, ["after", "before"])
        backlog = open_backlog(daemon.store)
        (item,) = backlog.items()
        assert item.state is ItemState.DEAD
        assert f"{topic.name}, partition 0, offset 1 was refused: invalid traces" in item.reason
        logs = parse(Signal.LOGS, backlog.read(item)[0].payload.data)
        assert logs.resource_logs[0].scope_logs[0].log_records[0].body.bytes_value == b"\xff not protobuf"


def test_messages_in_otlp_json_are_read_beside_protobuf_and_their_text_is_repaired(topic, backend, daemons):
    like_json = next(n for n in range(1, 123) if request_of(["n" * n]).startswith(b"\n{"))
    as_json = to_json(Signal.TRACES, request_of(["caf?"])).encode()
    messages = [as_json, b"\n " + as_json, request_of(["caf?"]), request_of(["n" * like_json])]
    topic.produce(*(message.replace(b"caf?", b"caf\xe9") for message in messages))
    daemon = daemons("--to", backend.url, *topic.flags)
    backend.wait_for(4, 60)
    assert sorted(backend.names) == ["caf\ufffd"] * 3 + ["n" * like_json]
    assert daemon.stats(Signal.LOGS)["dead_lettered"] == 0


def test_a_message_with_a_bad_record_is_delivered_without_it_and_kept_as_a_dead_letter(
    topic, backend, daemons
):
    message = to_json(Signal.TRACES, request_of(["bad", "good"])).encode().replace(b'"74', b'"zz', 1)
    topic.produce(message)
    daemon = daemons("--to", backend.url, *topic.flags)
    backend.wait_for(1, 60)
    assert (daemon.stop(), topic.committed(), backend.names) == (0, 1, ["good"])
    backlog = open_backlog(daemon.store)
    (item,) = backlog.items()
    assert re.search(r"offset 0 was rejected in part: .*spans\[0\].traceId", item.reason)
    logs = parse(Signal.LOGS, backlog.read(item)[0].payload.data)
    assert logs.resource_logs[0].scope_logs[0].log_records[0].body.bytes_value == message


def test_a_message_that_could_never_fit_the_store_is_passed(topic, backend, daemons):
    topic.produce(request_of(["huge"], padding=600_000), request_of(["after"]), partition=0)
    daemon = daemons("--to", backend.url, "--max-spool-bytes", "500k", *topic.flags)
    backend.wait_for(1, 60)
    assert (backend.names, daemon.stats(Signal.LOGS)["dead_lettered"]) == (["after"], 1)


def test_a_messages_header_names_its_tenant(topic, backend, daemons):
    topic.produce(b"\xff", headers={"X-Tenant": "c"})
    for tenant in "ab":
        topic.produce(request_of([tenant]), headers={"X-Tenant": tenant})
    daemon = daemons("--to", backend.url, "--forward-header=x-tenant", "--token=for-receivers", *topic.flags)
    backend.wait_for(2, 60)
    assert sorted((one.headers["x-tenant"], one.names) for one in backend.requests) == [
        ("a", ["a"]),
        ("b", ["b"]),
    ]
    assert daemon.stop() == 0
    backlog = open_backlog(daemon.store)
    (dead,) = (item for item in backlog.items() if item.state is ItemState.DEAD)
    assert backlog.read(dead)[0].tenant == (("x-tenant", "c"),)


def test_nothing_is_committed_while_the_store_is_down(topic, backend, daemons):
    names = topic.spans(numbered(4))
    with Redis() as redis:
        daemon = daemons("--to", backend.url, "--sync", "interval", *topic.flags, store=redis.url)
        eventually(lambda: topic.committed() == 4, 60)
        with redis.frozen():
            names += topic.spans(numbered(4, 4))
            daemon.wait_for_log("Timeout")
            daemon.stop()
            assert topic.committed() == 4
        daemon.start()
        eventually(lambda: set(backend.names) == set(names), 60)


def test_a_full_store_pauses_consumption_through_a_rebalance(topic, backend, daemons):
    backend.reply = lambda _: Reply.unavailable()
    names = topic.spans(numbered(400), padding=10_000)
    with Redis() as redis:
        flags = ("--to", backend.url, "--max-spool-bytes", "500k", *topic.flags)
        first = daemons(*flags, store=redis.url)
        first.wait_for_log("is full", 60)
        daemons(*flags, store=redis.url).wait_for_log("is full", 60)
        assert 0 < topic.committed() < 200
        backend.reply = None
        eventually(lambda: topic.committed() == 400, 60)
        backend.wait_for(400)
        assert set(backend.names) == set(names)


def test_members_that_join_stop_and_die_lose_nothing(topic, backend, daemons):
    names = topic.spans(numbered(100))

    def newest_has_a_share():
        names.extend(topic.spans(numbered(PARTITIONS, len(names))))
        return members[-1].stats()["received"]

    with Redis() as redis:
        flags = (
            "--to",
            backend.url,
            "--export-timeout-millis=2000",
            "--lease-margin-millis=1000",
            *topic.flags,
        )
        members = [daemons(*flags, store=redis.url)]
        for how in (signal.SIGTERM, signal.SIGKILL):
            members.append(daemons(*flags, store=redis.url))
            eventually(newest_has_a_share, 60)
            members.pop(0).stop(how)
        names += topic.spans(numbered(100, len(names)))
        eventually(lambda: topic.committed() == len(names) and set(backend.names) == set(names), 60)


def test_a_broker_that_is_down_holds_up_neither_the_receivers_nor_a_stop(backend, daemons):
    with Redis() as stopped:
        stopped.crash()
        daemon = daemons("--to", backend.url, "--kafka", f"127.0.0.1:{stopped.port}")
        daemon.wait_for_log("batchproc: Kafka:")
        assert daemon.post(request_of(["a"])).status == 200
        assert (daemon.stop(), backend.names) == (0, ["a"])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--kafka-option=no.such=zebra", 'No such configuration property: "no.such"'),
        ("--kafka-option=security.protocol=SASL_SSL sasl.password=zebra", '"security.protocol"'),
        ("--kafka-option=enable.auto.offset.store=true", "cannot set enable.auto.offset.store"),
        ("--kafka-topic=spans=x", "must be traces, logs or metrics"),
        ("--kafka-topic=logs=otlp_spans", "a topic of its own"),
    ],
)
def test_a_mistaken_setting_is_named(broker, daemons, flag, message):
    with pytest.raises(AssertionError, match=message) as caught:
        daemons("--kafka", broker.address, flag)
    assert "zebra" not in str(caught.value)


def test_rules_hold_for_messages_and_their_dead_letters_even_with_no_route_for_logs(tmp_path, backend, topic):
    (rules := tmp_path / "rules.toml").write_text("[[rules]]\naction = 'remove'\nkeys = ['padding']")
    flags = *to(backend), "--signals", "traces", "--rules", rules, *topic.flags
    with Daemon(tmp_path, *flags) as daemon:
        topic.produce(b"\xffunreadable secret", request_of(["span"], padding=100), partition=0)
        backend.wait_for(1)
        assert daemon.stop() == 0
    assert not backend.spans[0].attributes
    stored = stored_bytes(tmp_path / "store")
    assert b"the rules cannot be applied" in stored and b"secret" not in stored
