"""The driver's half of speculation, in the seeded simulator."""

import numpy as np
import pytest

from rayllm.core.speculation.tuner import DraftCosts, best_lengths
from rayllm.errors import Reason
from tests.core.test_simulation import live
from tests.support.marks import cases
from tests.support.simulator import DECODE_POISON, NAN, Alternating, World, roomy

PROMPT = list(range(1, 20))


def accepted(world):
    return sum(world.scheduler.tuner.stats().accepted_by_position)


@pytest.mark.parametrize(
    ("method", "recurrent"), cases([("ngram", True), ("draft_model", False)], [("ngram", False), ("draft_model", True)])
)
def test_drafts_change_no_output_through_preemption_aborts_and_crashes(method, recurrent):
    totals = dict.fromkeys(["accepted", "rejected", "preemptions", "crashes", "cached_tokens"], 0)
    for seed in range(60):
        world = World(seed, recurrent=recurrent, method=method, max_drafts=1 + seed % 7)
        faults = {world.kill_workers: 0.01, world.crash_loop: 0.005, world.interrupt_loop: 0.02} if seed % 2 else {}
        nan = {lambda w=world: w.submit_random(NAN): 0.003}
        live(world, {world.submit_random: 0.05, world.abort_random: 0.005, **nan, **faults})
        totals["accepted"] += accepted(world)
        totals["rejected"] += world.scheduler.tuner.stats().draft_tokens - accepted(world)
        totals["preemptions"] += world.scheduler.totals["preemptions"]
        totals["crashes"] += world.crashes
        totals["cached_tokens"] += sum(client.cached_tokens for client in world.clients.values())
    assert min(totals.values()) > 20, f"the seeds no longer reach the hard cases: {totals}"


def test_a_request_that_crashes_steps_with_drafts_is_stopped_and_no_other():
    world = roomy(method="ngram")
    others = [world.submit(PROMPT, 60)[0] for _ in range(3)]
    (poison,) = world.submit([DECODE_POISON, *PROMPT], 60)
    world.settle()
    world.check_outputs()
    assert [client.reason for client in (poison, *others)] == [Reason.POISON_REQUEST, *[Reason.LENGTH] * 3]


def test_a_grammar_has_a_mask_after_each_draft_so_its_drafts_are_accepted():
    world = roomy(method="draft_model")
    world.acceptance = 1
    world.submit(PROMPT, 200, grammar=Alternating())
    world.settle()
    world.check_outputs()
    assert accepted(world) == world.scheduler.tuner.stats().draft_tokens > 140


def seconds(method, acceptance, streams, tokens=300):
    world = roomy(streams * 100, method=method, max_num_seqs=64, max_num_batched_tokens=64)
    world.acceptance = acceptance
    for number in range(streams):
        world.submit([1 + number % 30, *PROMPT], tokens)
    world.settle()
    world.check_outputs()
    return world.now


@pytest.mark.parametrize("streams", [1, 8, 48])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.9])
def test_it_never_costs_more_than_3_percent_and_gains_when_it_can(acceptance, streams):
    ratio = seconds("draft_model", acceptance, streams) / seconds(None, acceptance, streams)
    assert ratio < (0.45 if (acceptance, streams) == (0.9, 1) else 1.03)


@pytest.mark.parametrize(("acceptance", "admitted"), [(0.9, True), (0.1, False)])
def test_a_deadline_that_only_drafts_can_meet_is_admitted_if_they_are_being_accepted(acceptance, admitted):
    world = roomy(400, method="draft_model", max_num_seqs=64, max_num_batched_tokens=64)
    world.acceptance = acceptance
    (first,) = world.submit(PROMPT, 900)
    while len(first.tokens) < 400:
        world.turn()
    (second,) = world.submit([2, *PROMPT], 300, timeout_s=0.9 * seconds(None, 0, streams=2))
    world.settle()
    assert (second.reason, len(second.tokens)) == ((Reason.LENGTH, 300) if admitted else (Reason.OVERLOADED, 0))


def test_drafts_come_back_when_they_begin_to_be_accepted():
    world = roomy(400, method="ngram")
    world.acceptance = 0
    (client,) = world.submit(PROMPT, 900)
    while len(client.tokens) < 400:
        world.turn()
    assert world.scheduler.tuner.stats().draft_tokens < 80
    world.acceptance = 1
    world.settle()
    assert accepted(world) > 300


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_answer_nor_a_cached_one_twice():
    world, prompt = roomy(900, method="draft_model", max_num_batched_tokens=64), PROMPT * 50
    world.scheduler.tuner.cost.observe = lambda work, elapsed_s: None
    world.scheduler.tuner.cost.rates  # noqa: B018 (it fits what it has, and then keeps these)
    world.scheduler.tuner.cost._rates = world.scheduler.tuner.cost.rates._replace(token=0.0002)

    def computed(max_tokens):
        world.submit(prompt, max_tokens)
        world.settle()
        return min(world.worker.draft_model_computed[0], default=None)

    assert [computed(12), computed(300), computed(12)] == [None, 0, 948]


def test_the_likeliest_tokens_of_all_rows_are_drafted_within_each_rows_bound_and_the_steps():
    def lengths(room, costs):
        return best_lengths(np.array([0.95, 0.5, 0.05, 0.95]), np.array([8, 8, 8, 2]), room, 4, 1.0, costs)[0]

    assert lengths(100, DraftCosts(0, 0, 0.03)) == [8, 1, 0, 2]
    assert lengths(5, DraftCosts(0, 0, 0.03)) == [3, 0, 0, 2]
    assert lengths(100, DraftCosts(0, 0.2, 0.03)) == [2, 0, 0, 2]
    assert lengths(100, DraftCosts(0, 0, 0.25)) == [0, 0, 0, 0]
