"""A process group of two, for sending tensors one way: NCCL between GPUs, and otherwise gloo through the host."""

import os
from collections import deque
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from rayllm.parallel.group import COLLECTIVE_TIMEOUT_S, gloo_backend
from rayllm.parallel.peers import Peers


class Link:
    """Rank 0 of its `peers` sends. It has a communicator of its own, so it never queues behind a collective."""

    def __init__(
        self, peers: Peers, nccl: bool, timeout_s: float = COLLECTIVE_TIMEOUT_S, survives: bool = False
    ) -> None:
        """If it `survives`, the loss of the other end is an exception, for which the host waits on each tensor."""
        self._other, self._nccl = 1 - peers.rank, nccl
        self._deadline = (timedelta(seconds=timeout_s),) if survives else ()
        self._sending: deque[tuple[Any, Tensor]] = deque()
        if nccl and survives:  # torch reads these as it makes a group. By default, its watchdog would end the process
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
            os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(round(timeout_s))
        self._backend: Any = nccl_backend(peers, timeout_s, not survives) if nccl else gloo_backend(peers, timeout_s)

    def send(self, x: Tensor, ahead: int = 0) -> None:
        """Sends a copy. It waits only while more than `ahead` tensors have yet to be received."""
        copy = x.clone() if self._nccl else x.to("cpu", copy=True)
        self._sending.append((self._backend.send([copy], self._other, 0), copy))
        while len(self._sending) > ahead:
            self._sending.popleft()[0].wait(*self._deadline)

    def receive(self, x: Tensor) -> None:
        """Overwrites `x`, which must be contiguous. With NCCL it is the device that waits, and not the host."""
        target = torch.empty(x.shape, dtype=x.dtype) if x.is_cuda and not self._nccl else x
        self._backend.recv([target], self._other, 0).wait(*self._deadline)
        if target is not x:
            x.copy_(target)

    def close(self) -> None:
        """Without waiting for the other end, which may be dead."""
        backend, self._backend = self._backend, None
        self._sending.clear()
        if self._nccl and backend:
            backend.abort()


def nccl_backend(peers: Peers, timeout_s: float, blocking: bool) -> Any:
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timedelta(seconds=timeout_s)
    options.config.blocking = int(blocking)
    return nccl(peers.store, peers.rank, peers.size, options)
