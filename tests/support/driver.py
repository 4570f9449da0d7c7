"""The real scheduler on real workers in threads, with adapters and images prefetched as the engine's loop has them."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel
from rayllm.core.scheduler import Scheduler
from rayllm.errors import Reason
from rayllm.protocol.request import Choice, Request
from rayllm.protocol.startup import Progress
from rayllm.protocol.step import ModelRunnerOutput, Prefetched, Ready
from tests.support.workers import SCORED, Generated, start_ranks

DECODED = replace(SCORED, prompt_logprobs=None)  # a prompt that is scored takes nothing from the prefix cache


class Driver:
    def __init__(self, ranks):
        assert isinstance(ranks.ready, Ready), ranks.ready
        self.ranks, self.config, self.limits = ranks, ranks.config, ranks.ready.limits
        self.capacity = Capacity.of(ranks.config, ranks.ready)
        self.scheduler = Scheduler(self.capacity, CostModel(), 0.0)
        self.steps, self.orders = [], []
        self.outputs, self.cached_tokens, self.vectors = defaultdict(Generated), defaultdict(int), {}

    def submit(self, prompt, max_tokens=5, sampling=DECODED, **fields):
        name = str(len(self.outputs))
        self.outputs[name] = Generated()
        self.scheduler.add(Request(name, (Choice(0, tuple(prompt), max_tokens),), sampling, **fields), None, 0.0)
        return name

    def turn(self):
        """Send what can be sent, and take one message."""
        while True:
            step = self.scheduler.schedule(0.0)
            if order := self.scheduler.prefetch():
                self.orders.append(order)
                self.ranks.send(order)
            if step is None:
                break
            self.steps.append(step)
            self.ranks.send(step)
        message = self.ranks.channels[0].receive()
        if isinstance(message, Prefetched):
            self.scheduler.prefetched(message)
        elif not isinstance(message, Progress):
            assert isinstance(message, ModelRunnerOutput), message
            self.scheduler.commit(message, 0.0)
        for output in self.scheduler.take_outputs():
            own = self.outputs[output.request_id]
            own.tokens += output.tokens
            own.logprobs += output.logprobs
            own.prompt_logprobs += output.prompt_logprobs
            own.failure = output.message if output.reason not in (None, Reason.LENGTH) else own.failure
            self.cached_tokens[output.request_id] += output.cached_tokens
            if output.pooled:
                self.vectors[output.request_id] = np.frombuffer(output.pooled, "<f4")

    def finish(self):
        while self.scheduler.requests:
            self.turn()

    def restart_loop(self):
        """The workers stay, and must forget what they had prefetched."""
        self.scheduler.crashed(0.0)
        self.scheduler.restarted(self.capacity, 0.0, kv_kept=True)


@contextmanager
def drive(model, **settings):
    defaults = {"kv_cache_memory_bytes": 8 << 20, "max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 23}
    with start_ranks(model, **defaults | settings) as ranks:
        yield Driver(ranks)
