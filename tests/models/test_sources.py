"""Where weights come from: a hub's cache at some revision with no network, or a folder, in one file or several."""

import json
import shutil

import pytest
from huggingface_hub import constants

from rayllm.checkpoint import INDEX, pinned
from rayllm.config import ModelConfig
from tests.support.checkpoints import load_oracle, save_family
from tests.support.parity import assert_matches
from tests.support.workers import start_ranks

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """As a download leaves it in the cache. `v1` is an MoE model in several files, and `main` is another model."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    root = tmp_path / "models--someone--model"
    save_family("Mixtral", root / "snapshots" / OLD, max_shard_size="200KB")
    save_family("Qwen3", root / "snapshots" / NEW)
    (root / "refs").mkdir()
    (root / "refs/v1").write_text(OLD)
    (root / "refs/main").write_text(NEW)
    return root


def refusal(model, **settings):
    with start_ranks(model, kernels="reference", **settings) as ranks:
        assert ranks.ready.bad_config
        return ranks.ready.message


def test_a_revision_chooses_among_cached_commits_offline(repository):
    for revision, commit, ranks in (None, NEW, 1), ("v1", OLD, 2), (OLD, OLD, 1):
        oracle = load_oracle(repository / "snapshots" / commit)
        assert_matches(oracle, NAME, revision=revision, kernels="reference", tensor_parallel_size=ranks)


def test_a_restart_keeps_its_commit_when_the_branch_has_moved(repository):
    config = pinned(ModelConfig(NAME))
    (repository / "refs/main").write_text(OLD)
    assert_matches(load_oracle(repository / "snapshots" / NEW), NAME, revision=config.revision, kernels="reference")


def test_what_is_not_in_the_cache_is_refused_offline(repository):
    assert "could not be downloaded" in refusal("someone/other")
    assert "could not be downloaded" in refusal(NAME, revision="v2")
    shard = sorted((repository / "snapshots" / OLD).glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(NAME, revision="v1")


def test_only_the_files_that_the_index_names_are_read(tmp_path):
    oracle = load_oracle(save_family("Mistral", tmp_path, max_shard_size="200KB"))
    shutil.copyfile(next(tmp_path.glob("*.safetensors")), tmp_path / "consolidated.safetensors")  # as Mistral ships
    assert_matches(oracle, tmp_path, kernels="reference")


@pytest.mark.parametrize("index", [{}, {"weight_map": []}, {"weight_map": {"lm_head.weight": 3}}])
def test_a_broken_index_is_refused(index, tmp_path):
    (save_family("Llama", tmp_path, max_shard_size="200KB") / INDEX).write_text(json.dumps(index))
    assert f"{INDEX} must have a `weight_map`" in refusal(tmp_path)


def test_pickled_weights_are_refused(tmp_path):
    (save_family("Llama", tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert "safetensors only" in refusal(tmp_path)


def test_a_single_file_wins_over_the_shards_of_an_earlier_save(tmp_path):
    save_family("Mistral", tmp_path / "both", max_shard_size="200KB")
    oracle = load_oracle(save_family("Qwen3", tmp_path / "new"))
    shutil.copytree(tmp_path / "new", tmp_path / "both", dirs_exist_ok=True)
    assert_matches(oracle, tmp_path / "both", kernels="reference")


def test_an_adapter_is_refused_and_not_ignored(tmp_path):
    (save_family("Llama", tmp_path) / "adapter_config.json").write_text("{}")
    assert "name the adapter in `lora_modules`" in refusal(tmp_path)
