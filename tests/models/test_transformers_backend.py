"""The transformers back end: when it is chosen, what it refuses, and that rayllm's features work through it."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from transformers.models.llama import modeling_llama

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.families.registry import read_architecture
from rayllm.models.layout import Layout
from rayllm.parallel.shard import Shard
from rayllm.protocol.cache import CacheSpec
from tests.support import checkpoints, packings
from tests.support.checkpoints import edit_config, edit_tensors, load_oracle, save_family
from tests.support.conformance import SETTINGS, assert_conforms
from tests.support.kept import ProcessRanks
from tests.support.marks import cases
from tests.support.model_types import save_small, save_values, shrunk, small_values
from tests.support.parity import PROMPTS, assert_matches
from tests.support.workers import SCORED, start_ranks

BACK_END = SETTINGS | {"model_impl": "transformers"}
ROPE = {"rope_theta": 1e4, "original_max_position_embeddings": 128}
LONGROPE = ROPE | {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "factor": 2.0}


def read(model_type, model_impl="transformers", **changes):
    return read_architecture(ModelConfig("m", model_impl=model_impl), small_values(model_type, **changes))


def test_auto_prefers_a_native_family_and_native_takes_no_other():
    assert read("llama", "auto").load is None
    assert read("llama", "transformers").load is not None
    assert read("olmo2", "auto").load is not None
    with pytest.raises(ConfigError, match=r"'Olmo2ForCausalLM'.*LlamaForCausalLM"):
        read("olmo2", "native")
    assert ModelConfig.parse({"model": "m", "model-impl": "vllm"}).model_impl == "native"


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    oracle, marker = load_oracle(save_small("olmo2", tmp_path)), tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")
    edit_config(tmp_path, {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}})
    assert_matches(oracle, tmp_path, **SETTINGS)
    for changes, message in [
        ({"architectures": ["OwnForCausalLM"]}, "'OwnForCausalLM'.*'olmo2', is Olmo2ForCausalLM"),
        ({"model_type": "own"}, "does not know its `model_type`, 'own'.*never runs a checkpoint's own Python"),
    ]:
        edit_config(tmp_path, changes)
        with pytest.raises(ConfigError, match=message):
            read_architecture(ModelConfig(str(tmp_path)))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("olmo2", {"architectures": ["Olmo2ForTokenClassification"]}, "is Olmo2ForCausalLM"),
        ("olmo2", {"hidden_size": "64"}, "cannot build it.*hidden_size"),
        ("olmo2", {"is_causal": False}, "neither causal nor a sliding window"),
        ("olmo2", {"num_hidden_layers": 0}, "no attention"),
        ("olmoe", {"hidden_act": "tanh"}, "experts have an activation"),
        ("granitemoehybrid", {"layer_types": ["full_attention"] * 2, "mamba_n_heads": 2}, "from its tensors' values"),
        ("falcon", {"alibi": True}, "'FalconForCausalLM'.*cannot run"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal.*Leave `model_impl` out"),
    ],
)
def test_a_variant_that_cannot_be_run_exactly_is_refused(model_type, changes, message):
    with pytest.raises(ConfigError, match=message):
        read(model_type, **changes)


MIXING = {  # of [1, tokens, hidden]
    "a sum over tokens": lambda x: x.cumsum(1),
    "a shift": lambda x: x.roll(1, 1),
    "a shift by slices": lambda x: torch.cat([x[:, :1], x[:, :-1]], 1),
    "a mean of everything": lambda x: x - x.mean(),
    "a convolution": lambda x: torch.nn.functional.avg_pool1d(x.mT, 3, 1, 1).mT,
    "a token's place in the step": lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None],
    "the length of the step": lambda x: x / x.shape[1],
    "a branch on that length": lambda x: x * 2 if x.shape[1] > 4096 else x,
    "a product over tokens": lambda x: x @ (x.mT @ x),
    "a reshape across tokens": lambda x: x.mT.reshape(x.shape),
    "noise": lambda x: x + torch.rand_like(x),
}


@pytest.mark.parametrize("name", MIXING)
def test_code_that_lets_one_token_affect_another_is_refused(name, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: forward(self, MIXING[name](x)))
    with pytest.raises(ConfigError, match="mixes tokens outside attention"):
        read("llama", variant=name)  # a config that no earlier read has cached


VARIANTS = {
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}),
    "yarn": ("olmo2", {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 4.0}}),
    "a norm for each head": ("stablelm", {"qk_layernorm": True, "use_parallel_residual": True}),
    "one weight for all heads' norms": ("cohere", {"use_qk_norm": True}),
    "keys grouped with their queries": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True}),
    "a scale for each layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "its own name for another's class": ("internlm3", {"architectures": ["InternLM3ForCausalLM"]}),
}


@pytest.mark.parametrize("name", cases(["longrope"], VARIANTS))
def test_a_variant_matches_transformers_on_three_ranks(name, tmp_path):
    model_type, changes = VARIANTS[name]
    oracle = load_oracle(save_small(model_type, tmp_path, **changes))
    assert_matches(oracle, tmp_path, tensor_parallel_size=3, **BACK_END)


def test_a_norm_that_only_looks_like_rmsnorm_keeps_its_own_code(tmp_path, monkeypatch):
    forward = modeling_llama.LlamaRMSNorm.forward
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: forward(self, x).clamp(-1, 1))
    assert_matches(load_oracle(save_small("llama", tmp_path, variant="clamped")), tmp_path, **BACK_END)


def test_the_context_ends_where_the_rope_would_change():
    assert read("phi3", **VARIANTS["longrope"][1]).max_positions == 128
    assert read("llama", **VARIANTS["dynamic rope"][1]).max_positions == 256
    assert read("olmo2", **VARIANTS["yarn"][1]).max_positions == 512


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_ranks_divide_the_weights_and_the_cache_as_they_do_natively(model_type):
    native, traced = (Layout(read(model_type, impl), Shard(1, 2)) for impl in ("native", "transformers"))
    assert traced.num_parameters() == native.num_parameters()
    assert traced.cache_specs() == native.cache_specs()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.1.self_attn.k_norm.weight": None}, "lacks tensors: model.layers.1.self_attn.k_norm.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(64)}, "does not call for: .*q_proj.bias"),
    ],
)
def test_tensors_that_do_not_match_the_class_are_refused(changes, message, tmp_path):
    edit_tensors(save_small("olmo2", tmp_path), lambda tensors: tensors | changes)
    with start_ranks(tmp_path, **SETTINGS) as ranks:
        assert ranks.ready.bad_config
        assert re.search(message, ranks.ready.message)


QUANTIZED = {
    "fp8 blocks": lambda folder: packings.save_fp8(folder, "MiniMaxM2", (16, 32)),
    "awq": lambda folder: packings.save_recorded("awq", folder, "MiniMaxM2"),
}


@pytest.mark.parametrize("name", cases(["fp8 blocks"], QUANTIZED))
def test_a_quantized_checkpoint_matches_its_unpacked_weights(name, tmp_path, monkeypatch):
    monkeypatch.setitem(checkpoints.FAMILIES, "MiniMaxM2", {"num_local_experts": 4, "num_experts_per_tok": 2})
    oracle = QUANTIZED[name](tmp_path)
    assert_matches(oracle, tmp_path, tensor_parallel_size=2, **SETTINGS)
    packings.assert_formats_are_as_configured(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_weights_are_quantized_at_load_as_they_are_natively(name, tmp_path):
    save_family("Mixtral", tmp_path)
    scores = []
    for impl in "native", "transformers":
        with start_ranks(tmp_path, model_impl=impl, kernels="reference", quantization=name, **SETTINGS) as ranks:
            (output,) = ranks.generate(PROMPTS[:1], 1, SCORED)
        scores.append([score.logprob for score in output.prompt_logprobs])
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


def test_random_weights_need_only_the_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(small_values("glm4_moe")))
    with start_ranks(tmp_path, load_format="dummy", **SETTINGS) as ranks:
        (output,) = ranks.generate(PROMPTS[:1], 3)
    assert (len(output.tokens), output.failure) == (3, None)


@pytest.mark.exhaustive
def test_worker_processes_that_are_killed_lose_nothing(tmp_path):
    oracle = load_oracle(save_small("minimax_m2", tmp_path))
    assert_conforms(oracle, tmp_path, kind=ProcessRanks, tensor_parallel_size=2)


@pytest.mark.exhaustive
@pytest.mark.skipif("RAYLLM_CONFIGS" not in os.environ, reason="needs published configs, in RAYLLM_CONFIGS")
@pytest.mark.parametrize(
    "name",
    ["MiniMaxAI--MiniMax-M2.5", "MiniMaxAI--MiniMax-M2.7", "nvidia--MiniMax-M2.5-NVFP4", "nvidia--MiniMax-M2.7-NVFP4"],
)
def test_a_published_minimax_has_its_size_and_when_shrunk_conforms(name, tmp_path):
    folder = Path(os.environ["RAYLLM_CONFIGS"], name)
    layout = Layout(read_architecture(ModelConfig(str(folder))), Shard(0, 1))
    attention, experts = 3072 * 128 * (48 + 8 + 8 + 48) + 128 * (48 + 8), 256 * (3 * 3072 * 1536 + 3072 + 1)
    assert layout.num_parameters() == 62 * (attention + experts + 2 * 3072) + 2 * 200064 * 3072 + 3072
    assert layout.cache_specs() == [CacheSpec(8, 128)] * 62

    published = json.loads((folder / "config.json").read_text())
    small = shrunk({key: each for key, each in published.items() if key != "quantization_config"}) | {
        "dtype": "float32"
    }
    save_values(small, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(small))  # as it is spelled there
    assert_conforms(load_oracle(tmp_path), tmp_path, tensor_parallel_size=2)
