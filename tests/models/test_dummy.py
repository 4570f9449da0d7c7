"""Random weights, and the built-in shapes that need no files."""

import pytest
import torch

from rayllm.config import ModelConfig
from rayllm.kernels.base import Kernels
from rayllm.models.decoder import load_decoder
from rayllm.models.families.registry import read_architecture
from rayllm.models.layout import Layout
from rayllm.models.loader.dummy import DummyWeights
from rayllm.parallel.group import Group
from rayllm.protocol.cache import block_bytes
from tests.support.checkpoints import save_gpt2, save_llama
from tests.support.workers import SCORED, start_ranks

META = torch.device("meta")


@pytest.mark.parametrize(("size", "weight_bytes"), [(2, 70_555_025_408), (4, 35_278_831_616), (8, 17_640_734_720)])
def test_llama_70b_builds_on_the_meta_device_with_the_right_shards(size, weight_bytes):
    model = read_architecture(ModelConfig("meta-llama/Llama-3.3-70B-Instruct", load_format="dummy"))
    norms = 161 * 8192  # every rank has them all
    assert weight_bytes == 2 * ((70_553_706_496 - norms) // size + norms)  # the published number of parameters
    for rank in 0, size - 1:
        layout, group = Layout(model, model.shards(size)[rank]), Group()
        group.rank, group.size = rank, size
        kernels, built = Kernels(META, torch.bfloat16), []
        kernels.linear = lambda *given, linear=kernels.linear, built=built: built.append(linear(*given)) or built[-1]
        decoder = load_decoder(layout, DummyWeights(META), torch.bfloat16, kernels, group, lambda layers: None)
        layers = [built[start : start + 4] for start in range(2, len(built), 4)]  # after the embedding and the head
        shapes = [(10240 // size, 8192), (8192, 8192 // size), (57344 // size, 8192), (8192, 28672 // size)]
        assert [[linear.weight.shape for linear in layer] for layer in layers] == [shapes] * 80
        ends = decoder.embedding.table, decoder.projection.linear
        assert [linear.weight.shape for linear in ends] == [(128256 // size, 8192)] * 2
        assert decoder.embedding.vocab == range(rank * 128256 // size, (rank + 1) * 128256 // size)
        held = sum(linear.weight.nbytes for layer in (*layers, ends) for linear in layer)
        assert held + 2 * norms == 2 * layout.num_parameters() == weight_bytes
        assert block_bytes(decoder.cache_specs, 2) == 16 * (320 << 10) // size


@pytest.mark.parametrize("save", [save_llama, save_gpt2])
def test_random_weights_need_no_checkpoint_and_are_the_same_after_a_restart(save, tmp_path):
    (save(tmp_path) / "model.safetensors").unlink()
    outputs = []
    for _ in range(2):
        with start_ranks(tmp_path, load_format="dummy", kernels="reference") as ranks:
            outputs += ranks.generate([[1, 2, 3]], 4, SCORED)
    assert outputs[0] == outputs[1]
    assert outputs[0].failure is None
    assert len({score.logprob for score in outputs[0].logprobs}) == 4


def test_an_fp8_cache_is_refused_on_a_cpu(tmp_path):
    with start_ranks(save_llama(tmp_path), kv_cache_dtype="fp8", kernels="reference") as ranks:
        assert ranks.ready.bad_config
        assert "`kv_cache_dtype` is fp8" in ranks.ready.message
