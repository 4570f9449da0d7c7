"""What the compiler makes of the product's launches, for real GPUs. None is needed here."""

import re
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from triton import JITFunction

from rayllm.errors import ConfigError
from rayllm.kernels.autotune import Choice
from rayllm.kernels.interface import ExpertSpec, Heads, StepShape
from rayllm.kernels.latent import IndexHeads, LatentHeads
from rayllm.kernels.lora import LoraBatch, LoraWeights
from rayllm.kernels.moe import Routing
from rayllm.kernels.ngram import Lookup
from rayllm.kernels.quantized import quantize
from rayllm.kernels.recurrent import RecurrentHeads
from rayllm.kernels.store import WeightStore
from rayllm.kernels.triton import flash
from rayllm.kernels.triton.all_reduce import TritonAllReduce
from rayllm.kernels.triton.attention import TritonAttention
from rayllm.kernels.triton.experts import TritonExperts, TritonRouter
from rayllm.kernels.triton.indexer import TritonIndexer
from rayllm.kernels.triton.inputs import gather_inputs
from rayllm.kernels.triton.kernels import TritonKernels
from rayllm.kernels.triton.latent import TritonLatentAttention
from rayllm.kernels.triton.linear import TritonLinear
from rayllm.kernels.triton.lora import TritonLora
from rayllm.kernels.triton.ngram import look_up
from rayllm.kernels.triton.norm import TritonNorm, TritonSliceNorm
from rayllm.kernels.triton.quantized import PackedWeights, TritonQuantizedLinear
from rayllm.kernels.triton.recurrence import TritonRecurrence
from rayllm.kernels.triton.sampling import TritonSampler
from rayllm.kernels.triton.tiles import A100, FP8, H100, Gpu
from rayllm.protocol.request import Sampling
from tests.support.attention import make_batch, make_rotary, scattered_tables
from tests.support.draws import admit, make_draws, mixed_batch
from tests.support.marks import cases
from tests.support.quantized import FP4, make_weight
from tests.support.recurrent import Layer
from tests.support.triton_compiler import compiling_for, disassemble
from tests.support.triton_process import compiled, stop_processes

teardown_module = stop_processes
pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
GPUS = {"H100": H100, "A100": A100, "L4": Gpu(89, 58)}
SHARED_KIB = {80: 163, 89: 99, 90: 227}  # the most that one program may use, by capability
SHAPES = {
    "llama-8b": Heads(32, 8, 128, 128**-0.5),
    "llama-70b-rank-of-4": Heads(16, 2, 128, 128**-0.5),
    "llama-70b-rank-of-8": Heads(8, 1, 128, 128**-0.5),
    "gpt2": Heads(12, 12, 64, 64**-0.5),
    "gemma-4b": Heads(8, 4, 256, 256**-0.5, 1024),
}
# Every entry of every table of tiles.
ATTENTION = [(gpu, shape) for gpu in GPUS for shape in SHAPES if gpu != "L4" or "70b" not in shape]
RECURRENT = {
    "qwen3.5-35b": RecurrentHeads("delta", 16, 32, 128, 128, 4),
    "nemotron-3-nano": RecurrentHeads("mamba2", 8, 64, 128, 64, 4),
    "nemotron-h-56b": RecurrentHeads("mamba2", 8, 256, 256, 64, 4),
}
FORMATS = {
    "16-bit": (None, None),
    "int8": ("int8", None),
    "fp8": ("fp8", None),
    "fp8 blocks": ("fp8", 128),
    "int4": ("int4", 128),
}


def make_attention(gpu, shape, dtype, scales=None):
    heads = SHAPES[shape]
    pages = torch.empty((1, 2 * 16 * heads.kv * heads.size), dtype=dtype)
    return TritonAttention(heads, None if shape == "gpt2" else make_rotary(1, heads.size), pages, gpu, scales)


def launch(attention, shape, spans, place=lambda tensor: tensor):
    heads = SHAPES[shape]
    batch = make_batch(spans, scattered_tables([end for _, end in spans])[0])
    tensors = "positions", "slots", "query_starts", "context_lens", "block_tables"
    batch = replace(batch, **{name: place(getattr(batch, name)) for name in tensors})
    dtype = torch.bfloat16 if attention.cache.dtype == FP8 else attention.cache.dtype
    attention(torch.empty(len(batch.slots), (heads.query + 2 * heads.kv) * heads.size, dtype=dtype), batch)


def launch_lora(tokens, rank=16, sections=(2048, 256, 256)):
    down, up = (torch.empty(4, *shape, dtype=torch.bfloat16) for shape in ((3, rank, 8192), (rank, sum(sections))))
    table = torch.zeros(64, 17, dtype=torch.int32)
    lora = TritonLora(LoraWeights(down, up, table[0], sections), LoraBatch(table[0], table), None, False)
    lora(down.new_empty(tokens, 8192), down.new_empty(tokens, sum(sections)))


def compile_attention(gpu, shape, dtype):
    with compiling_for(gpu) as kernels:
        launch(make_attention(gpu, shape, dtype), shape, [(0, 2), (0, 1)])
    return check_resources(gpu, kernels)


def check_resources(gpu, kernels):
    binaries = {}
    for name, variants in kernels.items():
        for kernel in variants.values():
            binary = binaries[name] = disassemble(kernel)
            assert binary.shared_bytes <= SHARED_KIB[gpu.capability] * 1024, (
                f"{name} takes {binary.shared_bytes} bytes of shared memory"
            )
            assert binary.spilled_bytes == 0, f"{name} spills {binary.spilled_bytes} bytes"
    return binaries


def check_fast_attention(gpu, shape, dtype):
    binaries = compile_attention(gpu, shape, dtype)
    prefill, decode = binaries["prefill"].sass, binaries["decode"].sass
    assert ("HGMMA" if gpu == H100 else "HMMA") in prefill, "prefill is not on the GPU's best tensor cores"
    assert "HMMA" in decode, "decode is not on tensor cores"
    if gpu == H100:
        assert prefill.count("WARPGROUP.DEPBAR") < prefill.count("HGMMA"), "each wgmma waits for the one before"
    for sass in prefill, decode:
        assert re.search(r"LDGSTS\S*\.128", sass), "the cache is not fetched ahead, 16 bytes at a time"


@pytest.mark.parametrize(("gpu", "shape"), cases([("H100", "llama-8b")], ATTENTION))
@compiled
def test_attention_fits_the_gpu_and_uses_tensor_cores(gpu, shape):
    check_fast_attention(GPUS[gpu], shape, torch.bfloat16)


@pytest.mark.parametrize(
    ("gpu", "shape"),
    cases([("H100", "llama-70b-rank-of-4")], [("H100", "llama-8b"), ("L4", "llama-8b")]),
)
@compiled
def test_attention_with_an_fp8_cache_fits_the_gpu_and_uses_tensor_cores(gpu, shape):
    check_fast_attention(GPUS[gpu], shape, FP8)


@compiled
def test_layers_with_different_scales_share_their_kernels():
    shape = "llama-70b-rank-of-4"
    with compiling_for(H100) as kernels:
        for scales in None, torch.full((2, 2), 0.03), torch.rand(2, 8)[:, 1:3]:
            launch(make_attention(H100, shape, FP8, scales), shape, [(0, 2), (0, 1)])
    assert [len(variants) for variants in kernels.values()] == [1, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "shape"), [("H100", "llama-8b")])
@compiled
def test_float32_attention_fits_the_gpu_and_keeps_its_precision(gpu, shape):
    for name, binary in compile_attention(GPUS[gpu], shape, torch.float32).items():
        assert "TF32" not in binary.sass, f"{name} rounds its operands"


@pytest.mark.parametrize("gpu", cases(["H100"], ["A100"]))
@compiled
def test_norms_and_activations_fit_the_gpu_and_move_16_bytes_at_a_time(gpu):
    x = torch.zeros(1, 8192, dtype=torch.bfloat16)
    with compiling_for(GPUS[gpu]) as kernels:
        TritonNorm(torch.ones(8192), None, 1e-5, False)(x, x)
        TritonNorm(torch.ones(768), torch.ones(768), 1e-5, True)(x[:, :768], x[:, :768])
        TritonSliceNorm(torch.ones(40, 128), 1e-6)(x)
        for activation, gated in ("silu", True), ("gelu", False), ("gelu_tanh", True):
            TritonLinear(x.T, None, activation, gated)(x[:, :1])
    binaries = check_resources(GPUS[gpu], kernels)
    for name in "add_and_norm", "activate":
        assert set(re.findall(r"\b(?:LDG|STG)\S*", binaries[name].sass)) == {"LDG.E.128", "STG.E.128"}, name


@pytest.mark.parametrize(
    ("gpu", "ranks", "width", "dtype", "multimem"),
    cases(
        [("H100", 4, 8192, torch.bfloat16, "acc::f32.v4.bf16x2")],
        [
            ("A100", 8, 8192, torch.bfloat16, None),
            ("H100", 4, 8192, torch.bfloat16, None),
            ("H100", 8, 16384, torch.bfloat16, "acc::f32.v4.bf16x2"),
            ("H100", 2, 5120, torch.float16, "acc::f32.v4.f16x2"),
            ("H100", 2, 96, torch.float32, "v4.f32"),
            ("L4", 3, 768, torch.float16, None),
        ],
    ),
)
@compiled
def test_the_all_reduce_compiles_once_needs_no_atomics_and_moves_16_bytes(gpu, ranks, width, dtype, multimem):
    x, norm = torch.zeros(512, width, dtype=dtype), TritonNorm(torch.ones(width), None, 1e-5, False)
    buffers, multicast = [(1 + rank) << 40 for rank in range(ranks)], (1 << 46) * bool(multimem)
    with compiling_for(GPUS[gpu]) as kernels:
        for rank, tokens in (0, 0), (1, 1), (0, 16), (1, 512):
            all_reduce = TritonAllReduce(x, 512, rank, buffers, multicast, GPUS[gpu].multiprocessors)
            all_reduce.set_timeout(1, fatal=tokens > 0)
            all_reduce.add_and_norm(all_reduce(x[:tokens]), x[:tokens], norm)
    assert len(kernels["all_reduce"]) == 2  # with the norm and without
    for kernel in kernels["all_reduce"].values():
        ptx, sass = kernel.asm["ptx"], check_resources(GPUS[gpu], {"": {"": kernel}})[""].sass
        for once_a_barrier in "st.release.sys", "ld.acquire.sys", "call.uni":  # the last is the failed assertion
            assert ptx.count(once_a_barrier) == 2, once_a_barrier
        assert not re.search(r"\b(ATOM[GS]?|RED)\.", sass)
        # Flags and counts take 8 bytes.
        assert {size for _, size in re.findall(r"\b(LDG|STG)\.E(\.\w+)?", sass)} == {".128", ".64"}
        assert set(re.findall(r"multimem\.ld_reduce\S*?add\.(\S+)", ptx)) == {multimem} - {None}
        assert ptx.count("multimem.st") == ptx.count("multimem.ld_reduce")
        assert ptx.count("fence.proxy.alias") == 2 * bool(multimem)


def launch_latent(gpu, heads, dtype, batches, top_k=None):
    """DeepSeek's sizes, or with a `top_k`, GLM-5's."""
    nope, value = (192, 256) if top_k else (128, 128)
    cache, rotary = torch.empty((16, 704 if top_k else 576), dtype=dtype), make_rotary(1, 64)
    like = torch.empty(0, dtype=torch.bfloat16 if dtype == FP8 else dtype)
    up = like.new_empty((heads, nope + value, 512))
    attention = TritonLatentAttention(
        LatentHeads(heads, 512, nope, 64, value, 0.1, True), up, rotary, cache[:, :576], gpu
    )
    index = TritonIndexer(IndexHeads(64, 128, top_k, False), rotary, cache[:, 576:], gpu)
    with mock.patch("torch.bmm", lambda a, b, out=None: like.new_empty((*a.shape[:2], b.shape[2]))):  # for speed
        attention.warm_up(like)
        for spans in batches:
            batch = make_batch(
                spans, torch.zeros((len(spans), max(end for _, end in spans) // 16 + 1), dtype=torch.int32)
            )
            batch, tokens = replace(batch, spans=[(end - start, end) for start, end in spans]), len(batch.slots)
            inputs = [like.new_empty((tokens, width)) for width in (64 * 128, 128, 64, heads * (nope + 64), 576)]
            attention(*inputs[3:], batch, index(*inputs[:3], batch) if top_k else None)


@pytest.mark.parametrize(
    ("gpu", "heads", "dtype", "top_k"),
    cases(
        [],
        [
            *product(GPUS, [16], [torch.bfloat16], [None, 2048]),
            *product(["H100", "L4"], [16], [FP8], [None, 2048]),
            *product(["H100", "A100"], [8, 128], [torch.bfloat16], [None]),
        ],
    ),
)
@compiled
def test_latent_attention_fits_the_gpu_uses_tensor_cores_and_compiles_only_in_warm_up(gpu, heads, dtype, top_k):
    with compiling_for(GPUS[gpu]) as warm:
        launch_latent(GPUS[gpu], heads, dtype, [[(0, 2)], [(0, 1)]], top_k)
    steps = [[(length - count, length)] * 16 for length in (16, 5000) for count in (1, 16)]
    with compiling_for(GPUS[gpu]) as serving:
        launch_latent(GPUS[gpu], heads, dtype, [*steps, [(30_000, 30_002), (70, 71), (3, 603)]], top_k)
    assert {name: set(found) for name, found in serving.items()} == {name: set(found) for name, found in warm.items()}
    for name, variants in warm.items():
        for kernel in variants.values():
            sass = check_resources(GPUS[gpu], {name: {"": kernel}})[name].sass
            if name in ("attend_latents", "attend_expanded", "score_keys"):
                assert re.search("HG?MMA", sass), f"{name} is not on tensor cores"
                assert re.search(r"LDGSTS\S*\.128", sass), f"{name} does not fetch keys ahead, 16 bytes at a time"


@pytest.mark.parametrize(("gpu", "name"), cases([], [(gpu, name) for gpu in GPUS for name in RECURRENT]))
@compiled
def test_recurrent_layers_fit_the_gpu_scan_chunks_on_tensor_cores_and_compile_once(gpu, name):
    with compiling_for(GPUS[gpu]) as kernels:
        for step in [(0, 2, 0, -1)], [(0, 1, 0, -1), (0, 16, 0, -1)]:
            Layer(RECURRENT[name], step, torch.bfloat16, page=4096).run(partial(TritonRecurrence, gpu=GPUS[gpu]))
    binaries = check_resources(GPUS[gpu], kernels)
    assert [len(variants) for variants in kernels.values()] == [1, 1, 1, 1]
    assert "HMMA" in binaries["scan_chunks"].sass or "HGMMA" in binaries["scan_chunks"].sass
    assert "LDG.E.128" in binaries["scan_token"].sass, "a state is not read 16 bytes at a time"


def make_weights(gpu, name, experts=1, inputs=1024):
    weight = torch.zeros(1024, inputs, dtype=torch.bfloat16)
    if name in FP4:
        return PackedWeights([make_weight(name, 1024, inputs)] * experts, WeightStore(CPU), torch.bfloat16, gpu)
    kind, group = FORMATS[name]
    return PackedWeights(
        [quantize(weight, kind, group, True) if kind else weight] * experts, WeightStore(CPU), torch.bfloat16, gpu
    )


def check_fast_matmuls(gpu, name, kernels):
    check_resources(gpu, {key: variants for key, variants in kernels.items() if key != "multiply"})
    in_fp8 = name.startswith("fp8") and gpu.capability >= 89
    wanted = {90: "QGMMA" if in_fp8 else "HGMMA"}.get(gpu.capability, "QMMA" if in_fp8 else "HMMA")
    for kernel in kernels["multiply"].values():
        sass = check_resources(gpu, {"multiply": {"": kernel}})["multiply"].sass
        assert wanted in sass, "the matmul is not on the GPU's best tensor cores"
        assert re.search(r"LDGSTS\S*\.128", sass), "weights are not fetched ahead, 16 bytes at a time"


@pytest.mark.parametrize(
    ("gpu", "name"),
    cases(
        [("H100", "fp8")],
        [*product(["H100", "A100"], ["fp8", "int8", "int4", *FP4[::2]]), ("H100", "fp8 blocks"), ("L4", "fp8")],
    ),
)
@compiled
def test_quantized_matmuls_fit_the_gpu_use_tensor_cores_and_compile_only_in_warm_up(gpu, name):
    matrix = TritonQuantizedLinear(make_weights(GPUS[gpu], name), None, None, False)
    x = torch.zeros(1000, 1024, dtype=torch.bfloat16)
    with compiling_for(GPUS[gpu]) as warm:
        matrix.warm_up(x)
    check_fast_matmuls(GPUS[gpu], name, warm)
    with compiling_for(GPUS[gpu]) as serving:
        for rows in 1, 2, 16, 17, 48, 64, 100, 256, 257, 512, 1000:
            matrix(x[:rows])
    assert {key: set(found) for key, found in serving.items()} == {key: set(found) for key, found in warm.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "name"),
    cases([("H100", "16-bit")], [("H100", "fp8 blocks"), ("A100", "int4"), *product(["H100", "A100"], FP4[::2])]),
)
@compiled
def test_experts_fit_the_gpu_use_tensor_cores_and_compile_only_in_warm_up(gpu, name):
    weights = (make_weights(GPUS[gpu], name, 4, inputs) for inputs in (1024, 512))
    experts, x = TritonExperts(*weights, ExpertSpec(2, "silu")), torch.zeros(600, 1024, dtype=torch.bfloat16)
    with compiling_for(GPUS[gpu]) as warm:
        experts.warm_up(x)
    with compiling_for(GPUS[gpu]) as serving:
        for rows in 1, 8, 32, 33, 128, 129, 512, 600:
            experts(x[:rows], torch.zeros(rows, 2, dtype=torch.int32), torch.zeros(rows, 2))
    assert {key: set(found) for key, found in serving.items()} == {key: set(found) for key, found in warm.items()}
    check_fast_matmuls(GPUS[gpu], name, warm)


@compiled
def test_nothing_compiles_after_the_smallest_warm_up():
    def misalign(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor)

    attention = make_attention(H100, "llama-8b", torch.bfloat16)
    with compiling_for(H100) as warm:
        launch(attention, "llama-8b", [(0, 2)])
        launch(attention, "llama-8b", [(0, 1)])
    # Triton would specialise on an integer that is 1 or a multiple of 16, and on a pointer's alignment.
    with compiling_for(H100) as serving:
        for sequences in 1, 3, 16, 48:
            for length in 16, 240, 2048, 5000:
                launch(attention, "llama-8b", [(length - 1, length)] * sequences)
                launch(attention, "llama-8b", [(length - 16, length)] * sequences, misalign)
        launch(attention, "llama-8b", [(30_000, 30_002), (0, 600), (70, 71)])
    assert {name: set(found) for name, found in serving.items()} == {name: set(found) for name, found in warm.items()}
    assert [len(variants) for variants in warm.values()] == [1, 1, 1, 1]


@pytest.mark.parametrize(("gpu", "rank"), cases([("H100", 16)], [("A100", 16), ("H100", 256)]))
@compiled
def test_lora_and_attention_that_looks_ahead_fit_the_gpu_and_compile_once(gpu, rank):
    attention, heads = make_attention(GPUS[gpu], "llama-8b", torch.bfloat16), SHAPES["llama-8b"]
    with compiling_for(GPUS[gpu]) as kernels:
        for tokens in 2, 16, 300:
            launch_lora(tokens, rank)
            batch = make_batch([(0, tokens)], scattered_tables([tokens])[0])
            qkv = torch.empty(tokens, (heads.query + 2 * heads.kv) * heads.size, dtype=torch.bfloat16)
            attention(qkv, replace(batch, lookahead=torch.zeros(tokens, dtype=torch.int32)))
    check_resources(GPUS[gpu], kernels)
    assert [len(kernels[name]) for name in ("lora_shrink", "lora_expand", "prefill")] == [1, 1, 1]


@pytest.mark.parametrize("gpu", cases(["H100"], ["A100"]))
@compiled
def test_sampling_and_gathering_fit_the_gpu_and_compile_once(gpu):
    def step(admissions, allowed=None):
        count, draws = len(admissions), make_draws(admissions, allowed)
        TritonSampler(128_256).sample(torch.empty(count, 128_256), draws)
        order, shape = torch.zeros((3, count + 1), dtype=torch.int32), StepShape(count, count, 1, 1)
        gather_inputs(order, draws.history, draws.history[None], shape)
        look_up(draws.history, draws.lengths, Lookup(draws.rows, draws.rows, 1, count))

    with compiling_for(GPUS[gpu]) as kernels:
        for count in 1, 3, 16:
            step(*mixed_batch(count, 128_256)[1:])
            step([admit(Sampling(0, top_p=0.5, presence_penalty=1), output=(1,) * (count + 11))] * count)
    check_resources(GPUS[gpu], kernels)
    names = "apply_lengths", "scatter", "adjust", "find_cutoff", "gumbel_argmax", "reduce_chunks", "gather"
    names += ("copy_continuation",)
    assert {name: len(variants) for name, variants in kernels.items()} == dict.fromkeys(names, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "weights", "multicast"), [("H100", "fp8", 1 << 46), ("A100", "int4", 0)])
@compiled
def test_one_case_of_every_kernel_fits_the_gpu(gpu, weights, multicast):
    """For `make test-tritons-quick`. The tests above cover more with the installed Triton."""
    gpu, shape, x = GPUS[gpu], "llama-70b-rank-of-4", torch.zeros(1, 8192, dtype=torch.bfloat16)
    attention, norm = make_attention(gpu, shape, torch.bfloat16), TritonNorm(torch.ones(8192), None, 1e-5, False)
    draws, heads = make_draws([admit(Sampling(0, top_p=0.5, presence_penalty=1))]), SHAPES[shape]
    experts = TritonExperts(*(make_weights(gpu, weights, 4, each) for each in (1024, 512)), ExpertSpec(2, "silu"))
    prefill = flash.FlashPrefill(attention, heads, Choice(), flash.new_workspace(heads, attention.cache))
    queries, table = x[:, :2048].view(1, 16, 128).to("meta"), torch.zeros(1, dtype=torch.int32)
    with compiling_for(gpu) as kernels:
        gather_inputs(table.expand(3, 2), draws.history, draws.history[None], StepShape(1, 1, 1, 1))
        TritonSliceNorm(torch.ones(40, 128), 1e-6)(norm(x, x))
        TritonAllReduce(x, 512, 0, [(1 + rank) << 40 for rank in range(4)], multicast, 108).add_and_norm(x, x, norm)
        launch(attention, shape, [(0, 2), (0, 1)])
        for top_k in None, 2048:
            launch_latent(gpu, 16, torch.bfloat16, [[(0, 1 if top_k else 2)]], top_k)
        recurrent = Layer(RECURRENT["qwen3.5-35b"], [(0, 2, 0, -1)], torch.bfloat16, page=4096)
        recurrent.run(partial(TritonRecurrence, gpu=gpu))
        on_meta = replace(prefill, workspace=prefill.workspace.to("meta"))  # torch's flash attention needs CUDA
        on_meta._attend(queries, queries, table, flash.SEGMENT, flash.BACKENDS["flash attention"])
        experts(x[:, :1024], *TritonRouter(Routing(2, True, "sigmoid", 8, 4), torch.zeros(256))(x[:, :256]))
        TritonSampler(128_256).sample(torch.empty(1, 128_256), draws)
        look_up(draws.history, draws.lengths, Lookup(draws.rows, draws.rows, 2, 16))
        launch_lora(1)
    check_resources(gpu, kernels)
    left_out = launched_kernels() - set(kernels)
    assert left_out == (set() if weights == "fp8" else {"quantize_rows"}), left_out


def launched_kernels():
    """The names of the product's Triton functions that no other calls."""
    modules = [module for name, module in sys.modules.items() if name.startswith("rayllm.kernels.triton.")]
    sources = {
        each.__name__: each.src for module in modules for each in vars(module).values() if isinstance(each, JITFunction)
    }
    return {name for name in sources if len(re.findall(rf"\b{name}\(", "".join(sources.values()))) == 1}


@compiled
def test_a_cpu_without_the_interpreter_is_refused():
    with pytest.raises(ConfigError, match=r"need a CUDA device.*TRITON_INTERPRET=1"):
        TritonKernels(CPU, torch.float32)
