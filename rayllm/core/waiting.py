"""The order in which waiting sequences start."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from rayllm.core.columns import Columns, pack, unpack
from rayllm.core.heap import Heap
from rayllm.core.sequence import Sequence

AGEING_S = 10.0  # one level of priority is worth this much waiting, so that no priority starves


def _turn(sequence: Sequence) -> float:
    return sequence.submitted_at + AGEING_S * sequence.request.priority


def _cost(sequence: Sequence) -> int:
    return sequence.size + sequence.expected_len - len(sequence.tokens)


@dataclass(slots=True)
class Share:
    """One tenant's part of the queue."""

    served: float = 0  # tokens over its weight; the tenant with the fewest goes next
    weight: float = 1.0
    tokens: int = 0  # of the prompts that wait
    heap: Heap = field(default_factory=lambda: Heap(_turn))

    def __len__(self) -> int:
        return len(self.heap.members)


class WaitingQueue:
    """Sequences in mid-stream come first, the shortest first. For the rest, tenants take turns by tokens served.

    One that is suspended keeps its place and counts as waiting, but those behind it may start.
    """

    def __init__(self) -> None:
        self.tokens = 0  # of the prompts that have not started, and of what sequences in mid-stream must recompute
        self._started_tokens = 0  # the latter
        self.shares: dict[str, Share] = {}  # there are only as many as there are API keys
        self.tenant_numbers: dict[str, int] = defaultdict(count().__next__)  # as `columns` has them
        self._rows: dict[Sequence, bytes] = {}
        self._started = Heap(lambda sequence: len(sequence.tokens))
        self._by_size = Heap(lambda sequence: sequence.passing_size)
        self._served = 0.0  # where the last tenant stood, so that one cannot save up turns while it is idle

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._rows

    def push(self, sequence: Sequence) -> None:
        self._rows[sequence] = self._pack(sequence)
        if sequence.has_output:
            self._started.push(sequence)
            self._started_tokens += sequence.size
            self.tokens += sequence.size
            return
        share = self.shares.setdefault(sequence.request.tenant, Share())
        if not share:
            share.served = max(share.served, self._served)
        share.weight = sequence.request.weight
        share.heap.push(sequence)
        self._by_size.push(sequence)
        share.tokens += len(sequence.tokens)
        self.tokens += len(sequence.tokens)

    @property
    def mid_stream_size(self) -> int:
        """The tokens that the average sequence in mid-stream must recompute. 0 if none waits."""
        return self._started_tokens // (len(self._started.members) or 1)

    def first(self) -> Sequence | None:
        if started := self._started.first():
            return started
        shares = (share for share in self.shares.values() if share.heap.first())
        share = min(shares, key=lambda share: share.served, default=None)
        return None if share is None else share.heap.first()

    def shortest(self) -> Sequence | None:
        return self._started.first() or self.shortest_new()

    def shortest_new(self) -> Sequence | None:
        return self._by_size.first()

    def suspend(self, sequence: Sequence) -> None:
        for heap in self._heaps(sequence):
            heap.suspend(sequence)

    def resume(self, sequence: Sequence) -> None:
        for heap in self._heaps(sequence):
            heap.resume(sequence)

    def _heaps(self, sequence: Sequence) -> tuple[Heap, ...]:
        new = sequence in self._by_size.members
        return (self._by_size, self.shares[sequence.request.tenant].heap) if new else (self._started,)

    def start(self, sequence: Sequence) -> None:
        if sequence in self._by_size.members:
            share = self.shares[sequence.request.tenant]
            self._served = min(each.served for each in self.shares.values() if each)
            share.served += _cost(sequence) / share.weight
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        self._rows.pop(sequence, None)
        if sequence in self._started.members:
            self._started.discard(sequence)
            self._started_tokens -= sequence.size
            self.tokens -= sequence.size
        elif sequence in self._by_size.members:
            share = self.shares[sequence.request.tenant]
            share.heap.discard(sequence)
            self._by_size.discard(sequence)
            share.tokens -= len(sequence.tokens)
            self.tokens -= len(sequence.tokens)

    def ordered(self) -> list[Sequence]:
        """The order in which `first` would give them all."""
        sequences: list[Sequence] = np.fromiter(self._rows, object)[self._order(unpack(self._rows.values()))].tolist()
        return sequences

    def columns(self, ahead: Iterable[Sequence]) -> Columns:
        """Those `ahead`, and then the queue in that order, with each of its sequences as it was when it was queued."""
        rows = list(map(self._pack, ahead))
        columns = unpack([*rows, *self._rows.values()])
        order = self._order(Columns(*(column[len(rows) :] for column in columns)))
        return columns.take(np.append(np.arange(len(rows)), len(rows) + order))

    def _pack(self, sequence: Sequence) -> bytes:
        return pack(sequence, self.tenant_numbers[sequence.request.tenant])

    def _order(self, queue: Columns) -> np.ndarray:
        started = queue.has_output > 0
        share = np.where(started, -1, queue.tenant).astype(np.int32)
        order = np.lexsort((np.where(started, queue.length, queue.submitted_at + AGEING_S * queue.priority), share))
        if sum(map(bool, self.shares.values())) <= 1:
            return order
        share, costs = share[order], (queue.size + queue.expected_len - queue.length)[order]
        shares = [*(self.shares.get(name, Share()) for name in self.tenant_numbers), Share(served=-np.inf)]
        served, weights = np.array([(each.served, each.weight) for each in shares])[share].T
        before = costs.cumsum() - costs
        return order[np.argsort(served + (before - before[share.searchsorted(share)]) / weights, kind="stable")]
