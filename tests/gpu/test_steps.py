"""A GPU's way of running steps. Without one: in Triton's interpreter, with stand-in graphs and the sync guard."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("triton")

from rayllm.config import ModelConfig
from rayllm.kernels import graphs
from rayllm.kernels.transfer import DeviceEvent, download
from rayllm.protocol.request import Sampling
from rayllm.protocol.step import Admission, Failed, Masks, NewBlocks, SchedulerOutput
from rayllm.worker import model_runner, step_output
from rayllm.worker.device_input_batch import DeviceInputBatch
from rayllm.worker.worker import Worker
from tests.support.architectures import deepseek
from tests.support.checkpoints import save_family, save_gpt2, save_llama
from tests.support.marks import cases
from tests.support.offload import check_round_trip
from tests.support.packings import save_recorded
from tests.support.stand_in_graphs import stand_in_graphs
from tests.support.sync_guard import HostSyncError, guard_steps
from tests.support.triton_process import DEVICE, HALF, HAS_GPU, on_device, stop_processes
from tests.support.workers import GREEDY, start_ranks

teardown_module = stop_processes
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

POISON = 200
TRITON = {"kernels": "triton", "device": DEVICE.type, "dtype": "float32", "max_num_seqs": 4, "max_model_len": 64}
TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
HALF_NAME = str(HALF).removeprefix("torch.")
VARIED = Sampling(7, top_p=0.9, repetition_penalty=1.3, logit_bias=((POISON, -100.0),), logprobs=2, prompt_logprobs=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its embedding of POISON is NaN. The interpreter is slow, so there it has one layer."""
    folder = save_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1 + HAS_GPU, **TINY)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


def admit(row, length, sampling=VARIED):
    return Admission(row, tuple(random.Random(length).choices(range(POISON), k=length)), length, 0, sampling)


def allow(*tokens):
    return sum(1 << token for token in tokens).to_bytes(28, "little")


FIRST_BLOCKS = (NewBlocks(3, (5,)), NewBlocks(0, (0,)), NewBlocks(1, (2,)))
# Decoding takes three sequences, which are padded to four; then two; then three again, over a row that is reused.
STEPS = [
    SchedulerOutput(1, 0, [3, 0, 1], [0, 0, 0], [15, 3, 4], (admit(3, 15), admit(0, 3), admit(1, 6)), FIRST_BLOCKS),
    SchedulerOutput(1, 1, [3, 0, 1], [15, 3, 4], [1, 1, 1]),
    SchedulerOutput(1, 2, [1, 3], [5, 16], [1, 1], new_blocks=(NewBlocks(3, (1,), start=1),), masked_rows=(3,)),
    SchedulerOutput(
        1, 3, [0, 3, 1], [0, 17, 6], [1, 1, 1], (admit(0, 1, replace(GREEDY, logprobs=0)),), (NewBlocks(0, (4,)),)
    ),
    SchedulerOutput(1, 4, [], [], []),
]


def every_kind_of_step(groups):
    def blocks(row, *numbers):
        return tuple(NewBlocks(row, tuple(6 * group + each for each in numbers), group) for group in range(groups))

    def copies(block):
        return tuple((6 * group + block, group) for group in range(groups))

    filtered = Sampling(1, 0.8, top_k=20, min_p=0.05, presence_penalty=0.5, frequency_penalty=0.3, logprobs=3)
    stopping = replace(VARIED, logit_bias=((4, 50.0), (5, 2.0)), stop_token_ids=(4,), min_tokens=2)
    first = admit(1, 30, stopping), admit(0, 7, filtered)
    greedy, scored = admit(2, 2, replace(GREEDY, logprobs=0)), replace(admit(3, 5), samples=False)
    return [
        # Too large for a graph, under `as_on_a_gpu`.
        SchedulerOutput(0, 0, [1, 0], [0, 0], [27, 7], first, blocks(1, 3, 1) + blocks(0, 2)),
        SchedulerOutput(0, 1, [0, 1, 2], [7, 27, 0], [1, 3, 2], (greedy,), blocks(2, 0), masked_rows=(0,)),
        SchedulerOutput(0, 2, [2, 1, 0], [2, 30, 8], [1, 1, 1]),
        # Row 0's block leaves in the step that overwrites it, and comes back to another place.
        SchedulerOutput(0, 3, [3, 1], [0, 31], [5, 1], (scored,), blocks(3, 2), swap_out=copies(2)),
        SchedulerOutput(0, 4, [0], [9], [1], (), blocks(0, 5), swap_in=copies(5)),
    ]


@contextmanager
def as_on_a_gpu():
    """Yields the shapes of the graphs that are replayed, in order."""
    replayed = []

    def record(work, device, pool):
        inputs.reset_mock()
        replay = recorded(work, device, pool)
        if not inputs.called:  # the preflight's graph, which is no step
            return replay
        shape = inputs.call_args.args[1]
        return lambda: (replayed.append(shape[:4]), replay())

    with ExitStack() as stack:
        if not HAS_GPU:
            stack.enter_context(stand_in_graphs())
            stack.enter_context(guard_steps())
        recorded, spy = graphs.record, {"autospec": True, "side_effect": DeviceInputBatch.gather}
        inputs = stack.enter_context(mock.patch.object(DeviceInputBatch, "gather", **spy))
        stack.enter_context(mock.patch.multiple(graphs, SHORT_CONTEXT=16, MAX_TOKENS=32, record=record))
        stack.enter_context(mock.patch.object(model_runner, "SCORED_LOGITS", 7 * 203))
        yield replayed


def run_steps(model, steps=lambda groups: STEPS, **settings):
    """All are queued before any result is read, so sampled tokens can reach the next step only on the device."""
    with Worker(ModelConfig(str(model), swap_space=2**-12, **TRITON | settings)) as worker:
        groups = len(worker.load().pool.windows)
        waits = [worker.launch(step, lambda: allow(9, 31)) for step in steps(groups)]
        return [wait() for wait in waits]


def assert_same(results, expected, tolerance):
    for found, wanted in zip(results, expected, strict=True):
        assert (found.step, found.counts, found.tokens, found.failures) == (
            wanted.step,
            wanted.counts,
            wanted.tokens,
            (),
        )
        torch.testing.assert_close(found.logprobs, wanted.logprobs, atol=tolerance, rtol=0)
        torch.testing.assert_close(found.prompt_logprobs, wanted.prompt_logprobs, atol=tolerance, rtol=0)


@on_device
def test_the_padded_path_equals_the_eager_one_and_the_reference(model):
    with as_on_a_gpu() as replayed:
        padded = run_steps(model)
    assert replayed[-4:] == [(4, 32, 32, 16), (4, 4, 1, 16), (2, 2, 1, 64), (4, 4, 1, 64)]
    assert padded[2].tokens[1] in (9, 31)
    assert_same(padded, run_steps(model, enforce_eager=True), 1e-5)
    assert_same(padded, run_steps(model, kernels="reference", device="cpu"), 1e-4)


MODELS = {
    "llama": partial(save_llama, num_hidden_layers=1, **TINY),
    "two cache groups": partial(save_family, "Gemma3Text", **TINY),
    "experts": partial(save_family, "Qwen3Moe", **TINY),
    "learned positions": partial(save_gpt2, n_layer=1),
    "int8": partial(save_family, "Qwen3", num_hidden_layers=1, **TINY),
    "int4 experts": partial(save_recorded, "gptq scattered", family="Mixtral"),
    "latent attention": partial(deepseek.save, "DeepseekV3"),
    "sparse attention": partial(deepseek.save, "GlmMoeDsa", **deepseek.SPARSE, indexer_types=["full", "shared"]),
}


@pytest.mark.parametrize("name", cases(["llama"], MODELS))
@on_device
def test_every_kind_of_step_equals_eager_steps_and_the_reference(name, tmp_path):
    MODELS[name](tmp_path)
    run = partial(run_steps, tmp_path, every_kind_of_step, quantization="int8" if name == "int8" else None)
    with as_on_a_gpu() as replayed:
        found = run()
    assert replayed[-4:] == [(4, 16, 16, 64), (4, 4, 1, 64), (4, 16, 16, 64), (1, 1, 1, 16)]
    assert found[1].tokens[0] in (9, 31)
    assert [found[1].tokens[1] == 4, found[2].tokens[1] == 4, found[3].tokens == [4]] == [False, False, True]
    assert_same(found, run(kernels="reference", device="cpu"), 1e-4)
    if name != "llama":  # which the test above compares
        with as_on_a_gpu():
            assert_same(found, run(enforce_eager=True), 1e-4)


@pytest.mark.skipif(HAS_GPU, reason="the guard stands in for a GPU")
@on_device
def test_the_guard_catches_waits_and_early_reads_that_are_planted_in_a_step(model):
    def after(fault):
        return mock.patch.object(model_runner, "download", lambda values: fault(values, download(values)))

    def blocking(self, out, back):
        self._slabs[0][0].copy_(torch.stack([part[0] for part in self._blocks._parts]))

    waits = {
        "`item`": after(lambda values, array: (values.sum().item(), array)[1]),
        "waits for a DeviceEvent": after(lambda _, array: ((e := DeviceEvent(DEVICE)).seconds_since(e), array)[1]),
        "not a copy with `non_blocking`": mock.patch.object(model_runner.HostBlocks, "swap", blocking),
    }
    early_read = after(lambda _, array: array.copy())
    step = SchedulerOutput(0, 0, [0], [0], [1], (admit(0, 1, GREEDY),), (NewBlocks(0, (0,)),))
    with Worker(ModelConfig(str(model), swap_space=2**-12, enforce_eager=True, **TRITON)) as worker:
        with guard_steps():
            worker.load()
            expected = worker.execute(step)
            for message, fault in waits.items():
                with fault, pytest.raises(HostSyncError, match=message):
                    worker.execute(step)
            with early_read:
                assert worker.execute(step).tokens == [2**31 - 1]
        for fault in (*waits.values(), early_read):  # without the guard, a CPU shows none of them
            with fault:
                assert_same([worker.execute(step)], [expected], 0)


@on_device
def test_a_result_waits_neither_for_a_later_step_nor_for_its_masks_and_a_failure_stays_in_its_row(model):
    poisoned = Admission(1, (1, POISON, 2), 3, 0, GREEDY)
    with start_ranks(model, **TRITON) as ranks:
        channel = ranks.channels[0]
        channel.socket.settimeout(120)
        channel.send(
            SchedulerOutput(
                1, 0, [0, 1], [0, 0], [2, 2], (admit(0, 2), poisoned), (NewBlocks(0, (0,)), NewBlocks(1, (1,)))
            )
        )
        channel.send(SchedulerOutput(1, 1, [0, 1], [2, 2], [1, 1], masked_rows=(0,)))
        first = ranks.result()
        channel.send(Masks(allow()))
        second = ranks.result()
        assert (first.step, first.counts, first.failures) == (0, [1, 0], ((1, step_output.NOT_FINITE_MESSAGE),))
        assert (second.step, second.tokens) == (1, [0, 0])
        assert dict(second.failures) == {0: step_output.RULED_OUT_MESSAGE, 1: step_output.NOT_FINITE_MESSAGE}

        # A device reports a fault when its result is awaited, by which time the worker is waiting for the driver.
        with mock.patch.object(DeviceEvent, "seconds_since", side_effect=RuntimeError("an illegal address")):
            assert ranks.execute(SchedulerOutput(1, 2, [], [], [])) == Failed("RuntimeError: an illegal address", False)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["auto", "fp8"] if HAS_GPU else ["fp8"])
@on_device
def test_blocks_survive_a_trip_through_host_memory(model, cache):
    if cache == "fp8" and HAS_GPU and torch.cuda.get_device_capability() < (8, 9):
        cache = "auto"
    settings = TRITON | {"dtype": HALF_NAME, "kv_cache_dtype": cache, "kv_cache_memory_bytes": 1 << 15}
    with start_ranks(model, swap_space=2**-12, **settings) as ranks:
        assert ranks.ready.pool.num_blocks == (1 << 15) // ((1 + HAS_GPU) * 2 * 16 * 16 * (1 if cache == "fp8" else 2))
        check_round_trip(ranks)


@needs_gpu
@on_device
def test_queueing_a_step_never_waits_for_the_gpu(model):
    with Worker(ModelConfig(str(model), swap_space=2**-10, **TRITON | {"dtype": HALF_NAME})) as worker:
        worker.load()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step in [*STEPS, SchedulerOutput(1, 5, [], [], [], swap_out=((1, 0),), swap_in=((2, 0),))]:
                wait = worker.launch(step, lambda: allow(9, 31))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert wait().failures == ()


@needs_gpu
@on_device
def test_graphs_equal_eager_steps_at_llamas_width_in_bfloat16():
    def run(**settings):
        with start_ranks("meta-llama/Llama-3.2-1B", **common, **settings) as ranks:
            # Forced tokens, since the likeliest of a random model's is a matter of rounding.
            forced = replace(GREEDY, logit_bias=((5, 100.0),), logprobs=0)
            outputs = ranks.generate([list(range(length)) for length in range(1, 400, 20)], 8, forced)
        return torch.tensor([[score.logprob for score in output.logprobs] for output in outputs])

    common = {"device": "cuda", "load_format": "dummy", "max_num_seqs": 24, "kv_cache_memory_bytes": 1 << 30}
    graphed = run()
    torch.testing.assert_close(graphed, run(enforce_eager=True), atol=0.15, rtol=0)
    torch.testing.assert_close(graphed, run(kernels="reference"), atol=0.25, rtol=0)
