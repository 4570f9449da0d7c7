"""Predicts when the batcher will finish each sequence. Admission control and `rayllm plan` both use this."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heappop, heappush

from rayllm.core.capacity import Capacity
from rayllm.core.cost import Rates
from rayllm.core.policy import MIN_CHUNK, prefill_budget_s


@dataclass(slots=True)
class Job:
    """The work that one sequence has left. The simulator fills in the fields after `arrival_s`."""

    length: int  # tokens, once it is prefilled
    prefill: int  # tokens
    decodes: int  # steps, after the prefill
    blocks: int = 0  # that it holds by its end
    running: bool = False  # it has its row and blocks already
    arrival_s: float = 0.0
    start_s: float = 0.0
    first_token_s: float = 0.0
    finish_s: float = 0.0
    batch_size: int = 0  # at its first token


class Simulator:
    """It skips from one change of the batch to the next, so a long output costs it no more than a short one."""

    def __init__(self, capacity: Capacity, rates: Rates, free_rows: int, free_blocks: int) -> None:
        self._capacity, self._rates, self._rows, self._blocks = capacity, rates, free_rows, free_blocks
        self.stalled = self.time_bound = False  # a job has waited for room; time, not tokens, bounded the last chunk
        self._step = 0.0  # its fraction is the share of the current step's prefill budget that is spent
        self._decode_s = rates.step  # a step's time without prefills
        self._prefilled: list[Job] = []  # they get their first token from the current step
        self._decoding: list[tuple[int, float, int, Job]] = []  # a heap of: last step, cost in a step, tie-break, job
        self._freed: deque[tuple[int, int]] = deque()  # for each finished job: the step that can use its room, blocks

    def run(self, jobs: Iterable[Job], now_s: float = 0.0) -> float:
        """Runs the jobs in order, and returns the time when the last has finished."""
        self.start(jobs, now_s)
        while self._decoding:
            self._advance(math.inf)
        return self._now_s

    def start(self, jobs: Iterable[Job], now_s: float) -> float:
        """Likewise, until the last has its first token."""
        self._now_s = now_s
        for job in jobs:
            while self._now_s < job.arrival_s and (self._prefilled or self._decoding):
                self._advance(int(self._step + (job.arrival_s - self._now_s) / self._decode_s) + 1)
            self._now_s = job.arrival_s if job.arrival_s > self._now_s else self._now_s
            if not job.running:
                self._allocate(job.blocks)
            self._prefill(job)
        while self._prefilled:
            self._advance(math.inf)
        return self._now_s

    def steps_left(self, jobs: Iterable[Job]) -> list[float]:
        """For each of these jobs that `start` has run: 0 if it has finished."""
        left = {key: last - self._step for last, _, key, _ in self._decoding}
        return [left.get(id(job), 0.0) for job in jobs]

    def _allocate(self, blocks: int) -> None:
        self._rows, self._blocks = self._rows - 1, self._blocks - blocks
        while (self._rows < 0 or self._blocks < 0) and ((busy := self._prefilled or self._decoding) or self._freed):
            if busy and (step := self._freed[0][0] if self._freed else math.inf) > self._step:
                self.stalled = True
                self._advance(step)
            else:
                self._rows, self._blocks = self._rows + 1, self._blocks + self._freed.popleft()[1]

    def _prefill(self, job: Job) -> None:
        job.start_s, capacity, left = self._now_s, self._capacity, float(job.prefill)
        token_s = self._rates.prefill_s(job.length - job.prefill, job.prefill) / (left or 1) or 1e-12
        while left > 0:
            chunk = tokens if (tokens := capacity.max_num_batched_tokens - len(self._decoding)) > 0 else 1e-6
            budget_s = prefill_budget_s(capacity, self._decode_s, len(self._decoding))
            self.time_bound = chunk * token_s > budget_s
            chunk = min(chunk, max(budget_s / token_s, MIN_CHUNK)) if self.time_bound else chunk
            self._advance(end := self._step + left / chunk, chunk * token_s)
            left = (end - self._step) * chunk
        self._prefilled.append(job)

    def _advance(self, until: float, prefill_s: float = 0.0) -> None:
        """Run up to that step, or until the batch changes. Each step has `prefill_s` of prefill."""
        decoding, rates = self._decoding, self._rates
        change = math.ceil(self._step - 1e-6) if self._prefilled else decoding[0][0] if decoding else math.inf
        step = until if until < change else change
        self._now_s += (step - self._step) * (self._decode_s + prefill_s)
        self._step = step
        while step == change and self._prefilled:
            job = self._prefilled.pop()
            cost_s = rates.decode_s(1, job.length + job.decodes / 2) - rates.step
            heappush(decoding, (int(step) + job.decodes, cost_s, id(job), job))
            self._decode_s += cost_s
            job.first_token_s, job.batch_size = self._now_s, len(decoding) + len(self._prefilled)
        while decoding and decoding[0][0] <= step:
            last, cost_s, _, job = heappop(decoding)
            job.finish_s = self._now_s
            self._decode_s -= cost_s
            self._freed.append((last + 1, job.blocks))  # the next step was scheduled before this one ended
