"""A rank's place in a pipeline. Each rank of a stage gives its hidden states to the same rank of the next."""

import torch
from torch import Tensor

from rayllm.parallel.group import prefer_loopback
from rayllm.parallel.link import Link
from rayllm.parallel.peers import Exchange, Peers


class Pipe:
    """The default is the only stage."""

    def __init__(self, stages: int = 1, before: Link | None = None, after: Link | None = None) -> None:
        self._stages, self._before, self._after = stages, before, after
        self.first, self.last = before is None, after is None
        self.copies_held = 0 if self.last else stages  # of earlier steps' hidden states, while another is sent

    def receive(self, hidden: Tensor) -> None:
        assert self._before is not None
        self._before.receive(hidden)

    def send(self, hidden: Tensor) -> None:
        """No more steps are in flight than there are stages, so in serving this waits for nothing."""
        assert self._after is not None
        self._after.send(hidden, ahead=self._stages)

    def close(self) -> None:
        for link in filter(None, (self._before, self._after)):
            link.close()


def join_pipe(peers: Peers, stages: int, device: torch.device, exchange: Exchange) -> Pipe:
    """`peers` are all the ranks, stage by stage."""
    if stages == 1:
        return Pipe()
    nccl = device.type == "cuda"
    if nccl:  # which refuses two ranks on one GPU
        prefer_loopback(peers)
        nccl = len(set(exchange("stage's gpu", str(torch.cuda.get_device_properties(device).uuid)))) == peers.size
    width = peers.size // stages

    def link(sender: int) -> Link | None:
        receiver = sender + width
        return (
            Link(peers.among(f"pipe {sender}", [sender, receiver]), nccl) if 0 <= sender < peers.size - width else None
        )

    return Pipe(stages, link(peers.rank - width), link(peers.rank))
