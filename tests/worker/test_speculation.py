"""Every proposer, on real workers and under the real scheduler."""

import random
from functools import partial

import pytest
import torch

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError, Reason
from rayllm.kernels.ngram import look_up
from rayllm.models.families.registry import read_architecture
from rayllm.protocol.request import Choice, Request, Sampling
from tests.support.architectures import deepseek, hybrids
from tests.support.checkpoints import (
    GPT2,
    SMOL,
    edit_config,
    edit_tensors,
    save_family,
    save_gpt2,
    save_llama,
)
from tests.support.drafters import MTP, save_eagle_3, save_mtp
from tests.support.marks import cases
from tests.support.speculation import OFF, Anything, assert_same_outputs, random_lookups, random_requests, run
from tests.support.workers import GREEDY, start_ranks

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 3}


def ngram(save):
    return lambda folder: (save(folder), {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3})


def draft_model(save, save_draft=partial(save_llama, **SMALL)):  # noqa: B008
    return lambda folder: (save(folder), {"model": str(save_draft(folder / "draft"))})


def eagle_3(save=partial(save_llama, num_hidden_layers=5), **options):  # noqa: B008
    return lambda folder: (save(folder), save_eagle_3(folder, folder / "head", **options).settings)


def mtp(name):
    return lambda folder: (folder, save_mtp(name, folder).settings)


PAIRS = {
    "ngram": ngram(save_llama),
    "ngram, windows": ngram(partial(save_family, "Gemma3Text")),
    "ngram, Mamba-2": ngram(partial(hybrids.save_hybrid, "NemotronH", hybrid_override_pattern="M-M*")),
    "ngram, experts": ngram(partial(save_family, "Qwen3Moe")),
    "draft model": draft_model(save_llama),
    "draft model, windows": draft_model(partial(save_family, "Mistral"), partial(save_family, "Gemma3Text")),
    "draft model, gated delta": draft_model(partial(hybrids.save_hybrid, "Qwen3_5Text")),
    "draft model, learned positions": draft_model(save_llama, partial(save_gpt2, n_positions=50)),
    "eagle3": eagle_3(),
    "mtp": mtp("Qwen3_5Text"),
    "mtp, MiMo": mtp("MiMo"),
}
IN_CI = [*((name, 1, 0) for name in list(PAIRS)[:10]), ("draft model", 2, 1), ("eagle3", 2, 1), ("mtp", 2, 1)]


@pytest.mark.parametrize(
    ("name", "ranks", "seed"), cases(IN_CI, [(name, 1 + seed % 2, seed) for name in PAIRS for seed in range(6)])
)
def test_tokens_and_logprobs_have_the_same_bits_with_and_without_drafts(name, ranks, seed, tmp_path):
    model, speculation = PAIRS[name](tmp_path)
    requests, settings = random_requests(seed, 14), {"tensor_parallel_size": ranks}
    found = run(model, speculation, requests, **settings)
    assert min(found.accepted, found.rejected, found.cached_tokens) > 10
    assert_same_outputs(found, run(model, OFF, requests, **settings))
    assert {reason for _, _, (reason,) in found.outputs.values()} == {Reason.STOP, Reason.LENGTH}


@pytest.mark.parametrize(
    ("pair", "settings"),
    [
        (mtp("DeepseekV3"), {}),
        (PAIRS["mtp"], {"kernels": "reference"}),
        (PAIRS["draft model"], {"model_impl": "transformers"}),
        (PAIRS["draft model"], {"quantization": "int8", "kv_cache_memory_bytes": 220_000, "swap_space": 2**-10}),
    ],
    ids=["latent attention", "reference kernels", "transformers back end", "int8 in a tight pool"],
)
def test_tokens_are_the_same_on_the_other_paths_too(pair, settings, tmp_path):
    (model, speculation), requests = pair(tmp_path), random_requests(2, 8)
    found = run(model, speculation, requests, **settings)
    assert min(found.accepted, found.rejected) > 10
    assert_same_outputs(found, run(model, OFF, requests, **settings), tolerance=1e-4)


def greedy_requests():
    """A bias makes some drafts right, so that both a whole draft and part of one are followed by the next."""
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(3, 203), k=length)) for length in (40, 3, 21)]
    samplings = [GREEDY, GREEDY, Sampling(0, 0, logit_bias=((5, 100.0),))]
    pairs = enumerate(zip(prompts, samplings, strict=True))
    return [(Request(str(i), (Choice(0, prompt, 14),), sampling), Anything(203)) for i, (prompt, sampling) in pairs]


HEADS = {
    **{name: partial(save_mtp, name) for name in MTP},
    "SpecForge": lambda folder: save_eagle_3(save_llama(folder, num_hidden_layers=7), folder / "head"),
    "Speculators": lambda folder: save_eagle_3(
        save_family("Qwen3", folder, num_hidden_layers=4), folder / "head", True
    ),
    "own embedding": lambda folder: save_eagle_3(save_llama(folder, num_hidden_layers=4), folder / "head", False, 64),
}


@pytest.mark.parametrize(
    ("name", "ranks"), cases([(name, 1 + (name == "own embedding")) for name in HEADS], [(name, 2) for name in HEADS])
)
def test_a_head_drafts_what_transformers_modules_do_with_its_weights(name, ranks, tmp_path):
    head = HEADS[name](tmp_path)
    found = run(tmp_path, head.settings, greedy_requests(), tensor_parallel_size=ranks)
    unbiased = [(tokens, drafts) for tokens, drafts in found.drafts if tokens[-1] != 5 or tokens[-2] != 5]
    assert len(unbiased) > 10
    assert max(len(drafts) for _, drafts in unbiased) >= 3
    for tokens, drafts in unbiased:
        assert drafts == head.drafts(tokens, len(drafts))


def test_a_model_that_drafts_for_itself_is_always_right_even_when_it_samples(tmp_path):
    """So the draft model has computed every token, and draws with the same noise, biases and penalties."""
    requests = [(request, None) for request, _ in random_requests(3, 14)]
    found = run(save_llama(tmp_path), {"model": str(tmp_path)}, requests)
    assert found.accepted > 200
    assert found.rejected == 0


def test_a_draft_that_would_not_be_finite_fails_no_request(tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][7] = torch.nan
        return tensors

    def always_7(tensors):
        tensors["lm_head.weight"].zero_()[7] = tensors["model.embed_tokens.weight"].fill_(9)[0]
        return tensors

    edit_tensors(save_llama(tmp_path), spoil)
    edit_tensors(save_llama(tmp_path / "draft", **SMALL), always_7)
    requests = [(Request("0", (Choice(0, (3, 4), 20),), GREEDY), Anything(203))]
    found = run(tmp_path, {"model": str(tmp_path / "draft")}, requests)
    assert found.drafts[0][1][0] == 7
    assert found.outputs["0", 0][2] == [Reason.LENGTH]
    assert_same_outputs(found, run(tmp_path, OFF, requests))


def test_a_lookup_copies_what_followed_the_longest_and_latest_match():
    for table, lengths, lookup, after, found in random_lookups():
        assert look_up(table, lengths, lookup).tolist() == found
        assert torch.equal(table, after)


def test_lookup_is_the_default_on_a_cpu_and_zero_tokens_turn_it_off(tmp_path):
    with start_ranks(save_llama(tmp_path)) as ranks:
        assert ranks.ready.speculation.method == "ngram"
    config = ModelConfig.parse({"model": str(tmp_path), "speculative_config": {"model": "no/such", **OFF}})
    with start_ranks(tmp_path, speculative_config=config.speculative_config) as ranks:
        assert ranks.ready.speculation is None


def another_head(folder):
    save_eagle_3(save_llama(folder / "other", num_hidden_layers=4, hidden_size=48), folder / "head")
    return save_llama(folder, num_hidden_layers=4), {"model": str(folder / "head")}


def eagle_1(folder):
    edit_config(save_llama(folder / "head", num_hidden_layers=1), {"architectures": ["EagleLlamaForCausalLM"]})
    return save_llama(folder), {"model": str(folder / "head")}


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (lambda folder: (SMOL, {"model": GPT2}), "has another vocabulary"),
        (lambda folder: (SMOL, {"model": str(folder)}), "Cannot find the `model` of `speculative_config`"),
        (lambda folder: (SMOL, {"method": "mtp"}), "has no MTP layers"),
        (draft_model(save_llama, partial(hybrids.save_hybrid, "Qwen3_5Text")), "cannot have recurrent layers"),
        (draft_model(partial(deepseek.save, "DeepseekV3"), save_llama), "latent attention cannot share"),
        (another_head, "trained for a model with a hidden size of 48"),
        (eagle_1, "EAGLE 1 and 2 are not supported"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_before_any_weights_are_read(pair, message, tmp_path):
    model, speculation = pair(tmp_path)
    with pytest.raises(ConfigError, match=message):
        read_architecture(ModelConfig.parse({"model": str(model), "speculative_config": speculation}))


def test_a_checkpoint_that_was_saved_without_its_mtp_layer_is_refused_by_the_tensors_names(tmp_path):
    config = ModelConfig.parse({"model": str(tmp_path), "speculative_config": {"method": "qwen3_5_mtp"}})
    with start_ranks(
        hybrids.save_hybrid("Qwen3_5Text", tmp_path), speculative_config=config.speculative_config
    ) as ranks:
        assert ranks.ready.bad_config
        assert "lacks tensors: mtp.fc.weight" in ranks.ready.message
