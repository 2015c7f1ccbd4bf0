"""The policy against model backends, in virtual time. The bounds here are those in docs/guarantees.md."""

import collections
import itertools
import math
import os
import random

import pytest

from batchproc.signals import Signal
from tests.pipeline.policy.simulation import ModelBackend, Simulation

SEEDS = int(os.environ.get("SIMULATION_SEEDS", "50"))
DAY = 86400
MAX_LAG = {Signal.TRACES: math.inf, Signal.LOGS: 3600, Signal.METRICS: 0}
"""Loki takes a log record up to an hour behind its stream, and Prometheus no point behind its series."""
NO_CONNECTION = 0

each_signal = pytest.mark.parametrize("signal", Signal, ids=lambda signal: signal.label)
each_ordered_signal = pytest.mark.parametrize(
    "signal", [Signal.LOGS, Signal.METRICS], ids=["logs", "metrics"]
)


def simulate(signal, seed=0, options=None, **habits):
    return Simulation(ModelBackend(max_lag=MAX_LAG[signal], **habits), signal, seed, **options or {})


def assert_all_arrived_once(simulation):
    assert (simulation.missing, simulation.dead) == (set(), set())
    assert set(simulation.backend.stored.values()) == {1}


@each_signal
@pytest.mark.parametrize("status", [NO_CONNECTION, 260, 302, 400, 401, 404, 413, 429, 500, 503, 522])
def test_four_hours_of_any_answer_lose_nothing_and_cost_few_small_requests(signal, status):
    end = 4 * 3600
    simulation = simulate(signal, outages=[(30, end, status)])
    for at in range(0, end + 120, 60):
        simulation.produce(at, 20)
    assert_all_arrived_once(simulation.run(DAY))
    failed = simulation.failed_requests
    assert len(failed) < (
        2.3 * end / 30 if signal is not Signal.METRICS or status not in (400, 413) else end / 2
    )
    if status != NO_CONNECTION:
        assert max(len(request.records) for request in failed[4:]) == 1
    assert min(later.time - one.time for one, later in itertools.pairwise(failed)) > 0.01  # one at a time
    assert max(simulation.backend.stored_at.values()) < end + 120


@each_ordered_signal
@pytest.mark.parametrize("status", [401, 404, 429, 500, 503])
@pytest.mark.parametrize("end", [5, 40, 200])
def test_records_that_were_tried_during_an_outage_keep_their_place(signal, status, end):
    simulation = simulate(signal, outages=[(0, end, status)])
    numbers = [number for at in (0, 1) for number in simulation.produce(at, 30)]
    assert list(simulation.run(DAY).backend.stored_at) == numbers


@pytest.mark.parametrize("status", [400, 413, 500, 503])
def test_a_point_that_was_tried_during_an_outage_overtakes_no_collection_in_its_batch(status):
    simulation = simulate(Signal.METRICS, outages=[(0, 200, status)])
    simulation.produce(0, 1), simulation.produce(3, 30, ages=[3, 2, 1, 0])
    assert_all_arrived_once(simulation.run(DAY))


@each_ordered_signal
def test_a_bad_run_at_the_front_of_a_batch_does_not_take_the_rest_with_it(signal):
    simulation = simulate(signal, is_poison=lambda record: record.number <= 20, poison_status=500)
    simulation.produce(0, 100)
    for at in range(60, 1200, 60):
        simulation.produce(at, 1, services=["other"])
    assert simulation.run(DAY).missing == simulation.dead == set(range(1, 21))


@each_ordered_signal
@pytest.mark.parametrize("bad", [2, 20])
def test_bad_records_at_the_front_of_the_only_batch_do_not_hold_the_rest_for_good(signal, bad):
    simulation = simulate(signal, is_poison=lambda record: record.number <= bad, poison_status=500)
    simulation.produce(0, 100)
    assert simulation.run(DAY).missing == set(range(1, bad + 1))


@each_ordered_signal
@pytest.mark.parametrize("batches", [1, 2])
def test_an_hour_s_outage_loses_nothing_and_reorders_only_a_lone_batch(signal, batches):
    simulation = simulate(signal, outages=[(0, 3600, 500)])
    numbers = [number for at in (10, 15)[:batches] for number in simulation.produce(at, 30, ages=[2, 1, 0])]
    assert_all_arrived_once(simulation.run(DAY))
    assert batches == 1 or list(simulation.backend.stored_at) == numbers


def test_a_destination_that_never_recovers_keeps_its_backlog_for_days():
    simulation = simulate(Signal.TRACES, outages=[(0, math.inf, 401)])
    for at in range(0, 3 * DAY, 3600):
        simulation.produce(at, 20)
    simulation.run(3 * DAY)
    assert (simulation.dead, simulation.store.usage().batches > 0) == (set(), True)
    assert len(simulation.backend.requests) < 3 * 6000
    assert len(simulation.log) < 3 * 30


def test_the_log_tells_when_a_failure_began_what_it_means_and_when_it_ended():
    simulation = simulate(Signal.TRACES, outages=[(60, 80, 401)])
    simulation.produce(60, 5)
    began, ended = simulation.run(DAY).log
    assert "HTTP 401" in began and "key" in began and "began at 2027-01-15T08:01:00Z" in began
    assert "recovered at 2027-01-15T08:01:2" in ended


@each_signal
@pytest.mark.parametrize("status", [400, 413, 422, 429, 500, 503])
@pytest.mark.parametrize("limit", [{"max_records": 200}, {"max_records": 999}, {"max_bytes": 3000}], ids=str)
def test_a_size_limit_is_learnt_whatever_its_status(signal, status, limit):
    simulation = simulate(signal, size_status=status, **limit)
    for at in range(0, 300, 5):
        simulation.produce(at, 1000)
    assert_all_arrived_once(simulation.run(DAY))
    requests = simulation.backend.requests
    assert len(simulation.failed_requests) < 100
    assert sum(request.status != 200 for request in requests[len(requests) // 2 :]) < 15


@pytest.mark.parametrize("status", [400, 413, 429])
def test_a_size_limit_that_falls_and_then_rises_is_followed(status):
    simulation = simulate(Signal.TRACES, size_status=status)
    for start, limit in ((0, math.inf), (100, 100), (200, math.inf)):
        simulation.backend.max_records = limit
        for at in range(start, start + 99):
            simulation.produce(at, 500)
        simulation.run(start + 99)
    assert_all_arrived_once(simulation)
    assert len(simulation.backend.requests[-1].records) == 500


@each_signal
@pytest.mark.parametrize("status", [429, 503])
def test_a_limit_on_requests_a_second_is_not_taken_for_one_on_size(signal, status):
    simulation = simulate(signal, requests_per_second=1, rate_status=status)
    for at in range(100):
        simulation.produce(at / 100, 50)
    assert_all_arrived_once(simulation.run(DAY))
    assert len(simulation.backend.requests) - len(simulation.failed_requests) < 110
    assert simulation.now < 200


@each_signal
@pytest.mark.parametrize("status", [400, 403, 500, 502])
@pytest.mark.parametrize("poison", [1, 2, 300, 512])
def test_one_bad_record_costs_only_itself_and_a_bounded_number_of_requests(signal, status, poison):
    simulation = simulate(signal, is_poison=lambda record: record.number == poison, poison_status=status)
    simulation.produce(0, 512)
    simulation.run(DAY)
    assert simulation.missing == simulation.dead == {poison}
    assert len(simulation.backend.requests) < 60


@each_signal
@pytest.mark.parametrize("count", [10, 100, 512, 8000])
def test_a_backend_that_keeps_the_valid_part_sees_most_records_twice_and_none_over_four_times(signal, count):
    simulation = simulate(signal, is_poison=lambda record: record.number == 7, keeps_valid_part=True)
    simulation.produce(0, count)
    times = simulation.run(DAY).backend.stored.values()
    assert simulation.dead == {7}
    assert max(times) <= 4 and sum(times) < 2.2 * count


@each_signal
@pytest.mark.parametrize("status", [400, 502])
@pytest.mark.parametrize("count", [1, 512, 4000])
def test_a_wholly_bad_batch_is_kept_until_others_pass_and_then_dead_lettered(signal, status, count):
    simulation = simulate(signal, is_poison=lambda record: record.number <= count, poison_status=status)
    bad = simulation.produce(0, count)
    assert simulation.run(60).dead == set()
    sent = len(simulation.backend.requests)
    simulation.produce(simulation.now, 5)
    simulation.run(DAY)
    assert simulation.missing == simulation.dead == set(bad)
    assert len(simulation.backend.requests) - sent < 120


@each_signal
def test_a_backend_that_refuses_empty_requests_needs_other_data_as_evidence(signal):
    simulation = simulate(signal, is_poison=lambda record: record.number == 6, takes_empty=False)
    simulation.produce(0, 5), simulation.produce(1, 1)
    assert simulation.run(20).dead == set()
    for at in range(30, 60, 5):
        simulation.produce(at, 5)
    assert simulation.run(DAY).missing == simulation.dead == {6}


@each_signal
def test_a_backlog_that_begins_with_hours_of_data_that_is_too_old_does_not_block_the_rest(signal):
    simulation = simulate(signal, outages=[(0, 14400, 503)], is_poison=lambda record: record.time < 10800)
    batches = [simulation.produce(at, 20) for at in range(0, 18000, 60)]
    too_old = {number for batch in batches[:180] for number in batch}
    simulation.run(DAY)
    assert simulation.missing == simulation.dead == too_old


@each_signal
@pytest.mark.parametrize(("status", "retry_after"), [(429, None), (429, 30), (403, None), (503, None)])
@pytest.mark.parametrize("how", ["tenants", "merged services", "services"])
@pytest.mark.parametrize("bad", [["b"], ["a", "c"]], ids=["one", "two"])
def test_a_failing_tenant_or_service_delays_no_other_and_loses_nothing(signal, status, retry_after, how, bad):
    def status_of(record, now):
        return status if (record.service in bad or record.tenant in bad) and now < 100 else None

    simulation = simulate(signal, source_status=status_of, retry_after=retry_after)
    for at in range(SEEDS):
        for name in "abcd" if how != "merged services" else [None]:
            source = {"tenants": {"tenant": name}, "services": {"services": [name]}}
            simulation.produce(at, 5, **source.get(how, {"services": "abcd"}))
    assert_all_arrived_once(simulation.run(DAY))
    others = [record for record in simulation.records[1:] if not status_of(record, 0)]
    assert simulation.delay_of(record.number for record in others if record.time > 20) < 0.5
    assert simulation.delay_of(record.number for record in others) < (0.5 if status == 429 else 15)
    assert len(simulation.failed_requests) < 80 * len(bad)


@each_signal
def test_a_client_whose_data_is_always_refused_soon_stops_being_merged_with_the_others(signal):
    simulation = simulate(signal, is_poison=lambda record: record.service == "b", keeps_valid_part=True)
    for at in range(100):
        simulation.produce(at, 5, services="abc")
    simulation.run(DAY)
    assert simulation.dead == {record.number for record in simulation.records[1:] if record.service == "b"}
    assert sum(times > 1 for times in simulation.backend.stored.values()) <= 20


@pytest.mark.parametrize("status", [400, 401, 500, 503])
@pytest.mark.parametrize("signal", [Signal.TRACES, Signal.LOGS], ids=["traces", "logs"])
def test_a_backend_that_fails_half_its_requests_at_random_gets_no_data_blamed(signal, status):
    simulation = simulate(signal, flaky=0.5, flaky_status=status)
    for at in range(200):
        simulation.produce(at, 20)
    assert_all_arrived_once(simulation.run(DAY))


@each_signal
def test_an_old_backlog_with_many_bad_batches_drains_though_nothing_new_comes(signal):
    simulation = simulate(
        signal, outages=[(0, 600, 503)], is_poison=lambda record: record.number % 5 == 1, poison_status=500
    )
    for at in range(200):
        simulation.produce(at / 10, 1)
    assert simulation.run(3600).missing == set(range(1, 201, 5))


@each_signal
@pytest.mark.parametrize("sizes", [(512, 1988), (2500,), (500,) * 5], ids=str)
def test_good_data_is_found_behind_refused_data_though_nothing_new_comes(signal, sizes):
    simulation = simulate(signal, is_poison=lambda record: record.number <= 2000)
    for count in sizes:
        simulation.produce(0, count)
    simulation.run(120)
    assert simulation.missing == simulation.dead >= set(range(1, 2001))
    assert len(simulation.dead) < 2000 + 200  # the part that holds both may go when the budget is spent


@pytest.mark.parametrize("signal", [Signal.TRACES, Signal.LOGS], ids=["traces", "logs"])
@pytest.mark.parametrize("merged", [(25,), (6, 19), (6, 6, 6, 7)], ids=str)
def test_good_requests_are_found_behind_refused_ones_that_they_were_merged_with(signal, merged):
    simulation = simulate(signal, is_poison=lambda record: record.number <= 2000)
    for requests in merged:
        simulation.produce(0, 100, services=["shop"] * requests)
    assert simulation.run(60).missing == set(range(1, 2001))


@each_signal
@pytest.mark.parametrize(("status", "retry_after"), [(429, None), (429, 30), (403, None)])
@pytest.mark.parametrize("how", ["tenant", "service"])
def test_twenty_failing_sources_do_not_starve_one_that_comes_after_them(signal, status, retry_after, how):
    def status_of(record, now):
        return "bad" in record.service + record.tenant and status

    simulation = simulate(signal, source_status=status_of, retry_after=retry_after)
    good = []
    for at in range(40):
        for name in [*(f"bad{number}" for number in range(20)), "good"]:
            numbers = simulation.produce(
                at, 2, **{"tenant": name} if how == "tenant" else {"services": [name]}
            )
        good += numbers
    simulation.run(45)
    assert simulation.delay_of(good) < 5 and simulation.delay_of(good[20:]) < 1


@pytest.mark.parametrize("signal", [Signal.TRACES, Signal.LOGS], ids=["traces", "logs"])
def test_a_rate_limit_that_is_answered_with_a_bare_400_costs_few_dead_letters(signal):
    simulation = simulate(signal, bytes_per_second=10_000, rate_status=400)
    simulation.produce(0, 500), simulation.produce(0.1, 1500)
    assert simulation.run(DAY).missing == simulation.dead and len(simulation.dead) < 20


def test_an_outage_of_400_that_passes_empty_requests_loses_nothing():
    simulation = simulate(Signal.TRACES, source_status=lambda record, now: 10 < now < 100 and 400)
    for at in range(1, 120, 5):
        simulation.produce(at, 20)
    assert_all_arrived_once(simulation.run(DAY))


def test_max_attempts_bounds_an_outage_for_the_whole_batch():
    simulation = simulate(Signal.TRACES, options={"max_attempts": 5}, outages=[(0, math.inf, 401)])
    numbers = simulation.produce(0, 100)
    assert simulation.run(DAY).dead == set(numbers)
    assert len(simulation.backend.requests) == 5


@pytest.mark.parametrize("seed", range(SEEDS))
def test_everything_acceptable_arrives_whatever_faults_combine(seed):
    dice = random.Random(seed)
    signal, services = dice.choice(list(Signal)), dice.choice(["a", "abc"])
    tenants = ["x", "y"] if seed % 4 == 0 else [""]
    batches, count = 60, dice.choice([1, 10, 100])
    starts = sorted(dice.uniform(0, 300) for _ in range(dice.randrange(4)))
    statuses = [NO_CONNECTION, 400, 401, 404, 429, 500, 503]
    outages = [(at, at + dice.choice([2, 60, 600]), dice.choice(statuses)) for at in starts]
    poison = set(dice.sample(range(1, batches * count * len(services)), dice.randrange(3)))
    simulation = simulate(
        signal,
        seed,
        outages=outages,
        max_records=dice.choice([math.inf, 40]),
        max_bytes=dice.choice([math.inf, 2000]),
        size_status=dice.choice([400, 413, 429, 500]),
        is_poison=lambda record: record.number in poison,
        poison_status=dice.choice([400, 400, 500, 502]),
        keeps_valid_part=signal is not Signal.METRICS and dice.random() < 0.3,
        takes_empty=dice.random() < 0.7,
        retry_after=dice.choice([None, 2]),
        **dice.choice([{}, {}, {"requests_per_second": 20}, {"bytes_per_second": 20_000}]),
    )
    backend = simulation.backend
    backend.keeps_valid_part &= backend.poison_status == 400
    for at in range(batches):
        simulation.produce(at * 5, count, services=services, tenant=tenants[at % len(tenants)])
    for at in range(300, 3000, 30):  # the application goes on, which gives the evidence for a dead letter
        for tenant in tenants:
            simulation.produce(at, 1, services=services, tenant=tenant)
    simulation.run(DAY)

    assert simulation.missing == simulation.dead == poison
    times = collections.Counter(backend.stored.values())
    assert max(times) <= (6 if backend.keeps_valid_part else 1)
    in_outage = [one for one in backend.requests if any(start <= one.time < end for start, end, _ in outages)]
    assert len(in_outage) <= len(services) * len(tenants) * sum(
        30 + (end - start) / 2 for start, end, _ in outages
    )
    if backend.requests_per_second == backend.bytes_per_second == math.inf:
        assert len(simulation.failed_requests) - len(in_outage) <= 80 * len(services) + 40 * len(poison)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_mix_of_answers_makes_requests_without_bound(seed):
    dice = random.Random(seed)
    outage, size, poison, flaky, source = dice.choices([400, 401, 404, 413, 429, 500, 503], k=5)
    every, source_fails_until = dice.choice([7, 50, math.inf]), dice.choice([20, 200])
    simulation = simulate(
        dice.choice(list(Signal)),
        seed,
        outages=[(dice.uniform(0, 5), dice.uniform(0, 40), outage)],
        max_records=dice.choice([3, 40, math.inf]),
        size_status=size,
        is_poison=lambda record: record.number % every == 0,
        poison_status=poison,
        flaky=dice.choice([0, 0.2]),
        flaky_status=flaky,
        retry_after=dice.choice([None, 2]),
        source_status=lambda one, now: (
            "b" in (one.service, one.tenant) and now < source_fails_until and source
        ),
    )
    for number in range(15):
        sources = {"services": dice.choice(["a", "b", "abc"]), "tenant": dice.choice(["", "", "a", "b"])}
        simulation.produce(number * dice.random(), dice.choice([1, 5, 20]), **sources)
    assert len(simulation.run(900).backend.requests) < 500 + 12 * len(simulation.records)
