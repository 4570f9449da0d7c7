"""When each admitted sequence will finish, and what that means for the requests that arrive next."""

import math
from dataclasses import dataclass

import numpy as np

from rayllm.core.admission.timeline import Timeline
from rayllm.core.batcher import Batcher
from rayllm.core.columns import Columns
from rayllm.core.cost import Rates
from rayllm.core.policy import may_overtake, may_overtake_streams, prefill_budget_s
from rayllm.core.sequence import Sequence
from rayllm.core.simulator import Job

MARGIN = 1.1  # predicted times are multiplied by this
MAX_AGE_S = 1.0
MAX_DRIFT = 1 / 32  # the share of a queue that may come or go before it is simulated again; well within the margin


@dataclass(slots=True)
class _Tail:
    """The last sequence in one tenant's long queue."""

    job: Job
    priority: int
    tenants: float  # that take turns until it starts, each by its weight over this one's
    slack_s: float  # the least among the sequences that are unfinished by then
    added_s: float = 0.0  # how far later arrivals have moved the end of this queue


class Forecast:
    """Simulating the queue for each arrival would starve the steps under overload, so one forecast serves many.

    Times count from `made_at`. A sequence's slack is the delay that it can take and still meet its deadline.
    """

    def __init__(
        self, batcher: Batcher, rates: Rates, now: float, free_at: float, admitted: Columns | None = None
    ) -> None:
        """`admitted` has the running sequences and then the queue, if they are not as the batcher has them."""
        self.made_at, self._free_at, self._batcher, self._rates = now, free_at, batcher, rates
        self._admitted = admitted or batcher.waiting.columns(batcher.running)
        timeline = Timeline(self._admitted, batcher, rates, free_at - now)
        self._finish_s, self._due_s = timeline.finish_s, self._admitted.deadline - now
        self.backlog_s = MARGIN * float(self._finish_s.max(initial=free_at - now))
        self._late_s = np.maximum(MARGIN * self._finish_s - self._due_s, 0.0)
        self.any_late = bool(self._late_s.any())
        self._slacks_s = _slack_s(self._finish_s, self._due_s)
        self._least_slack_s, self._longest = float(self._slacks_s.min(initial=math.inf)), timeline.longest_prefill
        self._added_at_worst_s = 0.0  # by later arrivals
        self._tails: dict[str, _Tail] = {}
        weights = {batcher.waiting.tenant_numbers[name]: each.weight for name, each in batcher.waiting.shares.items()}
        for tenant, share in batcher.waiting.shares.items():
            if len(share) * MAX_DRIFT >= 1 and (last := timeline.last.get(batcher.waiting.tenant_numbers[tenant])):
                job, priority = last
                later = (number for number, (other, _) in timeline.last.items() if other.start_s >= job.start_s)
                tenants = sum(weights.get(number, 1.0) for number in later) / share.weight
                least_s = float(self._slacks_s[self._finish_s >= job.first_token_s].min(initial=math.inf))
                self._tails[tenant] = _Tail(job, priority, tenants, least_s)

    def late_s(self, arrivals: list[Sequence]) -> float:
        return float(self._late_s[self._are(arrivals)].max())

    def without(self, arrivals: list[Sequence]) -> tuple["Forecast", float]:
        """The forecast without them, and the most by which they delay a sequence beyond its slack in that one."""
        rest = np.flatnonzero(~self._are(arrivals))
        other = Forecast(self._batcher, self._rates, self.made_at, self._free_at, self._admitted.take(rest))
        harms_s = (self._finish_s[rest] - other._finish_s - other._slacks_s)[self._late_s[rest] > 0]
        return other, float(harms_s.max(initial=0.0))

    def _are(self, arrivals: list[Sequence]) -> np.ndarray:
        """No sequence has arrived after them."""
        return self._admitted.arrival >= arrivals[0].arrival

    def estimate(self, arrivals: list[Sequence], now: float) -> tuple[float, float] | None:
        """By how much they would be late, and would make others late. None if only a new forecast can tell."""
        age_s = now - self.made_at
        if age_s <= MAX_AGE_S and self._at_worst(arrivals, now)[1] >= MAX_AGE_S:
            return 0.0, 0.0
        own = self._tail_of(arrivals)
        tail = own or max(self._tails.values(), key=lambda each: each.job.start_s, default=None)
        if tail is None or max(age_s, tail.added_s) > MAX_DRIFT * tail.job.start_s:
            return None
        delay_s, finish_s = self._behind(tail, arrivals)
        if own:
            return now + MARGIN * (finish_s - age_s) - arrivals[0].deadline, delay_s - tail.slack_s
        return (0.0, delay_s - tail.slack_s) if delay_s > tail.slack_s else None  # anywhere, they delay the very last

    def add(self, arrivals: list[Sequence], now: float) -> None:
        """Allow for sequences that were admitted without a new forecast."""
        self._added_at_worst_s, self._least_slack_s = self._at_worst(arrivals, now)
        if (own := self._tail_of(arrivals)) is None:
            self._tails.clear()
            return
        delay_s, finish_s = self._behind(own, arrivals)
        least_s = min(own.slack_s - delay_s, float(_slack_s(finish_s, arrivals[0].deadline - self.made_at)))
        for tail in self._tails.values():
            if tail.job.start_s >= own.job.start_s:
                tail.added_s += delay_s * (own.tenants if tail is own else 1)
                tail.slack_s -= delay_s
            if tail.job.start_s < finish_s:
                tail.slack_s = min(tail.slack_s, least_s)

    def _tail_of(self, arrivals: list[Sequence]) -> _Tail | None:
        """Their tenant's, unless they would go ahead of it."""
        request, step_tokens = arrivals[0].request, self._batcher.capacity.max_num_batched_tokens
        tail = self._tails.get(request.tenant)
        overtakes = self._longest > step_tokens and any(may_overtake(each.size, self._longest) for each in arrivals)
        overtakes |= any(may_overtake_streams(each.size, self._batcher.waiting.mid_stream_size) for each in arrivals)
        return tail if tail and request.priority >= tail.priority and not overtakes else None

    def _behind(self, tail: _Tail, arrivals: list[Sequence]) -> tuple[float, float]:
        """The engine's time that they take, and when the last of them finishes."""
        job, steps = tail.job, [each.expected_len - len(each.tokens) + 1 for each in arrivals]
        step_s = max((job.finish_s - job.first_token_s) / (job.decodes or 1), self._rates.decode_s(1, job.length))
        prefill_s = sum(self._rates.prefill_s(len(each.tokens) - each.size, each.size) for each in arrivals)
        delay_s = prefill_s + sum(steps) * step_s / job.batch_size
        return delay_s, job.first_token_s + tail.added_s + delay_s * tail.tenants + max(steps) * step_s

    def _at_worst(self, arrivals: list[Sequence], now: float) -> tuple[float, float]:
        """The delay so far and the least slack, if they ran one by one, first, in steps as long as a step may be."""
        decode_s = self._rates.decode_s(len(self._batcher.running), 0)
        step_s = decode_s + prefill_budget_s(self._batcher.capacity, decode_s, decoding=1)
        steps = sum(each.expected_len - len(each.tokens) + 1 for each in arrivals)
        delay_s = steps * step_s + 2 * sum(self._rates.prefill_s(0, len(each.tokens)) for each in arrivals)
        added_s = self._added_at_worst_s + delay_s
        return added_s, min(self._least_slack_s - delay_s, arrivals[0].deadline - now - self.backlog_s - added_s)


def _slack_s(finish_s: np.ndarray | float, deadline_s: np.ndarray | float) -> np.ndarray:
    """One that has drifted into the margin must be kept from drifting further. One that is late anyway has no claim."""
    slack_s = np.array(math.inf)
    for margin in 1.0, 1.05, MARGIN:
        slack_s = np.where(margin * finish_s <= deadline_s, deadline_s / margin - finish_s, slack_s)
    return slack_s
