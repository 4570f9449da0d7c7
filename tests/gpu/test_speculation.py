"""Speculation as a GPU runs it. Without one: in Triton's interpreter, with stand-in graphs and the sync guard."""

from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from rayllm.protocol.request import Choice, Request, Sampling
from tests.gpu.test_steps import TINY, TRITON, as_on_a_gpu
from tests.support.checkpoints import save_llama
from tests.support.drafters import save_eagle_3, save_mtp
from tests.support.marks import cases
from tests.support.speculation import OFF, NoThirds, assert_same_outputs, random_lookups, random_requests, run
from tests.support.triton_process import DEVICE, HAS_GPU, on_device, stop_processes

teardown_module = stop_processes

one_layer = partial(save_llama, num_hidden_layers=1, **TINY)
PAIRS = {
    "ngram": lambda folder: (one_layer(folder), {"prompt_lookup_min": 1, "num_speculative_tokens": 3}),
    "draft_model": lambda folder: (one_layer(folder), {"model": str(folder), "num_speculative_tokens": 2}),
    "eagle3": lambda folder: (
        save_llama(folder, num_hidden_layers=4, **TINY),
        save_eagle_3(folder, folder / "head").settings | {"num_speculative_tokens": 2},
    ),
    "mtp with recurrent state": lambda folder: (
        folder,
        save_mtp("Qwen3_5Text", folder).settings | {"num_speculative_tokens": 2},
    ),
}


def few_requests():
    """Two likely tokens, so that drafts are often right and often wrong. The interpreter is slow."""
    likely = {"logit_bias": ((4, 60.0), (5, 60.0)), "logprobs": 1}
    stopping = Sampling(2, 3.0, frequency_penalty=0.2, stop_token_ids=(5,), min_tokens=9, **likely)
    return [
        (Request("0", (Choice(0, (4, 5) * 5, 14),), Sampling(1, 3.0, **likely)), NoThirds(203)),
        (Request("1", (Choice(0, (4, 4, 5, 4), 14),), stopping), None),
    ]


@pytest.mark.parametrize("name", cases(["ngram"], PAIRS))
@on_device
def test_graphs_with_drafts_give_the_tokens_of_plain_decoding_and_never_wait_for_the_device(name, tmp_path):
    (model, speculation), requests = PAIRS[name](tmp_path), random_requests(0, 6) if HAS_GPU else few_requests()
    settings = TRITON | {"max_model_len": 128 if HAS_GPU else 32, "max_num_seqs": 4 if HAS_GPU else 2}
    with as_on_a_gpu() as replayed:
        found = run(model, speculation, requests, **settings)
    assert found.accepted >= 3
    assert found.rejected or name == "draft_model"
    assert any(longest > 1 for _, _, longest, _ in replayed[-8:])
    expected = run(model, OFF, requests, **settings | {"kernels": "reference", "device": "cpu"})
    assert_same_outputs(found, expected, tolerance=1e-2 if HAS_GPU else 1e-4)


@on_device
def test_the_lookup_kernel_writes_the_references_drafts():
    from rayllm.kernels.triton import ngram

    with mock.patch.object(ngram, "_LANES", 32):  # so that a row takes several passes
        for table, lengths, lookup, after, _ in random_lookups():
            ngram.look_up(table := table.to(DEVICE), lengths.to(DEVICE), lookup)
            assert torch.equal(table.cpu(), after)
