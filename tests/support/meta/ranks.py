"""Real workers of a config in configs/, each in a process of its own on a `MetaGpu`."""

import gc
import json
import multiprocessing
import os
import re
import tempfile
import time
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch._dynamo  # noqa: F401  Meta kernels import it on first use, so the fork server does that once for all.
import yaml

from rayllm.config import ModelConfig
from rayllm.models.families.shapes import built_in_config
from rayllm.parallel.peers import Peers
from rayllm.planner.cards import find_card
from rayllm.worker import preflight, toolchain
from rayllm.worker.worker import Worker
from tests.support.meta.gpu import Card, MetaGpu, Trace, gpu_uuid

H100, H200 = (Card(name, find_card(name).memory_mib) for name in ("H100", "H200"))
SMALL_H100 = H100._replace(memory_mib=10 << 10)  # on which memory limits the pool of two layers, as it does that of 80

_CONFIGS = Path(__file__).parents[3] / "configs"
_TIMEOUT_S = 500


@dataclass
class Rank:
    """All that one rank has done."""

    start_up: Trace
    profiled_bytes: int | None  # the card's peak if the pool stood beside the worst step of the start-up profile
    steps: list = field(default_factory=list)  # a Trace for each
    host_s: list = field(default_factory=list)  # CPU time for each


class Replica:
    def __init__(self, config, card, connections):
        self.config, self.card, self._connections = config, card, connections
        if len(connections) == config.world_size > 1:
            port = _receive(connections[0])
            for connection in connections[1:]:
                connection.send(port)
        readies, self.ranks = zip(*map(_receive, connections), strict=True)
        self.ready, self.steps = readies[0], []

    def execute(self, step, bits=b""):
        self.steps.append(step)
        for connection in self._connections:
            connection.send((step, bits))
        outputs = []
        for rank, (output, trace, host_s) in zip(self.ranks, map(_receive, self._connections), strict=True):
            outputs.append(output)
            rank.steps.append(trace)
            rank.host_s.append(host_s)
        return outputs[-(len(outputs) // self.config.pipeline_parallel_size)]  # The last stage's first rank's.


def start_llama_70b(card=H100, layers=80, **options):
    shape = built_in_config("meta-llama/Llama-3.3-70B-Instruct") | {"num_hidden_layers": layers}
    return start_replica("llama70b.yaml", shape, card, **options)


@contextmanager
def start_replica(name, shape, card=H100, alone=False, prepare=None, load=(), folder=None, **settings):
    """If `alone`, only each stage's rank 0 runs, and the others agree with it.

    `prepare(rank)` runs first in each process.
    `load` has more arguments for `Worker.load`. Starts that share a keeper must share the model's `folder` too.
    """
    (shipped,) = yaml.safe_load((_CONFIGS / name).read_text())["applications"][0]["args"]["models"]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with nullcontext(str(folder)) if folder else tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        config = ModelConfig(**shipped | {"model": folder, "load_format": "dummy"} | settings)
        processes, connections = [], []
        try:
            for rank in range(0, config.world_size, config.tensor_parallel_size if alone else 1):
                ours, theirs = context.Pipe()
                arguments = theirs, config, card, rank, alone, prepare, dict(load)
                process = context.Process(target=_serve, args=arguments, daemon=True)
                process.start()
                theirs.close()
                processes.append(process)
                connections.append(ours)
            yield Replica(config, card, connections)
        finally:
            for process, connection in zip(processes, connections, strict=True):
                process.kill()
                process.join()
                connection.close()


class _Agreeing(Peers):
    def exchange(self, topic, value, *args):
        return [json.loads(re.sub(r"GPU-meta-\d+", gpu_uuid(rank), json.dumps(value))) for rank in range(self.size)]


def _meet(connection, rank, size):
    if rank:
        return Peers.follow(rank, size, "127.0.0.1", ("127.0.0.1", connection.recv()))
    peers, port = Peers.lead(size, "127.0.0.1")
    connection.send(port)
    return peers


def _pass_preflight():
    """Its kernel, collective and graph are still issued, but have no values to compare. Nor is there a toolchain."""
    preflight._compare = lambda what, found, expected: None
    toolchain.check_driver = toolchain.check_compiler = lambda *versions: None


def _serve(connection, config, card, rank, alone, prepare, load):
    try:
        gc.freeze()  # or each of the worker's collections would walk, and so copy, all that was imported
        os.environ["XDG_CACHE_HOME"] = f"{config.model}/{rank}"  # made-up timings must not reach a real cache
        size = config.world_size
        peers = _Agreeing(rank, size) if alone else _meet(connection, rank, size)
        gpu = MetaGpu(card, rank % 8, rank % 2 == 0, rank // 8)  # real ranks may choose differently too
        gpu.install()
        _pass_preflight()
        if prepare:
            prepare(rank)
        worker = Worker(config, peers, rank % 8)
        ready, start_up = worker.load(calibrate=True, **load), gpu.take_trace()
        at_rest = gpu.take_trace().peak_bytes
        connection.send((ready, Rank(start_up, gpu.profiled_bytes and at_rest + gpu.profiled_bytes)))
        while True:
            step, bits = connection.recv()
            began = time.thread_time()
            wait = worker.launch(step, lambda bits=bits: bits)
            host_s = time.thread_time() - began
            connection.send((wait(), gpu.take_trace(), host_s))
    except Exception:
        connection.send(RuntimeError(f"Rank {rank} failed:\n{traceback.format_exc()}"))


def _receive(connection):
    if not connection.poll(_TIMEOUT_S):
        raise TimeoutError("A rank does not answer. It may be waiting for another, which has failed.")
    if isinstance(message := connection.recv(), Exception):
        raise message
    return message
