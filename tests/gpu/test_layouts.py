"""Each layout on the Triton kernels. With a GPU for each rank they use NCCL, and with fewer, one GPU and gloo."""

import os

import pytest

pytest.importorskip("triton")

from rayllm.protocol.request import KVSource
from tests.gpu.test_ranks import GPUS, PROMPTS, SAMPLING, SETTINGS, assert_true_to_transformers, interpreter  # noqa: F401
from tests.support.checkpoints import save_family, save_llama
from tests.support.local import generate, start_engine
from tests.support.triton_process import HAS_GPU

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

TOKENS = 20 if HAS_GPU else 2
SMALL = SETTINGS | {"kv_cache_memory_bytes": 1 << 24, "enforce_eager": not HAS_GPU}
NARROW = {"hidden_size": 32, "num_attention_heads": 2}


def check(model, results):
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_true_to_transformers(model, prompt, *result)


def run(model, ranks, **settings):
    with start_engine(
        model, "rayllm.worker" if ranks <= GPUS else "tests.support.one_gpu_worker", **SMALL | settings
    ) as engine:
        check(model, generate(engine, PROMPTS, TOKENS, SAMPLING))


@pytest.mark.parametrize("width", [1, 2] if HAS_GPU else [1])
def test_a_pipeline_matches_transformers(width, tmp_path):
    run(save_llama(tmp_path, **NARROW), 2 * width, pipeline_parallel_size=2, tensor_parallel_size=width)


def test_whole_experts_match_transformers(tmp_path):
    model = save_family("Mixtral", tmp_path, num_hidden_layers=1, **NARROW)
    run(model, 2, tensor_parallel_size=2, enable_expert_parallel=True)


def test_split_prefill_matches_transformers_by_either_connector(tmp_path, monkeypatch):
    model = save_llama(tmp_path, num_hidden_layers=1, **NARROW)
    with start_engine(model, transfers=True, **SMALL) as prefill:
        if GPUS > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible[1])
        with start_engine(model, transfers=True, **SMALL) as decoder:
            for collective in False, True:
                source = KVSource(prefill.kv_source.address, computes=True, collective=collective)
                check(model, generate(decoder, PROMPTS, TOKENS, SAMPLING, kv_source=source, cache_salt=str(collective)))
            status = decoder.status()
    assert (status.kv_transferred_tokens, status.kv_transfer_failures) == (
        2 * sum(len(each) - 1 for each in PROMPTS),
        0,
    )
