"""How the ranks of one replica find each other, and agree on things while they start."""

import json
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

_CONNECT_TIMEOUT = timedelta(seconds=30)
_POLL_S = 0.01
_REPORT_S = 1.0

Exchange = Callable[[str, Any], list[Any]]  # every rank's value on a topic


@dataclass(frozen=True, slots=True)
class Peers:
    """One rank's view of the others. The default is a single rank."""

    rank: int = 0
    size: int = 1
    host: str = "127.0.0.1"  # this rank's own address
    store: Store | None = None

    @classmethod
    def lead(cls, size: int, host: str) -> tuple["Peers", int]:
        """Become rank 0, and return the port for the others to `follow`."""
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        store = TCPStore(host, port, is_master=True, timeout=_CONNECT_TIMEOUT, master_listen_fd=listener.detach())
        return cls(0, size, host, store), port

    @classmethod
    def follow(cls, rank: int, size: int, host: str, leader: tuple[str, int]) -> "Peers":
        return cls(rank, size, host, TCPStore(*leader, timeout=_CONNECT_TIMEOUT))

    def among(self, name: str, ranks: Sequence[int]) -> "Peers":
        """Some of the ranks, this one included, as a world of their own."""
        store = self.store and PrefixStore(f"{name}/", self.store)
        return replace(self, rank=ranks.index(self.rank), size=len(ranks), store=store)

    def exchange(self, topic: str, value: Any, waiting: Callable[[int], None]) -> list[Any]:
        """Every rank's JSON value on `topic`, by rank.

        There is no timeout, because another rank may still be downloading for an hour. Instead `waiting` is called
        every second with the number of ranks that have answered, and may raise.
        """
        if self.store is None:
            return [value]
        keys = [f"rayllm/{topic}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        reported = time.monotonic()
        while not self.store.check(keys):
            time.sleep(_POLL_S)
            if time.monotonic() - reported > _REPORT_S:
                reported = time.monotonic()
                waiting(sum(self.store.check([key]) for key in keys))
        return [json.loads(self.store.get(key)) for key in keys]
