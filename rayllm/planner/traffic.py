"""What one replica gives a steady flow of like requests, going by the scheduler's simulator."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice
from statistics import fmean
from typing import Literal

from rayllm.core.capacity import Capacity
from rayllm.core.cost import Rates
from rayllm.core.simulator import Job, Simulator
from rayllm.protocol.cache import BLOCK_SIZE, KVPool

SUSTAINED_LOAD = 0.8  # of the limit. Requests come in bursts, and at the limit the queue that one leaves never drains.
# The gaps between random arrivals. The seed gives a typical sample: its mean wait for one server is that of theory.
GAPS = random.Random(81).sample([-math.log((rank + 0.5) / 500) for rank in range(500)], 500)
_ROUNDS, _SETTLED = 12, 0.01  # the most runs of the simulator for one rate, and the change that is not worth another

Bottleneck = Literal["prefill", "decode", "blocks", "rows", "step tokens", "step time"]


@dataclass(frozen=True, slots=True)
class Workload:
    input_len: int
    output_len: int
    shared_prefix: float = 0.0  # the share of a prompt with which every prompt begins
    request_rate: float | None = None  # the target, in requests a second
    acceptance_rate: float = 0.7  # of a draft token, if those before it are accepted
    prefilled: bool = False  # by other replicas, which leave it only a prompt's last token

    @property
    def length(self) -> int:
        return self.input_len + self.output_len

    @property
    def cached_len(self) -> int:
        """Only whole blocks are cached, and a prompt's last token is always computed."""
        return min(round(self.shared_prefix * self.input_len), self.input_len - 1) // BLOCK_SIZE * BLOCK_SIZE

    def room(self, pool: KVPool, chunk: int) -> int:
        """How many requests the pool holds at once. They have one copy of their prefix."""
        apart = pool.holds(self.length, chunk)
        if not (apart and self.cached_len):
            return apart
        rest = replace(pool, num_blocks=pool.num_blocks - pool.blocks_for(self.cached_len))
        return max(apart, rest.holds(self.length - self.cached_len, chunk))


@dataclass(frozen=True, slots=True)
class Service:
    """What clients see at one rate of arrivals. Times are means."""

    requests_per_s: float
    running: float
    first_token_s: float  # infinite at the limit, where the queue has no steady length
    between_tokens_s: float
    speculation_speedup: float | None = None  # of that time. No rate counts on it, as admission control does not


@dataclass(frozen=True, slots=True)
class Forecast:
    alone: Service
    target: Service | None  # if there is a target, and it is within the sustained rate
    sustained: Service
    limit: Service
    bottleneck: Bottleneck
    prefill_share: float  # of the time, at the limit
    decode_share: float  # and the rest is each step's fixed cost, mostly reading the weights


def forecast(
    workload: Workload, capacity: Capacity, rates: Rates, unread_s: Callable[[float], float] = lambda tokens: 0.0
) -> Forecast:
    """`rates` are for a step that reads every expert, and a step of some tokens is `unread_s` shorter."""
    prompt, decodes = workload.input_len, workload.output_len - 1  # the first token comes from the prefill
    fresh, chunk = 1 if workload.prefilled else prompt - workload.cached_len, capacity.max_num_batched_tokens
    held, chunks = workload.room(capacity.pool, chunk), math.ceil(fresh / chunk)
    rows = min(held, capacity.max_num_seqs)  # requests are alike, so rows can stand for the KV cache too
    prefill_s, token_s = rates.prefill_s(prompt - fresh, fresh), rates.decode_s(1, prompt + decodes / 2) - rates.step
    lone_s = rates.step - unread_s(1) + token_s
    alone = Service(0.0, 1, prefill_s + chunks * (rates.step - unread_s(fresh / chunks)), lone_s)
    alone = replace(
        alone, first_token_s=alone.first_token_s + (capacity.stages - 1) * prefill_s / chunks
    )  # the last chunk's way

    def simulate(rate: float, count: int, step_s: float) -> tuple[Service, Simulator]:
        """Leaves out the requests that fill the batch and drain it. The first are cut short, to stagger the ends."""
        arrivals = enumerate(islice(accumulate(cycle(GAPS)), count + 3 * rows), 1)
        jobs = [Job(prompt, fresh, min(decodes, decodes * nth // rows), arrival_s=at / rate) for nth, at in arrivals]
        (simulator := Simulator(capacity, rates._replace(step=step_s), rows, free_blocks=0)).run(jobs)
        steady = jobs[2 * rows : -rows]
        rate = rate if rate < math.inf else count / (jobs[-rows].start_s - steady[0].start_s)
        between_s = max(fmean(job.finish_s - job.first_token_s for job in steady) / (decodes or 1), lone_s)
        first_s = fmean(job.first_token_s - job.arrival_s for job in steady) + between_s  # for the step in flight
        running = rate * fmean(job.finish_s - job.start_s for job in steady)
        return Service(rate, running, max(first_s, alone.first_token_s), between_s), simulator

    def measure(rate: float, count: int) -> tuple[Service, Simulator]:
        """A step's time depends on the experts that its batch chooses, and the batch on that time. This settles it."""
        step_s = rates.step
        for _ in range(_ROUNDS):
            service, simulator = simulate(rate, count, step_s)
            batch = max(1.0, service.running)
            prefilling = chunks * batch / (chunks + decodes)  # prompts in a step, on average
            with_prompt_s, share = unread_s(batch + max(1.0, prefilling) * fresh / chunks), min(1.0, prefilling)
            last_s, step_s = step_s, rates.step - share * with_prompt_s - (1 - share) * unread_s(batch)
            if abs(step_s - last_s) < _SETTLED * last_s:
                break
        return service, simulator

    limit, saturated = measure(math.inf, rows * math.ceil(200 / rows))
    count, rate = len(GAPS) * math.ceil(rows / len(GAPS)), workload.request_rate
    sustained, _ = measure(SUSTAINED_LOAD * limit.requests_per_s, count)
    target = measure(rate, count)[0] if rate and rate <= sustained.requests_per_s else None
    between_s = max(limit.between_tokens_s, sustained.between_tokens_s)
    limit = Service(limit.requests_per_s, limit.running, math.inf, between_s)
    prefill, decode = limit.requests_per_s * prefill_s, limit.requests_per_s * decodes * token_s
    bottleneck: Bottleneck = "step time" if saturated.time_bound else "step tokens"
    if prefill + decode > 2 / 3:  # else larger steps could add half as much again, so what bounds them is to blame
        bottleneck = "prefill" if prefill > decode else "decode"
    elif saturated.stalled:
        bottleneck = "blocks" if held < capacity.max_num_seqs else "rows"
    return Forecast(alone, target, sustained, limit, bottleneck, prefill, decode)
