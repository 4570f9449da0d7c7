"""Each Triton kernel against its reference: on the GPU if there is one, else in the interpreter."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl

from rayllm.errors import ConfigError
from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import Heads, StepShape
from rayllm.kernels.temperature import Temperature
from rayllm.kernels.triton import prefill
from rayllm.kernels.triton.attention import TritonAttention
from rayllm.kernels.triton.kernels import TritonKernels
from rayllm.kernels.triton.tiles import A100, FP8, FP8_CAPABILITY, H100, Gpu
from tests.support.attention import BLOCK, make_batch, make_rotary, new_attention, scattered_tables
from tests.support.marks import cases
from tests.support.poison import poisoned, unpoisoned
from tests.support.triton_process import DEVICE, HALF, HAS_GPU, interpreted, on_device, stop_processes

teardown_module = stop_processes

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
both_dtypes = pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)


def assert_close(found, expected):
    tolerance = TOLERANCE[found.dtype]
    torch.testing.assert_close(found.cpu().float(), expected.float(), atol=tolerance, rtol=tolerance)


def make_heads(query, kv, size, window=None):
    return Heads(query, kv, size, size**-0.5, window)


class Layer:
    """One attention layer beside its reference. Both hold the same history, and NaN in every other slot."""

    def __init__(self, heads, spans, dtype=HALF, rotate=True, gpu=None, fp8=False, rotated=None, **options):
        self.spans = spans
        self.tables, blocks = scattered_tables([end for _, end in spans])
        self.batch = make_batch(spans, self.tables, DEVICE)
        self.qkv = torch.randn(len(self.batch.slots), (heads.query + 2 * heads.kv) * heads.size).to(dtype)
        rotary = make_rotary(self.batch.max_context_len, rotated or heads.size) if rotate else None
        self.reference = new_attention(REFERENCE, heads, rotary, blocks, **options)
        rotary = rotary.to(DEVICE) if rotate else None
        if gpu is None:
            self.attention = new_attention(TritonKernels(DEVICE, dtype, fp8), heads, rotary, blocks, **options)
        else:
            pages = torch.empty((blocks, 2 * BLOCK * heads.kv * heads.size), dtype=dtype, device=DEVICE)
            self.attention = TritonAttention(heads, rotary, pages.to(FP8 if fp8 else dtype), gpu)

        history = make_batch([(0, start) for start, _ in spans], self.tables).slots
        for cache in self.reference.keys, self.reference.values:
            values = torch.randn(len(history), *cache.shape[2:]).to(dtype).float()
            cache.fill_(torch.nan)[history // BLOCK, history % BLOCK] = values
        self.attention.cache.copy_(self.reference_cache())
        self.expected = self.reference(self.qkv.float().clone(), make_batch(spans, self.tables))

    def reference_cache(self):
        return torch.stack([self.reference.keys, self.reference.values], dim=1).transpose(2, 3)

    def run(self, batch=None):
        return self.attention(self.qkv.to(DEVICE, copy=True), batch or self.batch)

    def round_to_fp8(self):
        """Without rotation nothing is rounded if the inputs already are, so the result is as close as with 16 bits."""
        self.qkv = self.qkv.to(FP8).to(HALF)
        for cache in self.reference.keys, self.reference.values:
            cache.copy_(cache.to(FP8))
        self.expected = self.reference(self.qkv.float(), make_batch(self.spans, self.tables))

    def poison_before(self, window):
        passed = make_batch([(0, max(0, start + 1 - window)) for start, _ in self.spans], self.tables).slots
        cache = self.attention.cache.cpu().float()
        cache[passed // BLOCK, :, :, passed % BLOCK] = torch.nan
        self.attention.cache.copy_(cache)

    def check_cache(self):
        stored, expected = self.attention.cache.cpu(), self.reference_cache()
        assert torch.equal(stored.isnan(), expected.isnan()), "the wrong slots were written"
        assert_close(stored.nan_to_num(), expected.nan_to_num())

    def check(self):
        assert_close(self.run(), self.expected)
        self.check_cache()


# A decode, a whole prompt, a first token, a late chunk, a decode in several splits, and one that ends on a tile's edge.
MIXED = [(40, 41), (0, 37), (0, 1), (275, 294), (300, 301), (126, 128)]


@pytest.mark.parametrize(
    ("query", "kv", "size"),
    cases(
        [(2, 2, 64), (7, 1, 128), (2, 1, 80), (18, 1, 32)],
        [(6, 2, 64), (4, 1, 128), (8, 1, 256), (8, 1, 512), (3, 1, 6)],
    ),
)
@on_device
def test_attention_matches_on_a_mixed_batch(query, kv, size):
    Layer(make_heads(query, kv, size), MIXED).check()


@pytest.mark.parametrize("rotate", [True, False])
@on_device
def test_attention_is_exact_in_float32(rotate):
    Layer(make_heads(3, 1, 24), [(30, 47), (140, 141), (0, 6)], torch.float32, rotate).check()


@pytest.mark.parametrize("gpu", [A100, Gpu(89, 58)], ids=["A100", "L4"])
@on_device
def test_attention_matches_with_the_tiles_of_other_gpus(gpu):
    Layer(make_heads(4, 1, 128), MIXED, gpu=gpu).check()


# Chunks and decodes that are split over their context, and some that cross position 640 or 1280.
LONG = [(700, 701), (0, 5), (1270, 1275), (630, 650), (1280, 1281), (639, 640)]
OPTIONS = {
    "sinks": ({}, {"sinks": torch.tensor([-3.0, 0.0, 4.0, 7.0, 2.0, 9.0])}),
    "sinks and a window": ({"window": 40}, {"sinks": torch.linspace(-2, 5, 6)}),
    "partial rope": ({}, {"rotated": 8}),
    "partial interleaved rope": ({"interleaved": True}, {"rotated": 12}),
    "chunks and interleaved rope": ({"window": 640, "chunked": True, "interleaved": True}, {}),
    "short chunks": ({"window": 10, "chunked": True}, {}),
    "temperature": ({"temperature": Temperature(0.2, 64)}, {}),
    "temperature without rope": ({"temperature": Temperature(0.2, 64, 1)}, {"rotate": False}),
    "shared pages": ({}, {"per_page": 3}),
}


@pytest.mark.parametrize("option", cases(["sinks", "shared pages"], list(OPTIONS)))
@on_device
def test_attentions_options_match_whole_and_in_splits(option):
    changes, arguments = OPTIONS[option]
    Layer(replace(make_heads(6, 2, 32), **changes), LONG, **arguments).check()


needs_fp8 = pytest.mark.skipif(HAS_GPU and Gpu.of(DEVICE).capability < FP8_CAPABILITY, reason="this GPU has no FP8")


@needs_fp8
@on_device
def test_an_fp8_cache_rounds_what_it_stores_and_adds_no_other_error():
    heads = make_heads(4, 1, 128)
    layer = Layer(heads, MIXED, fp8=True)
    layer.run()
    stored, exact = layer.attention.cache.float().cpu(), layer.reference_cache()
    assert layer.attention.cache.itemsize == 1
    if not HAS_GPU:  # the interpreter drops the carry when it rounds up to a power of two
        carried = exact.to(FP8).float().frexp().mantissa.abs() == 0.5
        stored = torch.where(carried & (2 * stored == exact.to(FP8).float()), 2 * stored, stored)
    torch.testing.assert_close(stored, exact, rtol=2**-4 + 2**-8, atol=2**-6, equal_nan=True)
    plain = Layer(heads, MIXED, rotate=False, fp8=True)
    plain.round_to_fp8()
    assert_close(plain.run(), plain.expected)


@needs_fp8
@on_device
def test_an_fp8_cache_saturates():
    layer = Layer(make_heads(4, 1, 128), [(0, 1)], fp8=True)
    layer.qkv[:, -2:] = torch.tensor([3000.0, -500.0])
    assert layer.run()[0, -2:].tolist() == [448, -448]


@needs_fp8
@on_device
def test_an_fp8_cache_divides_by_each_heads_scales_and_attention_undoes_it():
    heads, scales = make_heads(4, 2, 16), torch.tensor([[384.0, 1536.0], [640.0, 0.25]])
    spans, gpu = (
        [(520, 523), (200, 201), (0, 5), (3, 4)],
        replace(H100, multiprocessors=2),
    )  # both kernels, split or not
    layer = Layer(heads, spans, rotate=False, gpu=gpu, fp8=True)
    layer.round_to_fp8()
    layer.attention = TritonAttention(heads, None, layer.attention.cache, gpu, scales)
    # With keys and values times their scales, the cache is as it was. The queries make up for the keys' scales.
    key_scales, value_scales = scales.repeat_interleave(2 * 16, dim=1)
    qkv = layer.qkv.float() * torch.cat([1 / key_scales, scales.flatten().repeat_interleave(16)])
    layer.qkv = qkv.to(HALF)
    assert layer.qkv.abs().max() > 448
    found, splits = run_in_splits(layer)
    assert splits == [2, 2]
    assert_close((found.cpu() / value_scales).to(HALF), layer.expected)
    torch.testing.assert_close(layer.attention.cache.cpu().float(), layer.reference_cache(), equal_nan=True)


@on_device
def test_a_long_prompt_spans_many_tiles():
    Layer(make_heads(3, 1, 64), [(0, 300)]).check()


@pytest.mark.parametrize("window", cases([17, 200], [1, 64]))
@on_device
def test_a_window_hides_older_tokens_and_never_reads_them(window):
    spans = [(0, 90), (330, 331), (290, 345), (9, 10)]
    layer = Layer(make_heads(2, 1, 64, window), spans)
    layer.poison_before(window)
    assert_close(layer.run(), layer.expected)


@pytest.mark.parametrize("lengths", [[9000], [1, 128, 129, 256, 257, 1500]], ids=["alone", "ragged"])
@on_device
def test_decoding_in_splits_matches(lengths):
    Layer(make_heads(4, 1, 64), [(length - 1, length) for length in lengths]).check()


@on_device
def test_one_long_sequence_is_cut_up_even_when_the_batch_fills_the_gpu():
    Layer(make_heads(2, 1, 64), [(4, 5), (4200, 4201), (300, 301)], gpu=replace(A100, multiprocessors=1)).check()


def run_in_splits(layer, batch=None):
    """The result, and the splits of each partial result of prefill. Scratch memory starts as NaN or as huge numbers."""
    scratch, launch = [], layer.attention._prefill

    def watched(*arguments):
        scratch.append(launch(*arguments))
        return scratch[0]

    with poisoned(), mock.patch.object(layer.attention, "_prefill", watched):
        result = layer.run(batch)
    (_, _, items), max_partials = scratch[0]
    return result, [splits for splits in items[:max_partials, 0].tolist() if splits]


def as_in_a_graph(layer, tokens, sequences):
    """Pads the layer's tokens, and returns a padded batch that knows only bounds."""
    batch = layer.batch

    def pad(tensor, length, value):
        return torch.cat([tensor, tensor.new_full((length - len(tensor), *tensor.shape[1:]), value)])

    layer.qkv = pad(layer.qkv, tokens, torch.nan)
    return replace(
        batch,
        positions=pad(batch.positions, tokens, 0),
        slots=pad(batch.slots, tokens, -1),
        query_starts=pad(batch.query_starts, sequences + 1, len(batch.slots)),
        context_lens=pad(batch.context_lens, sequences, 0),
        block_tables=pad(batch.block_tables, sequences, 2**31 - 1),
        max_query_len=tokens,
        max_context_len=131_072,
    )


SMALL_H100 = replace(H100, multiprocessors=8)  # the interpreter takes milliseconds for each program, idle or not
# Two tiles of rows on a long context, a decode in splits, a whole prompt, a short context, and a draft of speculation.
TURNS = [(700, 745), (300, 301), (0, 20), (500, 503), (1022, 1026)]


@pytest.mark.parametrize(
    ("window", "fp8", "splits"),
    [(None, False, [2] * 4 + [3] * 3), pytest.param(650, True, [2] * 6, marks=needs_fp8)],
    ids=["plain", "window and fp8"],
)
@on_device
def test_short_chunks_on_long_contexts_are_split_and_match(window, fp8, splits):
    layer = Layer(make_heads(6, 2, 24, window), TURNS, rotate=not fp8, gpu=SMALL_H100, fp8=fp8)
    if fp8:
        layer.round_to_fp8()
        layer.poison_before(window)
    found, found_splits = run_in_splits(layer)
    assert found_splits == splits
    assert_close(found, layer.expected)


@pytest.mark.parametrize(
    ("spans", "sequences", "splits"),
    [([(9, 10), (600, 605)], 16, [2, 2]), ([(600, 605)], 1, [2, 2]), ([(9, 10)], 1, []), ([(600, 601)], 16, [])],
    ids=["mixed", "one row", "one row that decodes", "no chunk"],
)
@on_device
def test_bounds_and_padding_of_a_graph_change_nothing(spans, sequences, splits):
    layer = Layer(make_heads(2, 1, 16), spans, gpu=replace(H100, multiprocessors=2))
    found, found_splits = run_in_splits(layer, as_in_a_graph(layer, 16, sequences))
    assert found_splits == splits
    assert_close(found[: len(layer.expected)], layer.expected)
    layer.check_cache()


@on_device
def test_a_sequence_without_a_context_keeps_its_rows_of_the_output():
    layer = Layer(make_heads(2, 1, 16), [(0, 70), (600, 603)], gpu=replace(H100, multiprocessors=1))
    qkv, out = layer.qkv.to(DEVICE), torch.full(layer.expected.shape, 7, dtype=HALF, device=DEVICE)
    layer.attention.store(qkv, layer.batch)
    layer.batch.context_lens[0] = 0
    layer.attention.attend(out, qkv, layer.batch)
    layer.expected[:70] = 7
    assert_close(out, layer.expected)


@pytest.mark.parametrize(
    ("spans", "graph", "programs"),
    [
        ([(30_000, 30_016)], None, 128),
        pytest.param([(30_000, 30_016)], (16, 16), 128, marks=pytest.mark.exhaustive),
        pytest.param([(30_000, 30_128)], None, 256, marks=pytest.mark.exhaustive),
        pytest.param([(0, 1500), (30_000, 30_016)], None, 188 + 128, marks=pytest.mark.exhaustive),
        pytest.param([(2000, 2004)] * 20 + [(30_000, 30_004)], None, 120 + 120, marks=pytest.mark.exhaustive),
    ],
)
@interpreted
def test_short_chunks_fill_an_h100_that_holds_a_quarter_of_llama_70b(spans, graph, programs):
    heads, (tables, blocks), ranges = make_heads(16, 2, 128), scattered_tables([end for _, end in spans]), []
    batch = make_batch(spans, tables)
    layer = mock.Mock(batch=batch, qkv=torch.zeros(len(batch.slots), 20 * 128, dtype=torch.float16))
    batch = as_in_a_graph(layer, *graph) if graph else batch

    def note_range(queries, positions, last, cache, scales, sinks, head, table, start, full_start, full_end, end, *_):
        ranges.append(int(end - start))
        return tl.zeros(queries.shape, tl.float32), tl.zeros(positions.shape, tl.float32)

    attention = new_attention(TritonKernels(CPU, torch.float16), heads, None, blocks)
    with mock.patch.object(prefill, "attend", note_range):
        scratch, _ = attention._prefill(torch.empty_like(layer.qkv), layer.qkv, batch)
    assert len(ranges) == programs
    assert max(ranges) < 2100, "one program would hold up the step"
    assert sum(tensor.nbytes for tensor in scratch) < 17 << 20


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("heads", "spans", "gpu", "dtype"),
    [
        (make_heads(16, 2, 128), [(30_000, 30_016)], H100, HALF),
        (
            make_heads(7, 1, 128, 1024),
            [(3000, 3100), (1023, 1025), (700, 764)],
            replace(A100, multiprocessors=20),
            HALF,
        ),
        (make_heads(2, 2, 256, 640), [(2000, 2130), (512, 514)], Gpu(89, 8), HALF),
        (make_heads(1, 1, 64, 640), [(2047, 2175)], SMALL_H100, HALF),  # the least that all rows of a tile can share
        (make_heads(3, 1, 24), [(1100, 1107), (40, 41)], SMALL_H100, torch.float32),
        (make_heads(2, 1, 16), [(600, 602), *[(0, 0)] * 254, (3, 6), (900, 970), (1, 2)], SMALL_H100, HALF),
    ],
)
@on_device
def test_splits_match_with_other_shapes_and_tiles(heads, spans, gpu, dtype):
    layer = Layer(heads, spans, dtype, gpu=gpu)
    if heads.window:
        layer.poison_before(heads.window)
    found, splits = run_in_splits(layer)
    assert splits
    assert_close(found, layer.expected)


@pytest.mark.parametrize("bound", [1, 100_000])
@on_device
def test_the_bound_on_context_lengths_does_not_decide_the_result(bound):
    layer = Layer(make_heads(2, 1, 64), [(300, 301), (2, 3)])
    assert_close(layer.run(replace(layer.batch, max_context_len=bound)), layer.expected)


@pytest.mark.parametrize("first", [(20, 21), (3, 21)], ids=["decode", "mixed"])
@on_device
def test_padding_writes_nothing_and_changes_nothing(first):
    layer = Layer(make_heads(4, 2, 64), [first, (0, 0), (200, 201)])
    batch, tokens = layer.batch, len(layer.qkv)

    def extend(tensor, *values):
        return torch.cat([tensor, tensor.new_tensor(values)])

    # After the empty sequence in the middle come one with a token but no context, and a token with no sequence.
    layer.qkv = torch.cat([layer.qkv, torch.ones_like(layer.qkv[:2])])
    padded = replace(
        batch,
        positions=extend(batch.positions, 2**30, 2**30),
        slots=extend(batch.slots, -1, -1),
        query_starts=extend(batch.query_starts, tokens + 1),
        context_lens=extend(batch.context_lens, 0),
        block_tables=batch.block_tables[[0, 1, 2, 1]],
    )
    assert_close(layer.run(padded)[:tokens], layer.expected)
    layer.check_cache()


@on_device
def test_blocks_beyond_two_billion_values_are_reached():
    heads, spans = make_heads(2, 1, 64), [(0, 20), (0, 1)]
    layer = Layer(heads, spans, rotate=False)
    beyond = 2**31 // layer.attention.cache[0].numel()
    with unpoisoned():
        layer.attention = new_attention(TritonKernels(DEVICE, HALF), heads, None, beyond + len(layer.attention.cache))
    assert_close(layer.run(make_batch(spans, layer.tables + beyond, DEVICE)), layer.expected)
    written = layer.tables[0, 0]
    assert_close(layer.attention.cache[beyond + written], layer.reference_cache()[written])


@both_dtypes
@pytest.mark.parametrize(("width", "centred", "biased"), [(576, False, False), (4096, False, False), (50, True, True)])
@on_device
def test_the_norm_matches_and_updates_the_residual(dtype, width, centred, biased):
    x, residual = (torch.randn(2, 3, width) + 1).to(dtype)
    x[0] = residual[0] = 300  # its square overflows float16
    x[0, ::2] = -200
    arguments = torch.randn(width), torch.randn(width) if biased else None, 1e-2, centred
    summed = residual.to(DEVICE, copy=True)
    found = TritonKernels(DEVICE, dtype).norm(*arguments)(x.to(DEVICE), summed)
    assert_close(found, REFERENCE.norm(*arguments)(x, residual))
    assert torch.equal(summed.cpu(), residual)


@both_dtypes
@pytest.mark.parametrize(
    ("activation", "gated"), [(None, False), ("silu", True), ("gelu", False), ("gelu_tanh", True), ("gelu_tanh", False)]
)
@on_device
def test_a_matrix_matches(dtype, activation, gated):
    x, weight, bias = (tensor.to(dtype) for tensor in (torch.randn(3, 9), torch.randn(2062, 9) / 2, torch.randn(2062)))
    matrix = TritonKernels(DEVICE, dtype).linear(weight, bias, activation, gated)
    assert_close(matrix(x.to(DEVICE)), REFERENCE.linear(weight, bias, activation, gated)(x.float()))
    assert torch.equal(matrix.rows(torch.tensor([7, 0], dtype=torch.int32, device=DEVICE)).cpu(), weight[[7, 0]])


@pytest.mark.parametrize("size", [514, 7])
@on_device
def test_a_head_size_without_a_kernel_falls_back_to_the_reference_and_is_not_captured(size):
    kernels, heads, forward = TritonKernels(DEVICE, torch.float32), make_heads(2, 1, size), object()
    qkv, tables = torch.randn(5, 4 * size), torch.zeros((1, 1), dtype=torch.int32)
    found = new_attention(kernels, heads, None, 1)(qkv.to(DEVICE), make_batch([(0, 5)], tables, DEVICE))
    assert_close(found, new_attention(REFERENCE, heads, None, 1)(qkv, make_batch([(0, 5)], tables)))
    assert kernels.capture(forward, StepShape(4, 16, 16, 16), print) is forward
    if not HAS_GPU or Gpu.of(DEVICE).capability >= FP8_CAPABILITY:
        with pytest.raises(ConfigError, match=f"fp8, which needs an even head size .* is {size}"):
            new_attention(TritonKernels(DEVICE, HALF, fp8_cache=True), heads, None, 1)


@interpreted
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(ConfigError, match="float16 or float32"):
        TritonKernels(CPU, torch.bfloat16)
