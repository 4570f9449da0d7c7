"""Which replica a request should go to, by the prefixes that each has cached and by its load. It has no I/O."""

import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, takewhile

from rayllm.protocol.health import SEQUENCE_TOKENS, EngineStatus
from rayllm.protocol.request import Request

CHUNK = 32  # tokens: how finely prefixes are compared
GAIN = 2  # a cached token saves the request's own time, and that of those beside it
ADAPTER_TOKENS = 512  # the load that is worth bearing for a replica that has the adapter already
_FORKS_KEPT = 1 << 14


@dataclass(slots=True)
class _ReplicaState:
    restarts: int = 0
    capacity: int = 0  # in chunks
    chunks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # least recently used first, as in its cache
    load: int = 0  # what it last reported, and what it has admitted since
    pending: int = 0  # what has been routed to it, and not yet admitted
    turn: int = 0  # when it was last chosen
    adapters: set[str] = field(default_factory=set)  # what it last reported, and what has been routed to it since


@dataclass(frozen=True, slots=True)
class RoutingDecision:
    order: tuple[str, ...]  # of replicas, best first
    prefix: list[int]  # a hash of each leading part of the prompt, a chunk longer each time
    tokens: int  # the load that it adds


class Balancer:
    def __init__(self) -> None:
        self._replicas: dict[str, _ReplicaState] = {}
        self._forks: OrderedDict[int, int] = OrderedDict()  # chunk -> how many prompts matched up to it and no further
        self._turns = count(1)

    def update(self, engines: Mapping[str, EngineStatus]) -> None:
        known, self._replicas = self._replicas, {}
        for name, engine in engines.items():
            replica = self._replicas[name] = known.get(name) or _ReplicaState()
            if replica.restarts != engine.restarts:
                replica.chunks.clear()
            replica.restarts, replica.capacity = engine.restarts, engine.prefix_cache_tokens // CHUNK
            replica.adapters = set(engine.adapters)

    @contextmanager
    def route(self, request: Request, usable: Sequence[str]) -> Iterator[RoutingDecision]:
        """Counts the request against the best replica until it has been admitted or refused."""
        prefix = _prefix_hashes(request) if len(self._replicas) > 1 else []
        replicas = {name: self._replicas[name] for name in usable}
        cached = {name: list(takewhile(each.chunks.__contains__, prefix)) for name, each in replicas.items()}

        def cost(name: str) -> tuple[int, int]:
            each = replicas[name]
            lacks_adapter = request.adapter is not None and request.adapter.key not in each.adapters
            return each.load + each.pending + ADAPTER_TOKENS * lacks_adapter - GAIN * CHUNK * self._worth(
                cached[name]
            ), each.turn

        order = tuple(sorted(usable, key=cost))
        best, hit = (replicas[order[0]], cached[order[0]]) if order else (_ReplicaState(), [])
        prompts = {id(choice.prompt): len(choice.prompt) for choice in request.choices}  # `n` choices share one
        tokens = sum(prompts.values()) - CHUNK * len(hit) + SEQUENCE_TOKENS * len(request.choices)
        if hit:
            self._forks[hit[-1]] = self._forks.pop(hit[-1], 0) + 1
            _trim(self._forks, _FORKS_KEPT)
        if request.adapter:
            best.adapters.add(request.adapter.key)
        best.turn = next(self._turns)
        best.pending += tokens
        try:
            yield RoutingDecision(order, prefix, tokens)
        finally:
            best.pending -= tokens

    def admitted(self, name: str, prefix: list[int], tokens: int = 0) -> None:
        if replica := self._replicas.get(name):
            replica.load += tokens
            for chunk in reversed(prefix):  # a prefix outlives its continuations
                replica.chunks[chunk] = None
                replica.chunks.move_to_end(chunk)
            _trim(replica.chunks, replica.capacity)

    def reported(self, name: str, load: int) -> None:
        if replica := self._replicas.get(name):
            replica.load = load

    def _worth(self, cached: list[int]) -> int:
        """In chunks. A part that many prompts branch from is worth little to each: a second copy serves them all."""
        worth, sharers = 0.0, 1
        for chunk in reversed(cached):
            sharers = max(sharers, self._forks.get(chunk, 1))
            worth += 1 / sharers
        return int(worth)


def _prefix_hashes(request: Request) -> list[int]:
    """The hashes of numbers are the same in every process, so ingresses can tell each other what is where."""
    prompt, hashes = request.choices[0].prompt, []
    last = zlib.crc32(request.cache_identity)
    for end in range(CHUNK, len(prompt) + 1, CHUNK):
        if request.images:
            last = hash((last, zlib.crc32(request.images_between(end - CHUNK, end))))
        hashes.append(last := hash((last, prompt[end - CHUNK : end])))
    return hashes


def _trim(table: OrderedDict[int, None] | OrderedDict[int, int], most: int) -> None:
    while len(table) > most:
        table.popitem(last=False)
