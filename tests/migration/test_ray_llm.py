"""Ray Serve LLM's configs, with only their `import_path` changed."""

import ast
from pathlib import Path

import pytest
import ray
import yaml

from rayllm.config import Autoscaling, ModelConfig, ServiceConfig
from rayllm.errors import ConfigError
from rayllm.serve.launch.ray_llm import read_args

NAMED = "model_loading_config: {model_id: m}"


def read(entry="", top=""):
    return read_args(yaml.safe_load(f"{{llm_configs: [{{{NAMED}, {entry}}}], {top}}}"))


def test_a_typical_config_is_honoured_and_each_key_without_effect_is_named(tmp_path):
    (tmp_path / "small.yaml").write_text("model_loading_config: {model_id: org/small}\naccelerator_type: A10")
    config, notes = read_args(
        yaml.safe_load(f"""
        llm_configs:
          - model_loading_config: {{model_id: chat, model_source: org/model, tokenizer_source: org/words}}
            accelerator_type: H100
            runtime_env: {{env_vars: {{VLLM_USE_V1: "1", HF_TOKEN: hunter2}}}}
            engine_kwargs:
              tensor_parallel_size: 4
              max_model_len: 32768
              trust_remote_code: true
              enable_log_requests: true
            deployment_config:
              autoscaling_config:
                min_replicas: 0
                max_replicas: 4
                target_ongoing_requests: 64
                downscale_delay_s: 60
              max_ongoing_requests: 128
              graceful_shutdown_timeout_s: 90
            experimental_configs: {{num_ingress_replicas: 3}}
          - {tmp_path / "small.yaml"}
        log_format: json
        """)
    )
    large = ModelConfig(
        "org/model",
        "chat",
        tokenizer="org/words",
        device="cuda",
        label_selector=(("ray.io/accelerator-type", "H100"),),
        tensor_parallel_size=4,
        max_model_len=32768,
        autoscaling_config=Autoscaling(4, 0, downscale_delay_s=60),
    )
    small = ModelConfig("org/small", "org/small", device="cuda", label_selector=(("ray.io/accelerator-type", "A10G"),))
    shared = {"shutdown_timeout_s": 90, "enable_log_requests": True, "env_vars": (("HF_TOKEN", "hunter2"),)}
    assert config == ServiceConfig((large, small), num_ingress_replicas=3, log_format="json", **shared)
    assert sorted(note.split("`")[1].removeprefix("llm_configs[0].") for note in notes) == [
        "deployment_config.autoscaling_config.target_ongoing_requests",
        "deployment_config.max_ongoing_requests",
        "engine_kwargs.trust_remote_code",
        "runtime_env.env_vars.VLLM_USE_V1",
    ]
    assert "hunter2" not in repr((config, notes))


@pytest.mark.parametrize(
    ("entry", "settings"),
    [
        ("llm_engine: vLLM, lora_config: null, callback_config: {}, log_engine_metrics: false", {}),
        ("accelerator_config: {kind: cpu}", {"device": "cpu"}),
        ("placement_group_config: {bundles: [{CPU: 1}]}", {"device": "cpu"}),
        ("engine_kwargs: {device: cpu, served_model_name: [a]}", {"device": "cpu", "served_model_aliases": ("a",)}),
        ("deployment_config: {num_replicas: auto}", {"autoscaling_config": Autoscaling(100)}),
        ("deployment_config: {num_replicas: 2, max_queued_requests: 9}", {"num_replicas": 2, "max_queued_requests": 9}),
        ("deployment_config: {num_replicas: 2}, engine_kwargs: {data_parallel_size: 3}", {"num_replicas": 6}),
        (
            "deployment_config: {ray_actor_options: {num_cpus: 1, label_selector: {a: b}}}",
            {"label_selector": (("a", "b"),)},
        ),
        (
            "engine_kwargs: {tensor_parallel_size: 2}, "
            "placement_group_config: {bundle_per_worker: {GPU: 1}, strategy: STRICT_SPREAD}",
            {"tensor_parallel_size": 2, "nnodes": 2},
        ),
    ],
)
def test_a_key_gives_these_settings_and_no_others(entry, settings):
    assert read(entry)[0] == ServiceConfig((ModelConfig("m", "m", **{"device": "cuda"} | settings),))


@pytest.mark.parametrize("source", ["'s3://b/m'", "{bucket_uri: 's3://b/m'}"])
def test_a_bucket_is_the_model(source):
    assert read(f"model_loading_config: {{model_id: m, model_source: {source}}}")[0].models[0].model == "s3://b/m"


def test_the_ingress_scales_as_asked_but_not_to_zero():
    config, _ = read(top="ingress_deployment_config: {autoscaling_config: {min_replicas: 0, max_replicas: 3}}")
    assert config.ingress_autoscaling_config == Autoscaling(3, 1)


@pytest.mark.parametrize(
    ("entry", "top", "words"),
    [
        ("lora_config: {max_num_adapters_per_replica: 4}", "", r"llm_configs\[0\].lora_config`. Set `enable_lora`"),
        (
            "model_loading_config: {model_id: m, model_source: {bucket_uri: 's3://b', extra_files: [x]}}",
            "",
            "model_source`.* alone or as `bucket_uri`",
        ),
        ("model_loading_config: {model_id: m, model_source: 'abfss://b'}", "", "model_source`.* s3:// or gs://"),
        ("model_loading_config: {model_source: m}", "", "model_id` is missing"),
        (
            "engine_kwargs: {decode_context_parallel_size: 2}",
            "",
            "engine_kwargs.decode_context_parallel_size` 2: There is no context",
        ),
        ("engine_kwargs: {max_modle_len: 2}", "", "Did you mean `max_model_len`"),
        ("engine_kwargs: {model: other}", "", "engine_kwargs.model`. Another key sets it"),
        ("engine_kwargs: {api_key: k}", "", "Set RAYLLM_API_KEYS"),
        ("engine_kwargs: 4", "", "engine_kwargs`. It must be `key: value` pairs"),
        ("accelerator_type: TPU-V6E", "", "accelerator_type`. It is 'TPU-V6E'"),
        ("placement_group_config: {bundles: [{GPU: 0.5}]}", "", "GPU`. It is 0.5"),
        ("placement_group_config: {bundles: [{GPU: 1, special: 1}]}", "", "special`. Choose nodes"),
        ("runtime_env: {pip: [x]}", "", "runtime_env.pip`. Move it to the application's"),
        ("runtime_env: {env_vars: {A: b}}", "env_vars: {A: c}", "env_vars.A`. Another entry"),
        ("deployment_config: {autoscaling_config: {policy: {policy_function: f}}}", "", "policy`. rayllm scales"),
        ("deployment_confg: {num_replicas: 2}", "", "deployment_confg`. rayllm has no such key"),
        ("", "ingress_cls_config: {ingress_cls: a.B}", "ingress_cls_config`. rayllm runs only"),
        ("", "prefill_config: a.yaml", "prefill_config`. Put the model in `llm_configs`"),
        ("", "llm_configs: []", "at least one entry"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(entry, top, words):
    with pytest.raises(ConfigError, match=words):
        read(entry, top)


def test_the_docs_cover_every_key_that_the_pinned_ray_has():
    """Ray's classes are read, not imported, because importing them needs vLLM."""
    core = Path(ray.__file__).parent / "llm/_internal/serve/core"
    classes = [
        node
        for name in ("configs/llm_config.py", "ingress/builder.py")
        for node in ast.parse((core / name).read_text()).body
        if getattr(node, "name", "") in ("LLMConfig", "ModelLoadingConfig", "LLMServingArgs")
    ]
    keys = {line.target.id for node in classes for line in node.body if isinstance(line, ast.AnnAssign)}
    text = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text()
    assert len(classes) == 3
    assert [key for key in keys if not key.startswith("_") and f"`{key}`" not in text] == []
