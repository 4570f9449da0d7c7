"""Pipelines and whole experts pass the conformance check, and refuse by name what they cannot do."""

import pytest

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.families.registry import read_architecture
from rayllm.models.layout import Layout, rank_layouts
from rayllm.protocol.cache import block_bytes
from rayllm.worker.memory import empty_pool
from tests.support.checkpoints import save_family, save_llama
from tests.support.conformance import all_cases, assert_conforms
from tests.support.marks import cases

CASES = all_cases()
LAYOUTS = {
    "pipeline 2": {"pipeline_parallel_size": 2},
    "pipeline 2, tensor 2": {"pipeline_parallel_size": 2, "tensor_parallel_size": 2},
    "experts 2": {"enable_expert_parallel": True, "tensor_parallel_size": 2},
    "all three": {"pipeline_parallel_size": 2, "enable_expert_parallel": True, "tensor_parallel_size": 2},
}
DENSE = ["Llama", "Mistral", "Qwen3", "Gemma3Text", "GPT2", "Qwen3_5Text"]
SPARSE = ["Mixtral", "Qwen3Moe", "DeepseekV3", "DeepseekV32", "GlmMoeDsa", "Qwen3_5MoeText", "GptOss", "Llama4Text"]
SPARSE += ["NemotronH with latent experts", "MiMoV2Flash", "Gemma4Text"]
ALL = [(name, "pipeline 2") for name in DENSE] + [(name, "all three") for name in SPARSE]
IN_CI = [("Qwen3", "pipeline 2"), ("Gemma3Text", "pipeline 2, tensor 2"), ("Qwen3Moe", "experts 2")]


@pytest.mark.parametrize(("name", "layout"), cases(IN_CI, ALL))
def test_logprobs_equal_transformers(name, layout, tmp_path):
    case = CASES[name]
    case.save(tmp_path)
    assert_conforms(case.oracle(tmp_path), tmp_path, case.tolerance, **LAYOUTS[layout], **case.settings)


def test_stages_divide_the_weights_and_the_cache_and_agree_on_the_pool(tmp_path):
    save_family(
        "Gemma3Text", tmp_path, num_hidden_layers=24, layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 4
    )
    model = read_architecture(ModelConfig(str(tmp_path), pipeline_parallel_size=2, pp_layer_partition=(18, 6)))
    whole, (first, last) = Layout(model, model.shards(1)[0]), rank_layouts(model, 1)
    assert (first.own, last.own) == (range(18), range(18, 24))
    assert empty_pool(first, 2) == empty_pool(last, 2) == empty_pool(whole, 2)
    sizes = [block_bytes(each.cache_specs(), 2) for each in (whole, first, last)]
    assert [size / sizes[0] for size in sizes] == [1, 0.75, 0.25]
    tied = whole.outer["embedding"].num_parameters * model.tied
    assert first.num_parameters() + last.num_parameters() == whole.num_parameters() + tied


def test_the_stage_with_a_large_head_gets_fewer_layers(tmp_path):
    save_llama(tmp_path, num_hidden_layers=9, vocab_size=4000)
    assert read_architecture(ModelConfig(str(tmp_path), pipeline_parallel_size=3)).stage_layers == (4, 4, 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"enable_lora": True}, "cannot be used with `enable_lora`"),
        ({"speculative_config": {"method": "ngram"}}, "cannot be used with `speculative_config`"),
        ({"limit_mm_per_prompt": 2}, "images"),
        ({"runner": "pooling"}, "embeds or scores"),
        ({"model_impl": "transformers"}, "transformers back end"),
        ({"pipeline_parallel_size": 3}, "cannot be cut"),
        ({"tensor_parallel_size": 2, "nnodes": 4}, "a stage's ranks share a node"),
        ({"pp_layer_partition": "1,2"}, "has 3 layers"),
        ({"pp_layer_partition": [2]}, "one number for each stage"),
        ({"tensor_parallel_size": 5, "enable_expert_parallel": True}, "each rank needs an expert"),
        ({"prefill_config": {}, "enable_prefix_caching": False}, "needs `enable_prefix_caching`"),
        ({"prefill_config": {"autoscaling_config": {"min_replicas": 0, "max_replicas": 1}}}, "at least 1"),
        ({"prefill_config": {"tensor_parallel_size": 2}}, "Unknown setting of `prefill_config`"),
    ],
)
def test_what_a_combination_cannot_do_is_refused_by_name(mixtral, settings, words):
    with pytest.raises(ConfigError, match=words):
        read_architecture(ModelConfig.parse({"model": str(mixtral), "pipeline_parallel_size": 2} | settings))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_family("Mixtral", tmp_path_factory.mktemp("mixtral"))
