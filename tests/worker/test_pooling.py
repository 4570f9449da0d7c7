"""Embeddings and scores on the real scheduler and workers, against transformers."""

import json
import random

import numpy as np
import pytest

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.families.registry import read_architecture
from rayllm.protocol.request import Sampling
from tests.support.checkpoints import edit_config
from tests.support.driver import drive
from tests.support.encoders import save_pooling_model
from tests.support.marks import cases

QUICK = [("Bert", "mean", 1), ("Bert", "score", 2), ("XLMRoberta", "score", 1), ("Qwen3", "lasttoken", 1)]
OTHERS = [("Bert", "cls", 2), ("Roberta", "max", 1), ("Qwen3", "score", 2), ("Llama", "mean", 2)]


def prompts_for(family):
    """One is longer than a span of the CPU's attention. BERT's end in tokens of the second type."""
    rng, longest = random.Random(0), 300 if "ert" in family else 120
    prompts = [rng.choices(range(3, 200), k=length) for length in (1, longest, 7, 2, 64, 33, 16, 90, 5, 17)]
    return [[token + 203 * (family == "Bert" and at > 4) for at, token in enumerate(each)] for each in prompts]


@pytest.mark.parametrize(("family", "mode", "ranks"), cases(QUICK, OTHERS))
def test_packed_inputs_give_transformers_vectors_also_across_a_restart(family, mode, ranks, tmp_path):
    oracle, prompts = save_pooling_model(family, mode, tmp_path), prompts_for(family)
    with drive(tmp_path, tensor_parallel_size=ranks, max_model_len=len(prompts[1])) as driver:
        names = [driver.submit(prompt, 0, Sampling(seed=0)) for prompt in prompts * 2]
        driver.turn()
        driver.restart_loop()
        driver.finish()
    for name, prompt in zip(names, prompts * 2, strict=True):
        np.testing.assert_allclose(driver.vectors[name], oracle(prompt), atol=1e-3)
    assert max(len(step.rows) for step in driver.steps) > 2
    assert any(driver.cached_tokens.values()) == (family == "Qwen3"), (
        "only a last token's state may come from the cache"
    )


def test_the_reference_kernels_agree(tmp_path):
    oracle, prompts = save_pooling_model("Bert", "mean", tmp_path), prompts_for("Bert")
    with drive(tmp_path, kernels="reference", max_model_len=300) as driver:
        names = [driver.submit(prompt, 0, Sampling(seed=0)) for prompt in prompts]
        driver.finish()
    np.testing.assert_allclose([driver.vectors[name] for name in names], list(map(oracle, prompts)), atol=1e-3)


def test_what_would_be_pooled_wrongly_is_refused_by_name(tmp_path):
    def refusal(**settings):
        with pytest.raises(ConfigError) as caught:
            read_architecture(ModelConfig.parse({"model": str(tmp_path), **settings}))
        return str(caught.value)

    save_pooling_model("Bert", "mean", tmp_path)
    assert "cannot generate" in refusal(runner="generate")
    assert "`step_tag_id: 3`" in refusal(pooler_config={"step_tag_id": 3})
    assert "generates nothing" in refusal(speculative_config={"method": "ngram"})
    assert "position_embedding_type" in refusal(hf_overrides={"position_embedding_type": "relative_key"})
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_weightedmean_tokens": True}))
    assert "pools by weightedmean_tokens" in refusal()
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "models.Dense", "path": "2_Dense"}]))
    assert "a Dense module" in refusal()
    edit_config(tmp_path, {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a", "1": "b"}})
    assert "has 2 labels" in refusal()
