"""One step on one rank, on any device. The host never waits for the device, so it can queue the next step meanwhile."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import Forward, StepShape
from rayllm.kernels.transfer import DeviceEvent, download, upload
from rayllm.models.interface import LayerCache, Model
from rayllm.parallel.group import Group
from rayllm.parallel.pipeline import Pipe
from rayllm.protocol.cache import CacheGroup, CacheSpec, KVPool, block_pages, group_layers, group_states, page_bytes
from rayllm.protocol.step import ModelRunnerOutput, SchedulerOutput
from rayllm.worker.adapter_batch import AdapterBatch
from rayllm.worker.connectors.blocks import DeviceBlocks
from rayllm.worker.connectors.offload import Copies, HostBlocks
from rayllm.worker.device_input_batch import DeviceInputBatch
from rayllm.worker.extras import Extras
from rayllm.worker.image_batch import ImageBatch
from rayllm.worker.input_batch import InputBatch, Ints, RowMasks, Spans
from rayllm.worker.kv_memory import KVMemory
from rayllm.worker.speculation.acceptance import count_standing
from rayllm.worker.speculation.models import RunnerParts
from rayllm.worker.speculation.proposer import Proposer
from rayllm.worker.speculation.setup import Speculation
from rayllm.worker.stage_input import StageInput
from rayllm.worker.state_tables import DeviceStateTables
from rayllm.worker.step_output import PendingOutput, PendingScores

SCORED_LOGITS = 1 << 23  # prompt logits held at once: a whole chunk's could take gigabytes


class ModelRunner:
    """Every rank runs the model. Rank 0 alone samples and scores, and tells the others its tokens.

    In a pipeline that is rank 0 of the last stage, and the other stages learn each token from the driver.
    """

    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        group: Group,
        real_tokens: int,
        pool: KVPool,
        memory: KVMemory,
        rows: int,
        max_len: int,
        tick: Callable[[], None] = lambda: None,
        speculation: Speculation | None = None,
        extras: Extras | None = None,
        step_tokens: int = 0,
        pipe: Pipe | None = None,
        hidden_size: int = 0,
    ) -> None:
        extras = extras or Extras()
        self._tick = tick
        self._model = model
        self._kernels = kernels
        self._group, self._pipe = group, pipe or Pipe()
        self._input = None if self._pipe.first else StageInput(self._pipe, kernels, step_tokens, hidden_size)
        self._device = kernels.device
        self._sampler = kernels.sampler(real_tokens)
        self._memory = memory
        self.scratch_block = pool.num_blocks  # beyond the pool, for steps that no scheduler made
        pages, caches = _allocate_cache(model, kernels, memory, pool.num_blocks + 1)
        self.blocks = DeviceBlocks(pages)
        self._host_blocks = HostBlocks(self.blocks, pool.num_host_blocks, memory)
        self._batch = InputBatch(rows, len(pool.windows))
        state_groups = len(group_states(model.cache_specs))
        verified_tokens = speculation.limits.max_step_tokens if speculation else 0
        states = DeviceStateTables(kernels, rows, state_groups, pool, verified_tokens) if state_groups else None
        self._rollback = states.rollback if states else None
        self._on_device = DeviceInputBatch(kernels, rows, max_len, len(pool.windows), states)
        own = len(caches) - (speculation.num_caches if speculation else 0)
        self._pooler = extras.pooler
        self._adapters = extras.slots and AdapterBatch(extras.slots, extras.adapters, rows)
        self._images = images = extras.vision and ImageBatch(
            extras.vision, extras.encodings, kernels, self._on_device, step_tokens
        )
        layers = model.bind(caches[:own], max_len + (images.scratch_positions if images else 0), tick)
        self._forward = self._eager = Forward((images or self._on_device).gather, (self._input or model).embed, layers)
        parts = RunnerParts(kernels, self._batch, self._on_device, self._draw)
        self._proposer = speculation.proposer(parts, caches[own:], tick) if speculation else Proposer()

    @torch.inference_mode()
    def capture(self, largest: StepShape, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Call this before the first step. `progress` hears how many graphs are done, and how many there will be."""
        self._forward = self._kernels.capture(self._forward, largest, progress)
        self._proposer.capture(largest, progress)

    def execute(self, step: SchedulerOutput, read_masks: Callable[[], bytes] = bytes) -> ModelRunnerOutput:
        return self.launch(step, read_masks)()

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput, read_masks: Callable[[], bytes] = bytes) -> Callable[[], ModelRunnerOutput]:
        """Queue the step, and return a function that waits for its output. Only rank 0's is whole.

        `read_masks` is called once if the step has masked rows, after the model's work has been queued.
        """
        if self._input and step.rows:
            self._input.receive(sum(step.counts))
        began = DeviceEvent(self._device)
        self._batch.apply(step)
        self._on_device.apply(step)
        if (step.new_blocks or step.state_blocks) and (highest := _highest_block(step)) < self.scratch_block:
            self._memory.prepare(highest + 1)
        self._host_blocks.swap(step.swap_out, step.swap_in)
        spans = self._batch.spans(step)
        output, logits = PendingOutput(step, spans, began, began), None
        if not self._pipe.last:
            return self._pass_on(output, read_masks)
        indices, rows, offsets = spans.draws()
        if step.rows:
            hidden = self._compute(output)
            # Chunks that sample nothing are checked too, or their blocks would reach the prefix cache.
            if self._group.rank == 0:
                output.sums = download(hidden.sum(dim=1, dtype=torch.float32))
                if self._pooler:
                    whole = spans.ends == self._batch.lengths[spans.rows]
                    output.pooled = whole, download(self._pooler(hidden, spans.query_starts))
            self._score_prompts(hidden, spans, output)
            if len(indices):
                logits = self._model.head(self._select(hidden, indices))
        bits = read_masks() if step.masked_rows else b""
        if logits is not None:
            self._sample(logits, rows, offsets, bits, output)
        if step.rows:
            self._proposer.follow(hidden, spans)
        output.ended = DeviceEvent(self._device)
        if step.proposals:
            self._propose(output)
        return output.wait

    @torch.inference_mode()
    def vacate(self, blocks: Sequence[int], swap_out: Copies, swap_in: Copies) -> None:
        """Make these blocks ready for something other than a step to write."""
        self._memory.prepare(max(blocks, default=0) + 1)
        self._host_blocks.swap(swap_out, swap_in)

    def close(self) -> None:
        """NCCL cannot end a communicator while a graph that uses it lives, so this must precede leaving the group."""
        self._forward.close()
        self._proposer.close()

    def _pass_on(self, output: PendingOutput, read_masks: Callable[[], bytes]) -> Callable[[], ModelRunnerOutput]:
        """The step of a stage before the last."""
        step, spans = output.step, output.spans
        if step.rows:
            self._pipe.send(self._compute(output))
        self._batch.lengths[spans.rows[spans.sampled]] += 1
        if step.masked_rows:
            read_masks()
        ended = DeviceEvent(self._device)
        return lambda: ModelRunnerOutput(step.epoch, step.step, [], [], ended.seconds_since(output.began))

    def _compute(self, output: PendingOutput) -> Tensor:
        step, spans = output.step, output.spans
        self._on_device.set_order(spans, -1 if self._batch.has_bounds(spans.rows) else None)
        if self._rollback and spans.drafts.any():
            self._rollback.protect(spans)
        if self._adapters:
            output.failures |= self._adapters.apply(step, spans)
        if self._images and self._images.apply(step, spans):
            return self._images.forward(self._eager, spans.shape(), output.failures)
        return self._forward(spans.shape())

    def _sample(self, logits: Tensor, rows: Ints, offsets: Ints, bits: bytes, output: PendingOutput) -> None:
        """There is a row of logits for each draw, as `Spans.draws` lists them."""
        batch, inputs, spans = self._batch, self._on_device, output.spans
        sampling, drafts = spans.rows[spans.sampled], spans.drafts[spans.sampled]
        owners, shifts, growing = self._kernels.upload(rows.astype(np.int64), offsets, sampling)
        positions = inputs.lengths.index_select(0, owners).add_(shifts)
        masks = batch.masks(output.step, rows, offsets, bits) if bits else None
        sampled = self._draw(logits, rows, positions, masks)
        if drafts.any():
            standing = count_standing(self._kernels, sampled, inputs.read(owners, positions), drafts)
        else:
            standing = torch.ones_like(sampled)
        tokens = sampled.clamp(min=0)  # a row that failed goes on with a valid token until the driver hears
        inputs.write(owners, positions, tokens)
        inputs.lengths.index_add_(0, growing, standing)
        batch.lengths[sampling] += 1 + drafts
        if self._rollback and drafts.any():
            self._rollback.advance(spans, inputs.starts, inputs.lengths)
        if self._group.rank:
            return
        output.tokens, output.standing = download(sampled), download(standing) if drafts.any() else None
        (asked,) = np.nonzero(batch.logprobs[rows] >= 0)
        if len(asked):
            logits, tokens = self._select(logits, asked), self._select(tokens, asked)
            output.logprobs.append(self._score(logits, tokens, rows[asked], batch.logprobs))

    def _draw(self, logits: Tensor, rows: Ints, positions: Tensor, masks: RowMasks | None = None) -> Tensor:
        """Rank 0's tokens, since ranks on unlike hardware could round their way to different ones."""
        if self._group.rank == 0:
            tokens = self._sampler.sample(logits, self._batch.draws(rows, positions, self._on_device.tokens, masks))
        else:
            tokens = torch.empty(len(rows), dtype=torch.int32, device=self._device)
        self._group.broadcast(tokens)
        return tokens

    def _propose(self, output: PendingOutput) -> None:
        step, inputs = output.step, self._on_device
        self._proposer.propose(step.proposals)
        masked = np.array(step.masked_rows, np.int64)
        if self._group.rank == 0 and (counts := self._batch.proposed[masked]).any():  # for the next step's masks
            offsets = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
            owners, shifts = self._kernels.upload(masked.repeat(counts), offsets)
            drafts = inputs.read(owners, inputs.lengths.index_select(0, owners).add_(shifts))
            output.drafts = masked.repeat(counts), download(drafts)
        output.drafted = DeviceEvent(self._device)

    def _score_prompts(self, hidden: Tensor, spans: Spans, output: PendingOutput) -> None:
        tops = self._batch.prompt_logprobs
        if tops[spans.rows].max() < 0:
            return
        owners, positions = spans.by_token()
        (indices,) = np.nonzero((tops[owners] >= 0) & (positions + 1 < self._batch.settings["prompt_len"][owners]))
        size = max(1, SCORED_LOGITS // self._model.vocab_size)
        for start in range(0, len(indices), size):
            part = indices[start : start + size]
            logits, rows = self._model.head(self._select(hidden, part)), owners[part]
            if self._group.rank == 0:
                following = self._on_device.read(*self._kernels.upload(rows.astype(np.int64), positions[part] + 1))
                output.prompt_logprobs.append(self._score(logits, following, rows, tops))
            self._tick()

    def _score(self, logits: Tensor, tokens: Tensor, rows: Ints, tops: Ints) -> PendingScores:
        scores = self._sampler.score(logits, tokens, int(tops[rows].max()))
        return PendingScores(rows, tops[rows], list(map(download, scores)))

    def _select(self, values: Tensor, indices: NDArray[np.integer]) -> Tensor:
        """`indices` rise, so if there are as many as values, they select all."""
        return values if len(indices) == len(values) else values.index_select(0, *upload(self._device, indices))


def _highest_block(step: SchedulerOutput) -> int:
    runs = [each.blocks for each in step.new_blocks] + [each.blocks for each in step.state_blocks]
    return max(max(run, default=0) for run in runs)


def _allocate_cache(
    model: Model, kernels: Kernels, memory: KVMemory, num_blocks: int
) -> tuple[list[Tensor], list[LayerCache]]:
    """A tensor for each page of a block, and each layer's use of them."""
    specs, value_bytes = model.cache_specs, kernels.cache_dtype.itemsize
    groups = [*group_layers(specs), *(CacheGroup(None, layers) for layers in group_states(specs))]
    pages = memory.pages(kernels, block_pages(specs), num_blocks, page_bytes(specs, value_bytes))
    caches = {}
    for index, group in enumerate(groups):
        for place, layer in enumerate(group.layers):
            (page, share), spec = divmod(place, group.sharers), specs[layer]
            size = spec.page_bytes(value_bytes) if isinstance(spec, CacheSpec) else pages[page].shape[1]
            caches[layer] = LayerCache(pages[page].narrow(1, share * size, size), index)
    return pages, [caches[layer] for layer in sorted(caches)]
