"""The least that can drive real workers: ranks in threads, a fixed row and fixed blocks for each sequence."""

import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product

from rayllm.config import ModelConfig
from rayllm.protocol.channel import Address, Channel
from rayllm.protocol.request import Sampling
from rayllm.protocol.startup import Progress
from rayllm.protocol.step import (
    Admission,
    Failed,
    Load,
    Masks,
    NewBlocks,
    Ready,
    Rendezvous,
    SchedulerOutput,
    StateBlocks,
    StateRole,
    ToDriver,
)
from rayllm.worker.loop import run_worker

GREEDY = Sampling(seed=0, temperature=0)
SCORED = Sampling(seed=0, temperature=0, logprobs=3, prompt_logprobs=2)


@dataclass
class Generated:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    failure: str | None = None


class Ranks:
    def __init__(self, config, **order):
        """`order` has the other fields of Load."""
        self.config, self.progress, self.threads = config, [], []
        self.channels = [None] * config.world_size
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = Address(*listener.getsockname())
            for rank in range(config.world_size):
                self._launch(address, rank)
                connection, _ = listener.accept()
                assert connection.recv(len(address.secret), socket.MSG_WAITALL) == address.secret
                channel = Channel(connection, ToDriver)
                self.channels[channel.receive().rank] = channel
        self.send(Load(config, calibrate=False, **order))
        self.answers = [self._await_start(channel) for channel in self.channels]
        self.ready = self.answers[0]

    def _launch(self, address, rank):
        self.threads.append(threading.Thread(target=run_worker, args=(address, rank), daemon=True))
        self.threads[-1].start()

    def _await_start(self, channel):
        while not isinstance(message := channel.receive(), Ready | Failed):
            if isinstance(message, Rendezvous):
                for other in self.channels[1:]:
                    other.send(message)
            else:
                self.progress.append(message)
        return message

    def send(self, message):
        for channel in self.channels:
            channel.send(message)

    def execute(self, step, bits=b""):
        self.send(step)
        if step.masked_rows:
            self.send(Masks(bits))
        return self.result()

    def result(self):
        while isinstance(message := self.channels[-self.config.tensor_parallel_size].receive(), Progress):
            pass
        return message

    def generate(self, prompts, max_tokens, sampling=GREEDY, chunk=256):
        """All prompts at once, so that short ones decode beside the chunks of long ones."""
        assert isinstance(self.ready, Ready), self.ready
        pool, everyone = self.ready.pool, range(len(prompts))
        width = -(-(max(map(len, prompts)) + max_tokens) // pool.block_size)
        tables = list(product(everyone, range(len(pool.windows))))
        spare, size = range(width * len(tables), pool.num_blocks)[::-1], pool.state_blocks
        assert width * len(tables) + size * len(prompts) <= pool.num_blocks
        states = tuple(
            StateBlocks(row, StateRole.WORKING, 0, tuple(spare[row :: len(prompts)][:size])) for row in everyone if size
        )
        admissions = tuple(Admission(row, tuple(prompts[row]), len(prompts[row]), 0, sampling) for row in everyone)
        # Interleaved and backwards, so that a block's place in its table says nothing of its place in the pool.
        blocks = tuple(
            NewBlocks(row, tuple(range(first, width * len(tables), len(tables)))[::-1], group)
            for first, (row, group) in enumerate(tables)
        )
        outputs, computed = [Generated() for _ in prompts], [0] * len(prompts)
        while rows := [row for row in everyone if len(outputs[row].tokens) < max_tokens and not outputs[row].failure]:
            counts = [min(chunk, len(prompts[row]) + len(outputs[row].tokens) - computed[row]) for row in rows]
            result = self.execute(
                SchedulerOutput(
                    0, 0, rows, [computed[row] for row in rows], counts, admissions, blocks, state_blocks=states
                )
            )
            admissions = blocks = states = ()
            tokens = iter(result.tokens)
            for row, count, sampled in zip(rows, counts, result.counts, strict=True):
                computed[row] += count
                outputs[row].tokens += [next(tokens) for _ in range(sampled)]
                outputs[row].logprobs += dict(result.logprobs).get(row, ())
                outputs[row].prompt_logprobs += dict(result.prompt_logprobs).get(row, ())
                outputs[row].failure = dict(result.failures).get(row)
        return outputs

    def close(self):
        for channel in self.channels:
            channel.close()
        for thread in self.threads:
            thread.join(60)
            assert not thread.is_alive()


@contextmanager
def start_ranks(model, **settings):
    ranks = Ranks(ModelConfig(str(model), **{"device": "cpu"} | settings))
    try:
        yield ranks
    finally:
        ranks.close()
