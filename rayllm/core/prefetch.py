"""What the workers must have ready before a sequence starts: its adapter, and its images' encodings.

They prepare these beside their steps, while the sequence waits. The driver alone decides what they keep.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from rayllm.core.capacity import Capacity
from rayllm.core.sequence import Sequence
from rayllm.protocol.request import Adapter, Image
from rayllm.protocol.step import Prefetch


@dataclass(slots=True)
class _Entry:
    size: int
    ready: bool = False
    users: set[Sequence] = field(default_factory=set)


class _Cache:
    """Those that no sequence uses are dropped when their room is needed, the least recently used first."""

    def __init__(self, capacity: int, dropped: list[str]) -> None:
        self.entries: OrderedDict[str, _Entry] = OrderedDict()
        self.lacks_room = False
        self._capacity, self._dropped = capacity, dropped

    def admits(self, sequence: Sequence, sizes: dict[str, int]) -> bool:
        """Once one has lacked room, later ones take none, and stay off the oldest entry so that it comes free.

        A sequence that needs more than all the room may have it alone.
        """
        new = [key for key in sizes if key not in self.entries or sequence not in self.entries[key].users]
        if not new or not (self.lacks_room or sizes.keys() - self.entries.keys()):
            return True
        used = {key: entry.size for key, entry in self.entries.items() if entry.users}
        if self.lacks_room:
            return all(key in used and key != next(iter(used)) for key in new)
        self.lacks_room = sum((used | sizes).values()) > self._capacity and not used.keys() <= sizes.keys()
        return not self.lacks_room

    def hold(self, sequence: Sequence, sizes: dict[str, int]) -> list[str]:
        """Returns those that are new."""
        new = [key for key in sizes if key not in self.entries]
        for key, size in sizes.items():
            if sequence not in (users := self.entries.setdefault(key, _Entry(size)).users):
                users.add(sequence)
                self.entries.move_to_end(key)
        excess = sum(entry.size for entry in self.entries.values()) - self._capacity if new else 0
        for key in [key for key, entry in self.entries.items() if not entry.users] if excess > 0 else ():
            if excess > 0:
                excess -= self._drop(key)
        return new

    def release(self, sequence: Sequence, keys: Iterable[str], keep: bool = True) -> bool:
        """True if it held any."""
        held = [key for key in dict.fromkeys(keys) if key in self.entries and sequence in self.entries[key].users]
        for key in held:
            (entry := self.entries[key]).users.remove(sequence)
            if not (entry.users or (keep and entry.ready)):
                self._drop(key)
        return bool(held)

    def _drop(self, key: str) -> int:
        self._dropped.append(key)
        return self.entries.pop(key).size


class Prefetches:
    """It lasts for one epoch. Few adapters fit on the device, each in a slot, and more in host memory."""

    def __init__(self, capacity: Capacity) -> None:
        self.woken: list[Sequence] = []  # that should ask again whether they are ready
        self._dropped: list[str] = []
        self._adapters = _Cache(capacity.host_adapters, self._dropped)
        self._images = _Cache(capacity.encoding_tokens, self._dropped)
        self._new: dict[str, Adapter | Image] = {}
        self._free_slots = list(reversed(range(capacity.adapter_slots)))
        self._slots: dict[str, int] = {}  # by adapter, the longest there first
        self._running: Counter[str] = Counter()  # by adapter
        self._waiting: dict[Sequence, None] = {}
        self._closed: str | None = None  # an adapter that starts no sequence, since an earlier one waits for a slot
        self.adapters: tuple[str, ...] = ()  # that the workers have been told to hold. Any thread may read it

    def ready(self, sequence: Sequence, computed: int, patient: bool) -> bool:
        """Whether it may start after `computed` tokens. If not `patient`, its first step waits for the workers."""
        ready, request = True, sequence.request
        if not (request.adapter or request.images):
            return True
        if self._images.release(
            sequence, {each.key for each in request.images} - _image_sizes(sequence, computed).keys()
        ):
            self._wake()  # the prefix cache has gained them
        for cache, sizes in self._needs(sequence, computed) if patient else ():
            if not cache.admits(sequence, sizes):
                if cache.release(sequence, sizes):  # or two could each wait for what the other holds
                    self._wake()
                ready = False
                break
            self._hold(sequence, cache, sizes)
            ready &= all(cache.entries[key].ready for key in sizes)
        if (adapter := sequence.request.adapter) and ready:
            ready = self._has_slot(adapter.key)
        if not ready:
            self._waiting[sequence] = None
        return ready

    def start(self, sequence: Sequence, computed: int) -> None:
        for cache, sizes in self._needs(sequence, computed):
            self._hold(sequence, cache, sizes)
        if adapter := sequence.request.adapter:
            if adapter.key not in self._slots:
                idle = (key for key in self._slots if not self._running[key])
                self._slots[adapter.key] = self._free_slots.pop() if self._free_slots else self._slots.pop(next(idle))
            self._running[adapter.key] += 1
            sequence.adapter_slot = self._slots[adapter.key]

    def prefilled(self, sequence: Sequence, keep: bool = True) -> None:
        self._images.release(sequence, [image.key for image in sequence.request.images], keep)
        self._wake()

    def release(self, sequence: Sequence, keep: bool = True) -> None:
        """It has stopped running, or waiting. What a failed one used is not kept, so that it is prepared anew."""
        if not (sequence.request.adapter or sequence.request.images):
            return
        self._waiting.pop(sequence, None)
        if adapter := sequence.request.adapter:
            self._adapters.release(sequence, [adapter.key], keep)
            if sequence.adapter_slot >= 0:
                self._running, sequence.adapter_slot = self._running - Counter([adapter.key]), -1
        self.prefilled(sequence, keep)

    def arrived(self, key: str) -> int:
        """Returns its tokens, if it is an image."""
        self._wake()
        for cache in self._adapters, self._images:
            if entry := cache.entries.get(key):
                entry.ready = True
        return self._images.entries[key].size if key in self._images.entries else 0

    def awaiting_encoder(self) -> list[Sequence]:
        """Those whose image the workers are encoding now, and so are to blame for a crash as much as a step's are."""
        return list(next((entry.users for entry in self._images.entries.values() if not entry.ready), ()))

    def has_image(self, key: str) -> bool:
        return key in self._images.entries and self._images.entries[key].ready

    def take_order(self, epoch: int) -> Prefetch | None:
        if not (self._new or self._dropped):
            return None
        new = [each for key, each in self._new.items() if key in self._adapters.entries or key in self._images.entries]
        adapters = tuple(each for each in new if isinstance(each, Adapter))
        images = tuple(replace(each, spans=()) for each in new if isinstance(each, Image))
        order = Prefetch(epoch, tuple(self._dropped), adapters, images)
        self.adapters = tuple(self._adapters.entries)
        self._new.clear()
        self._dropped.clear()
        return order

    def _needs(self, sequence: Sequence, computed: int) -> list[tuple[_Cache, dict[str, int]]]:
        adapter = sequence.request.adapter
        return [(self._adapters, {adapter.key: 1} if adapter else {}), (self._images, _image_sizes(sequence, computed))]

    def _hold(self, sequence: Sequence, cache: _Cache, sizes: dict[str, int]) -> None:
        new, request = cache.hold(sequence, sizes), sequence.request
        self._new |= {each.key: each for each in (request.adapter, *request.images) if each and each.key in new}

    def _has_slot(self, key: str) -> bool:
        if key in self._slots:
            return key != self._closed
        if self._free_slots or not all(self._running[each] for each in self._slots):
            return True
        self._closed = next(iter(self._slots))
        return False

    def _wake(self) -> None:
        self.woken += self._waiting
        self._waiting, self._closed = {}, None
        self._adapters.lacks_room = self._images.lacks_room = False


def _image_sizes(sequence: Sequence, computed: int) -> dict[str, int]:
    return {image.key: image.tokens for image in sequence.request.images if image.end > computed}
