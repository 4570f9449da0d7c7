"""The scheduler and KV manager under seeded random traffic and faults."""

import pytest

from rayllm.errors import Reason
from tests.support.simulator import DECODE_POISON, NAN, POISON, World


def live(world, events, turns=400):
    """`events` maps each action to its chance in a turn."""
    for _ in range(turns):
        for action, chance in events.items():
            if world.random.random() < chance:
                action()
        world.step()
        world.check_blocks()
    world.settle()
    world.check_outputs()


def test_output_equals_the_oracles_and_blocks_are_conserved_with_tiny_pools_and_aborts():
    preemptions = swapped = cached_tokens = finished = 0
    for seed in range(100):
        world = World(seed)
        live(world, {world.submit_random: 0.04, world.abort_random: 0.01, lambda w=world: w.submit_random(NAN): 0.005})
        preemptions += world.scheduler.totals["preemptions"]
        swapped += world.scheduler.totals["swapped_in_tokens"]
        cached_tokens += sum(client.cached_tokens for client in world.clients.values())
        finished += sum(client.reason in (Reason.STOP, Reason.LENGTH) for client in world.clients.values())
    assert min(preemptions, swapped, cached_tokens, finished) > 100, "the seeds no longer reach the hard cases"


@pytest.mark.slow
def test_crashes_and_stale_results_lose_nothing_and_blame_no_request():
    crashes = stale_results = 0
    for seed in range(100):
        world = World(seed)
        faults = {world.kill_workers: 0.01, world.crash_loop: 0.01, world.replace_replica: 0.003}
        faults[world.interrupt_loop] = 0.03
        live(world, {world.submit_random: 0.04, world.abort_random: 0.005, **faults})
        crashes += world.crashes
        stale_results += world.stale_results
    assert min(crashes, stale_results) > 100, "the seeds no longer reach the hard cases"


@pytest.mark.parametrize("harm", [POISON, DECODE_POISON])
@pytest.mark.slow
def test_poison_among_other_faults_is_stopped_and_all_else_finishes(harm):
    stopped = 0
    for seed in range(60):
        world = World(seed)
        faults = {world.kill_workers: 0.003, world.crash_loop: 0.003, lambda w=world: w.submit_random(harm): 0.006}
        live(world, {world.submit_random: 0.03, world.abort_random: 0.003, **faults})
        stopped += sum(client.reason is Reason.POISON_REQUEST for client in world.clients.values())
    assert stopped > 50, "the seeds no longer reach the hard cases"


@pytest.mark.slow
def test_a_pipelines_many_steps_in_flight_lose_nothing_either():
    deepest = 0
    for seed in range(45):
        world = World(seed, recurrent=seed % 2, stages=2 + seed % 3)

        def measure(world=world):
            nonlocal deepest
            deepest = max(deepest, len(world.scheduler._in_flight))

        faults = {world.kill_workers: 0.005, world.crash_loop: 0.005, world.replace_replica: 0.002, measure: 1}
        live(world, {world.submit_random: 0.04, world.abort_random: 0.005, **faults})
    assert deepest == 4


def test_a_reset_of_the_prefix_cache_disturbs_no_running_sequence():
    for seed in range(30):
        world = World(seed, recurrent=seed % 2)
        resets = {lambda world=world: world.scheduler.reset_prefix_cache(): 0.03, world.kill_workers: 0.005}
        live(world, {world.submit_random: 0.05, **resets})
