"""Paged attention: check a step's batch, and share its tasks among the threads."""

from functools import cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rayllm.kernels.cpu import attention_tasks, spans, thread_pool
from rayllm.kernels.cpu.attention_tasks import LAYER, LAYER_FIELDS, STORE_TOKENS, TASK_BYTES, first_visible, plan_tasks
from rayllm.kernels.cpu.jit import Pointer, Record, compile_task, device
from rayllm.kernels.cpu.memory import count_rows
from rayllm.kernels.cpu.pointers import FLOAT16, FLOAT32, INT32, INT64, WORD, int32s_at, record_type, words_at
from rayllm.kernels.cpu.spans import SPAN
from rayllm.kernels.cpu.thread_pool import launch
from rayllm.kernels.cpu.tiles import BLOCK_SIZE
from rayllm.kernels.cpu.vectors import LOG2_E
from rayllm.kernels.interface import AttentionMetadata, Heads
from rayllm.kernels.temperature import Temperature

_NO_WINDOW = 1 << 40

# `unfinished` counts the layers that refused the batch. The fields named after its tensors hold their addresses.
_WORDS = ["unfinished", "tokens", "sequences", "width", "positions", "slots", "query_starts", "context_lens", "tables"]
_WORDS += ["lookahead"]  # or 0
_BATCH, _ = record_type(np.dtype([(name, np.int64) for name in _WORDS], align=True))
_, _layer_at = record_type(LAYER_FIELDS)


@device
def _within(values: Pointer, start: int, stop: int, limit: int) -> bool:
    inside = True
    for i in range(start, stop):
        inside &= (values[i] >= 0) & (values[i] < limit)
    return inside


def _step(index: int, pool: int, address: int, batch: Record, qkv: int, out: int, tokens: int) -> None:
    """Writes nothing, and counts as unfinished, if the batch has an index outside the cache, rotary table or batch."""
    batch.unfinished += 1
    if batch.tokens != tokens:
        return
    layer, starts, lens = _layer_at(address), int32s_at(batch.query_starts), int32s_at(batch.context_lens)
    positions, slots, tables = batch.positions, batch.slots, batch.tables
    sequences, width = batch.sequences, batch.width
    valid = starts[0] == 0 and starts[sequences] == tokens
    valid &= _within(words_at(slots), 0, tokens, layer.blocks * BLOCK_SIZE)
    valid &= layer.positions == 0 or _within(int32s_at(positions), 0, tokens, layer.positions)
    split = False
    for i in range(sequences):
        queries = starts[i + 1] - starts[i]
        first = first_visible(layer, lens[i] - queries)
        table = int32s_at(tables) + i * width
        if not (valid and 0 <= queries <= lens[i] <= width * BLOCK_SIZE):
            return
        valid = _within(table, first // BLOCK_SIZE, -(-lens[i] // BLOCK_SIZE), layer.blocks)
        for token in range(starts[i], starts[i + 1] if batch.lookahead else 0):
            valid &= 0 <= int32s_at(batch.lookahead)[token] < starts[i + 1] - token
        split |= queries == 1 and first // SPAN < (lens[i] - 1) // SPAN
    if not valid:
        return

    tasks = plan_tasks(layer, starts, lens, tables, batch.lookahead, sequences, width, np.int64(0))
    partial_floats = tasks * layer.group * spans.partial_size(layer.size) if split else 0
    workspace = np.empty(tasks * TASK_BYTES + 4 * partial_floats + 1, np.uint8)
    plan = np.int64(workspace.ctypes.data)
    partials = plan + tasks * TASK_BYTES
    plan_tasks(layer, starts, lens, tables, batch.lookahead, sequences, width, plan)
    launch(pool, layer.store, -(-tokens // STORE_TOKENS), (address, layer.cache, qkv, positions, slots, tokens))
    launch(pool, layer.attend, tasks, (address, layer.cache, plan, tasks, qkv, out, partials))
    if split:
        launch(pool, layer.merge, tasks, (address, plan, out, partials))
    batch.unfinished -= len(workspace) > 0  # Numba frees an array after its last use, which must follow the tasks


@cache
def _compile_shared() -> tuple[int, int]:
    return (
        compile_task(_step, WORD, WORD, _BATCH, WORD, WORD, WORD),
        compile_task(attention_tasks.merge, LAYER, WORD, FLOAT32, FLOAT32),
    )


@cache
def compile_attention(dtype: torch.dtype) -> tuple[int, tuple[int, int, int]]:
    pool = {torch.float16: FLOAT16, torch.float32: FLOAT32}[dtype]
    step, merge = _compile_shared()
    store = compile_task(attention_tasks.store, LAYER, pool, FLOAT32, INT32, INT64, WORD)
    attend = compile_task(attention_tasks.attend, LAYER, pool, WORD, WORD, FLOAT32, FLOAT32, FLOAT32)
    return step, (store, attend, merge)


class BatchRecord:
    """The metadata as `_step` reads it. The batch must outlive its use. `point_at` does not change `address`."""

    def __init__(self, batch: AttentionMetadata) -> None:
        self._words = np.zeros(len(_WORDS), np.int64)
        self.address = self._words.ctypes.data
        self.point_at(batch)

    def point_at(self, batch: AttentionMetadata) -> None:
        tokens, (sequences, width) = len(batch.positions), batch.block_tables.shape
        self._words[1:] = (
            tokens,
            sequences,
            width,
            _address(batch.positions, torch.int32, tokens),
            _address(batch.slots, torch.int64, tokens),
            _address(batch.query_starts, torch.int32, sequences + 1),
            _address(batch.context_lens, torch.int32, sequences),
            _address(batch.block_tables, torch.int32, sequences * width),
            0 if batch.lookahead is None else _address(batch.lookahead, torch.int32, tokens),
        )

    def check(self) -> None:
        if self._words[0]:
            self._words[0] = 0
            raise IndexError(
                f"The batch of {self._words[1]} tokens does not fit its activations, the blocks of the KV cache or "
                "the positions of the rotary table."
            )


# The layers of a cache group are given the same metadata, and so share one record.
records: WeakKeyDictionary[AttentionMetadata, BatchRecord] = WeakKeyDictionary()


def _address(tensor: Tensor, dtype: torch.dtype, count: int) -> int:
    if tensor.dtype is not dtype or tensor.numel() != count or not tensor.is_contiguous():
        raise ValueError(
            f"Expected {count} contiguous {dtype} in the batch, found {tensor.dtype} {list(tensor.shape)}."
        )
    return tensor.data_ptr()


class CpuAttention:
    def __init__(
        self, heads: Heads, rotary: Tensor | None, pages: Tensor, dtype: torch.dtype, sinks: Tensor | None = None
    ) -> None:
        if rotary is not None and (rotary.dim() != 2 or rotary.shape[1] > heads.size):
            raise ValueError(
                f"Expected a rotary table of [positions, at most {heads.size}], found {list(rotary.shape)}."
            )
        if sinks is not None and sinks.shape != (heads.query,):
            raise ValueError(f"Expected {heads.query} sinks, found {list(sinks.shape)}.")
        self._sinks = None if sinks is None else sinks.to(torch.float32) * LOG2_E
        self._step, tasks = compile_attention(dtype)
        self._inputs, self._outputs = (heads.query + 2 * heads.kv) * heads.size, heads.query * heads.size
        self._rotary = None if rotary is None else rotary.to(torch.float32).contiguous()
        if pages.shape[1] != 2 * BLOCK_SIZE * heads.kv * heads.size * dtype.itemsize:
            raise ValueError(f"Pages of {pages.shape[1]} bytes do not fit {heads}.")
        self._pages = pages
        table = (0, 0) if self._rotary is None else (self._rotary.data_ptr(), len(self._rotary))
        shape = (len(pages), heads.kv, heads.query // heads.kv, heads.size, heads.window or _NO_WINDOW)
        pairs = 0 if rotary is None else rotary.shape[1] // 2
        options = (heads.chunked, 0 if self._sinks is None else self._sinks.data_ptr(), pairs, heads.interleaved)
        strength, period, offset = heads.temperature or Temperature(0, 1)
        words = (*tasks, pages.data_ptr(), *table, *shape, *options, period, offset, pages.stride(0) // dtype.itemsize)
        self._layer = np.array((*words, strength, heads.scale * LOG2_E), LAYER_FIELDS)
        self._address = self._layer.ctypes.data

    def __call__(self, qkv: Tensor, batch: AttentionMetadata) -> Tensor:
        tokens, record = (
            count_rows(qkv, self._inputs),
            records.get(batch) or records.setdefault(batch, BatchRecord(batch)),
        )
        out = qkv.new_empty(tokens, self._outputs)
        thread_pool.run_on_caller(self._step, self._address, record.address, qkv.data_ptr(), out.data_ptr(), tokens)
        record.check()
        return out
