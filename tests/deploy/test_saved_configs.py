"""Configs and command lines as people write them."""

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from rayllm.cli import app
from rayllm.config import ModelConfig, ServiceConfig
from rayllm.errors import ConfigError
from rayllm.serve.launch.spec import Spec
from tests.support.server import ROOT

CONFIG = """\
http_options:
  port: 8010
applications:
  - import_path: "rayllm.serve:build_app"
    runtime_env:
      env_vars:
        RAY_SERVE_ENABLE_HA_PROXY: "1"
    args:
      public_metrics: true
      models:
        - model: org/model
          served_model_name: "chat"
          max_model_len: 32000
"""
SERVICE = ServiceConfig((ModelConfig("org/model", served_model_name="chat", max_model_len=32000),), public_metrics=True)


def as_rayllm_serve(path):
    spec = Spec.from_file(str(path), {})
    return spec.service, spec.port


def as_serve_run(path):
    """Ray reads the file, and `build_app` is given the `args`."""
    with path.open(encoding="utf-8") as file:
        schema = ServeDeploySchema.model_validate(yaml.safe_load(file))
    return ServiceConfig.parse(schema.applications[0].args), schema.http_options.port


def saved(folder, old, new):
    assert old in CONFIG
    path = folder / "config.yaml"
    path.write_bytes(CONFIG.replace(old, new).encode())
    return path


@pytest.mark.parametrize("read", [as_rayllm_serve, as_serve_run])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("http_options", "\ufeffhttp_options"),
        ("32000", '"32000"'),
        ("8010", '"8010"'),
        ("32000", "32k"),
        ("max_model_len", "max-model-len"),
        ("max_model_len", "--max-model-len"),
        ("true", '"True"'),
        ("- model: org/model", "- <<: {model: org/model, max_model_len: 5}"),
    ],
)
def test_a_file_is_read_the_same_however_it_was_saved(tmp_path, read, old, new):
    assert read(saved(tmp_path, old, new)) == (SERVICE, 8010)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("  port", "\tport", "Line 2 of .* has a tab"),
        ("port: 8010", "port:\t8010", "Line 2 of .* has a tab"),
        ("len: 32000", "len:\xa032000", "Line 13 of .* no-break"),
        ("len: 32000", "len: 32000\xa0", "Line 13 of .* no-break"),
        ("  port", "\xa0\xa0port", "Line 2 of .* no-break"),
        ('"1"', "\u201c1\u201d", "Line 7 of .* curly quotes"),
        ("32000", "32000\n          max_model_len: 5", "Line 14 of .* `max_model_len` again, after line 13"),
        ('"chat"', "3.10", "reads as the number 3.1. Put it in quotes"),
        ("http_options", "```yaml\nhttp_options", "Line 1 of .* code fence"),
        ("      public_metrics", "     public_metrics", "at line 10, column 13"),
        ("    args:\n      public_metrics: true", "    public_metrics: true\n    args:", "belongs in `args`"),
        (CONFIG, "model: org/model\nport: 8000\n", "`model` in .* belongs in an entry of `args.models`"),
        (CONFIG, "# nothing yet\n", "is empty"),
    ],
)
def test_a_slip_in_the_file_is_named(tmp_path, old, new, words):
    with pytest.raises(ConfigError, match=words):
        as_rayllm_serve(saved(tmp_path, old, new))


@pytest.mark.parametrize("read", [as_rayllm_serve, as_serve_run])
@pytest.mark.parametrize(
    ("new", "words"),
    [
        ("revision: \u2018main\u2019", "curly quotes"),
        ("trust-remote-code: true", "`trust-remote-code`. It is one of vLLM's. Remove it"),
        ("decode_context_parallel_size: 2", "Use `tensor_parallel_size`"),
        ("api_key: secret", "Set RAYLLM_API_KEYS"),
        ("num_ingress_replicas: 2", "belongs beside `models`"),
        ("port: 8000", "belongs in `http_options`"),
        ("max_model_len: 32,000", "`max_model_len` must be a whole number"),
    ],
)
def test_a_slip_in_a_setting_is_named_by_either_command(tmp_path, read, new, words):
    with pytest.raises(ConfigError, match=words):
        read(saved(tmp_path, "max_model_len: 32000", new))


def test_flags_may_have_underscores_and_a_files_ending_may_be_in_capitals(tmp_path):
    result = CliRunner().invoke(app, ["serve", str(tmp_path / "A.YAML"), "--max_model_len=4k"])
    assert "--max-model-len cannot be used with a config file" in result.output


@pytest.mark.parametrize("text", ['["https://a.test", "http://[::1]"]', "https://a.test,http://[::1]"])
def test_origins_may_be_vllms_json_list(text):
    origins = Spec.from_flags("m", {"allowed_origins": text}).service.allowed_origins
    assert origins == ("https://a.test", "http://[::1]")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_every_file_in_configs_means_the_same_to_both_commands(path):
    assert as_rayllm_serve(path) == as_serve_run(path)
