"""The planner's choice among pipeline stages, whole experts and split prefill."""

import json

import pytest

from rayllm.models.families.shapes import built_in_config
from rayllm.serve.launch.spec import Spec
from tests.planner.test_command import LARGE, SMALL, run

HUGE = "meta-llama/Llama-3.1-405B-Instruct"


def planned(line, *more):
    return json.loads(run(f"{line} --json", *more))


def test_a_model_that_fits_no_host_gets_the_fewest_stages_and_a_node_for_each(tmp_path):
    plan = planned(f"{HUGE} --gpu H100")
    assert (plan["gpus"], plan["tensor_parallel_size"], plan["pipeline_parallel_size"]) == (16, 8, 2)
    assert plan["reasons"][0].startswith("2 pipeline stages")
    assert planned(f"{HUGE} --gpu H200")["pipeline_parallel_size"] == 1
    run(f"{HUGE} --gpu H100 --write", path := tmp_path / "serve.yaml")
    (model,) = Spec.from_file(str(path), {}).service.models
    assert (model.world_size, model.nnodes) == (16, 2)


def test_a_second_stage_halves_the_weights_and_does_not_speed_up_one_stream():
    one, two = (planned(f"{SMALL} --gpu H100 -tp 1 -pp {stages} --gpus {stages}") for stages in (1, 2))
    assert two["memory"]["weight_bytes"] == pytest.approx(one["memory"]["weight_bytes"] / 2, rel=0.1)  # whole layers
    alone = [each["speed"]["alone"]["between_tokens_s"] for each in (one, two)]
    assert alone[1] == pytest.approx(alone[0], rel=0.05)
    assert 1.5 < two["speed"]["limit"]["requests_per_s"] / one["speed"]["limit"]["requests_per_s"] <= 2.1


@pytest.mark.parametrize(("width", "quantized", "whole"), [(768, True, True), (768, False, False), (1024, True, False)])
def test_quantized_experts_stay_whole_where_their_slices_would_be_ragged(width, quantized, whole, tmp_path):
    mixture = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "intermediate_size": width}
    mixture |= {"num_local_experts": 64, "num_experts_per_tok": 2}
    if quantized:
        mixture["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(built_in_config(SMALL) | mixture))
    plan = planned("--gpu H100 --gpus 4 -tp 4", tmp_path)
    assert plan["enable_expert_parallel"] is whole
    assert any(reason.startswith("Whole experts") for reason in plan["reasons"]) is whole


def test_long_prompts_get_prefill_replicas_unless_the_flags_fix_the_replicas(tmp_path):
    line = f"{LARGE} --gpu H200 --gpus 16 --input-len 30000 --output-len 500"
    run(f"{line} --write", path := tmp_path / "serve.yaml")
    (model,) = Spec.from_file(str(path), {}).service.models
    assert (model.num_replicas + model.prefill.num_replicas) * model.world_size == 16
    assert model.prefill.num_replicas > model.num_replicas
    assert planned(f"{line} -tp 4 --num-replicas 4")["num_prefill_replicas"] == 0
