"""Adapters, pooling and images as a GPU runs them. Without one: in Triton's interpreter, with stand-in graphs."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

pytest.importorskip("triton")

from rayllm.protocol.request import Sampling
from tests.gpu.test_steps import TINY, TRITON, as_on_a_gpu
from tests.support.adapters import load_adapter
from tests.support.checkpoints import load_oracle, save_llama
from tests.support.driver import drive
from tests.support.encoders import save_pooling_model
from tests.support.marks import cases
from tests.support.parity import assert_scores
from tests.support.triton_process import HAS_GPU, on_device, stop_processes

teardown_module = stop_processes
TOLERANCE = 2e-2 if HAS_GPU else 1e-3


@torch.no_grad()
def save_and_merge(base, folder, rank):
    """An adapter in peft's format, and the base model with it merged in. A GPU's host may lack peft."""
    model, tensors = load_oracle(base), {}
    for name, module in model.model.layers.named_modules(prefix="base_model.model.model.layers"):
        if isinstance(module, torch.nn.Linear):
            down, up = 0.1 * torch.randn(rank, module.in_features), 0.1 * torch.randn(module.out_features, rank)
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
            module.weight += 2 * up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))
    return model


@on_device
def test_adapters_share_graphs_with_the_base_model_and_never_wait_for_the_device(tmp_path):
    base = save_llama(tmp_path / "base", num_hidden_layers=1, **TINY)
    merged = {rank: save_and_merge(base, tmp_path / str(rank), rank) for rank in (3, 20, 8)}
    lora, rng = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 32}, random.Random(0)
    with as_on_a_gpu() as replayed, drive(base, **TRITON | {"max_model_len": 32}, **lora) as driver:
        oracles = [
            (None, load_oracle(base)),
            *((load_adapter(driver.config, tmp_path / str(r)), m) for r, m in merged.items()),
        ]
        prompts = [rng.choices(range(203), k=length) for length in (4, 19, 3, 5)]
        names = [driver.submit(prompt, 3, adapter=each) for prompt, (each, _) in zip(prompts, oracles, strict=True)]
        driver.finish()
    assert replayed
    for name, prompt, (_, oracle) in zip(names, prompts, oracles, strict=True):
        assert_scores(oracle, prompt, driver.outputs[name], TOLERANCE)


@on_device
def test_an_encoder_packs_its_inputs_into_a_graph(tmp_path):
    oracle, rng = save_pooling_model("Bert", "mean", tmp_path, num_hidden_layers=1), random.Random(0)
    prompts = [rng.choices(range(406), k=length) for length in (1, 150, 7, 2)]
    with as_on_a_gpu() as replayed, drive(tmp_path, **TRITON | {"max_model_len": 160}) as driver:
        names = [driver.submit(prompt, 0, Sampling(seed=0)) for prompt in prompts]
        driver.finish()
    assert replayed
    np.testing.assert_allclose([driver.vectors[name] for name in names], list(map(oracle, prompts)), atol=TOLERANCE)


@pytest.mark.parametrize("family", cases([], ["Gemma3", "Qwen3VL", "Qwen3_5"]))
@on_device
def test_a_picture_is_read_without_a_graph_and_answered_in_one(family, tmp_path):
    from tests.support.images import noise, save_vision_model
    from tests.worker.test_images import Asking

    settings = TRITON | {"max_model_len": 96, "max_num_seqs": 2, "max_image_pixels": 4096}
    with as_on_a_gpu() as replayed, drive(save_vision_model(family, tmp_path), **settings) as driver:
        asking = Asking(driver, TOLERANCE)
        asking.ask("a", noise(0), "b", max_tokens=3)
        asking.check()
    assert replayed
