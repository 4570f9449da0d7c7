"""The draft lengths that give the most tokens a second, going by measured acceptance and measured costs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayllm.core.cost import CostModel, Rates, Work
from rayllm.core.speculation.drafting import Acceptance
from rayllm.protocol.health import SpeculationStats
from rayllm.protocol.speculation import Method, Proposal, SpeculationLimits

FIRST_GUESS = 0.7  # of the acceptance rate


class DraftCosts(NamedTuple):
    """The seconds that drafts add to a step."""

    fixed: float  # if there are any
    depth: float  # for each token of the longest
    token: float  # for each token, to make it and to verify it

    @staticmethod
    def of(method: Method, rates: Rates, draft_rates: Rates, rows: int, context: float) -> "DraftCosts":
        """`context` is each row's."""
        verify_s = rates.token + rates.pair * context
        if method == "ngram":
            return DraftCosts(draft_rates.decode_s(rows, rows * context), 0.0, verify_s)
        draft_s = draft_rates.decode_s(1, context) - draft_rates.step
        return DraftCosts(rows * draft_rates.token, draft_rates.step, verify_s + draft_s)


def best_lengths(
    rates: NDArray[np.float64], longest: NDArray[np.int64], room: int, tokens: int, step_s: float, costs: DraftCosts
) -> tuple[list[int], float]:
    """Each row's draft length, and the speed-up, for a step that without drafts computes `tokens` in `step_s`.

    A draft token is worth the chance that it is accepted, so it takes the likeliest few of all the rows'.
    `room` bounds their number.
    """
    depths = np.arange(1, longest.max() + 1)
    chances = np.where(depths <= longest[:, None], rates[:, None] ** depths, 0.0).ravel()
    order = np.argsort(-chances, kind="stable")[:room]
    rows, depth = np.divmod(order, len(depths))
    added_s = costs.fixed + costs.depth * (np.maximum.accumulate(depth) + 1) + costs.token * np.arange(1, len(rows) + 1)
    speedups = (1 + chances[order].cumsum() / tokens) / (1 + added_s / step_s)
    best = int(speedups.argmax())
    count = best + 1 if speedups[best] > 1 else 0
    return np.bincount(rows[:count], minlength=len(rates)).tolist(), max(1.0, float(speedups[best]))


def draft_work(method: Method, proposals: list[Proposal], contexts: list[int]) -> Work:
    if method == "ngram":
        return Work(1, len(proposals), sum(contexts), 0)
    passes = [max(each.tokens, 1) for each in proposals]
    tokens = [count - 1 + max(each.computes, 1) for count, each in zip(passes, proposals, strict=True)]
    return Work(max(passes), sum(tokens), int(np.dot(passes, contexts)), int(np.dot(tokens, contexts)))


class Tuner:
    """What an engine has learnt of its proposer. It outlives a crash."""

    def __init__(self) -> None:
        self.limits: SpeculationLimits | None = None
        self.cost = CostModel()  # of proposing
        self.steps = 0
        self._acceptance = Acceptance(memory=1.0)  # of all sequences, and so the prior of each
        self._drafts = self._draft_tokens = 0
        self._accepted: list[int] = []  # the drafts of which 0, 1, 2... tokens were

    def start(self, limits: SpeculationLimits | None, timings: tuple[tuple[Proposal, float], ...] = ()) -> None:
        self.limits = limits
        if limits:
            self._accepted = self._accepted or [0] * (limits.max_tokens + 1)
            for proposal, elapsed_s in timings:
                self.cost.observe(draft_work(limits.method, [proposal], [proposal.behind]), elapsed_s)

    @property
    def acceptance_rate(self) -> float:
        return self._acceptance.rate(FIRST_GUESS, self.steps)

    def observe(self, accepted: int, verified: int) -> None:
        self._acceptance.observe(accepted, verified, self.steps)
        self._drafts += 1
        self._draft_tokens += verified
        self._accepted[accepted] += 1

    def speedup(self, rates: Rates, rows: int, context: float) -> float:
        """What a forecast may count on for so many decoding rows. A lookup's gain depends on the text: none."""
        limits = self.limits
        if not limits or limits.method == "ngram" or self._drafts < 32:
            return 1.0
        return expected_speedup(limits, rates, self.cost.rates, self.acceptance_rate, rows, context)

    def stats(self) -> SpeculationStats | None:
        if self.limits is None:
            return None
        by_position = tuple(sum(self._accepted[position:]) for position in range(1, len(self._accepted)))
        return SpeculationStats(self.limits.method, self._drafts, self._draft_tokens, by_position)


def expected_speedup(
    limits: SpeculationLimits, rates: Rates, draft_rates: Rates, acceptance: float, rows: int, context: float
) -> float:
    """For rows that are all alike, and a step without prefill."""
    if not 0 < rows <= min(limits.max_sequences, limits.max_step_tokens - 1) or context >= limits.max_len:
        return 1.0
    costs = DraftCosts.of(limits.method, rates, draft_rates, rows, context)
    alike, room = (np.full(rows, acceptance), np.full(rows, limits.max_tokens)), limits.max_step_tokens - rows
    return best_lengths(*alike, room, rows, rates.decode_s(rows, rows * context), costs)[1]
