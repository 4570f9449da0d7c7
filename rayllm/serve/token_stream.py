"""The token link: a socket from a model replica to an ingress, with one message a step for all their streams.

A Serve handle would spend more CPU on each token than a GPU does, so handles only route and count requests.
"""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from time import monotonic
from typing import Any, Generic, TypeVar, cast

from rayllm.protocol.codec import MessageDecoder, encode
from rayllm.protocol.handshake import CONNECT_TIMEOUT_S, Handshake
from rayllm.protocol.request import Output

In = TypeVar("In")
Out = TypeVar("Out")

PING_S = 0.25
_ONLY_TOKENS = Output("", 0)[3:]


@dataclass(frozen=True, slots=True)
class Greeting:
    replica: str


@dataclass(frozen=True, slots=True)
class Outputs:
    """Nearly all outputs have only tokens. Those go as columns, which take a third of the time to write and read."""

    request_ids: list[str]
    choices: list[int]
    tokens: list[list[int]]
    others: list[tuple[int, Output]]  # each with its place among all

    @staticmethod
    def of(outputs: list[Output]) -> "Outputs":
        others = [(place, output) for place, output in enumerate(outputs) if output[3:] != _ONLY_TOKENS]
        plain = [output for output in outputs if output[3:] == _ONLY_TOKENS] if others else outputs
        request_ids, choices, tokens = ([*map(itemgetter(index), plain)] for index in range(3))
        return Outputs(request_ids, choices, tokens, others)

    def runs(self) -> Iterator[tuple[Iterator[tuple[str, int, list[int]]], Output | None]]:
        """All of them in order: each run of those with only tokens, and the output after it."""
        plain, taken = zip(self.request_ids, self.choices, self.tokens, strict=True), 0
        for place, output in self.others:
            yield islice(plain, place - taken), output
            taken = place + 1
        yield plain, None


@dataclass(frozen=True, slots=True)
class Ping:
    load: int  # in tokens


@dataclass(frozen=True, slots=True)
class Cached:
    """An ingress has given the replica a prompt, whose prefixes have these hashes. The replica tells the others."""

    prefix: list[int]


@dataclass(frozen=True, slots=True)
class Cancel:
    request_id: str
    choice: int | None = None


ToIngress = Greeting | Outputs | Ping | Cached
ToReplica = Cancel | Cached


class TokenLink(asyncio.Protocol, Generic[In, Out]):
    """Either end. The listening end is given the `secret` that its peer must send first."""

    def __init__(
        self,
        incoming: Any,
        received: Callable[["TokenLink[In, Out]", In], None],
        lost: Callable[["TokenLink[In, Out]"], None],
        secret: bytes = b"",
    ) -> None:
        self.peer = ""
        self.heard_at = monotonic()
        self._decoder: MessageDecoder[In] = MessageDecoder(incoming)
        self._received = received
        self._lost = lost
        self._handshake = Handshake(secret, monotonic())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        asyncio.get_running_loop().call_later(CONNECT_TIMEOUT_S, self._abort_if_silent)

    def _abort_if_silent(self) -> None:
        if self._handshake.pending:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        try:
            data = self._handshake.feed(data)
        except PermissionError:
            self.transport.abort()
            return
        self.heard_at = monotonic()
        for message in self._decoder.feed(data):
            self._received(self, message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost(self)

    def send(self, message: Out) -> None:
        if not self.transport.is_closing():
            self.transport.write(encode(message))
