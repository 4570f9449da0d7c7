"""What one replica keeps in memory. It follows a worker's start-up, with the worker's own arithmetic."""

from dataclasses import dataclass, replace

from rayllm.config import ModelConfig
from rayllm.models.architecture import Architecture
from rayllm.models.drafters.layouts import Mtp
from rayllm.models.layout import Layout, rank_layouts
from rayllm.models.quant.formats import Quantization
from rayllm.planner.cards import Card
from rayllm.protocol.cache import block_bytes
from rayllm.worker import host, memory

# A worker on a GPU measures what these estimate.
_CUDA_BYTES = 1 << 30  # the context, the libraries' workspaces and the graphs
_NCCL_BYTES = 1 << 30
_LOGIT_COPIES = 8  # in float32, while the most demanding sampling runs


@dataclass(frozen=True, slots=True)
class Precision:
    values: int  # bytes for each weight that is not quantized
    cache: int  # bytes for each value
    quantization: Quantization | None

    def applied(self, model: Architecture) -> Architecture:
        drafter = model.drafter
        if drafter and isinstance(drafter.draft_head, Mtp):  # which is in the same checkpoint
            drafter = replace(drafter, quantization=self.quantization)
        return replace(model, quantization=self.quantization, drafter=drafter)

    @property
    def weight_format(self) -> str:
        rules = self.quantization.rules if self.quantization else ()
        return "+".join(sorted({encoding.format.kind for _, encoding in rules})) or f"{8 * self.values}-bit"

    @property
    def cache_format(self) -> str:
        return "fp8" if self.cache == 1 else f"{8 * self.cache}-bit"


@dataclass(frozen=True, slots=True)
class Footprint:
    """Bytes are those of the fullest GPU, or on a CPU those of all ranks together."""

    total_bytes: int
    weight_bytes: int
    working_bytes: int
    block_bytes: int
    cache: memory.CacheSize
    chunk: int  # the most tokens in a step

    @property
    def cache_bytes(self) -> int:
        return self.cache.pool.num_blocks * self.block_bytes

    def holds(self, length: int) -> int:
        """Sequences of this length."""
        return self.cache.pool.holds(length, self.chunk)


def fullest_rank(model: Architecture, ranks: int) -> Layout:
    """Rank 0 has the longest slices, unless ranks share KV heads: then the fewest sharers have most queries."""
    return max(rank_layouts(model, ranks), key=Layout.num_parameters)


def on_gpu(config: ModelConfig, model: Architecture, card: Card, precision: Precision) -> Footprint:
    """That of the stage which affords the fewest blocks. Raises the ConfigError that a worker would."""
    layouts, width = rank_layouts(precision.applied(model), config.tensor_parallel_size), config.tensor_parallel_size
    fullest = (
        max(layouts[first : first + width], key=Layout.num_parameters) for first in range(0, len(layouts), width)
    )
    return min(
        (_of_rank(config, each, card, precision) for each in fullest), key=lambda each: each.cache.pool.num_blocks
    )


def _of_rank(config: ModelConfig, layout: Layout, card: Card, precision: Precision) -> Footprint:
    model, total = layout.architecture, card.memory_mib << 20
    libraries = _CUDA_BYTES + (_NCCL_BYTES if config.world_size > 1 else 0)
    room = memory.gpu_room_bytes(config, total - libraries, total)
    weights, activations = (
        layout.weight_bytes(precision.values) + memory.extra_bytes(config, layout, precision.values),
        _activation_bytes(config, layout),
    )
    memory.check_room(config, weights, room, ranks=1, on_gpu=True)
    standbys = memory.standby_bytes(config, libraries + activations)
    cache = memory.size_cache(config, [layout], precision.cache, room - weights - activations - standbys, on_gpu=True)
    size = block_bytes(layout.cache_specs(), precision.cache)
    return Footprint(
        total, weights, libraries + activations + standbys, size, cache, memory.step_tokens(config, model, on_gpu=True)
    )


def on_cpu(config: ModelConfig, model: Architecture, precision: Precision) -> Footprint:
    """With all ranks on this machine, as it is now. Raises the ConfigError that a worker would."""
    layouts = rank_layouts(precision.applied(model), config.tensor_parallel_size)
    free, weights = host.available_memory_bytes(), sum(layout.weight_bytes(precision.values) for layout in layouts)
    weights += sum(memory.extra_bytes(config, layout, 4) for layout in layouts)
    memory.check_room(config, weights, free, len(layouts), on_gpu=False)
    cache = memory.size_cache(config, layouts, precision.cache, free - weights, on_gpu=False)
    size = sum(block_bytes(layout.cache_specs(), precision.cache) for layout in layouts)
    return Footprint(free, weights, 0, size, cache, memory.step_tokens(config, model, on_gpu=False))


def _activation_bytes(config: ModelConfig, layout: Layout) -> int:
    """One layer's tensors for a full step, all alive at once, and the logits of every row."""
    model, tokens = layout.architecture, memory.step_tokens(config, layout.architecture, on_gpu=True)
    widest = (max(part.activation_width for part in parts) for parts in (layout.mixers, layout.mlps))
    width = 4 * model.hidden_size + sum(widest)
    drafts = memory.speculation_limits(config, model, model.max_positions, tokens, on_gpu=True)
    draws = drafts.max_step_tokens if drafts else min(config.max_num_seqs, tokens)
    return tokens * width * 2 + draws * model.vocab_size * 4 * _LOGIT_COPIES
