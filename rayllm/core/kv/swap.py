"""The prefix cache's second tier, in host memory."""

from collections import OrderedDict

Copies = tuple[tuple[int, int], ...]  # (device block, host block)


class SwapSpace:
    """A cached block is copied here when the device evicts it, and back when a sequence wants it.

    A preempted sequence leaves its full blocks in the cache, so this one path serves it too, and copies only as
    much of it as is really displaced. A block stays after it has been fetched, so its next eviction is free.
    """

    def __init__(self, num_blocks: int, stored: dict[bytes, int]) -> None:
        used = set(stored.values())
        self._empty = [block for block in reversed(range(num_blocks)) if block not in used]
        self._stored = OrderedDict(stored)  # least recently used first
        self._written_in = [-1] * num_blocks  # a step
        self._pinned: set[bytes] = set()  # in use by the step that is being scheduled
        self._out: list[tuple[int, int]] = []
        self._in: list[tuple[int, int]] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._stored

    def store(self, key: bytes, block: int, step: int) -> None:
        if key not in self._stored:
            if not self._empty:
                oldest = next(iter(self._stored), None)
                if oldest is None or oldest in self._pinned:
                    return
                self._empty.append(self._stored.pop(oldest))
            self._written_in[self._empty[-1]] = step
            self._stored[key] = self._empty.pop()
            self._out.append((block, self._stored[key]))
        self.pin([key])

    def pin(self, keys: list[bytes]) -> None:
        for key in keys:
            self._stored.move_to_end(key)
        self._pinned.update(keys)

    def fetch(self, key: bytes, block: int) -> None:
        self._in.append((block, self._stored[key]))

    def clear(self) -> None:
        self._empty += self._stored.values()
        self._stored.clear()

    def stored_before(self, step: int) -> dict[bytes, int]:
        return {key: block for key, block in self._stored.items() if self._written_in[block] < step}

    def take_copies(self) -> tuple[Copies, Copies]:
        """Those out and those in, for the step that is now complete."""
        copies = tuple(self._out), tuple(self._in)
        self._out, self._in, self._pinned = [], [], set()
        return copies
