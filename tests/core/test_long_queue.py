"""A queue that is too long to simulate: its order, and the forecast from throughput."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from rayllm.core.admission import timeline
from rayllm.core.admission.timeline import Timeline
from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel, Rates
from rayllm.core.scheduler import Scheduler
from rayllm.errors import Reason
from rayllm.protocol.cache import KVPool
from rayllm.protocol.request import Choice, Request, Sampling
from tests.support.simulator import VOCAB, roomy

GPU, CPU = Rates(0.006, 20e-6, 4e-8, 1e-9), Rates(0.01, 1e-3, 1e-6, 1e-7)
TRAFFIC = {
    "alike": lambda rng, share: (256, 128),
    "mixed": lambda rng, share: (1 + int(rng.expovariate(1 / 400)), 1 + int(rng.expovariate(1 / 200))),
    "prompts": lambda rng, share: (rng.randint(500, 3000), rng.randint(1, 8)),
    "outputs, then prompts": lambda rng, share: (20, 600) if share < 0.5 else (1500, 10),
    "short, then long": lambda rng, share: (50, 10) if share < 0.3 else (300, rng.randint(100, 500)),
}


def queued(traffic, rows, blocks, count=4000, tenants=1, weights=(1, 1, 1)):
    rng, capacity = random.Random(0), Capacity(KVPool(blocks), rows, 2048, VOCAB, False, 0.2, 1 << 20, 1 << 30)
    scheduler = Scheduler(capacity, CostModel(), 0.0)
    for number in range(count):
        length, output = TRAFFIC[traffic](rng, number / count)
        options = {"tenant": str(rng.randrange(tenants)), "priority": rng.randrange(tenants)}
        options["weight"] = weights[int(options["tenant"])]
        request = Request(str(number), (Choice(0, (1,) * length, output),), Sampling(seed=0), **options)
        scheduler.add(request, None, number / 100)
    return scheduler.batcher


@pytest.mark.parametrize("traffic", TRAFFIC)
@pytest.mark.parametrize(("rows", "blocks"), [(256, 1 << 16), (256, 1500), (8, 1 << 16), (1, 1 << 16)])
def test_throughput_predicts_what_the_simulator_would(monkeypatch, traffic, rows, blocks):
    batcher = queued(traffic, rows, blocks)
    for rates in (GPU, CPU):
        finishes_s = []
        for most in (1024, math.inf):
            monkeypatch.setattr(timeline, "MAX_SIMULATED", most)
            finishes_s.append(Timeline(batcher.waiting.columns(()), batcher, rates, 0.0).finish_s)
        ratios = finishes_s[0] / finishes_s[1]
        assert 0.98 < ratios[-1] < 1.1
        assert 0.98 < np.median(ratios) < 1.1
        assert 0.75 < np.percentile(ratios, 5) <= np.percentile(ratios, 95) < 1.35


@pytest.mark.parametrize("tenants", [1, 3])
def test_the_queue_is_listed_in_the_order_in_which_it_starts(tenants):
    waiting = queued("mixed", 8, 1000, count=300, tenants=tenants, weights=(1, 2, 0.5)).waiting
    for _ in range(50):
        waiting.start(waiting.first())
    listed, arrivals, started = waiting.ordered(), waiting.columns(()).arrival.tolist(), []
    while first := waiting.first():
        started.append(first)
        waiting.start(first)
    assert listed == started
    assert arrivals == [each.arrival for each in started]
    assert waiting.ordered() == []


def test_urgent_arrivals_make_no_request_in_a_long_queue_late(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SIMULATED", 64)
    world, rng = roomy(num_blocks=4000, max_num_seqs=8, max_num_batched_tokens=128), random.Random(0)
    clients = {0: [], -1000: []}
    for tick in range(1600):
        world.run_until(tick * 0.005)
        priority = -1000 if tick > 400 and tick % 10 == 0 else 0
        prompt = rng.choices(range(1, VOCAB), k=8)
        clients[priority] += world.submit(prompt, 4, priority=priority, timeout_s=1 if priority else 5)
    assert len(world.scheduler.batcher.waiting) > 3 * 64
    world.settle()
    for each in clients.values():
        assert Counter(client.reason for client in each).keys() == {Reason.LENGTH, Reason.OVERLOADED}


def test_tenants_start_tokens_in_proportion_to_their_weights():
    first = queued("mixed", 8, 1000, count=3000, tenants=2, weights=(1, 3)).waiting.ordered()[:1000]
    light, heavy = (sum(each.expected_len for each in first if each.request.tenant == name) for name in "01")
    assert 2.8 < heavy / light < 3.2
