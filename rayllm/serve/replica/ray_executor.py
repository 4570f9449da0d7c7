"""Workers as Ray actors. Ray places them and reports their death; steps travel on the step channel."""

import contextlib
import logging
import math
import os
import time
from dataclasses import dataclass
from itertools import count
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayllm import keeper
from rayllm.config import ModelConfig
from rayllm.engine.executor import EXIT_WAIT_S, HAS_KEEPERS, Keeper, LocalKeeper, crash_report
from rayllm.protocol.channel import Address
from rayllm.protocol.keeper import KeeperAddress
from rayllm.telemetry.activity import Activity, allow_stack_dumps, observe_processes

BUNDLE_CPUS = 0.01  # a bundle cannot be empty, and CPU ranks share their node's cores however many there are
_ASK_WAIT_S = 0.2
_ANSWER_WAIT_S = 3.0
_CLOCK_SLACK_S = 2.0  # start times count from the boot, whose time two processes may read differently

_Identity = tuple[int, float]  # a process id, and the start time that tells it from a later process with that id


def replica_options(model: ModelConfig) -> dict[str, Any]:
    """A replica's placement group. The driver is in its first bundle."""
    gpus = {"GPU": 1 if model.nnodes == 1 else model.ranks_per_node} if model.device == "cuda" else {}
    ranks = {"CPU": BUNDLE_CPUS, **gpus}
    packed = [{"CPU": BUNDLE_CPUS}, *[ranks] * model.world_size]
    return {
        "ray_actor_options": {"num_cpus": 0},
        "placement_group_bundles": packed if model.nnodes == 1 else [ranks] * model.nnodes,
        "placement_group_strategy": "STRICT_PACK" if model.nnodes == 1 else "STRICT_SPREAD",
        "placement_group_bundle_label_selector": [dict(model.label_selector)] if model.label_selector else None,
    }


class WorkerActor:
    def __init__(self) -> None:
        allow_stack_dumps()
        logging.getLogger("rayllm").parent = logging.getLogger("ray")  # the root logger would drop INFO

    def gpu(self) -> str:
        return "".join(map(str, ray.get_gpu_ids()))

    def process(self) -> "_Identity":
        return os.getpid(), psutil.Process().create_time()

    def run(self, address: Address, rank: int, *gpus: str) -> None:
        """`gpus` are those of the replica's ranks on this node."""
        from rayllm.worker.loop import run_worker

        if all(gpus):
            # Ray shows an actor only its own GPU, but NCCL's fast transports need to see the other ranks' too.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        run_worker(address, rank, ray.util.get_node_ip_address(), rank % len(gpus))


@dataclass(frozen=True, slots=True)
class _Spawned:
    """A worker, with calls that it answers before it does anything slow."""

    actor: Any
    process: Any
    gpu: Any

    def identity(self) -> _Identity | None:
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.wait([self.process], timeout=0)[0]:
                identity: _Identity = ray.get(self.process)
                return identity
        return None


class KeeperActor:
    """For a rank on another node than the driver's."""

    def run(self, address: KeeperAddress) -> None:
        keeper.serve(address)

    def take_crash_report(self, address: KeeperAddress) -> str | None:
        return crash_report(address)


class _RemoteKeeper:
    pid = None  # it would mean nothing on this node

    def __init__(self, name: str, strategy: PlacementGroupSchedulingStrategy) -> None:
        self.address = KeeperAddress()
        options = {"name": name, "num_cpus": 0, "max_concurrency": 2, "scheduling_strategy": strategy}
        actor_class: Any = ray.remote(KeeperActor)
        self._actor = actor_class.options(**options).remote()
        self._run = self._actor.run.remote(self.address)

    @property
    def alive(self) -> bool:
        return not ray.wait([self._run], timeout=0)[0]

    def take_crash_report(self) -> str | None:
        with contextlib.suppress(ray.exceptions.RayError):
            report: str | None = ray.get(self._actor.take_crash_report.remote(self.address), timeout=_ANSWER_WAIT_S)
            return report
        return None

    def close(self) -> None:
        ray.kill(self._actor)


class RayExecutor:
    """It runs in the replica's placement group, on the node of the first ranks."""

    def __init__(self, config: ModelConfig, replica: str) -> None:
        self.config = config
        self._replica = replica
        self._group: Any = ray.util.get_current_placement_group()
        self._generations = count()

    def launch(self, address: Address) -> "_Actors":
        config, generation = self.config, next(self._generations)
        # A rank's standby processes share its bundle, and so its GPU.
        gpu_share = math.floor(100 / (1 + config.standby_workers)) / 100 if config.device == "cuda" else 0
        actors = [
            ray.remote(WorkerActor)
            .options(
                name=self._name("worker", rank, generation),
                num_cpus=0,
                num_gpus=gpu_share,
                scheduling_strategy=self._beside(rank),
            )
            .remote()
            for rank in range(config.world_size)
        ]
        return _Actors(self, actors, address)

    def start_keepers(self) -> list[Keeper]:
        generation = next(self._generations)
        return [
            LocalKeeper()
            if rank < self.config.ranks_per_node
            else _RemoteKeeper(self._name("keeper", rank, generation), self._beside(rank))
            for rank in range(self.config.world_size)
            if HAS_KEEPERS
        ]

    def lost_node(self) -> bool:
        """New workers would then wait for another node, which may never come."""
        return self.config.nnodes > 1 and ray.util.placement_group_table(self._group)["state"] != "CREATED"

    def task_beside(self, rank: int, function: Any, *arguments: object) -> Any:
        task = ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=self._beside(rank))
        return task.remote(*arguments)

    def _beside(self, rank: int) -> PlacementGroupSchedulingStrategy:
        """Where it can, each rank has a bundle of its own, which keeps its standby processes on its GPU."""
        bundle = 1 + rank if self.config.nnodes == 1 else rank // self.config.ranks_per_node
        return PlacementGroupSchedulingStrategy(self._group, bundle)

    def _name(self, role: str, rank: int, generation: int) -> str:
        return f"{role}:{self.config.name}:{self._replica}:rank{rank}:{generation}"


class _Actors:
    def __init__(self, executor: RayExecutor, actors: list[Any], address: Address) -> None:
        self._executor = executor
        self._per_node = size = executor.config.ranks_per_node
        self._launched_at = time.time()
        self.workers = [_Spawned(actor, actor.process.remote(), actor.gpu.remote()) for actor in actors]
        gpus = [worker.gpu for worker in self.workers]
        self._runs = [
            actor.run.remote(address, rank, *gpus[rank - rank % size :][:size]) for rank, actor in enumerate(actors)
        ]

    def dead(self) -> tuple[int, str] | None:
        ended, _ = ray.wait(self._runs, timeout=0)
        if not ended:
            return None
        cause = "it returned"
        try:
            ray.get(ended[0])
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
        return self._runs.index(ended[0]), cause

    def observe(self, stacks: bool) -> list[Activity]:
        size = self._per_node
        pids = [identity[0] if (identity := worker.identity()) else None for worker in self.workers]
        elsewhere = [
            self._executor.task_beside(first, _observe, pids[first : first + size], stacks, self._launched_at)
            for first in range(size, len(pids), size)
        ]
        seen, deadline = _observe(pids[:size], stacks, self._launched_at), time.monotonic() + _ANSWER_WAIT_S
        for answer in elsewhere:
            try:
                seen += ray.get(answer, timeout=max(0.0, deadline - time.monotonic()))
            except ray.exceptions.RayError:
                seen += [Activity()] * size
        return seen

    def stop(self) -> bool:
        # Ray asks a worker to exit, which a hung one does not do; and GPU memory is free only once it has gone.
        # That holds for one that is dying too: its channel closes before its GPU is free.
        started, size = [worker.identity() for worker in self.workers], self._per_node
        while self.workers:
            ray.kill(self.workers.pop().actor)
        nodes = [[each for each in started[first : first + size] if each] for first in range(0, len(started), size)]
        ends = [self._executor.task_beside(node * size, _end, own) for node, own in enumerate(nodes) if node and own]
        exited = _end(nodes[0] if nodes else [])
        deadline, pending = time.monotonic() + EXIT_WAIT_S, ends
        while pending and time.monotonic() < deadline and not self._executor.lost_node():
            _, pending = ray.wait(pending, timeout=0.25)
        with contextlib.suppress(ray.exceptions.RayError):
            return exited and not pending and all(ray.get(ends))
        return False


def _observe(pids: list[int | None], stacks: bool, launched_at: float) -> list[Activity]:
    """Runs on their node. Until Ray has started a worker, the first process that it began since stands for it."""
    unclaimed = []
    if None in pids and (raylet := psutil.Process().parent()):
        for child in raylet.children():
            with contextlib.suppress(psutil.Error):
                is_new = child.create_time() > launched_at - _CLOCK_SLACK_S
                if is_new and child.pid not in pids and "default_worker.py" in " ".join(child.cmdline()):
                    unclaimed.append(child.pid)
    return observe_processes([pid or min(unclaimed, default=None) for pid in pids], stacks)


def _end(workers: list[_Identity]) -> bool:
    """Runs on their node, once Ray has been asked to end them. True if they have all exited."""
    processes = []
    for pid, created in workers:
        with contextlib.suppress(psutil.Error):
            if abs((process := psutil.Process(pid)).create_time() - created) < _CLOCK_SLACK_S:
                processes.append(process)
    _await_exit(processes, _ASK_WAIT_S)  # asking first keeps Ray from reporting an orderly end as a crash
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    _await_exit(processes, EXIT_WAIT_S)
    return not any(map(_alive, processes))


def _await_exit(processes: list[psutil.Process], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(map(_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _alive(process: psutil.Process) -> bool:
    try:
        # A process is listed as a zombie while its other threads are still closing its files, its GPU among them.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False
