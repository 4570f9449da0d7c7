"""Workers that have keepers, in threads or in processes of their own."""

import faulthandler
import multiprocessing
import sys
from contextlib import ExitStack, closing, contextmanager

from rayllm.config import ModelConfig
from rayllm.keeper import KeeperProcess
from rayllm.protocol.step import Admission, NewBlocks, SchedulerOutput
from rayllm.worker import worker  # noqa: F401  So that the fork server imports torch, once for all.
from rayllm.worker.loop import run_worker
from tests.support.workers import SCORED, Ranks

PROMPT = tuple(range(3, 43))  # two full blocks, and half of a third
CACHED = 32


class ProcessRanks(Ranks):
    """`prepare(rank)` runs first in each process."""

    method = "forkserver"

    def __init__(self, config, prepare=None, **order):
        self.processes, self._prepare = [], prepare
        try:
            super().__init__(config, **order)
        except BaseException:
            self.close()
            raise

    def _launch(self, address, rank):
        context = multiprocessing.get_context(self.method)
        context.set_forkserver_preload([__name__])
        self.processes.append(context.Process(target=_run, args=(address, rank, self._prepare), daemon=True))
        self.processes[-1].start()

    def close(self):
        """By SIGKILL."""
        for process in self.processes:
            process.kill()
            process.join()
        for channel in filter(None, self.channels):
            channel.close()


def _run(address, rank, prepare):
    if prepare:
        prepare(rank)
    run_worker(address, rank)


class Kept:
    """A model's keepers, from which any number of groups may start."""

    def __init__(self, model, stack, **settings):
        self._stack = stack
        self.settings = {"model": str(model), "device": "cpu", "kv_cache_memory_bytes": 1 << 20} | settings
        ranks = ModelConfig(**self.settings).world_size
        self.keepers = [stack.enter_context(closing(KeeperProcess())) for _ in range(ranks)]

    def start(self, kind=Ranks, changes=(), **options):
        keepers = tuple(keeper.address for keeper in self.keepers)
        ranks = kind(ModelConfig(**self.settings | dict(changes)), keepers=keepers, **options)
        return self._stack.enter_context(closing(ranks))


@contextmanager
def keep(model, **settings):
    with ExitStack() as stack:
        stack.callback(faulthandler.enable, sys.__stderr__)  # a worker in a thread has taken it over
        yield Kept(model, stack, **settings)


def prompt_step(ranks, start, **swaps):
    """Computes PROMPT from `start` on, in the lowest blocks."""
    tables = [NewBlocks(0, tuple(range(3 * i, 3 * i + 3)), i) for i in range(len(ranks.ready.pool.windows))]
    admission = Admission(0, PROMPT, len(PROMPT), 0, SCORED)
    return SchedulerOutput(0, 0, [0], [start], [len(PROMPT) - start], (admission,), tuple(tables), **swaps)


def next_token(ranks, start, **swaps):
    """The token after PROMPT with its logprobs, to the last bit. It reads the keys and values before `start`."""
    output = ranks.execute(prompt_step(ranks, start, **swaps))
    assert not output.failures
    return output.tokens, output.logprobs


def fill_cache(ranks):
    """What `next_token(ranks, CACHED)` must give for as long as the weights and the KV cache are intact."""
    next_token(ranks, 0)
    return next_token(ranks, CACHED)
