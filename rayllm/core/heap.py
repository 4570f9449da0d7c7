"""A heap of sequences from which any can be removed."""

import heapq
from collections.abc import Callable
from itertools import count

from rayllm.core.sequence import Sequence

_SUSPENDED = -1  # the number of no entry


class Heap:
    """Removal leaves an entry behind, until such entries are the majority."""

    def __init__(self, key: Callable[[Sequence], float]) -> None:
        self._key = key
        self._entries: list[tuple[float, int, int, Sequence]] = []
        self._numbers = count()
        self.members: dict[Sequence, int] = {}  # each with the number of its live entry

    def push(self, sequence: Sequence) -> None:
        number = self.members[sequence] = next(self._numbers)
        heapq.heappush(self._entries, (self._key(sequence), sequence.arrival, number, sequence))

    def suspend(self, sequence: Sequence) -> None:
        """It stays a member, but `first` passes over it until `resume`."""
        if sequence in self.members:
            self.members[sequence] = _SUSPENDED

    def resume(self, sequence: Sequence) -> None:
        if self.members.get(sequence) == _SUSPENDED:
            self.push(sequence)

    def first(self) -> Sequence | None:
        entries = self._entries
        while entries and self.members.get(entries[0][3]) != entries[0][2]:
            heapq.heappop(entries)
        return entries[0][3] if entries else None

    def discard(self, sequence: Sequence) -> None:
        if self.members.pop(sequence, None) is not None and len(self._entries) > 2 * len(self.members):
            self._entries = [entry for entry in self._entries if self.members.get(entry[3]) == entry[2]]
            heapq.heapify(self._entries)
