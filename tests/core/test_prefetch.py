"""Adapters and images under pressure, on the real scheduler, with workers that only keep count."""

import random
from collections import deque

import pytest

from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel
from rayllm.core.scheduler import Scheduler
from rayllm.errors import Reason
from rayllm.protocol.cache import KVPool
from rayllm.protocol.request import Adapter, Choice, Image, Request, Sampling
from rayllm.protocol.step import ModelRunnerOutput, Prefetched

CAPACITY = Capacity(KVPool(24), 4, 24, 50, adapter_slots=2, host_adapters=3, encoding_tokens=40)


class Engine:
    """Its workers insist that a step finds all that it needs."""

    def __init__(self, poison=None):
        self.scheduler, self.poison = Scheduler(CAPACITY, CostModel(), 0.0), poison
        self.reasons, self.now = {}, 0.0
        self.forget()

    def forget(self):
        self.held, self.preparing, self.results, self.rows, self.slots = set(), deque(), deque(), {}, {}

    def crash(self):
        self.scheduler.crashed(self.now)
        self.scheduler.restarted(CAPACITY, self.now, kv_kept=True)
        self.forget()

    def turn(self, prepares=True):
        self.now += 0.1
        step = self.scheduler.schedule(self.now)
        if order := self.scheduler.prefetch():
            new = [each.key for each in (*order.adapters, *order.images)]
            self.held = self.held - set(order.drop) | set(new)
            self.preparing += new
        if self.poison in self.held:
            return self.crash()
        if step:
            self.results.append(self.execute(step))
        if self.preparing and prepares:
            self.scheduler.prefetched(Prefetched(self.preparing.popleft(), 0.1))
        if self.results and (not step or len(self.results) > 1):
            self.scheduler.commit(self.results.popleft(), self.now)
        self.reasons |= {
            (each.request_id, each.choice): each.reason for each in self.scheduler.take_outputs() if each.reason
        }
        return None

    def execute(self, step):
        for each in step.admissions:
            self.rows[each.row] = each
            if each.adapter:
                assert each.adapter[0] in self.held
                self.slots[each.adapter[1]] = each.adapter[0]
        counts = []
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            own = self.rows[row]
            assert own.adapter is None or self.slots[own.adapter[1]] == own.adapter[0]
            assert all(
                each.key in self.held for each in own.images if each.spans[0][0] < start + count and each.end > start
            )
            counts.append(int(start + count >= len(own.tokens)))
        return ModelRunnerOutput(step.epoch, step.step, counts, [7] * sum(counts), 0.01)

    def submit(self, name, pictures=(), adapter=None, n=1, max_tokens=9, **fields):
        images = tuple(Image(key, b"", ((1 + 20 * place, 18),)) for place, key in enumerate(pictures))
        choices = tuple(Choice(draw, (1,) * (3 + 20 * len(images)), max_tokens, draw) for draw in range(n))
        adapter = adapter and Adapter(adapter, "", adapter)
        self.scheduler.add(
            Request(name, choices, Sampling(0), adapter=adapter, images=images, **fields), None, self.now
        )

    def settle(self):
        for _ in range(5000):
            if not self.scheduler.requests:
                return
            self.turn()
        pytest.fail(f"{len(self.scheduler.requests)} requests never ended")


def test_every_request_ends_whatever_it_shares_and_however_little_room_there_is():
    for seed in range(150):
        rng, engine = random.Random(seed), Engine()
        for number in range(25):
            pictures, adapter = rng.choices("abcde", k=rng.choice([0, 1, 2, 3, 4])), rng.choice([None, *"VWXYZ"])
            fields = {"priority": rng.choice([0, 0, -5]), "tenant": rng.choice("st")}
            engine.submit(str(number), pictures, adapter, rng.choice([1, 2]), rng.randint(1, 30), **fields)
            for _ in range(rng.randrange(8)):
                engine.turn(prepares=rng.random() < 0.5)
            if rng.random() < 0.1:
                engine.scheduler.abort(str(rng.randint(0, number)))
            if rng.random() < 0.05:
                engine.crash()
        engine.settle()
        assert set(engine.reasons.values()) == {Reason.LENGTH}, seed
        assert len(engine.held) <= 3 + 4


def test_text_starts_while_images_that_overfill_the_cache_are_encoded():
    engine = Engine()
    engine.submit("pictures", "abcd")
    engine.submit("text")
    for _ in range(30):
        engine.turn(prepares=False)
    assert engine.reasons == {("text", 0): Reason.LENGTH}


def test_busy_adapters_cannot_keep_another_out_of_host_memory():
    engine = Engine()
    for number in range(400):
        engine.submit(str(number), adapter="XYZ"[number % 3])
        if number == 10:
            engine.submit("rare", adapter="W")
        for _ in range(4):
            engine.turn()
    assert ("rare", 0) in engine.reasons


def test_an_image_that_kills_its_encoder_is_found_and_no_other_request_is_lost():
    engine = Engine(poison="p")
    for name in "a", "p", "b":
        engine.submit(name, name)
    engine.settle()
    engine.turn()
    assert engine.reasons == {("a", 0): Reason.LENGTH, ("p", 0): Reason.POISON_REQUEST, ("b", 0): Reason.LENGTH}
