"""Collectives. Ranks wait for work on their channels and never inside a collective, so idling cannot time out."""

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed

from rayllm.kernels.interface import Norm
from rayllm.parallel.peers import Exchange, Peers

if TYPE_CHECKING:
    from rayllm.parallel.symmetric import SymmetricAllReduce

COLLECTIVE_TIMEOUT_S = 600.0  # a backstop only: it is the driver that notices a hung step

# Newer releases of torch have the first name, and warn of the second.
_all_gather_single = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


class Group:
    """A group of one rank, and the base of the others. Every rank must make the same calls in the same order."""

    rank = 0
    size = 1
    capturable = True  # whether a CUDA graph, or a CPU's replay, may hold its collectives
    notices: tuple[str, ...] = ()  # for the operator
    custom_all_reduce: str | None = None  # describes the one that `tune` has set up

    def tune(self, like: Tensor, norm: Norm, exchange: Exchange) -> None:
        """Set up a custom all-reduce for such rows and such norms, if there is one that works."""

    def reducing(self, norm: Norm) -> Norm:
        """The same norm, for an `x` that is this rank's term of a sum. It may overwrite `x`."""
        return norm if self.size == 1 else lambda x, residual: norm(self.all_reduce(x), residual)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks, with the same bits on each. May overwrite `x`."""
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, all of one shape."""
        return [x]

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""

    def close(self) -> None:
        """Leave the group without waiting for the other ranks, which may be dead."""


class GlooGroup(Group):
    capturable = False

    def __init__(self, peers: Peers) -> None:
        self.rank, self.size = peers.rank, peers.size
        self._backend = gloo_backend(peers, COLLECTIVE_TIMEOUT_S)

    def all_reduce(self, x: Tensor) -> Tensor:
        # A ring adds ranks in an order that depends on an element's index in the buffer, and so on the batch.
        # Only the sum of two is the same in any order.
        if self.size == 2:
            self._backend.allreduce([x]).wait()
            return x
        total, *others = self.all_gather(x)
        for other in others:
            total += other
        return total

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._backend.allgather([parts], [x]).wait()
        return parts

    def broadcast(self, x: Tensor) -> None:
        self._backend.broadcast([x]).wait()

    def close(self) -> None:
        self._backend = None  # closes its sockets, which wakes any rank that is waiting for this one


class SharedGpuGroup(GlooGroup):
    """For ranks on one GPU, which NCCL refuses. Everything goes through the host."""

    notices = ("Ranks share a GPU, so their collectives go through the host and there are no CUDA graphs. It is slow.",)

    def all_reduce(self, x: Tensor) -> Tensor:
        return super().all_reduce(x.cpu()).to(x.device)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        return [part.to(x.device) for part in super().all_gather(x.cpu())]

    def broadcast(self, x: Tensor) -> None:
        super().broadcast(on_host := x.cpu())
        x.copy_(on_host)


class NcclGroup(Group):
    """Owns the process's default group, so a process holds one rank."""

    def __init__(self, peers: Peers, device: torch.device) -> None:
        self.rank, self.size = peers.rank, peers.size
        self._custom: SymmetricAllReduce | None = None
        prefer_loopback(peers)
        timeout = timedelta(seconds=COLLECTIVE_TIMEOUT_S)
        distributed.init_process_group(
            "nccl", store=peers.store, rank=peers.rank, world_size=peers.size, timeout=timeout, device_id=device
        )

    def tune(self, like: Tensor, norm: Norm, exchange: Exchange) -> None:
        """Only for the Triton kernels, which is why nothing imports Triton sooner."""
        from rayllm.parallel.symmetric import SymmetricAllReduce

        custom = SymmetricAllReduce(like, norm, self.rank, self.size)
        if problem := custom.set_up(exchange):
            self.notices = (f"All-reduces use NCCL alone, and not symmetric memory: {problem}.",)
        else:
            self._custom, self.custom_all_reduce = custom, custom.describe()

    def reducing(self, norm: Norm) -> Norm:
        def reduce_and_norm(x: Tensor, residual: Tensor) -> Tensor:
            if self._custom and self._custom.supports(x):
                return self._custom.add_and_norm(x, residual, norm)
            return norm(self.all_reduce(x), residual)

        return reduce_and_norm

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._custom and self._custom.supports(x):
            return self._custom.kernel(x)
        distributed.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = x.new_empty((self.size * len(x), *x.shape[1:]))  # into a list, torch would copy each part once more
        _all_gather_single(parts, x)
        return list(parts.chunk(self.size))

    def broadcast(self, x: Tensor) -> None:
        distributed.broadcast(x, src=0)

    def close(self) -> None:
        # destroy_process_group would wait for collectives that a dead rank will never join.
        distributed.distributed_c10d._abort_process_group()


def gloo_backend(peers: Peers, timeout_s: float) -> Any:
    gloo: Any = distributed.ProcessGroupGloo  # torch's type stubs leave out its collectives
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=peers.host)]  # the default is whatever the hostname resolves to
    options._timeout = timedelta(seconds=timeout_s)
    return gloo(peers.store, peers.rank, peers.size, options)


def prefer_loopback(peers: Peers) -> None:
    if peers.host in ("127.0.0.1", "::1"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def join_group(peers: Peers, device: torch.device, exchange: Exchange) -> Group:
    if peers.size == 1:
        return Group()
    if device.type != "cuda":
        return GlooGroup(peers)
    gpus = exchange("gpu", str(torch.cuda.get_device_properties(device).uuid))
    return NcclGroup(peers, device) if len(set(gpus)) == peers.size else SharedGpuGroup(peers)
