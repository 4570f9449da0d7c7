"""Logits and settings for the samplers' tests."""

from dataclasses import replace

import numpy as np
import torch

from rayllm.protocol.request import Sampling
from rayllm.protocol.step import Admission, SchedulerOutput
from rayllm.worker.input_batch import InputBatch

VOCAB = 45
PROMPT, OUTPUT = (3, 7, 7, 11), (5, 5, 5, 7, 20)


def random_logits(rows, vocab=VOCAB, spread=1.5):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(vocab)) * spread


def admit(sampling, output=OUTPUT, draw=0):
    return Admission(0, PROMPT + output, len(PROMPT), draw, sampling)


def make_draws(admissions, allowed=None):
    """`allowed` is [rows, vocab] booleans."""
    count = len(admissions)
    rows = InputBatch(count, groups=1)
    history = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(each.tokens).int() for each in admissions], batch_first=True
    )
    rows.apply(
        SchedulerOutput(
            0, 0, [], [], [], tuple(replace(admission, row=row) for row, admission in enumerate(admissions))
        )
    )
    indices, masks = np.arange(count, dtype=np.int32), None
    if allowed is not None:
        masks = indices, np.packbits(np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32))), axis=1, bitorder="little")
    return rows.draws(indices, torch.from_numpy(rows.lengths), history, masks)


def mixed_batch(rows, vocab):
    rng = np.random.default_rng(0)
    options = {
        "temperature": [0, 0.3, 1, 2],
        "top_k": [0, 0, 1, 40, vocab - 1],
        "top_p": [1, 1, 0.3, 0.95],
        "min_p": [0, 0, 0.02],
        "presence_penalty": [0, 0, 1.5],
        "frequency_penalty": [0, 0, -2],
        "repetition_penalty": [1, 1, 0.5, 1.3],
    }
    admissions = []
    for _ in range(rows):
        settings = {name: values[rng.integers(len(values))] for name, values in options.items()}
        sampling = Sampling(int(rng.integers(2**63)), logit_bias=((int(rng.integers(vocab)), 6.0),), **settings)
        admissions.append(admit(sampling, tuple(rng.integers(vocab, size=rng.integers(200))), int(rng.integers(4))))
    return random_logits(rows, vocab, 3), admissions, rng.random((rows, vocab)) < rng.choice([0.02, 2], (rows, 1))
