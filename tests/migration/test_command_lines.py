"""`vllm serve` command lines, given to `rayllm serve` and `rayllm plan`."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from rayllm.cli import app
from rayllm.config import ModelConfig, ServiceConfig
from rayllm.frontend.sampling import MAX_LOGPROBS
from rayllm.serve.launch.spec import Spec
from rayllm.speculative_config import SpeculativeConfig
from rayllm.vllm_flags.command_line import dashed, read_line
from rayllm.vllm_flags.table import FLAGS, HARMLESS, REFUSED, SHORT
from rayllm.vllm_flags.translation import ARITIES
from tests.support.command_line import LLAMA_70B, read
from tests.support.server import ROOT

REAL = yaml.safe_load((Path(__file__).parent / "vllm_lines.yaml").read_text())
SETTINGS = {*ModelConfig.__dataclass_fields__, *ServiceConfig.__dataclass_fields__}


def refusals(output):
    return dict(re.findall(r"^  (--.*?): ([A-Z`r].*)", output, re.MULTILINE))


def test_there_are_twenty_real_lines():
    assert len({case["line"] for case in REAL}) >= 20


@pytest.mark.parametrize("case", REAL, ids=lambda case: case["line"].split()[0])
def test_a_real_line_parses_unchanged_or_is_refused_for_what_the_readme_lists_as_missing(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "config" in case:
        Path(re.search(r"--config (\S+)", case["line"])[1]).write_text(yaml.safe_dump(case["config"]))
    found = read(case["line"])
    if "means" in case:
        assert {name: getattr(found.model, name) for name in case["means"]} == case["means"]
        return
    missing = (ROOT / "README.md").read_text().partition("These are missing:")[2].partition("\n## ")[0]
    assert refusals(found.output).keys() == case["missing"].keys()
    for flag, feature in case["missing"].items():
        assert feature in refusals(found.output)[flag]
        assert feature.lower() in " ".join(missing.lower().split())


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--model m -tp=2 --max_model_len=32k", {"tensor_parallel_size": 2, "max_model_len": 32_000}),
        ("--trust-remote-code m -O3 -cc.mode=3 -q fp8", {"quantization": "fp8"}),
        ("m --max-model-len 8K --max-model-len -1", {}),
        ("m --max-model-len auto --quantization None --reasoning-parser ''", {}),
        ("m --tensor-parallel 2 --kv-cache-memory 1G", {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 1 << 30}),
        ("m --enable-chunked-prefill False --enforce-eager=True", {"enforce_eager": True}),
        ("m --no_enable_prefix_caching --no-enable-lora -pp 1 --cpu-offload-gb 0.0", {"enable_prefix_caching": False}),
        (
            "m --served-model-name a b,c --seed 0",
            {"served_model_name": "a", "served_model_aliases": ("b,c",), "seed": 0},
        ),
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("m -dp 2 -tp 4 --kv-offloading-size 8", {"num_replicas": 2, "tensor_parallel_size": 4, "swap_space": 2}),
        (
            "m -tp 2 -ep --limit-mm-per-prompt.image 0 --cudagraph-capture-sizes 1 2 4",
            {"tensor_parallel_size": 2, "enable_expert_parallel": True, "limit_mm_per_prompt": 0},
        ),
        (
            "m --limit-mm-per-prompt image=2,video=0 --allowed-media-domains a.test b.test",
            {"limit_mm_per_prompt": 2, "allowed_media_domains": ("a.test", "b.test")},
        ),
        (
            """m --enable-lora --lora-modules a=/x=y '{"name": "b", "path": "org/b", "base_model_name": "m"}'""",
            {"enable_lora": True, "lora_modules": (("a", "/x=y"), ("b", "org/b"))},
        ),
        (
            "m --task embed --override-pooler-config.normalize false",
            {"runner": "pooling", "pooler_config": '{"normalize": false}'},
        ),
        (
            """m --speculative-config '{"method": "deepseek_mtp", "draft_tensor_parallel_size": 1}' --spec-tokens 2""",
            {"speculative_config": SpeculativeConfig("mtp", num_speculative_tokens=2)},
        ),
        (
            "m --speculative-model [ngram] --num-speculative-tokens 5 --ngram-prompt-lookup-max 4",
            {"speculative_config": SpeculativeConfig("ngram", num_speculative_tokens=5, prompt_lookup_max=4)},
        ),
        ("m --num-speculative-tokens 0", {"speculative_config": SpeculativeConfig(num_speculative_tokens=0)}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        (
            "m --override-generation-config.max_new_tokens 2K --override_generation_config.top_p=0.5",
            {"override_generation_config": '{"max_new_tokens": 2048, "top_p": 0.5}'},
        ),
        (
            """m --hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c_d x --hf-overrides.e+ f,g --rope-theta 1e6""",
            {"hf_overrides": '{"a": {"b": 1, "c_d": "x"}, "e": ["f", "g"], "rope_theta": 1000000.0}'},
        ),
    ],
)
def test_vllms_syntax_gives_these_settings_and_no_others(line, settings):
    assert read(line).model == ModelConfig("m", **settings)


def test_every_harmless_flag_is_accepted_with_a_line_that_names_it():
    harmless = {name: flag for name, flag in FLAGS.items() if not flag.refused or flag.accepted}
    words = {"switch": lambda flag: [], "value": lambda flag: flag.accepted[:1] or ["1"], "values": lambda flag: "12"}
    found = read(
        shlex.join(["m", *(w for name, flag in harmless.items() for w in (dashed(name), *words[flag.arity](flag)))])
    )
    assert found.spec.service == ServiceConfig((ModelConfig("m"),))
    assert all(line.startswith("No effect from --") for line in found.output.splitlines())
    assert {dashed(name) for name in harmless} == set(re.findall(r"--[\w-]+", found.output))


def test_every_other_flag_is_refused_at_once_by_name_and_value():
    shown = [dashed(name) + ("" if flag.arity == "switch" else "=7") for name, flag in FLAGS.items() if flag.refused]
    found = refusals(read(" ".join(["m", *shown])).output)
    assert [re.sub(r'\["7"\]', "7", flag).replace(" ", "=") for flag in found] == shown


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --task reward", "--task reward: A model generates, embeds or scores"),
        ("m --lora-modules a=b", "need `enable_lora`"),
        ("m --enable-lora --lora-modules a", "a list of `name=path`"),
        ("m --enable-lora --lora-modules m=b", "Two models are served as 'm'"),
        ("m --enable-lora --lora-target-modules q_proj", "An adapter is applied whole"),
        ("m --reasoning-parser other", "--reasoning-parser other: Leave it out to follow the chat template"),
        ("m -q bitsandbytes --load-format gguf", "--quantization bitsandbytes: .*\n  --load-format gguf: "),
        ("m --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2: "),
        ("m -sc.method medusa", "`method` must be one of ngram, draft_model, eagle3, mtp"),
        ("m -sc.method eagle3", "`method` is eagle3, which needs a `model`"),
        ("m -sc.num_speculative_tokens 33", "`num_speculative_tokens` must be .* at most 32"),
        ("m -sc.prompt_lookup_min 5 -sc.prompt_lookup_max 4", "`prompt_lookup_min` is 5, which is more"),
        ("m -sc.rejection_sample_method synthetic", "`rejection_sample_method`. A draft is accepted only if"),
        ("m -sc.parallel_drafting true", "`parallel_drafting`. Drafts are made one"),
        ("m --limit-mm-per-prompt video=2", "0 for video and audio"),
        ("m --structured-outputs-config.disable_any_whitespace true", "no `disable_any_whitespace`"),
        (f"m --max-logprobs {MAX_LOGPROBS + 1}", f"up to {MAX_LOGPROBS} logprobs"),
        ("m -dp 2 --num-replicas 3", "Another argument sets `num_replicas`"),
        ("m --hf-overrides '{a}'", "must be a JSON object"),
        ("m --override-generation-config.temperature 3", "`temperature` is a number of at least 0 and at most 2"),
        ("m --override-generation-config.top_k 1.5", "`top_k` is a whole number"),
        ("m --override-generation-config.num_beams 4", "without `num_beams`"),
        ("m --max-modle-len 5", "No such option: --max-modle-len. Did you mean --max-model-len"),
        ("m --max-num 5", "Did you mean --max-num-seqs or --max-num-batched-tokens"),
        ("m --api-key -tp 2", "--api-key needs a value"),
        ("m --dtype --port 1", "--dtype needs a value"),
        ("m --enforce-eager=3", "is a switch"),
        ("m --model n", "second model"),
        ("m --config /no/such.yaml", "Cannot read the --config file"),
        ("m --served-model-name a '' ", "`served_model_aliases` must be a text"),
    ],
)
def test_a_refusal_names_its_cause(line, words):
    assert re.search(words, read(line).output)


def test_the_line_wins_over_the_config_file_which_may_name_the_model(tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        "model: m\nport: 8010\nmax-num-seqs: 4\nserved_model_name: [a, b]\nenable-lora: false\napi-key: old\n"
        "hf-overrides:\n  vocab_size: 9\nallowed-origins: [https://a.test]\nenforce-eager: false\n"
    )
    found = read(f"--max-num-seqs 8 --config {path}")
    assert (found.spec.port, found.spec.service.allowed_origins) == (8010, ("https://a.test",))
    assert found.model == ModelConfig(
        "m", "a", served_model_aliases=("b",), max_num_seqs=8, hf_overrides='{"vocab_size": 9}'
    )
    assert found.environment["RAYLLM_API_KEYS"] == "old"
    found = read(f"n --config={path} --api-key new")
    assert (found.model.model, found.environment["RAYLLM_API_KEYS"]) == ("n", "new")


def test_secrets_go_to_the_environment_and_not_into_the_config():
    found = read("m --api-key -hunter2 hunter3 --hf-token=hunter4", RAYLLM_API_KEYS="other")
    assert (found.environment["RAYLLM_API_KEYS"], found.environment["HF_TOKEN"]) == (
        "-hunter2,hunter3,other",
        "hunter4",
    )
    assert "hunter" not in json.dumps(found.spec.document) + repr(found.spec) + found.output


def test_vllms_key_variable_closes_a_server_that_has_no_other_key():
    assert read("m", VLLM_API_KEY="theirs").environment["RAYLLM_API_KEYS"] == "theirs"
    assert read("m --api-key ours", VLLM_API_KEY="theirs").environment["RAYLLM_API_KEYS"] == "ours"


@pytest.mark.parametrize(
    "line",
    [
        "m --api-key hunter2,b",
        "m --api-key hunter2 ''",
        "m --api-kye=hunter2",
        "m --enforce-eager hunter2",
        "m --api-key hunter2 --enable-eplb",
        "m --config FILE",
    ],
)
def test_no_error_shows_a_key(line, tmp_path):
    (tmp_path / "bad.yaml").write_text('api-key: "hunter2\n')
    found = read(line.replace("FILE", str(tmp_path / "bad.yaml")))
    assert found.spec is None
    assert "hunter2" not in found.output


def test_plan_takes_the_line_of_serve_and_writes_all_of_it_but_the_key(tmp_path):
    line, path = (
        f"{LLAMA_70B} --served-model-name a b --port 8010 --log-format json --api-key hunter2",
        tmp_path / "a.yaml",
    )
    result = CliRunner().invoke(app, ["plan", *line.split(), "--gpu", "H100", "--write", str(path)])
    assert result.exit_code == 0, result.output
    assert "on 4 x H100" in result.output
    assert "564 GiB of host memory" in result.output
    assert "hunter2" not in result.output + path.read_text()
    written, served = Spec.from_file(str(path), {}), read(f"{line} --device cuda").spec
    assert (written.service, written.port) == (served.service, served.port)


def test_plan_counts_the_gpus_of_every_replica_and_sees_overrides():
    line = "plan meta-llama/Llama-3.1-8B --gpu H100 -tp 2 -dp 3 --hf-overrides.num_hidden_layers 16"
    output = CliRunner().invoke(app, line.split()).output
    assert "on 6 x H100\n4.5B parameters" in output
    assert "tensor_parallel_size 2, num_replicas 3" in output


def test_no_flag_has_two_meanings_and_each_short_form_has_one():
    entries = [
        entry.partition("=")[0] for table in (HARMLESS, REFUSED) for each in table.values() for entry in each.split()
    ]
    assert len(entries) == len(FLAGS)
    assert ARITIES.keys() & SETTINGS == {"model", "served_model_name", "lora_modules", "allowed_media_domains"}
    own = dict.fromkeys((*SETTINGS, "help", "input_file", "output_file"), "value")
    for short, name in SHORT.items():
        assert name in read_line([f"-{short}=true"], own)


def test_the_docs_name_every_flag_that_is_not_simply_harmless():
    text = (ROOT / "docs/from-vllm.md").read_text()
    names = [name for name in ARITIES if name not in FLAGS or FLAGS[name].refused]
    assert [name for name in names if not re.search(f"`{dashed(name)}[` ]", text)] == []
