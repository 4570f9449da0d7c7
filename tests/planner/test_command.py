"""`rayllm plan`, as a user runs it."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from rayllm.cli import app
from rayllm.models.families.shapes import built_in_config
from rayllm.planner.cards import CARDS, find_card
from rayllm.planner.plan import plan_gpus
from rayllm.planner.traffic import Workload
from rayllm.serve.launch.spec import Spec
from tests.support.marks import cases

LARGE, SMALL = "meta-llama/Llama-3.3-70B-Instruct", "meta-llama/Llama-3.1-8B-Instruct"
LONG_PROMPTS = f"{LARGE} --gpu H200 --gpus 4 --input-len 30000 --output-len 500"


def run(line, *more, status=0):
    result = CliRunner().invoke(app, ["plan", *line.split(), *map(str, more)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_the_prompt_rate_is_within_a_quarter_of_a_real_servers():
    logged = (9_500 + 12_700) / 2  # by another engine, saturated, with this model in bfloat16 on these cards
    limit = re.search(r"Prompt tokens/s +[\d,]+ +([\d,]+)", run(LONG_PROMPTS))[1]
    assert int(limit.replace(",", "")) == pytest.approx(logged, rel=0.25)


def test_the_report_fits_80_columns_and_compares_precisions():
    output = run(LONG_PROMPTS)
    assert max(map(len, output.splitlines())) <= 80
    assert "Bottleneck: prefill compute" in output
    rows = re.findall(r"^  (.)  (\w+ / \w+) +\d x \d", output, re.MULTILINE)
    assert [name for _, name in rows] == ["16 / 16"] * 3 + ["16 / fp8"] * 3 + ["fp8 / fp8"] * 3 + ["16 / 16"]  # split
    assert [name for mark, name in rows if mark == ">"] == ["16 / 16"]


def test_fp8_weights_are_suggested_where_they_would_fit_and_are_written_only_if_asked_for(tmp_path):
    line, path = f"{LARGE} --gpu H100 --gpus 2 --input-len 32k --write", tmp_path / "serve.yaml"
    assert "also fit on 2 x H100 with --quantization fp8." in run(line.replace("32k", "100k"), path, status=1)
    assert re.search(r"Weights +33.8 GiB +fp8", run(line, path, "--quantization", "fp8"))
    (model,) = Spec.from_file(str(path), {}).service.models
    assert (model.quantization, model.kv_cache_dtype, model.tensor_parallel_size) == ("fp8", "auto", 2)


def test_a_quantized_checkpoint_is_planned_as_it_is(tmp_path):
    config = built_in_config(LARGE) | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    output = run("--gpu H100", tmp_path)
    assert "on 1 x H100" in " ".join(output.split())  # a long path wraps the title
    assert re.search(r"Weights +38.3 GiB +int4", output)
    assert re.findall(r"(\w+ / \w+) +1 x 1", output) == ["int4 / 16", "int4 / fp8"]
    assert "already quantized, with awq" in run("--gpu H100 --quantization fp8", tmp_path, status=1)


def plan_shape(folder, changes, card="H100", workload=Workload(8000, 100), **settings):  # noqa: B008
    (folder / "config.json").write_text(json.dumps(built_in_config(SMALL) | changes))
    return plan_gpus({"model": str(folder)} | settings, workload, find_card(card), 1).chosen


def test_fewer_bits_speed_up_decoding_anywhere_and_prompts_only_on_fp8_tensor_cores(tmp_path):
    for card, name, prefill_gain in ("H100", "fp8", 1.6), ("H100", "int8", 1), ("A100-80GB", "fp8", 1):
        wide, narrow = (plan_shape(tmp_path, {}, card, quantization=each).forecast.alone for each in (None, name))
        assert wide.between_tokens_s / narrow.between_tokens_s > 1.5
        assert wide.first_token_s / narrow.first_token_s == pytest.approx(prefill_gain, rel=0.1)


def test_a_mixture_holds_all_its_experts_and_a_lone_token_pays_for_those_it_chose(tmp_path):
    mixtral = {"architectures": ["MixtralForCausalLM"], "vocab_size": 32000, "num_local_experts": 8}
    sparse = plan_shape(tmp_path, mixtral | {"num_experts_per_tok": 2}, "H200")
    dense = plan_shape(tmp_path, {"vocab_size": 32000, "intermediate_size": 2 * 14336}, "H200")
    assert sparse.footprint.weight_bytes == 2 * 46_702_792_704  # Mixtral 8x7B's published parameters
    assert sparse.forecast.alone.between_tokens_s == pytest.approx(dense.forecast.alone.between_tokens_s, rel=0.01)
    assert 0.6 < sparse.sustained_per_s / dense.sustained_per_s < 1


def test_a_sliding_window_saves_time_and_memory(tmp_path):
    mistral, long = {"architectures": ["MistralForCausalLM"]}, Workload(60_000, 100)
    full, windowed = (plan_shape(tmp_path, mistral | {"sliding_window": size}, workload=long) for size in (None, 4096))
    assert windowed.footprint.cache_bytes == full.footprint.cache_bytes
    assert (windowed.footprint.holds(30_000), full.footprint.holds(30_000)) == (104, 14)
    assert windowed.forecast.alone.first_token_s < 0.5 * full.forecast.alone.first_token_s
    assert windowed.forecast.alone.between_tokens_s < 0.75 * full.forecast.alone.between_tokens_s


def test_it_needs_neither_torch_nor_ray_nor_the_hub():
    program = "import sys, rayllm.cli; rayllm.cli.app(standalone_mode=False); print(*sys.modules)"
    command = [sys.executable, "-c", program, "plan", *LONG_PROMPTS.split()]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "rayllm.planner.report" in modules
    assert not modules & {"torch", "ray", "transformers", "numba", "huggingface_hub"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_written_config_is_the_plan_and_serve_accepts_it(tmp_path):
    from ray.serve.schema import ServeDeploySchema

    path = tmp_path / "serve.yaml"
    run(f"{LARGE} --gpu H100 --gpus 8 -tp 4 --kv-cache-dtype fp8 --max-model-len 32K --write", path)
    (model,) = Spec.from_file(str(path), {}).service.models
    assert (model.model, model.device, model.tensor_parallel_size, model.num_replicas) == (LARGE, "cuda", 4, 2)
    assert (model.kv_cache_dtype, model.max_model_len) == ("fp8", 32768)
    assert ServeDeploySchema.model_validate(yaml.safe_load(path.read_text())).http_options.host == "127.0.0.1"


def test_a_file_is_replaced_only_by_force(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text("mine")
    assert "--force" in run(LONG_PROMPTS, "--write", path, status=1)
    assert path.read_text() == "mine"
    run(LONG_PROMPTS, "--force", "--write", path)
    assert Spec.from_file(str(path), {}).service.models[0].tensor_parallel_size == 4


def test_what_does_not_fit_says_what_would_and_writes_nothing(tmp_path):
    output = run(f"{LARGE} --gpu H100 --gpus 1 --write", tmp_path / "serve.yaml", status=1)  # fp8 weights would fit
    assert "needs 131.42 GiB for its weights" in output
    assert not list(tmp_path.iterdir())
    suggestions = re.findall(r"(\d) x ([\w-]+)", output.partition("would fit")[2])
    assert ("2", "H200") in suggestions
    for count, card in suggestions:
        run(f"{LARGE} --gpu {card} --gpus {count}")


def test_an_fp8_cache_is_suggested_where_it_would_be_enough():
    line = f"{SMALL} --gpu L4 --gpus 1 --input-len 32k"
    assert "with --kv-cache-dtype fp8" in run(line, status=1)
    assert "Lowered `max_model_len`" in run(line, "--kv-cache-dtype", "fp8")


def test_the_layout_is_chosen_for_its_rate_and_the_count_is_the_least_that_fits():
    assert "tensor_parallel_size 1, num_replicas 8" in run(f"{SMALL} --gpu L40S --gpus 8")
    assert "tensor_parallel_size 4, num_replicas 1, which leaves 1 idle" in run(f"{LARGE} --gpu H100 --gpus 5 -tp 4")
    assert "on 2 x H200" in run(f"{LARGE} --gpu H200")


def test_a_folder_needs_only_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(built_in_config(SMALL)))
    assert "8.0B parameters; requests of 32,768 tokens in, 1,000 out" in run(
        "--gpu nvidia-a100-80g --input-len 32K --output-len 1k", tmp_path
    )


@pytest.mark.parametrize("card", cases([find_card("L4"), find_card("B200")], CARDS), ids=lambda card: card.name)
def test_load_never_makes_anything_faster(card):
    for workload in Workload(1, 1), Workload(1, 2), Workload(100_000, 2), Workload(1, 30_000), Workload(1000, 1000):
        for settings in {}, {"max_num_seqs": 1}, {"max_num_seqs": 2}, {"max_num_batched_tokens": 1}:
            plan = plan_gpus({"model": "meta-llama/Llama-3.2-1B"} | settings, workload, find_card(card.name), 1)
            alone, sustained, limit = (getattr(plan.chosen.forecast, name) for name in ("alone", "sustained", "limit"))
            assert 0 < sustained.requests_per_s < limit.requests_per_s
            assert 0 < alone.first_token_s <= sustained.first_token_s < limit.first_token_s
            assert 0 < alone.between_tokens_s <= sustained.between_tokens_s <= limit.between_tokens_s


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu A100", "A100-40GB, L40S, A100-80GB"),
        ("--gpu H200 --input-len 0", "--input-len must be a whole number of at least 1"),
        ("--gpu H200 --output-len many", "--output-len must be a whole number of at least 1"),
        ("--gpu H200 --input-len 128K --output-len 1", "131,073 tokens, but 'meta-llama/Llama-3.1-8B-Instruct' has"),
        ("--gpu H200 --max-model-len 600", "768 tokens, but `max_model_len` is 600"),
        ("--gpu H200 --max-model-len 1M", "has only 131072 positions"),
        ("--gpu H200 --gpus 2 -tp 4", "Each rank needs its own GPU"),
        ("--gpu H200 -tp 16", "a stage is on one host"),
        ("--gpu H200 --dtype float32", "no figures for float32"),
        ("--gpu H200 --gpu-memory-utilization 90", "at most 1"),
        ("--gpu H200 --gpu-memory-utilization 0.001", "fits on no host"),
        ("--gpu H200 --write plan.txt", "Use .yaml"),
        ("--gpu H200 --write absent/plan.yaml", "Cannot write"),
        ("--gpus 2", "--gpus needs --gpu"),
        ("--kv-cache-dtype fp8", "is for GPUs"),
    ],
)
def test_bad_input_is_explained(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in run(f"{SMALL} {flags}", status=1)


def test_an_fp8_cache_is_not_offered_on_a_card_that_cannot_hold_one():
    line = f"{LARGE} --gpu A100-80GB --gpus 4"
    assert "/ fp8" not in run(line)
    assert "cannot hold an fp8 cache" in run(line, "--kv-cache-dtype", "fp8", status=1)


def planned(line):
    result = CliRunner().invoke(app, ["plan", "--json", *line.split()], catch_exceptions=False)
    return json.loads(result.stdout)


def test_json_has_the_reports_figures_and_notes_stay_out_of_it():
    plan = planned(f"{LONG_PROMPTS} --swap-space 4 --enable-chunked-prefill")
    limit = re.search(r"Prompt tokens/s +[\d,]+ +([\d,]+)", run(LONG_PROMPTS))[1]
    assert plan["speed"]["limit"]["prompt_tokens_per_s"] == pytest.approx(int(limit.replace(",", "")), rel=0.005)
    assert (plan["tensor_parallel_size"], plan["memory"]["swap_bytes"]) == (4, 16 << 30)
    assert (plan["speed"]["limit"]["first_token_s"], plan["speed"]["target"]) == (None, None)
    assert {each["memory"] is None for each in plan["alternatives"]} == {True, False}


def test_a_target_rate_takes_the_fewest_gpus_that_sustain_it():
    line = f"{SMALL} --gpu H100 --input-len 4k --request-rate 15"
    plan = planned(line)
    target, sustained = plan["speed"]["target"], plan["speed"]["sustained"]
    assert target["requests_per_s"] == pytest.approx(15)
    assert target["first_token_s"] <= sustained["first_token_s"]
    assert f"That rate takes {plan['gpus']} of them" in run(line, "--gpus", plan["gpus"] - 1, status=1)
    report = run(line)
    assert re.search(r"alone +target +sustained", report)
    assert max(map(len, report.splitlines())) <= 80


def test_a_shared_prefix_is_computed_and_held_once():
    apart, shared = (planned(f"{LONG_PROMPTS} --shared-prefix {share}") for share in (0, 0.9))
    assert shared["speed"]["limit"]["requests_per_s"] > 2 * apart["speed"]["limit"]["requests_per_s"]
    assert shared["max_running_requests"] > 5 * apart["max_running_requests"]
    assert "from 0 to 1" in run(LONG_PROMPTS, "--shared-prefix", 90, status=1)
    assert "saves nothing" in run(LONG_PROMPTS, "--shared-prefix", 0.5, "--no-enable-prefix-caching", status=1)


def test_a_draft_model_takes_memory_from_the_cache_and_shortens_a_lone_streams_pauses(tmp_path):
    def plan(*flags):
        return json.loads(run(f"{LARGE} --gpu H200 -tp 4 --json", *flags))

    flags = "--speculative-config", json.dumps({"model": SMALL, "num_speculative_tokens": 4})
    plain, drafting, hopeless = plan(), plan(*flags), plan(*flags, "--acceptance-rate", 0.1)
    assert drafting["memory"]["weight_bytes"] - plain["memory"]["weight_bytes"] == pytest.approx(16.06e9 / 4, rel=0.01)
    assert drafting["memory"]["request_bytes"] == plain["memory"]["request_bytes"] * (80 + 32) / 80
    speedups = [each["speed"]["alone"]["speculation_speedup"] for each in (plain, drafting, hopeless)]
    assert speedups == [None, pytest.approx(1.5, abs=0.3), 1]
    assert drafting["speed"]["sustained"]["speculation_speedup"] < speedups[1]
    assert "with drafts" in run(f"{LARGE} --gpu H200 -tp 4 --write", tmp_path / "a.yaml", *flags)
    (written,) = Spec.from_file(str(tmp_path / "a.yaml"), {}).service.models
    assert (written.draft.model, written.speculative_config.max_tokens) == (SMALL, 4)
