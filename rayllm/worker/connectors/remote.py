"""The connectors to a worker of another replica: its authenticated socket, or a process group of the two."""

import socket
from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.kernels.transfer import DeviceEvent
from rayllm.parallel.link import Link


@dataclass(frozen=True, slots=True)
class SocketConnector:
    connection: socket.socket

    def save(self, staged: Tensor) -> None:
        self.connection.sendall(staged.cpu().numpy().data.cast("B"))

    def load(self, staged: Tensor) -> None:
        host = torch.empty(staged.shape, dtype=staged.dtype, pin_memory=True) if staged.is_cuda else staged
        rest = host.numpy().data.cast("B")
        while rest:
            if not (count := self.connection.recv_into(rest)):
                raise ConnectionError("the other worker closed the connection")
            rest = rest[count:]
        if host is not staged:
            staged.copy_(host)

    def close(self) -> None:
        """The socket is its channel's."""


@dataclass(frozen=True, slots=True)
class CollectiveConnector:
    """With NCCL, blocks go from GPU to GPU."""

    link: Link

    def save(self, staged: Tensor) -> None:
        self.link.send(staged)

    def load(self, staged: Tensor) -> None:
        self.link.receive(staged)

    def close(self) -> None:
        self.link.close()


def finish(device: torch.device) -> None:
    """Wait for this thread's stream."""
    (now := DeviceEvent(device)).seconds_since(now)
