"""What a worker's host remembers of each running sequence between steps, in tables with one row for each."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rayllm.kernels.interface import StepShape
from rayllm.kernels.sampling import SETTINGS, Draws
from rayllm.protocol.cache import BLOCK_SIZE
from rayllm.protocol.step import Admission, SchedulerOutput

Ints = NDArray[np.int32]
RowMasks = tuple[Ints, NDArray[np.uint8]]  # as in Draws

_EXTREME = 1e30  # settings are float32: beyond this they would round to 0 or infinity, and change nothing more


class Spans(NamedTuple):
    """A step, laid out sequence by sequence."""

    rows: Ints  # [sequences]
    starts: Ints  # [sequences]
    ends: Ints  # [sequences]
    query_starts: Ints  # [sequences + 1]
    sampled: NDArray[np.bool_]  # [sequences] whether the step reaches the sequence's last token and draws another
    drafts: Ints  # [sequences] how many of its tokens are drafts. With any, `starts` and `ends` are upper bounds

    @staticmethod
    def of(
        rows: Ints, starts: Ints, ends: Ints, sampled: NDArray[np.bool_] | None = None, drafts: Ints | None = None
    ) -> "Spans":
        query_starts, none = np.zeros(len(rows) + 1, np.int32), np.zeros(len(rows), np.int32)
        np.cumsum(ends - starts, out=query_starts[1:])
        sampled = none.astype(np.bool_) if sampled is None else sampled
        return Spans(rows, starts, ends, query_starts, sampled, none if drafts is None else drafts)

    def shape(self) -> StepShape:
        counts, ends = (self.ends - self.starts).tolist(), self.ends.tolist()
        return StepShape(len(counts), sum(counts), max(counts), max(ends), list(zip(counts, ends, strict=True)))

    def by_token(self) -> tuple[Ints, Ints]:
        """Each token's row and position."""
        counts = self.ends - self.starts
        offsets = np.repeat(self.starts - self.query_starts[:-1], counts)
        return np.repeat(self.rows, counts), np.arange(self.query_starts[-1], dtype=np.int32) + offsets

    def draws(self) -> tuple[Ints, Ints, Ints]:
        """For each token from which the step samples: its index in the step, its row, and the drafts up to it."""
        counts = (1 + self.drafts) * self.sampled
        offsets = np.arange(counts.sum(), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts).repeat(counts)
        return (self.query_starts[1:] - counts).repeat(counts) + offsets, self.rows.repeat(counts), offsets


class InputBatch:
    def __init__(self, count: int, groups: int) -> None:
        self.lengths = np.zeros(count, np.int32)  # upper bounds, for rows that have had drafts
        self.proposed = np.zeros(count, np.int32)  # the drafts that follow a row's last token
        self._speculated = np.zeros(count, np.bool_)
        self.settings = np.zeros(count, SETTINGS)
        self.logprobs = np.full(count, -1, np.int32)  # alternatives to report, or -1 for no logprobs at all
        self.prompt_logprobs = np.full(count, -1, np.int32)
        self._samples = np.zeros(count, np.bool_)
        self._table_lens = np.zeros((groups, count), np.int32)
        # A row's biases are its logit_bias and then, under `min_tokens`, -inf for each stop token.
        self._biases = [(np.zeros(0, np.int32), np.zeros(0, np.float32))] * count
        self._bias_counts = np.zeros(count, np.int32)

    def apply(self, step: SchedulerOutput) -> None:
        for admission in step.admissions:
            self._admit(admission)
        for row, blocks, group, start in step.new_blocks:
            self._table_lens[group, row] = start + len(blocks)

    def spans(self, step: SchedulerOutput) -> Spans:
        """A row verifies no more drafts than it has, so the step may be shorter than was planned."""
        rows, starts, counts = np.array([step.rows, step.starts, step.counts], np.int32)
        planned = np.zeros(len(rows), np.int32)
        planned[: len(step.drafts)] = step.drafts
        drafts, certain = np.minimum(planned, self.proposed[rows]), starts + counts - planned
        self.proposed[rows] = 0
        self._speculated[rows] = speculated = self._speculated[rows] | (planned > 0)
        self.lengths[rows] = lengths = np.where(speculated, starts + 1, self.lengths[rows])
        ahead = np.zeros(len(self.lengths), np.int32)
        for proposal in step.proposals:
            ahead[proposal.row] = proposal.tokens
        # Kernels do not check bounds, so a wrong step would silently write into another request's cache.
        unheld = certain + drafts + ahead[rows] > self._table_lens[:, rows].min(axis=0) * BLOCK_SIZE
        if (wrong := (starts < 0) | (certain <= starts) | (certain > lengths) | unheld).any():
            raise ValueError(f"Step {step.step} runs rows {rows[wrong].tolist()} outside their tokens or blocks.")
        return Spans.of(rows, starts, certain + drafts, (certain == lengths) & self._samples[rows], drafts)

    def has_bounds(self, rows: Ints) -> bool:
        """Whether only the device knows the length of some."""
        return bool(self._speculated[rows].any())

    def masks(self, step: SchedulerOutput, rows: Ints, offsets: Ints, bits: bytes) -> RowMasks:
        firsts, count = np.full(len(self.lengths), -1, np.int32), 0
        drafts = dict(zip(step.rows, step.drafts, strict=False))
        for row in step.masked_rows:
            firsts[row], count = count, count + 1 + drafts.get(row, 0)
        masks = np.frombuffer(bytearray(bits), np.uint8).reshape(count, -1)
        return np.where(firsts[rows] < 0, -1, firsts[rows] + offsets), masks

    def draws(self, rows: Ints, lengths: Tensor, history: Tensor, masks: RowMasks | None = None) -> Draws:
        counts = self._bias_counts[rows]
        bias_starts = np.zeros(len(rows) + 1, np.int32)
        np.cumsum(counts, out=bias_starts[1:])
        bias_ids, bias_values = np.empty(bias_starts[-1], np.int32), np.empty(bias_starts[-1], np.float32)
        for i in np.flatnonzero(counts):
            place = slice(bias_starts[i], bias_starts[i + 1])
            bias_ids[place], bias_values[place] = self._biases[rows[i]]
        masks = masks or (np.full(len(rows), -1, np.int32), np.zeros((0, 0), np.uint8))
        return Draws(self.settings[rows], lengths, rows, history, bias_starts, bias_ids, bias_values, *masks)

    def _admit(self, admission: Admission) -> None:
        row, sampling = admission.row, admission.sampling
        self.lengths[row] = len(admission.tokens)
        self.proposed[row], self._speculated[row] = 0, False
        self._table_lens[:, row] = 0
        self._samples[row] = admission.samples
        self.logprobs[row] = -1 if sampling.logprobs is None else sampling.logprobs
        self.prompt_logprobs[row] = -1 if sampling.prompt_logprobs is None else sampling.prompt_logprobs
        stops = sampling.stop_token_ids if sampling.min_tokens else ()
        self.settings[row] = (
            sampling.seed,
            admission.draw,
            admission.prompt_len,
            admission.prompt_len + sampling.min_tokens,
            len(stops),
            sampling.top_k,
            min(sampling.temperature, _EXTREME),
            sampling.top_p,
            sampling.min_p,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            min(max(sampling.repetition_penalty, 1 / _EXTREME), _EXTREME),
        )
        biases = [*sampling.logit_bias, *((token, -np.inf) for token in stops)]
        pairs = np.array(biases, np.float64).reshape(-1, 2)
        self._biases[row] = pairs[:, 0].astype(np.int32), pairs[:, 1].astype(np.float32)
        self._bias_counts[row] = len(biases)
