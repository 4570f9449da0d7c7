"""The rows' images: their encodings in place of the placeholders, and what they do to positions and to attention."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import AttentionMetadata, Forward, ImageTokens, StepShape
from rayllm.protocol.request import Image
from rayllm.protocol.step import SchedulerOutput
from rayllm.vision import Vision
from rayllm.worker.device_input_batch import DeviceInputBatch
from rayllm.worker.input_batch import Ints, Spans
from rayllm.worker.prefetch import Prefetcher, Unavailable


@dataclass(frozen=True, slots=True)
class _Run:
    """The placeholders of one image that lie together in a step."""

    row: int
    image: Image
    first: int  # among the image's tokens
    token: int  # in the step
    count: int


class ImageBatch:
    """A step with placeholders runs without a graph. Any other needs only M-RoPE's shift of each token's position.

    Under M-RoPE an image's tokens have a time, a row and a column, and the text after it goes on from the largest.
    """

    def __init__(
        self,
        vision: Vision,
        encodings: Prefetcher[Tensor],
        kernels: Kernels,
        inputs: DeviceInputBatch,
        step_tokens: int,
    ) -> None:
        self._vision, self._encodings, self._kernels, self._inputs = vision, encodings, kernels, inputs
        self._images: dict[int, tuple[Image, ...]] = {}  # by row
        self._shifts = torch.zeros(step_tokens, dtype=torch.int32, device=kernels.device)
        self._shifted = False
        self._runs: list[_Run] = []
        # The rotary tables have this many more rows, for a step's placeholders.
        self.scratch_positions = step_tokens if vision.rope_sections else 0

    def apply(self, step: SchedulerOutput, spans: Spans) -> bool:
        """True if the step has placeholders."""
        for admission in step.admissions:
            self._images.pop(admission.row, None)
            self._images |= {admission.row: admission.images} if admission.images else {}
        self._runs, shifts = [], np.zeros(len(self._shifts), np.int32)
        for place in np.flatnonzero(np.isin(spans.rows, list(self._images))).tolist():
            row, start, end = (int(each[place]) for each in (spans.rows, spans.starts, spans.ends))
            token = int(spans.query_starts[place]) - start  # of position 0
            for image in self._images[row]:
                first = 0
                for begin, length in image.spans:
                    low, high = max(begin, start), min(begin + length, end)
                    if low < high:
                        self._runs.append(_Run(row, image, first + low - begin, token + low, high - low))
                    first += length
                if image.grid and image.end < end:
                    shifts[token + max(image.end, start) : token + end] -= first - max(image.grid)
        if self._vision.rope_sections:
            self._shift(shifts)
        return bool(self._runs)

    def gather(self, shape: StepShape) -> tuple[Tensor, list[AttentionMetadata]]:
        """The input batch's, with M-RoPE's positions. Attention's masks go by `context_lens`, and not by these."""
        ids, metadata = self._inputs.gather(shape)
        if not self._vision.rope_sections:
            return ids, metadata
        positions = metadata[0].positions + self._shifts[: shape.tokens]
        return ids, [each if each.states else replace(each, positions=positions) for each in metadata]

    def forward(self, eager: Forward, shape: StepShape, failures: dict[int, str]) -> Tensor:
        """A row whose image could not be encoded gets NaN, and its cause in `failures`."""
        ids, metadata = eager.gather(shape)
        x, residual = eager.embed(ids, metadata[0].positions)
        encodings = [self._encoding(run, residual, failures) for run in self._runs]
        levels = max(each.shape[1] for each in encodings)
        features = torch.cat([each.expand(-1, levels, -1) for each in encodings]).to(residual.dtype)
        tokens = np.concatenate([np.arange(run.token, run.token + run.count) for run in self._runs])
        (indices,) = self._kernels.upload(tokens)
        residual.index_copy_(0, indices, features[:, 0])
        positions, lookahead, coordinates = metadata[0].positions, None, None
        if self._vision.bidirectional_tokens:
            later = np.zeros(shape.tokens, np.int32)
            later[tokens] = np.concatenate([np.arange(run.count)[::-1] for run in self._runs])
            (lookahead,) = self._kernels.upload(later)
        if self._vision.rope_sections:
            scratch = self._inputs.max_len + np.arange(len(tokens), dtype=np.int32)
            rows, coordinates = self._kernels.upload(
                scratch, np.concatenate([self._coordinates(run) for run in self._runs])
            )
            positions.index_copy_(0, indices, rows)
        images = ImageTokens(indices, features[:, 1:], coordinates, self._vision.rope_sections)
        return eager.layers(x, residual, [replace(each, lookahead=lookahead, images=images) for each in metadata])

    def _shift(self, shifts: Ints) -> None:
        was_shifted, self._shifted = self._shifted, bool(shifts.any())
        if was_shifted or self._shifted:
            self._shifts.copy_(self._kernels.upload(shifts)[0])

    def _encoding(self, run: _Run, like: Tensor, failures: dict[int, str]) -> Tensor:
        try:
            whole = self._encodings.get(run.image.key)
            if len(whole) != run.image.tokens:
                raise Unavailable(f"an image has {run.image.tokens} placeholders, but its encoding has {len(whole)}")
        except Unavailable as error:
            failures[run.row] = str(error)
            return like.new_full((run.count, 1, like.shape[1]), torch.nan)
        return whole[run.first : run.first + run.count].to(like.device, non_blocking=True)

    def _coordinates(self, run: _Run) -> np.ndarray:
        """`[tokens, 3]` int64."""
        earlier = (each for each in self._images[run.row] if each.end < run.image.end)
        origin = run.image.spans[0][0] - sum(each.tokens - max(each.grid) for each in earlier)
        rows, columns = np.divmod(np.arange(run.first, run.first + run.count), run.image.grid[1])
        return np.stack([np.full_like(rows, origin), origin + rows, origin + columns], axis=1)
