"""What a step and an admission cost the driver, in CPU time, with no process but this one.

python -m benchmarks.host.driver
"""

import gc
import logging
import random
import statistics
from collections import Counter, defaultdict, deque
from itertools import count
from time import thread_time

from benchmarks.host.fake_worker import FakeModel, step_s
from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel, Work
from rayllm.core.scheduler import Scheduler
from rayllm.engine.queue_positions import QueuePositions
from rayllm.engine.saturation import Saturation
from rayllm.protocol.cache import KVPool
from rayllm.protocol.codec import MessageDecoder, encode
from rayllm.protocol.request import Choice, Event, Request, Sampling
from rayllm.protocol.step import ModelRunnerOutput, SchedulerOutput
from rayllm.serve.garbage import CHECK_EVERY_S, YOUNG_IN_DRIVER, GarbagePolicy
from rayllm.serve.token_stream import Outputs

BLOCK = 16
ARRIVALS = 16  # in a step, while a queue fills: 1,400 a second
PARTS = ("schedule", "commit", "encode step", "decode result", "hand over", "upkeep")
_TEXT = tuple(random.Random(0).choices(range(100, 40000), k=1 << 17))


class Driver:
    """The engine loop's work on a real scheduler, in simulated time, with each part of it on a stopwatch."""

    def __init__(self, rows, pool_tokens):
        self.now = 0.0
        self.spent_s = defaultdict(list)
        self.events = Counter()
        self._cost, self._model, self._steps = CostModel(), FakeModel(), deque()
        for size in (1, 8, 64, 512, 2048):
            work = Work.of(SchedulerOutput(0, 0, [0], [0], [size]))
            self._cost.observe(work, step_s(work))
        unbounded = {"max_queued_requests": 1 << 30, "max_queued_tokens": 1 << 40}
        self.scheduler = Scheduler(
            Capacity(KVPool(pool_tokens // BLOCK), rows, 8192, **unbounded), self._cost, self.now
        )
        self._positions, self._saturation, self._results = (
            QueuePositions(),
            Saturation("fake"),
            MessageDecoder(ModelRunnerOutput),
        )
        self._numbers = count()
        self._garbage = GarbagePolicy(self.scheduler.requests.__len__, YOUNG_IN_DRIVER)
        self._check_garbage_at = 0.0

    def submit(self, length, output, shared=0, **options):
        """The prompt's first `shared` tokens are the same in all requests."""
        number = next(self._numbers)
        prompt = (*_TEXT[:shared], number, *_TEXT[shared + 1 : length])
        request = Request(f"{number:016x}", (Choice(0, prompt, output),), Sampling(seed=0), **options)
        self._timed("admit", self.scheduler.add, request, None, self.now)

    def step(self):
        while step := self._timed("schedule", self.scheduler.schedule, self.now):
            self._timed("encode step", encode, step)
            self._steps.append(step)
        step = self._steps.popleft()
        (result,) = self._timed("decode result", list, self._results.feed(encode(self._model.run(step))))
        self.now += result.elapsed_s
        self._timed("commit", self.scheduler.commit, result, self.now)
        outputs = self.scheduler.take_outputs()
        self._timed("hand over", lambda: encode(Outputs.of(outputs)))
        self._timed("upkeep", self._upkeep, step, result)
        self.events.update(output.reason or output.note.event for output in outputs if output.reason or output.note)

    def _upkeep(self, step, result):
        self._cost.observe(Work.of(step), result.elapsed_s)
        self.scheduler.expire(self.now)
        self._saturation.check(self.scheduler, self.now)
        if positions := self._positions.updates(self.scheduler.batcher.waiting, self.now):
            encode(Outputs.of(positions))
        if self.now >= self._check_garbage_at:
            self._check_garbage_at = self.now + CHECK_EVERY_S
            self._garbage.check()

    def _timed(self, part, call, *args):
        began = thread_time()
        value = call(*args)
        self.spent_s[part].append(thread_time() - began)
        return value


def decoding(sequences, length, waiting=0, lacking="rows", steps=1024):
    """Seconds a step for each part, and for the worst step, while `waiting` requests lack "rows" or "blocks".

    The last figure is the worst step while those requests arrive, with their admission.
    """
    output, shared = 4096, max(0, length - 1024)  # long prompts begin alike, or the set-up would take minutes
    pool_tokens = shared + sequences * (length - shared + output + 2 * BLOCK)
    driver = Driver(sequences + (lacking == "blocks"), pool_tokens)
    for _ in range(sequences):
        driver.submit(length, output, shared)
    while not all(sequence.has_output for sequence in driver.scheduler.sequences()):
        driver.step()

    def timed_step(arrivals=()):
        began = thread_time()
        for place in arrivals:
            driver.submit(*((128, 4 * output) if place else (length, 4 * output, shared)))
        driver.step()
        return thread_time() - began

    filling_s = [timed_step(range(waiting)[first : first + ARRIVALS]) for first in range(0, waiting, ARRIVALS)]
    driver.spent_s.clear()
    worst_s = max(timed_step() for _ in range(steps))
    assert (len(driver.scheduler.batcher.running), len(driver.scheduler.batcher.waiting)) == (sequences, waiting)
    means_s = {part: sum(driver.spent_s[part]) / steps for part in PARTS}
    return means_s | {"worst step": worst_s, "worst filling": max(filling_s, default=0.0)}


def admitting(waiting, deadline, tenants=1, urgent=False, arrivals=600, queued_s=None):
    """At about three times capacity: the mean seconds for an arrival, for the worst call, and the share admitted.

    `deadline` is a multiple of the time that the queue needs, so 1 is as tight as can be. `queued_s` is
    the timeout of those in the queue.
    """
    driver, length, output = Driver(256, 1 << 20), 256, 128
    for number in range(256 + waiting):
        driver.submit(length, output, tenant=str(number % tenants), timeout_s=queued_s)
    for _ in range(output):
        driver.step()
    ahead = len(driver.scheduler.batcher.waiting)
    timeout_s = deadline and deadline * 1.1 * driver.now / (256 + waiting - ahead) * (ahead + 512)
    driver.spent_s.clear()
    driver.events.clear()
    for number in range(arrivals):
        driver.submit(length, output, tenant=str(number % tenants), priority=-1000 * urgent, timeout_s=timeout_s)
        if number % 6 == 5:
            driver.step()
    worst_s = max(map(max, driver.spent_s.values()))
    return statistics.fmean(driver.spent_s["admit"]), worst_s, driver.events[Event.ADMITTED] / arrivals


def main():
    logging.disable(logging.WARNING)
    gc.freeze()  # as Serve does once a replica has started
    print(
        f"{'256 decoding, µs a step':44}" + "".join(f"{part:>15}" for part in (*PARTS, "worst step", "worst filling"))
    )
    for length, waiting, lacking in (
        (128, 0, "rows"),
        (100_000, 0, "rows"),
        (128, 10_000, "rows"),
        (100_000, 10_000, "blocks"),
    ):
        name = f"{length} tokens, {waiting} waiting" + f" for {lacking}" * bool(waiting)
        figures = decoding(256, length, waiting, lacking)
        print(f"{name:44}" + "".join(f"{1e6 * each_s:15.0f}" for each_s in figures.values()), flush=True)
    print(f"\n{'An arrival with 10,000 waiting':44}{'µs':>15}{'worst':>15}{'admitted':>15}")
    for name, options in {
        "no deadlines": {"deadline": None},
        "far deadlines": {"deadline": 4},
        "tight deadlines": {"deadline": 1},
        "tight deadlines, 4 API keys": {"deadline": 1, "tenants": 4},
        "tight deadlines, passing the queue": {"deadline": 1, "urgent": True, "arrivals": 60},
        "the same, with deadlines in the queue": {"deadline": 1, "urgent": True, "arrivals": 60, "queued_s": 45},
    }.items():
        each_s, worst_s, share = admitting(10_000, **options)
        print(f"{name:44}{1e6 * each_s:15.0f}{1e6 * worst_s:15.0f}{share:15.0%}", flush=True)


if __name__ == "__main__":
    main()
