"""The Triton sampler draws the reference's tokens: on the GPU if there is one, else in the interpreter."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from rayllm.kernels.sampling import NOT_FINITE, RULED_OUT, Sampler
from rayllm.kernels.triton.sampling import TritonSampler
from rayllm.protocol.request import Sampling
from tests.support.draws import VOCAB, admit, make_draws, mixed_batch, random_logits
from tests.support.triton_process import DEVICE, HAS_GPU, on_device, stop_processes

teardown_module = stop_processes


def draw(logits, draws, real_tokens):
    given = logits.to(DEVICE, copy=True)
    tokens = (
        TritonSampler(real_tokens)
        .sample(given, draws._replace(history=draws.history.to(DEVICE), lengths=draws.lengths.to(DEVICE)))
        .tolist()
    )
    torch.testing.assert_close(given.cpu(), logits, atol=0, rtol=0, equal_nan=True)
    assert tokens == Sampler(real_tokens).sample(logits, draws).tolist()
    return tokens


@on_device
def test_every_setting_gives_the_references_token():
    logits, admissions, allowed = mixed_batch(400 if HAS_GPU else 24, 3001)
    draw(logits, make_draws(admissions, allowed), 2990)


@pytest.mark.slow
@on_device
def test_llamas_vocabulary_with_the_ties_of_bfloat16_gives_the_references_token():
    logits, admissions, allowed = mixed_batch(64 if HAS_GPU else 2, 128_256)
    draw(logits.bfloat16().float(), make_draws(admissions, allowed), 128_256)


@on_device
def test_the_noise_alone_decides_among_equal_logits():
    draws = make_draws([admit(Sampling(seed=2**63 - 1 - seed), draw=seed % 3) for seed in range(8)])
    assert len(set(draw(torch.zeros(8, 3001), draws, 2990))) == 8


@on_device
def test_extreme_settings_do_the_obvious_thing():
    cases = [
        ({"temperature": 1e-5}, 30),
        ({"top_p": 1e-300}, 30),
        ({"min_p": 1.0}, 30),
        ({"top_k": 1, "temperature": 1e300}, 30),
        ({"logit_bias": ((9, 100.0),), "temperature": 1e-5, "top_p": 0.5}, 9),
        ({"repetition_penalty": 1e-300, "temperature": 1e-5, "top_k": 3, "top_p": 0.5}, 3),
        ({"repetition_penalty": 1e30, "temperature": 1e-5}, 30),
        ({"temperature": 0, "stop_token_ids": (30,), "min_tokens": 9, "logit_bias": ((30, 5.0), (44, 100.0))}, 31),
    ]
    logits = torch.full((len(cases), VOCAB), -2.0)
    logits[:, [30, 31, 3, 5, 7]] = torch.tensor([5.0, 4.5, 4.0, 0.0, -1e20])
    draws = make_draws([admit(Sampling(0, **settings)) for settings, _ in cases])
    assert draw(logits, draws, VOCAB - 1) == [token for _, token in cases]


@pytest.mark.parametrize("temperature", [0, 1])
@on_device
def test_a_row_without_a_token_says_why(temperature):
    logits, allowed = random_logits(5), np.ones((5, VOCAB), bool)
    logits[0, 44], logits[1, 0], logits[2], allowed[3] = torch.nan, torch.inf, torch.nan, False
    draws = make_draws([admit(Sampling(0, temperature, top_k=4, top_p=0.9))] * 5, allowed)
    assert draw(logits, draws, VOCAB - 1)[:4] == [NOT_FINITE, NOT_FINITE, NOT_FINITE, RULED_OUT]
