"""Models in object storage."""

import filecmp
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from rayllm import LLM, SamplingParams, object_storage
from rayllm.checkpoint import pinned, weight_files
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from tests.support.object_stores import gcs_server, s3_server


@pytest.fixture
def environment(monkeypatch):
    def use(variables):
        object_storage._file_system.cache_clear()
        for variable in variables.items():
            monkeypatch.setenv(*variable)

    monkeypatch.setattr(object_storage, "_CHUNK_BYTES", 1 << 20)
    yield use
    object_storage._file_system.cache_clear()


def test_a_node_fetches_each_file_once_and_then_needs_no_store(tmp_path, tiny_smol, environment):
    shutil.copytree(tiny_smol["model"], tmp_path / "store/tiny")
    (tmp_path / "store/tiny/pytorch_model.bin").write_text("never fetched")
    with gcs_server(tmp_path / "store") as store:
        environment(store.variables)
        config = pinned(ModelConfig("gs://b/tiny/", download_dir=str(tmp_path / "one")))
        (weights,) = weight_files(config)
        alone = store.reads("tiny/model.safetensors")
        with ThreadPoolExecutor(4) as ranks:
            assert (
                len({*map(tuple, ranks.map(weight_files, [replace(config, download_dir=str(tmp_path / "two"))] * 4))})
                == 1
            )
        assert 1.5 * alone < store.reads("tiny/model.safetensors") < 2.5 * alone, "four ranks read what one does"
        assert not store.reads("tiny/pytorch_model.bin")

        (tmp_path / "store/tiny/config.json").write_text("{}")
        with pytest.raises(ConfigError, match="no longer those of revision"):
            weight_files(replace(config, download_dir=str(tmp_path / "three")))
        with pytest.raises(ConfigError, match="no model at"):
            pinned(replace(config, model="gs://b/absent", revision=None))
    assert weight_files(config) == [weights]
    assert filecmp.cmp(weights, Path(tiny_smol["model"]) / weights.name, shallow=False)


def test_a_url_with_keys_is_refused_without_showing_them():
    with pytest.raises(ConfigError, match="Keys go in the environment") as refusal:
        pinned(ModelConfig("s3://key:secret@bucket/model"))
    assert "secret" not in str(refusal.value)


@pytest.mark.slow
def test_a_model_in_s3_generates_as_its_folder_does(tmp_path, tiny_smol, environment):
    def text(**settings):
        with LLM(**tiny_smol | settings) as llm:
            return llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)[0].outputs[0].text

    (tmp_path / "store").mkdir()
    with s3_server(tmp_path / "store") as variables:
        environment(variables)
        keys = {"access_key": "key", "secret_key": "secret", "region": "us-east-1", "allow_bucket_creation": True}
        system = object_storage.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], **keys)
        system.create_dir("models")
        for path in Path(tiny_smol["model"]).iterdir():
            with system.open_output_stream(f"models/tiny/{path.name}") as remote:
                remote.write(path.read_bytes())
        assert text(model="s3://models/tiny", download_dir=str(tmp_path / "cache")) == text()

        environment(variables | {"AWS_SECRET_ACCESS_KEY": "wrong"})
        with pytest.raises(ConfigError, match="Check the name, the keys") as refusal:
            pinned(ModelConfig("s3://models/tiny", download_dir=str(tmp_path / "cache")))
        assert type(refusal.value) is ConfigError, "trying again would not help"
