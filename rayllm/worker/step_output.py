"""A step's output, from the moment its work is queued until the device has done it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayllm.kernels.sampling import NOT_FINITE
from rayllm.kernels.transfer import DeviceEvent
from rayllm.protocol.request import TokenLogprobs
from rayllm.protocol.speculation import Speculated
from rayllm.protocol.step import ModelRunnerOutput, SchedulerOutput
from rayllm.worker.input_batch import Ints, Spans

NOT_FINITE_MESSAGE = "the model computed a value that is not finite (NaN or infinity)"
RULED_OUT_MESSAGE = "every token was ruled out by the grammar, `logit_bias` and `min_tokens` together"


class PendingScores(NamedTuple):
    rows: Ints
    tops: Ints  # the alternatives that each asked for
    columns: list[NDArray[Any]]  # those of Scores


@dataclass(slots=True)
class PendingOutput:
    """The device fills its arrays. It shares nothing with the runner, so another thread may wait for it."""

    step: SchedulerOutput
    spans: Spans
    began: DeviceEvent
    ended: DeviceEvent
    sums: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))  # of each token's final state
    tokens: Ints = field(default_factory=lambda: np.zeros(0, np.int32))
    standing: Ints | None = None  # if there were drafts: how many of each sampling row's `tokens` stand
    logprobs: list[PendingScores] = field(default_factory=list)
    prompt_logprobs: list[PendingScores] = field(default_factory=list)
    drafts: tuple[NDArray[np.int64], Ints] | None = None  # the new ones of masked rows: each one's row, and its token
    drafted: DeviceEvent | None = None
    pooled: tuple[NDArray[np.bool_], NDArray[np.float32]] | None = None  # for each row: whether it is whole, its vector
    failures: dict[int, str] = field(default_factory=dict)  # that the host knows of

    def wait(self) -> ModelRunnerOutput:
        elapsed_s, speculated = self.ended.seconds_since(self.began), self._speculated()
        spans, tokens, finite, logprobs = self.spans, self.tokens, np.isfinite(self.sums), _by_row(self.logprobs)
        counts = spans.sampled.astype(np.int32)
        if self.standing is not None:
            indices, _, offsets = spans.draws()
            counts[spans.sampled] = self.standing
            stands = offsets < self.standing.repeat(1 + spans.drafts[spans.sampled])
            tokens, finite[indices[~stands]] = tokens[stands], True
            count_of = dict(zip(spans.rows.tolist(), counts.tolist(), strict=True))
            logprobs = tuple((row, scores[: count_of[row]]) for row, scores in logprobs)
        failures, prompt_logprobs = {}, _by_row(self.prompt_logprobs)
        for row, scores in prompt_logprobs:
            if not all(score.logprob > -np.inf for score in scores):
                failures[row] = NOT_FINITE_MESSAGE
        for i in np.flatnonzero(tokens < 0):
            why = NOT_FINITE_MESSAGE if tokens[i] == NOT_FINITE else RULED_OUT_MESSAGE
            failures[int(spans.rows.repeat(counts)[i])] = why
        if not finite.all():
            broken = spans.rows[~np.logical_and.reduceat(finite, spans.query_starts[:-1])]
            failures.update(dict.fromkeys(broken.tolist(), NOT_FINITE_MESSAGE))
        whole = zip(spans.rows.tolist(), *self.pooled, strict=True) if self.pooled else ()
        pooled = tuple((row, vector.astype("<f4").tobytes()) for row, is_whole, vector in whole if is_whole)
        return ModelRunnerOutput(
            self.step.epoch, self.step.step, counts.tolist(), np.maximum(tokens, 0).tolist(), elapsed_s,
            logprobs, prompt_logprobs, tuple((failures | self.failures).items()), speculated, pooled,
        )  # fmt: skip

    def _speculated(self) -> Speculated | None:
        planned = self.step.drafts
        if not (planned or self.drafted):
            return None
        draft_s = self.drafted.seconds_since(self.ended) if self.drafted else 0.0
        verified, drafts = self.spans.drafts[: len(planned)].tolist(), defaultdict[int, list[int]](list)
        for row, token in zip(*(each.tolist() for each in self.drafts or ()), strict=True):
            drafts[row].append(token)
        by_row = tuple((row, tuple(tokens)) for row, tokens in drafts.items())
        return Speculated(verified, sum(planned) - sum(verified), draft_s, by_row)


def _by_row(pending: list[PendingScores]) -> tuple[tuple[int, tuple[TokenLogprobs, ...]], ...]:
    scored: dict[int, list[TokenLogprobs]] = {}
    for each in pending:
        columns = (column.tolist() for column in (each.rows, each.tops, *each.columns))
        for row, top, logprob, rank, ids, values in zip(*columns, strict=True):
            scored.setdefault(row, []).append(TokenLogprobs(logprob, rank, tuple(ids[:top]), tuple(values[:top])))
    return tuple((row, tuple(scores)) for row, scores in scored.items())
