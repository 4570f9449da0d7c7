"""A model that cannot be run as asked is refused by name. One that can is divided exactly."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import safetensors.torch
import torch

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.families.llama import NAMES
from rayllm.models.families.registry import read_architecture
from rayllm.models.layout import Layout
from rayllm.models.loader.real_tokens import count_real_tokens
from rayllm.models.loader.tensors import Tensors
from rayllm.models.loader.weights import Weights
from rayllm.parallel.shard import Shard
from rayllm.protocol.cache import block_bytes
from rayllm.worker.worker import Worker
from tests.support.checkpoints import copy_tokenizer, edit_config, edit_tensors, save_gpt2, save_llama

UP = "model.layers.1.mlp.up_proj.weight"
GEMMA = {"architectures": ["Gemma3ForCausalLM"], "rope_parameters": None}
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(pristine, tmp_path):
    return Path(shutil.copytree(pristine, tmp_path / "llama"))


def load(folder, **settings):
    return Worker(ModelConfig(str(folder), **{"device": "cpu", "kernels": "reference"} | settings)).load()


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, {"model_impl": "native"}, "'MambaForCausalLM'.*Qwen3.*GPT2LMHead"),
        ({"architectures": ["LlamaForTokenClassification"]}, {}, "'LlamaForTokenClassification'"),
        ({"architectures": None, "model_type": "electra"}, {}, "'electra'"),
        ({"architectures": None, "model_type": None}, {}, "`architectures`.*is missing"),
        (
            {"rope_parameters": {"rope_type": "longrope", "factor": 4}},
            {},
            "'longrope'.*default, .*linear, llama3, yarn",
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, {}, "'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, {}, "`factor`.*is missing"),
        ({"partial_rotary_factor": 0.5}, {}, "`partial_rotary_factor: 0.5`"),
        ({"is_causal": False}, {}, "`is_causal: False`"),
        ({"hidden_act": "xielu"}, {}, "'xielu'.*silu"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "'hqq'.*fp8, awq, gptq, compressed-tensors"),
        ({"rope_parameters": {"full_attention": {}}}, {}, "a rope for each type of layer"),
        ({"architectures": ["Gemma2ForCausalLM"]}, {}, "'Gemma2ForCausalLM'"),
        (GEMMA | {"final_logit_softcapping": 30.0}, {}, "`final_logit_softcapping: 30.0`.*no `final_logit"),
        (GEMMA | {"use_bidirectional_attention": True}, {}, "`use_bidirectional_attention: True`"),
        (GEMMA | {"layer_types": ["full_attention", "chunked_attention"]}, {}, "'chunked_attention'.*sliding"),
        (GEMMA | {"layer_types": ["full_attention"]}, {}, "`layer_types` must be a list of 2"),
        ({"architectures": ["MixtralForCausalLM"], "num_experts_per_tok": 9}, {}, "at most the 8 experts"),
        ({"architectures": ["Qwen2ForCausalLM"], "dual_chunk_attention_config": {"chunk_size": 9}}, {}, "dual_chunk"),
        ({"hidden_size": "96"}, {}, "`hidden_size`.*'96'"),
        ({"num_key_value_heads": 4}, {}, "`num_key_value_heads`.*divisor"),
        ({}, {"max_model_len": 257}, "`max_model_len` is 257.*at most 256"),
        ({}, {"tensor_parallel_size": 7}, "`tensor_parallel_size` is 7.*at most 6"),
    ],
)
def test_what_cannot_run_is_refused_by_name(folder, changes, settings, message):
    edit_config(folder, changes)
    with pytest.raises(ConfigError, match=message):
        read_architecture(ModelConfig(str(folder), **settings))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks tensors: {UP}"),
        ({"model.embed_tokens.weight": None}, "lacks tensors: model.embed_tokens.weight"),
        ({"lm_head.weight": None}, "lacks tensors: lm_head.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(96)}, "does not call for: .*q_proj.bias"),
        ({UP: torch.zeros(96, 160)}, rf"{UP} is \[96, 160\] and should be \[160, 96\]"),
        ({UP: torch.zeros(160, 96, dtype=torch.int8)}, f"{UP} is I8"),
        ({"norm.weight": torch.zeros(96)}, "twice"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_refused(folder, changes, message):
    edit_tensors(folder, lambda tensors: tensors | changes)
    with pytest.raises(ConfigError, match=message):
        load(folder)


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_truncated_file_is_refused(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ConfigError, match=r"model\.safetensors.*download the model again"):
        load(folder)


@pytest.mark.parametrize(
    ("stored", "asked", "used"),
    [(torch.float32, "auto", "float32"), (torch.float16, "auto", "float16"), (torch.float32, "bfloat16", "bfloat16")],
)
def test_the_dtype_is_the_tensors_own_unless_set(tmp_path, stored, asked, used):
    edit_config(save_gpt2(tmp_path, stored), {"dtype": "bfloat16"})
    assert load(tmp_path, dtype=asked).dtype == used


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused(folder):
    with pytest.raises(ConfigError, match=r"CUDA device 0.*`device: cpu`"):
        load(folder, device="cuda")


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_looked_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": 8000}))
    with pytest.raises(ConfigError, match=r"needs \d+\.\d+ GiB for its weights, but this machine has .* available"):
        load(tmp_path)


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (64, 8), (12, 12), (7, 1)])
def test_every_head_and_column_has_one_owner_at_any_size(query_heads, kv_heads):
    for ranks in range(1, query_heads + 1):
        shards = [Shard(rank, ranks) for rank in range(ranks)]
        heads = [shard.split_heads(query_heads, kv_heads) for shard in shards]
        for total, dims in (
            (query_heads, [queries for queries, _ in heads]),
            (203, [shard.split(203) for shard in shards]),
            *((size, [shard.split_mlp(size) for shard in shards]) for size in (1000, 96)),
        ):
            assert all(dim.local and dim.size == total for dim in dims)
            assert [unit for dim in dims for unit in dim.local] == list(range(total))
        for queries, kv in heads:
            group = len(queries.local) // len(kv.local)
            for local, head in enumerate(queries.local):
                assert kv.local[local // group] == head // (query_heads // kv_heads)


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_ranks_of_llama_70b_hold_equal_shares(tmp_path, ranks):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    model = read_architecture(ModelConfig(str(tmp_path)))
    norms = (2 * 80 + 1) * 8192
    for shard in model.shards(ranks):
        assert (Layout(model, shard).num_parameters() - norms) * ranks + norms == 70_553_706_496
        assert block_bytes(Layout(model, shard).cache_specs(), 1) * ranks == 16 * 2 * 80 * 8 * 128


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pages_that_were_read_do_not_stay_mapped(tmp_path):
    save_llama(tmp_path, hidden_size=384, intermediate_size=2048, num_hidden_layers=8)
    path = tmp_path / "model.safetensors"
    model = read_architecture(ModelConfig(str(tmp_path)))
    layout = Layout(model, model.shards(1)[0])
    weights, mapped, values = Weights("test", [path], layout), [], 0
    for module in layout.weights():
        values += math.prod(weights.read(module, torch.float32)[0].shape)
        if module.shape == (384, 2048):
            mapped.append(sum(region.rss for region in psutil.Process().memory_maps() if region.path == str(path)))
    assert values == layout.num_parameters()
    assert 0 < max(mapped) < path.stat().st_size / 3


def test_a_file_of_many_tensors_is_opened_less_often(tmp_path):
    stored = {f"small.{index}": torch.zeros(1) for index in range(20_000)} | {"large": torch.zeros(1 << 20)}
    safetensors.torch.save_file(stored, path := tmp_path / "model.safetensors")
    tensors = Tensors("test", [path], NAMES, ignored=(), optional=())
    with mock.patch("rayllm.models.loader.tensors.safe_open", wraps=safetensors.safe_open) as opened:
        for _ in range(100):  # 400 MiB
            tensors.read("large")
    assert 1 < opened.call_count < 5


def test_the_tokenizer_tells_which_ids_are_padding(tmp_path):
    assert count_real_tokens(tmp_path, 50_000) == 50_000
    assert count_real_tokens(copy_tokenizer(tmp_path), 50_000) == 49_152
    assert count_real_tokens(tmp_path, 100) == 100
    (tmp_path / "tokenizer_config.json").write_text('{"added_tokens_decoder": {"49160": {"content": "<tool>"}}}')
    assert count_real_tokens(tmp_path, 50_000) == 49_161


def test_the_architecture_is_read_without_torch_and_the_model_loaded_without_transformers(pristine):
    script = f"""
import sys
from rayllm.config import ModelConfig
from rayllm.models.families.registry import read_architecture
from rayllm.worker.loop import preload
config = ModelConfig({str(pristine)!r}, device="cpu")
assert read_architecture(config).max_positions == 256 and "torch" not in sys.modules
preload(config)
imported = set(sys.modules)
from rayllm.worker.worker import Worker
Worker(config).load()
assert not (late := set(sys.modules) - imported - {{"encodings.utf_8_sig"}}), late
assert not {{"transformers", "torch._dynamo", "sympy"}} & imported
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
