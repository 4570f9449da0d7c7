"""The real scheduler on real workers, with costs that make it draft whatever the clock says."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np
import torch

from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel, Work
from rayllm.core.scheduler import Scheduler
from rayllm.kernels.ngram import Lookup
from rayllm.protocol.request import Choice, Request, Sampling
from rayllm.speculative_config import SpeculativeConfig
from tests.support.workers import start_ranks

OFF = {"num_speculative_tokens": 0}


class NoThirds:
    """A grammar: a token's remainder by 3 is not that of the token before it."""

    def __init__(self, vocab_size, last=None):
        self.vocab_size, self.last = vocab_size, last

    def start(self):
        return NoThirds(self.vocab_size)

    def advance(self, token):
        self.last = token % 3

    def mask(self):
        bits = sum(1 << token for token in range(self.vocab_size) if token % 3 != self.last)
        return bits.to_bytes(-(-self.vocab_size // 32) * 4, "little")

    def masks_after(self, drafts, mask):
        masks, last = [], self.last
        for token in drafts:
            if token % 3 == last:
                break
            masks.append(NoThirds(self.vocab_size, last := token % 3).mask())
        return masks


class Anything(NoThirds):
    """Its rows are masked, so the worker reports their drafts."""

    def start(self):
        return self

    def advance(self, token):
        pass

    def masks_after(self, drafts, mask):
        return [mask] * len(drafts)


@dataclass
class Run:
    outputs: dict = field(default_factory=lambda: defaultdict(lambda: ([], [], [])))  # tokens, logprobs and reasons
    drafts: list = field(default_factory=list)  # of masked rows: (the row's tokens, the drafts that follow them)
    accepted: int = 0
    rejected: int = 0
    cached_tokens: int = 0


def random_requests(seed, count, vocab_size=203, longest=60):
    """Pairs of a request and its grammar. Their prompts repeat themselves, and some begin alike."""
    rng, requests = random.Random(seed), []
    few = rng.sample(range(3, vocab_size), 5)
    stem = rng.choices(few, k=34)
    for number in range(count):
        prompt = (*stem[: rng.choice([0, 0, 34])], *rng.choices(few, k=rng.randint(1, longest // 3)))
        sampling = Sampling(
            seed=rng.randrange(1000),
            temperature=rng.choice([0, 0, 1, 3, 3]),
            top_k=rng.choice([0, 0, 30]),
            top_p=rng.choice([1, 1, 0.9]),
            repetition_penalty=rng.choice([1, 1, 1.2]),
            frequency_penalty=rng.choice([0, 0, -0.5, 0.1]),
            logit_bias=tuple((token, 14.0) for token in few[: rng.choice([0, 2, 4])]),
            stop_token_ids=rng.choice([(), (), (few[1],), tuple(range(0, vocab_size, 20))]),
            min_tokens=rng.choice([0, 9, 20]),
            logprobs=rng.choice([None, 2]),
        )
        choices = tuple(
            Choice(draw, prompt, rng.randint(longest // 4, longest), draw) for draw in range(rng.choice([1, 1, 2]))
        )
        requests.append((Request(str(number), choices, sampling), rng.choice([None, None, NoThirds(vocab_size)])))
    return requests


def run(model, speculation, requests, **settings):
    """`speculation` is the `speculative_config`. A request arrives after every other step."""
    settings = {"max_num_seqs": 4, "max_model_len": 128, "max_num_batched_tokens": 32} | settings
    with start_ranks(model, speculative_config=SpeculativeConfig.parse(speculation), **settings) as ranks:
        ready, cost, found = ranks.ready, CostModel(), Run()
        assert hasattr(ready, "pool"), ready
        for tokens in 1, 8, 64:
            cost.observe(Work(1, tokens, 0, 0), 0.01 + 1e-5 * tokens)
        capacity = Capacity(ready.pool, settings["max_num_seqs"], ready.max_num_batched_tokens, ready.limits.vocab_size)
        scheduler, steps, waiting = Scheduler(capacity, cost, 0), deque(), deque(requests)
        scheduler.tuner.start(ready.speculation)
        scheduler.tuner.cost.observe = lambda work, elapsed_s: None
        scheduler.restarted(capacity, 0)
        while waiting or scheduler.requests or steps:
            if waiting and (not steps or steps[0].step % 2):
                scheduler.add(*waiting.popleft(), 0)
            steps += iter(lambda: scheduler.schedule(0), None)
            masks = scheduler.masks()
            result = ranks.execute(steps.popleft(), masks.bits if masks else b"")
            scheduler.commit(result, 0)
            tokens = {each.row: each.tokens.tolist() for each in scheduler.sequences()}
            drafts = result.speculated.drafts if result.speculated else ()
            found.drafts += [(tokens[row], list(own)) for row, own in drafts if row in tokens]
            for output in scheduler.take_outputs():
                tokens, logprobs, reasons = found.outputs[output.request_id, output.choice]
                tokens += output.tokens
                logprobs += output.logprobs
                reasons += [output.reason] if output.reason else []
                found.cached_tokens += output.cached_tokens
        if stats := scheduler.tuner.stats():
            found.accepted = sum(stats.accepted_by_position)
            found.rejected = stats.draft_tokens - found.accepted
        return found


def assert_same_outputs(found, expected, tolerance=0.0):
    """Only the CPU's own kernels give a token the same bits in any batch."""
    assert found.outputs.keys() == expected.outputs.keys()
    for key, (tokens, logprobs, reasons) in expected.outputs.items():
        assert found.outputs[key][::2] == (tokens, reasons), key
        pairs = list(zip(found.outputs[key][1], logprobs, strict=True))
        assert all(abs(ours.logprob - plain.logprob) <= tolerance for ours, plain in pairs), key
        assert tolerance or all(ours == plain for ours, plain in pairs), key


def _slow_look_up(tokens, count, shortest, longest):
    for size in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        for source in range(len(tokens) - 1, size - 1, -1):
            if tokens[source - size : source] == tokens[-size:]:
                return (tokens[source:] * count)[:count], count if size == longest else min(count, size)
    return tokens[-1:] * count, 0


def random_lookups():
    """Yields a table of tokens, their lengths, a lookup, and each row's drafts and how many of them count."""
    rng = random.Random(0)
    for _ in range(40):
        rows = [rng.choices(range(rng.choice([1, 2, 4, 30])), k=rng.choice([1, 2, 9, 70])) for _ in range(5)]
        sizes, counts = sorted(rng.choices(range(1, 7), k=2)), rng.choices(range(1, 9), k=3)
        table = torch.tensor([row + [-1] * (80 - len(row)) for row in rows], dtype=torch.int32)
        lookup = Lookup(np.array([4, 0, 2], np.int32), np.array(counts, np.int32), *sizes)
        expected = [_slow_look_up(rows[row], count, *sizes) for row, count in zip(lookup.rows, counts, strict=True)]
        for row, (drafts, _) in zip(lookup.rows, expected, strict=True):
            rows[row] = rows[row] + drafts
        after = torch.tensor([row + [-1] * (80 - len(row)) for row in rows], dtype=torch.int32)
        yield table, (table >= 0).sum(1).int(), lookup, after, [found for _, found in expected]
