"""A prefill replica and two decoders, through the proxy."""

import os
import random
import signal

import pytest

from tests.support.faults import FAULT_INJECTION, slow_steps
from tests.support.fleet import deploy, ready_replicas
from tests.support.marks import cases
from tests.support.metrics import idle_scrape, scrape
from tests.support.server import start_server, wait_for
from tests.support.streams import Reader, sdk

pytestmark = pytest.mark.slow

LONG = [random.Random(seed).choices(range(100, 40_000), k=1500 + seed) for seed in range(8)]


@pytest.fixture(scope="module")
def model(tiny_smol):
    return tiny_smol | {"num_replicas": 2, "prefill_config": {"min_prompt_tokens": 256}}


@pytest.fixture(scope="module")
def service(model):
    with start_server([model], FAULT_INJECTION) as running:
        whole(running)
        yield running


def of_role(service, role):
    return [each for each in ready_replicas(service).values() if each["role"] == role]


def whole(service):
    wait_for(lambda: [len(of_role(service, role)) for role in ("prefill", "decode")] == [1, 2], 180, "all three")


def ask(service, prompts, salt, **fields):
    client, extra = sdk(service), {"ignore_eos": True, "cache_salt": salt}
    return [
        Reader(client, {"prompt": each, "seed": seed, "extra_body": extra} | fields)
        for seed, each in enumerate(prompts)
    ]


def outcomes(readers):
    return [each.outcome() for each in readers]


@pytest.fixture(scope="module")
def expected(service):
    """What ordinary replicas give: with the prefill replica frozen, the decoders compute all."""
    (prefill,) = of_role(service, "prefill")
    os.kill(prefill["pid"], signal.SIGSTOP)
    try:
        wait_for(lambda: not of_role(service, "prefill"))
        found = outcomes(ask(service, LONG, "alone"))
    finally:
        os.kill(prefill["pid"], signal.SIGCONT)
    whole(service)
    assert not idle_scrape(service)("kv_transferred_tokens_total")
    return found


def test_long_prompts_are_computed_by_the_prefill_replica_and_short_ones_are_not(service, expected):
    outcomes(ask(service, [each[:255] for each in LONG], "short"))
    assert not idle_scrape(service)("kv_transferred_tokens_total")
    assert outcomes(ask(service, LONG, "split")) == expected
    found = idle_scrape(service)
    assert found("kv_transferred_tokens_total") == sum(len(each) - 1 for each in LONG)
    assert found("kv_transfer_failures_total") == found("prefix_cache_hits_total") == 0


VICTIMS = [(role, part) for role in ("prefill", "decode") for part in ("worker", "driver")]


@pytest.mark.parametrize(("role", "part"), cases([("prefill", "worker")], VICTIMS))
def test_either_side_can_die_in_mid_transfer(service, expected, role, part):
    def in_mid_transfer():
        """A step of 256 tokens takes 0.1 s, so all the prompts take 5."""
        return next((each for each in of_role(service, role) if each["num_requests_waiting"]), None)

    before = scrape(service)
    with slow_steps(service):
        readers = ask(service, LONG, f"{role} {part}")
        wait_for(lambda: any(each.times for each in readers), 60, "the first to have arrived")
        victim = wait_for(in_mid_transfer, 3)
        os.kill(victim["pid"] if part == "driver" else victim["workers"][0]["pid"], signal.SIGKILL)
    assert outcomes(readers) == expected
    wait_for(lambda: scrape(service)("restarts_total") > before("restarts_total"), 120, "the recovery")
    whole(service)
    after, counter = (
        idle_scrape(service),
        "kv_transfer_failures_total" if role == "prefill" else "requests_resumed_total",
    )
    assert after(counter) > before(counter)


@pytest.mark.exhaustive
def test_scaling_down_moves_64_streams_and_recomputes_nothing(service, model):
    prompts = [each[start : start + 100] for each in LONG for start in range(8)]
    expected, before = outcomes(ask(service, prompts, "before", max_tokens=400)), idle_scrape(service)
    with slow_steps(service):
        readers = ask(service, prompts, "moved", max_tokens=400)
        wait_for(lambda: all(each.times for each in readers), 60, "first tokens")
        deploy(service, [model | {"num_replicas": 1}])
        wait_for(lambda: len(service.replicas()) == 2, 90, "one decoder to have gone")
        assert any(each.is_alive() for each in readers), "it did not wait for its streams to end"
    assert outcomes(readers) == expected
    after = idle_scrape(service)
    moved = after("requests_resumed_total") - before("requests_resumed_total")
    assert moved > 8
    assert after("kv_transferred_tokens_total") - before("kv_transferred_tokens_total") > 100 * moved
    assert after("recomputed_tokens_total") == before("recomputed_tokens_total")
