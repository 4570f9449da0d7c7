"""Both samplers draw from the exact distribution, agree with each other, and survive extreme settings."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from rayllm.kernels.cpu.sampling import CpuSampler
from rayllm.kernels.sampling import NOT_FINITE, RULED_OUT, Sampler, Scores
from rayllm.protocol.request import Sampling
from tests.support.draws import OUTPUT, PROMPT, VOCAB, admit, make_draws, mixed_batch, random_logits


@pytest.fixture(params=[Sampler, CpuSampler])
def kind(request):
    return request.param


def score(sampler, logits, tokens, top):
    return Scores(*(column.numpy() for column in sampler.score(logits, torch.from_numpy(tokens), top)))


def draw_many(sampler, logits, sampling, count, allowed=None):
    admissions = [admit(replace(sampling, seed=seed)) for seed in range(count)]
    draws = make_draws(admissions, None if allowed is None else np.tile(allowed, (count, 1)))
    return sampler.sample(logits.repeat(count, 1), draws).numpy()


def exact_distribution(logits, sampling):
    x = logits.double().numpy().copy()
    for token, bias in sampling.logit_bias:
        x[token] += bias
    if len(OUTPUT) < sampling.min_tokens:
        x[list(sampling.stop_token_ids)] = -np.inf
    for token in {*PROMPT, *OUTPUT}:
        x[token] *= 1 / sampling.repetition_penalty if x[token] > 0 else sampling.repetition_penalty
    for token, uses in Counter(OUTPUT).items():
        x[token] -= sampling.presence_penalty + sampling.frequency_penalty * uses
    p = np.exp((x - x.max()) / sampling.temperature)
    p[p < sampling.min_p] = 0
    order = np.argsort(-p)
    if sampling.top_k:
        p[order[sampling.top_k :]] = 0
    if sampling.top_p < 1:
        p[order[np.cumsum(p[order]) - p[order] >= sampling.top_p * p.sum()]] = 0
    return p / p.sum()


def assert_drawn_from(tokens, p):
    counts = np.bincount(tokens, minlength=len(p))
    assert not counts[p == 0].any()
    expected = p * len(tokens)
    common = expected >= 5
    assert counts[~common].sum() <= 2 * expected[~common].sum() + 10
    chi_squared = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_squared < common.sum() + 5 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3.0, "top_k": 7},
        {"top_p": 0.8},
        {"min_p": 0.1, "temperature": 1.5},
        {"top_k": 12, "top_p": 0.7, "min_p": 0.05, "temperature": 2.0},
        {"repetition_penalty": 3.0, "temperature": 2.0},
        {"presence_penalty": -1.5, "frequency_penalty": -0.6},
        {"logit_bias": ((4, 3.0), (7, 4.0), (9, -100.0)), "repetition_penalty": 1.5},
        {"stop_token_ids": (4, 6), "min_tokens": len(OUTPUT) + 1, "logit_bias": ((4, 100.0),)},
        {"stop_token_ids": (4, 6), "min_tokens": len(OUTPUT), "logit_bias": ((4, 4.0),)},
    ],
    ids=str,
)
def test_tokens_follow_the_exact_distribution(kind, settings):
    logits, sampling = random_logits(1), Sampling(seed=0, **settings)
    assert_drawn_from(draw_many(kind(VOCAB), logits, sampling, 8000), exact_distribution(logits[0], sampling))


@pytest.mark.parametrize("part", ["seed", "draw", "position"])
def test_neighbouring_keys_give_independent_tokens(kind, part):
    count = 8000
    draws = make_draws([admit(Sampling(seed=2**63 - 1))] * count)
    (draws.lengths.numpy() if part == "position" else draws.settings[part])[:] = range(count)
    tokens = kind(5).sample(torch.zeros(count, 5), draws).numpy()
    assert_drawn_from(tokens[::2] * 5 + tokens[1::2], np.full(25, 1 / 25))


def test_a_long_tail_gets_its_share():
    logits = torch.full((1, 20_000), -np.log(20_000 - 1))
    logits[0, 0] = 0
    assert_drawn_from(np.minimum(draw_many(CpuSampler(20_000), logits, Sampling(0), 1000), 1), np.array([0.5, 0.5]))


def test_the_two_samplers_draw_the_same_tokens():
    logits, admissions, allowed = mixed_batch(400, 3001)
    draws, before = make_draws(admissions, allowed), logits.clone()
    tokens = CpuSampler(2990).sample(logits, draws)
    assert tokens.tolist() == Sampler(2990).sample(logits, draws).tolist()
    assert allowed[range(400), tokens].all()
    assert torch.equal(logits, before)


def test_on_the_cpu_a_row_gets_the_same_bits_in_any_batch():
    logits, admissions, allowed = mixed_batch(40, 3001)
    sampler = CpuSampler(3001)
    tokens = sampler.sample(logits, make_draws(admissions, allowed)).numpy()
    scores = score(sampler, logits, tokens, 5)
    for row, admission in enumerate(admissions):
        alone = logits[row : row + 1].clone()
        assert sampler.sample(alone, make_draws([admission], allowed[row : row + 1])).item() == tokens[row]
        for own, batched in zip(score(sampler, alone, tokens[row : row + 1], 5), scores, strict=True):
            assert own[0].tobytes() == batched[row].tobytes()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1e-5}, {30}),
        ({"top_p": 1e-30}, {30}),
        ({"top_p": 1e-300}, {30}),
        ({"min_p": 1.0}, {30}),
        ({"top_k": 1, "temperature": 1e300}, {30}),
        ({"logit_bias": ((9, 100.0),)}, {9}),
        ({"logit_bias": ((9, 100.0),), "temperature": 1e-5, "top_p": 0.5}, {9}),
        ({"repetition_penalty": 1e-30}, {3}),
        ({"repetition_penalty": 1e-300, "temperature": 1e-5, "top_k": 3, "top_p": 0.5}, {3}),
        ({"repetition_penalty": 1e30, "temperature": 1e-5}, {30}),
        ({"repetition_penalty": 1e300, "top_k": 2}, {30, 31}),
    ],
    ids=str,
)
def test_extreme_settings_do_the_obvious_thing(kind, settings, expected):
    logits = torch.full((1, VOCAB), -2.0)
    logits[0, [30, 31, 3, 5, 7]] = torch.tensor([5.0, 4.5, 4.0, 0.0, -1e20])
    assert set(draw_many(kind(VOCAB), logits, Sampling(0, **settings), 50)) == expected


@pytest.mark.parametrize("temperature", [0, 1e-5, 1])
def test_the_only_allowed_token_is_drawn_however_it_is_penalised(kind, temperature):
    sampling = Sampling(0, temperature, top_k=5, top_p=0.9, repetition_penalty=1e30, logit_bias=((8, 100.0),))
    tokens = draw_many(kind(VOCAB), torch.full((1, VOCAB), -1e20), sampling, 20, np.arange(VOCAB) == 7)
    assert set(tokens) == {7}


def test_padded_ids_are_never_drawn_or_listed(kind):
    logits = random_logits(1)
    logits[0, 19:] += 30
    sampling = Sampling(0, logit_bias=((40, 100.0),), repetition_penalty=0.5)
    assert draw_many(kind(19), logits, sampling, 200).max() < 19
    assert sorted(score(kind(19), logits, np.array([40], np.int32), 25).top_ids[0]) == list(range(19))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_without_a_token_says_why_and_leaves_its_neighbours_alone(kind, temperature):
    logits, allowed = random_logits(5), np.ones((5, VOCAB), bool)
    admissions = [admit(Sampling(0, temperature, top_k=4, top_p=0.9))] * 5
    healthy = kind(VOCAB).sample(logits, make_draws(admissions, allowed)).tolist()
    logits[0, 44], logits[1, 0], logits[2], allowed[3] = torch.nan, torch.inf, torch.nan, False
    tokens = kind(VOCAB).sample(logits, make_draws(admissions, allowed)).tolist()
    assert tokens == [NOT_FINITE, NOT_FINITE, NOT_FINITE, RULED_OUT, healthy[4]]
    scores = score(kind(VOCAB), logits, np.ones(5, np.int32), 2)
    assert np.isnan(scores.logprobs).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("top", [0, 1, 20])
def test_scores_are_the_log_softmax_with_ranks(kind, top):
    logits = random_logits(6, 50_257, 4) - 100
    tokens = np.array([0, 50_256, 17, 999, 31, logits[5].argmax()], np.int32)
    expected = logits.double().log_softmax(1)
    scores = score(kind(50_257), logits, tokens, top)
    chosen = expected[range(6), tokens]
    assert scores.logprobs == pytest.approx(chosen.numpy(), abs=2e-5)
    assert scores.ranks.tolist() == ((expected > chosen[:, None]).sum(1) + 1).tolist()
    assert scores.top_ids.tolist() == expected.topk(top).indices.tolist()
    assert scores.top_logprobs == pytest.approx(expected.topk(top).values.numpy(), abs=2e-5)
