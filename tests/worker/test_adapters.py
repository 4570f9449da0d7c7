"""LoRA adapters on the real scheduler and workers, against peft."""

import json
import random

import pytest
from safetensors.torch import load_file, save_file

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from tests.support.adapters import load_adapter, save_adapter
from tests.support.architectures import deepseek, hybrids
from tests.support.checkpoints import load_oracle, save_family, save_gpt2, save_llama
from tests.support.driver import drive
from tests.support.marks import cases
from tests.support.parity import PROMPTS, assert_scores

OPTIONS = [
    {},
    {"r": 3, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    {"rank_pattern": {"down_proj": 16, r"layers\.1\.self_attn\.k_proj": 2}, "alpha_pattern": {"up_proj": 5}},
    {"layers_to_transform": [1], "target_modules": ["o_proj", "gate_proj"], "lora_dropout": 0.5},
]
LORA = {"enable_lora": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The base model, and each adapter's folder with peft's model."""
    base = save_llama(tmp_path_factory.mktemp("base"), attention_bias=True, mlp_bias=True)
    folders = [tmp_path_factory.mktemp("adapter") for _ in OPTIONS]
    return base, [(folder, save_adapter(base, folder, i, **OPTIONS[i])) for i, folder in enumerate(folders)]


def submit_all(driver, base, adapters, prompts=PROMPTS):
    oracles = [(None, load_oracle(base)), *((load_adapter(driver.config, each), peft) for each, peft in adapters)]
    return [
        (driver.submit(prompt, adapter=adapter), prompt, oracle) for prompt in prompts for adapter, oracle in oracles
    ]


def assert_all_match(driver, submitted, tolerance=1e-3):
    driver.finish()
    for name, prompt, oracle in submitted:
        assert_scores(oracle, prompt, driver.outputs[name], tolerance)


@pytest.mark.parametrize("settings", [{}, {"tensor_parallel_size": 2}, {"kernels": "reference"}], ids=str)
def test_adapters_and_the_base_model_share_steps_and_give_pefts_logits(saved, settings):
    with drive(saved[0], **LORA, **settings) as driver:
        assert_all_match(driver, submit_all(driver, *saved))
        assert max(len(step.rows) for step in driver.steps) > len(OPTIONS)


def test_more_adapters_than_slots_take_turns_through_restarts(saved):
    with drive(saved[0], **LORA, max_loras=2, max_cpu_loras=3) as driver:
        submitted = submit_all(driver, *saved, prompts=PROMPTS * 2)
        for _ in range(25):
            driver.turn()
        driver.restart_loop()
        assert_all_match(driver, submitted)
        assert {each.adapter[1] for step in driver.steps for each in step.admissions if each.adapter} == {0, 1}
        assert any(order.drop for order in driver.orders)
        assert len(driver.scheduler.batcher.prefetches.adapters) <= 3


def test_a_stream_of_one_adapter_cannot_keep_another_from_the_only_slot(saved):
    with drive(saved[0], **LORA, max_loras=1) as driver:
        busy, other = (load_adapter(driver.config, folder) for folder, _ in saved[1][:2])
        first = driver.submit(PROMPTS[2], 12, adapter=busy)
        while not driver.outputs[first].tokens:
            driver.turn()
        waiter = driver.submit(PROMPTS[2], adapter=other)
        for _ in range(300):
            if driver.outputs[waiter].tokens:
                break
            driver.submit(random.choices(range(203), k=3), 8, adapter=busy)
            driver.turn()
        assert driver.outputs[waiter].tokens


def test_the_prefix_cache_mixes_no_adapters_nor_two_versions_of_one_name(saved, tmp_path):
    with drive(saved[0], **LORA) as driver:
        hits = []
        for seed in None, 1, 1, 2:
            oracle = load_oracle(saved[0]) if seed is None else save_adapter(saved[0], tmp_path, seed)
            name = driver.submit(PROMPTS[0], adapter=seed and load_adapter(driver.config, tmp_path))
            assert_all_match(driver, [(name, PROMPTS[0], oracle)])
            hits.append(driver.cached_tokens[name])
        assert hits == [0, 0, 64, 0]


def test_an_adapter_whose_files_changed_fails_alone_and_works_once_they_are_back(saved, tmp_path):
    with drive(saved[0], **LORA) as driver:
        oracle = save_adapter(saved[0], tmp_path)
        adapter = load_adapter(driver.config, tmp_path)
        save_adapter(saved[0], tmp_path, seed=9)
        failing = driver.submit(PROMPTS[0], adapter=adapter)
        assert_all_match(driver, submit_all(driver, saved[0], saved[1][:1]))
        assert "have changed since it was loaded" in driver.outputs[failing].failure
        save_adapter(saved[0], tmp_path)
        assert_all_match(driver, [(driver.submit(PROMPTS[0], adapter=adapter), PROMPTS[0], oracle)])


BASES = {
    "GPT2": (save_gpt2, {"fan_in_fan_out": True}),
    "Qwen3_5": (lambda folder: hybrids.save_hybrid("Qwen3_5Text", folder), {}),
    "Gemma3": (lambda folder: save_family("Gemma3Text", folder), {}),
    "Qwen3Moe": (lambda folder: save_family("Qwen3Moe", folder), {"target_modules": ["q_proj", "o_proj"]}),
    "DeepSeek": (deepseek.CASES["DeepseekV3"].save, {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
    "NemotronH": (lambda folder: hybrids.save_hybrid("NemotronH", folder), {"target_modules": ["in_proj", "v_proj"]}),
}


@pytest.mark.parametrize("family", cases(["GPT2", "Qwen3_5"], BASES))
def test_other_families_on_two_ranks(family, tmp_path):
    save, options = BASES[family]
    save(base := tmp_path / "base")
    peft = save_adapter(base, tmp_path / "adapter", **options)
    with drive(base, **LORA, tensor_parallel_size=2) as driver:
        assert_all_match(driver, submit_all(driver, base, [(tmp_path / "adapter", peft)]))


def test_an_adapter_on_a_quantized_base_stays_near_pefts(saved):
    with drive(saved[0], **LORA, quantization="int8") as driver:
        submitted = submit_all(driver, saved[0], saved[1][:1], PROMPTS[:1])
        assert_all_match(driver, submitted, tolerance=0.2)
        base, adapted = (driver.outputs[name].logprobs[0] for name, _, _ in submitted)
        assert base.top_ids != adapted.top_ids


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "`use_dora: true`"),
        ({"bias": "all"}, '`bias: "all"`'),
        ({"lora_bias": True}, "`lora_bias: true`"),
        ({"modules_to_save": ["norm"]}, "`modules_to_save"),
        ({"trainable_token_indices": [1]}, "`trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights"),
        ({"r": 32}, "a rank of 32, but `max_lora_rank` is 16"),
        ({"target_modules": ["lm_head"]}, "changes lm_head"),
        ({"target_modules": ["embed_tokens"]}, "not a linear layer's"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(saved, tmp_path, options, words):
    save_adapter(saved[0], tmp_path, **options)
    with pytest.raises(ConfigError, match=words):
        load_adapter(ModelConfig(str(saved[0]), **LORA), tmp_path)


def test_broken_files_another_models_adapter_and_an_unknown_option_are_refused(saved, tmp_path):
    def refusal():
        with pytest.raises(ConfigError) as caught:
            load_adapter(ModelConfig(str(saved[0]), **LORA), tmp_path)
        return str(caught.value)

    assert "Cannot read" in refusal()
    save_adapter(save_llama(tmp_path / "other", intermediate_size=128), tmp_path)
    assert "made for another model" in refusal()
    save_adapter(saved[0], tmp_path)
    weights, options = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    save_file(dict(list(load_file(weights).items())[1:]), weights)
    assert "do not agree" in refusal()
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "cut short" in refusal()
    options.write_text(json.dumps(json.loads(options.read_text()) | {"next_years_option": 2}))
    assert "`next_years_option: 2`" in refusal()
