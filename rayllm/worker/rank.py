"""A worker's device and its place in the process group, both checked before any model is fetched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from rayllm.config import ModelConfig
from rayllm.kernels import autotune, select
from rayllm.kernels.interface import Norm
from rayllm.parallel.group import Group, join_group
from rayllm.parallel.peers import Peers
from rayllm.parallel.pipeline import Pipe, join_pipe
from rayllm.protocol.startup import Feature, Stage
from rayllm.worker import preflight, toolchain
from rayllm.worker.stages import Stages


class Rank:
    def __init__(self, config: ModelConfig, peers: Peers, device_index: int, stages: Stages) -> None:
        self._config = config
        self._peers = peers
        self._stages = stages
        stages.enter(Stage.DEVICE)
        if torch.version.cuda and select.wants_gpu(config):
            toolchain.check_driver(torch.version.cuda, toolchain.driver_cuda())
        self.device = select.select_device(config, device_index)
        self.group, self.pipe = Group(), Pipe()
        self.stage, width = peers.rank // config.tensor_parallel_size, config.tensor_parallel_size
        self._stage_peers = peers.among(f"stage {self.stage}", range(self.stage * width, (self.stage + 1) * width))
        stages.features = tuple(features_in_use(config, self.device))
        stages.device_is_cpu = self.device.type == "cpu"
        autotune.around_trial.set(self._trial)

    @property
    def captures(self) -> bool:
        return self.group.capturable and not self._config.enforce_eager

    def run_preflight(self, dtype: torch.dtype) -> None:
        """Join the group on the way. A stage that needs only this rank comes before any that could wait for another."""
        config, device, stages = self._config, self.device, self._stages
        if needs_compiler(config, device):
            stages.enter(Stage.COMPILER)
            toolchain.check_compiler()
        stages.enter(Stage.KERNEL)
        kernels = select.select_kernels(config, device, dtype)
        preflight.check_kernel(kernels)
        if self._peers.size > 1:
            self.exchange("kernel checked", None)
            stages.enter(Stage.JOIN)
            self.group = join_group(self._stage_peers, device, self._exchange_in_stage)
            self.pipe = join_pipe(self._peers, config.pipeline_parallel_size, device, self.exchange)
            stages.enter(Stage.COLLECTIVE)
            preflight.check_collective(kernels, self.group)
            preflight.check_pipe(kernels, self.pipe, self.stage)
        if self.captures and Feature.GRAPHS in stages.features:
            stages.enter(Stage.GRAPH)
            preflight.check_graph(kernels, self.group)

    def tune(self, like: torch.Tensor, norm: Norm) -> None:
        if _wants_custom_all_reduce(self._config, self.device):
            self.exchange("ready to tune", None)
            self._stages.enter(Stage.SYMMETRIC_MEMORY)
            self.group.tune(like, norm, self._exchange_in_stage)

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value. It is also a barrier, so that no rank waits out another's work inside a collective."""
        return self._exchange(self._peers, topic, value)

    def _exchange_in_stage(self, topic: str, value: Any) -> list[Any]:
        return self._exchange(self._stage_peers, topic, value)

    def _exchange(self, peers: Peers, topic: str, value: Any) -> list[Any]:
        if peers.size == 1:
            return [value]
        with self._stages.waiting() as still_waiting:
            return peers.exchange(topic, value, lambda ranks: still_waiting())

    def close(self) -> None:
        autotune.around_trial.set(nullcontext)
        group, self.group = self.group, Group()
        group.close()
        self.pipe.close()

    @contextmanager
    def _trial(self) -> Iterator[None]:
        with self._stages.within(Stage.AUTOTUNE):
            yield
            # A candidate that raises is dropped. If it has faulted the device too, that must not show in a later stage.
            preflight.check_device(self.device)


def needs_compiler(config: ModelConfig, device: torch.device) -> bool:
    return device.type == "cuda" and select.uses_triton(config, device)


def features_in_use(config: ModelConfig, device: torch.device) -> Iterator[Feature]:
    """Those that this start would use, so that turning one off could make a difference."""
    on_gpu, alone = device.type == "cuda", config.tensor_parallel_size == 1
    if on_gpu and not alone and os.environ.get("NCCL_NVLS_ENABLE") != "0":
        yield Feature.NVLS
    if on_gpu and _wants_custom_all_reduce(config, device):
        yield Feature.SYMMETRIC_MEMORY
    if (on_gpu or alone) and not config.enforce_eager and config.kernels != "reference":
        yield Feature.GRAPHS
    if select.tries_vendor_kernels(config, device):
        yield Feature.VENDOR_KERNELS


def _wants_custom_all_reduce(config: ModelConfig, device: torch.device) -> bool:
    on_one_node = 1 < config.tensor_parallel_size <= config.ranks_per_node
    return on_one_node and not config.disable_custom_all_reduce and select.uses_triton(config, device)
