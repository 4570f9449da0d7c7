"""Seeded requests, which the real scheduler turns into steps for a `Replica`."""

import random
from collections import deque
from dataclasses import replace
from itertools import count

from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel
from rayllm.core.scheduler import Scheduler
from rayllm.errors import Reason
from rayllm.protocol.request import Choice, Request, Sampling

OPTIONS = {
    "temperature": 0,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.05,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.2,
    "logit_bias": tuple((token, 1.0) for token in range(300)),
    "stop_token_ids": (1, 2),  # the sampled token is always 0
    "min_tokens": 2,
    "logprobs": 20,
    "prompt_logprobs": 20,
}


class AnyToken:
    """A grammar, and its matcher."""

    def __init__(self, vocab_size):
        self._mask = b"\xff" * (4 * -(-vocab_size // 32))

    def start(self):
        return self

    def mask(self):
        return self._mask

    def advance(self, token):
        pass


class Traffic:
    def __init__(self, replica, seed=0):
        ready, self._replica, self._random = replica.ready, replica, random.Random(seed)
        self._rows, self._max_len = replica.config.max_num_seqs, ready.limits.max_model_len
        self._tokens, self._vocab_size = ready.max_num_batched_tokens, ready.limits.vocab_size
        # The scheduler is told of little more than one longest sequence's blocks, so that it soon has to evict.
        pool = replace(ready.pool, num_blocks=self._max_len // ready.pool.block_size + 64)
        self._stages = replica.config.pipeline_parallel_size
        capacity = Capacity(pool, self._rows, self._tokens, self._vocab_size, stages=self._stages)
        self._scheduler = Scheduler(capacity, CostModel(), 0.0)
        self._ids, self._in_flight = count(), deque()

    def extremes(self):
        """The largest steps, a whole step of prompt logprobs, the longest context, and a swap each way."""
        self.largest_batches()
        self._add(self._prompt(self._tokens + 1), 1, {"prompt_logprobs": 20})
        self._run()
        evicted, longest = self._prompt(3000), self._prompt(self._max_len - 2)
        for prompt in evicted, longest, longest[:-20] + self._prompt(20), evicted:
            self._add(prompt, 2, {})
            self._run()

    def largest_batches(self):
        demanding = {name: value for name, value in OPTIONS.items() if name not in ("temperature", "prompt_logprobs")}
        # Every row samples in a step of the most tokens. If all but one want logprobs, their logits are copied.
        length = self._tokens // self._rows
        for plain in 0, 1:
            for row in range(self._rows):
                self._add(self._prompt(length), 2, demanding | {"logprobs": None if row < plain else 20}, masked=True)
            self._run()
        # The most rows decode beside a chunk that takes the rest of the step.
        for _ in range(self._rows - 1):
            self._add(self._prompt(1), 5, demanding)
        self._run(steps=1)
        self._add(self._prompt(self._tokens), 1, demanding)
        self._run()

    def mixture(self, requests):
        """Chats and agents' turns, of which many share a prefix, arriving while others run."""
        draw, earlier = self._random, [()]
        for _ in range(requests):
            prompt = draw.choice(earlier) if draw.random() < 0.5 else ()
            prompt = (prompt + self._prompt(int(2 ** draw.uniform(0, 13.5))))[: self._max_len // 2]
            earlier.append(prompt)
            options = {name: value for name, value in OPTIONS.items() if draw.random() < 0.2}
            if len(prompt) > 300:
                options.pop("prompt_logprobs", None)  # which would take the test long
            scored_only = "prompt_logprobs" in options and draw.random() < 0.3
            choices = draw.choice([1, 1, 1, 2, 17])
            self._add(prompt, 0 if scored_only else draw.randint(1, 12), options, draw.random() < 0.2, choices)
            self._run(steps=draw.choice([0, 1, 2, 4, 12]))
        self._run()

    def _prompt(self, length):
        return tuple(self._random.choices(range(self._vocab_size), k=length))

    def _add(self, prompt, max_tokens, options, masked=False, choices=1):
        choices = tuple(Choice(index, prompt, max_tokens, index) for index in range(choices))
        request = Request(str(next(self._ids)), choices, Sampling(self._random.getrandbits(63), **options))
        self._scheduler.add(request, AnyToken(self._vocab_size) if masked else None, 0.0)

    def _run(self, steps=10_000):
        scheduler = self._scheduler
        for _ in range(steps):
            while step := scheduler.schedule(0.0):
                self._in_flight.append((step, self._stages > 1 and scheduler.masks()))
            if not self._in_flight:
                assert not scheduler.requests
                return
            step, masks = self._in_flight.popleft()
            masks = masks or scheduler.masks()
            scheduler.commit(self._replica.execute(step, masks.bits if masks else b""), 0.0)
            for output in scheduler.take_outputs():
                assert output.reason in (None, Reason.LENGTH), output
