"""Whether a model fits, and how large its KV pool may be. Workers and the planner both ask, so it needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.architecture import Architecture
from rayllm.models.layout import Layout
from rayllm.models.lora.plan import slot_bytes
from rayllm.protocol.cache import KVPool, block_bytes, group_layers, state_blocks
from rayllm.protocol.speculation import Method, SpeculationLimits
from rayllm.speculative_config import SpeculativeConfig

CPU_POOL_SHARE = 0.5  # of what the weights leave: the rest is for activations, Ray and the machine's other work
CPU_POOL_BYTES = 4 << 30  # for a replica's ranks on one host, unless a single sequence needs more
GPU_SLACK_BYTES = 256 << 20  # for fragmentation, and for kernels that CUDA loads late
CUDA_CONTEXT_BYTES = 768 << 20  # an estimate, since a process has its context before it can measure anything
_VERIFIED_TOKENS = 256  # a step of more is bound by arithmetic, so drafts in it would not be free
_ENCODING_VALUES = 1 << 27  # of images' encodings, which each rank keeps in host memory
_CHECKPOINTS = 3  # of a sequence's recurrent state: its prompt's, its latest, and one that a step is writing


@dataclass(frozen=True, slots=True)
class CacheSize:
    pool: KVPool
    max_model_len: int
    notices: tuple[str, ...] = ()


def step_tokens(config: ModelConfig, model: Architecture, on_gpu: bool) -> int:
    """Tokens that see each other must fit in one step, beside whatever decodes."""
    tokens = config.max_num_batched_tokens or (8192 if on_gpu else 1024 if model.pooling else 256)
    if model.together == "nothing":
        return tokens
    return max(
        tokens, _least_chunk(config, model) + (0 if model.pooling else max(config.max_num_seqs, _VERIFIED_TOKENS))
    )


def extra_bytes(config: ModelConfig, layout: Layout, value_bytes: int) -> int:
    """Of a rank's slots for adapters and its vision tower, which both have the activations' type."""
    vision = layout.architecture.vision
    return slot_bytes(config, layout, value_bytes) + (vision.num_parameters * value_bytes if vision else 0)


def encoding_tokens(model: Architecture) -> int:
    return _ENCODING_VALUES // (model.hidden_size * model.vision.levels) if model.vision else 0


def _least_chunk(config: ModelConfig, model: Architecture) -> int:
    if model.together == "prompts":
        return config.max_model_len or model.max_positions
    return max(1, model.vision.bidirectional_tokens if model.vision else 0)


def speculation_limits(
    config: ModelConfig, model: Architecture, max_len: int, tokens: int, on_gpu: bool
) -> SpeculationLimits | None:
    """For steps of up to `tokens`. On a GPU, drafts can change a token's rounding, so there they must be asked for."""
    speculation, rows, drafter = config.speculative_config or SpeculativeConfig(), config.max_num_seqs, model.drafter
    if (
        not speculation.max_tokens
        or model.pooling
        or model.stage_layers
        or (on_gpu and config.speculative_config is None)
    ):
        return None
    method: Method = "ngram" if drafter is None else drafter.draft_head.method if drafter.draft_head else "draft_model"
    return SpeculationLimits(
        method,
        speculation.max_tokens,
        min(max_len, speculation.max_model_len or max_len, (drafter or model).max_positions),
        speculation.disable_by_batch_size or rows,
        min(tokens, rows * (1 + speculation.max_tokens), max(rows, _VERIFIED_TOKENS)),
    )


def empty_pool(layout: Layout, value_bytes: int) -> KVPool:
    """The same on every rank: where ranks have unequal shares, a state takes the most blocks that any of them needs."""
    model, specs = layout.architecture, layout.cache_specs()
    if blocks := state_blocks(specs, value_bytes):
        layouts = (Layout(model, shard) for shard in model.shards(layout.shard.ranks))
        blocks = max(state_blocks(each.cache_specs(), value_bytes) for each in layouts)
    return KVPool(windows=tuple(group.window for group in group_layers(specs)), state_blocks=blocks)


def size_cache(
    config: ModelConfig,
    layouts: Sequence[Layout],
    value_bytes: int,
    spare_bytes: int,
    on_gpu: bool,
    agree: Callable[[int], int] = lambda blocks: blocks,
) -> CacheSize:
    """The KV pool of the ranks whose `layouts` share `spare_bytes`. `agree` gives the least that any rank affords."""
    sizes = [block_bytes(layout.cache_specs(), value_bytes) for layout in layouts]
    pool = empty_pool(layouts[0], value_bytes)
    model = layouts[0].architecture
    max_len, chunk = config.max_model_len or model.max_positions, step_tokens(config, model, on_gpu)
    if config.kv_cache_memory_bytes is not None:
        blocks = config.kv_cache_memory_bytes // max(sizes)
    elif on_gpu:
        blocks = spare_bytes // sum(sizes)
    else:
        one_sequence = pool.blocks_for(max_len, chunk) + pool.state_blocks
        blocks = cpu_pool_bytes(spare_bytes, one_sequence * sum(sizes)) // sum(sizes)
    if model.together == "prompts":  # nothing outlives its step: two are in flight, and one is being filled
        blocks = min(blocks, 3 * (pool.blocks_for(chunk, chunk) + config.max_num_seqs * len(pool.windows)))
    return fit_context(config, replace(pool, num_blocks=agree(blocks)), max_len, chunk, _least_chunk(config, model))


def check_room(config: ModelConfig, weight_bytes: int, free_bytes: int, ranks: int, on_gpu: bool) -> None:
    """`weight_bytes` is for all the `ranks` that share `free_bytes`."""
    cache_bytes = ranks * (config.kv_cache_memory_bytes or 0)
    if weight_bytes + cache_bytes <= free_bytes:
        return
    needed = f"{_size(weight_bytes)} for its weights"
    if on_gpu:
        found = f"this GPU has {_size(free_bytes)} free within `gpu_memory_utilization`"
        remedy = "Raise `tensor_parallel_size` or `gpu_memory_utilization`, stop other users of the GPU"
    else:
        found = f"this machine has {_size(free_bytes)} of memory available"
        remedy = "Free some memory or raise the container's limit, use a 16-bit `dtype`"
    if weight_bytes <= free_bytes:
        needed += f" and {_size(cache_bytes)} for `kv_cache_memory_bytes`"
        remedy = "Lower `kv_cache_memory_bytes`, leave it out"
    raise ConfigError(f"{config.model!r} needs {needed}, but {found}. {remedy}, or choose a smaller model.")


def gpu_room_bytes(config: ModelConfig, free_bytes: int, total_bytes: int) -> int:
    """What may still be allocated on a GPU. NCCL's buffers and other processes count against the share too."""
    return max(0, free_bytes - max(int(total_bytes * (1 - config.gpu_memory_utilization)), GPU_SLACK_BYTES))


def standby_bytes(config: ModelConfig, working_bytes: int) -> int:
    """Of a GPU. Standbys share a worker's weights and pool, but each needs `working_bytes` of its own for the rest."""
    return config.standby_workers * working_bytes


def swap_bytes(config: ModelConfig) -> int:
    return int(config.swap_space * 2**30)


def check_swap_room(config: ModelConfig, free_bytes: int, ranks: int) -> None:
    """`free_bytes` is the host memory that `ranks` workers share."""
    if (needed := ranks * swap_bytes(config)) > free_bytes:
        each = f" for the {ranks} workers on this machine" if ranks > 1 else ""
        raise ConfigError(
            f"`swap_space` is {config.swap_space:g} GiB a worker, which takes {_size(needed)} of host memory{each}, "
            f"but only {_size(free_bytes)} is available. Lower `swap_space`, or free some memory."
        )


def cpu_pool_bytes(spare_bytes: int, sequence_bytes: int) -> int:
    """The default for all of a host's ranks. `sequence_bytes` is what they need for one sequence of full length."""
    return min(int(spare_bytes * CPU_POOL_SHARE), max(CPU_POOL_BYTES, sequence_bytes))


def fit_context(config: ModelConfig, pool: KVPool, max_len: int, chunk: int, least_chunk: int = 1) -> CacheSize:
    """Lower a default context to what the pool holds, or a default pool to what the sequences could fill."""
    # A default context leaves room for whole chunks. One that was asked for may have to be prefilled in smaller ones.
    fits = pool.longest(max_len, least_chunk if config.max_model_len else chunk)
    if config.kv_cache_memory_bytes is not None:
        remedy = "raise `kv_cache_memory_bytes`"
    else:
        remedy = (
            "free some memory, or raise `tensor_parallel_size`, `gpu_memory_utilization` or `kv_cache_memory_bytes`"
        )
    if not fits:
        raise ConfigError(f"There is no room for a KV cache for {config.model!r}. To make some, {remedy}.")
    if fits >= max_len:
        # Blocks that have left a window still serve the prefix cache, so this counts every token.
        each = pool.blocks_for(max_len, chunk=max_len) + _CHECKPOINTS * pool.state_blocks
        useful = min(pool.num_blocks, config.max_num_seqs * each)
        return CacheSize(pool if config.kv_cache_memory_bytes else replace(pool, num_blocks=useful), max_len)
    if config.max_model_len is not None:
        raise ConfigError(
            f"`max_model_len` is {max_len}, but the KV cache holds only {fits} tokens. "
            f"Set `max_model_len` to at most {fits}; or {remedy}."
        )
    notice = f"Lowered `max_model_len` from {max_len} to {fits}, which is all the KV cache holds. For more, {remedy}."
    return CacheSize(pool, fits, (notice,))


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
