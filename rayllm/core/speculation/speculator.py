"""Drafts in a step: those that it verifies, those that it proposes, and the correction once its output is known."""

from collections.abc import Callable

import numpy as np

from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel, Work
from rayllm.core.scheduled_batch import ScheduledBatch
from rayllm.core.sequence import Sequence
from rayllm.core.speculation.catch_up import CatchUp
from rayllm.core.speculation.drafting import Drafting
from rayllm.core.speculation.tuner import DraftCosts, Tuner, best_lengths, draft_work
from rayllm.protocol.speculation import Proposal, SpeculationLimits
from rayllm.protocol.step import ModelRunnerOutput

_REPAID = 2  # a draft model catches up only if the time that it should save is this many times what that takes


class Speculator:
    """Of an engine without speculation, and the base of the other. It lasts for one epoch."""

    def verify(self, batch: ScheduledBatch, shared: bool) -> None:
        """Call it once the step has its decoding sequences. `shared`: prefills want some of what is left."""

    def propose(self, batch: ScheduledBatch, look_ahead: Callable[[Sequence, int], int]) -> None:
        """Call it once the step is complete. `look_ahead` finds slots for up to so many more tokens."""

    def settle(self, batch: ScheduledBatch, result: ModelRunnerOutput) -> None:
        """Make the step's `starts` and `counts` those of the tokens that stand, and take back the rest."""


class DraftingSpeculator(Speculator):
    def __init__(self, limits: SpeculationLimits, capacity: Capacity, cost: CostModel, tuner: Tuner) -> None:
        self._limits, self._capacity, self._cost, self._tuner = limits, capacity, cost, tuner
        self._catch_up = CatchUp(capacity.pool) if limits.method == "draft_model" else None

    def verify(self, batch: ScheduledBatch, shared: bool) -> None:
        room = min(batch.budget // (1 + shared), self._limits.max_step_tokens - batch.decoding)
        for index, sequence in enumerate(batch.sequences):
            if drafting := sequence.drafting:
                count = min(drafting.proposed, room, sequence.num_slots - sequence.num_computed_tokens)
                drafting.continues, drafting.proposed = drafting.proposed > 0, 0
                if count > 0:
                    batch.add_drafts(index, count)
                    room -= count

    def propose(self, batch: ScheduledBatch, look_ahead: Callable[[Sequence, int], int]) -> None:
        limits, tuner, rows = self._limits, self._tuner, batch.decoding
        tuner.steps += 1
        if batch.trial or not 0 < rows <= min(limits.max_sequences, limits.max_step_tokens - 1):
            return
        lengths, saved_s = self._choose(batch)
        draft_rates, contexts = tuner.cost.rates, []
        budget = self._capacity.max_num_batched_tokens
        if self._catch_up:
            budget = max(draft_rates.chunk(0, self._capacity.max_step_time_s, budget), min(budget, 2 * rows + 16))
        for sequence, length in zip(batch.sequences, lengths, strict=False):
            if not (
                length and (drafting := sequence.drafting) and (length := look_ahead(sequence, length + 1) - 1) > 0
            ):
                continue
            proposal: Proposal | None = Proposal(sequence.row, length)
            if self._catch_up:
                left = max(0, sequence.expected_len - sequence.num_computed_tokens) + limits.max_tokens
                worth = left * saved_s / (_REPAID * draft_rates.token or 1e-12)
                proposal = self._catch_up.proposal(sequence, drafting, length, budget, worth)
            if proposal:
                batch.proposals.append(proposal)
                contexts.append(sequence.num_computed_tokens - proposal.behind + proposal.computes)
                drafting.proposed, budget = proposal.tokens, budget - proposal.computes
        if batch.proposals:
            batch.draft_work = draft_work(limits.method, batch.proposals, contexts)

    def settle(self, batch: ScheduledBatch, result: ModelRunnerOutput) -> None:
        tuner, speculated = self._tuner, result.speculated
        for index, sequence in enumerate(batch.sequences[: batch.decoding]):
            if sequence.drafting:
                batch.starts[index] = len(sequence.tokens) - 1
        if speculated is None:
            return
        if batch.draft_work:
            tuner.cost.observe(Work._make(batch.draft_work), speculated.draft_s)
        for index, (planned, verified) in enumerate(zip(batch.drafts, speculated.verified, strict=True)):
            sequence, accepted = batch.sequences[index], result.counts[index] - 1
            if planned and sequence.drafting:
                batch.counts[index] = 1 + accepted
                sequence.num_computed_tokens -= planned - accepted
                sequence.num_placeholders -= planned - accepted
                sequence.num_drafts -= planned
                if verified and not sequence.ended:
                    sequence.drafting.acceptance.observe(accepted, verified, tuner.steps)
                    tuner.observe(accepted, verified)
        drafts = dict(speculated.drafts)
        for sequence in batch.sequences[: batch.decoding] if drafts or batch.proposals else ():
            if sequence.drafting:
                sequence.drafting.tokens = drafts.get(sequence.row, ())

    def _choose(self, batch: ScheduledBatch) -> tuple[list[int], float]:
        """The draft lengths for a next step like this one, and the time that they save on each token."""
        limits, tuner, rates, rows = self._limits, self._tuner, self._cost.rates, batch.decoding
        prior, chances, longest = tuner.acceptance_rate, [], []
        for sequence in batch.sequences[:rows]:
            if sequence.drafting is None and sequence.has_output:
                sequence.drafting = Drafting()
            drafting = sequence.drafting
            room = min(sequence.max_len, limits.max_len) - sequence.num_computed_tokens - 2
            chances.append(drafting.acceptance.rate(prior, tuner.steps) if drafting else 0.0)
            longest.append(min(room, limits.max_tokens) if drafting and not drafting.stopped else 0)
        context = sum(batch.starts[:rows])
        step_s = rates.decode_s(rows, context) + sum(map(rates.prefill_s, batch.starts[rows:], batch.counts[rows:]))
        if max(longest) <= 0 or step_s <= 0:
            return [], 0.0
        tokens = rows + sum(batch.counts[rows:])
        costs = DraftCosts.of(limits.method, rates, tuner.cost.rates, rows, context / rows)
        room = limits.max_step_tokens - rows
        lengths, speedup = best_lengths(np.array(chances), np.array(longest), room, tokens, step_s, costs)
        return lengths, step_s / tokens * (1 - 1 / speedup)


def speculator(capacity: Capacity, cost: CostModel, tuner: Tuner) -> Speculator:
    return DraftingSpeculator(tuner.limits, capacity, cost, tuner) if tuner.limits else Speculator()
