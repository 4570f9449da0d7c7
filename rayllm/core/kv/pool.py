"""The state of each KV block: held by sequences, or evictable, or empty."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from rayllm.core.kv.swap import Copies, SwapSpace


@dataclass(frozen=True, slots=True)
class BlockIndex:
    """The cached blocks of both tiers by their keys, least recently used first."""

    device: dict[bytes, int] = field(default_factory=dict)
    host: dict[bytes, int] = field(default_factory=dict)


class BlockPool:
    """A full block is cached under a key, by which other sequences find it until it is evicted."""

    def __init__(self, num_blocks: int, num_host_blocks: int, index: BlockIndex, held: Iterable[int] = ()) -> None:
        """`held` has each block once for every sequence that holds it from the start."""
        self.swap = SwapSpace(num_host_blocks, index.host)
        self.step = 0  # that is being scheduled
        self._ref_counts = counts = [0] * num_blocks
        for block in held:
            counts[block] += 1
        self._allocated_in = [-1] * num_blocks  # a step
        self._block_of = dict(index.device)
        self._key_of = {block: key for key, block in index.device.items()}
        # A stack, so that few pages are ever touched.
        self._empty = [each for each in reversed(range(num_blocks)) if not counts[each] and each not in self._key_of]
        self._evictable = OrderedDict.fromkeys(each for each in self._key_of if not counts[each])  # oldest use first
        self._unconfirmed: dict[int, object] = {}  # evictable blocks whose step is still in flight, each with a tag

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of or key in self.swap

    def count_held(self, keys: list[bytes]) -> int:
        """Sharing a block that a sequence holds takes no free one."""
        return sum(key in self._block_of and self._block_of[key] not in self._evictable for key in keys)

    def count_swapped(self, keys: list[bytes]) -> int:
        return sum(key not in self._block_of for key in keys)

    def on_device(self, keys: list[bytes], before_step: int) -> list[bytes]:
        """A block that this step or a later one fetches from host memory has its key, but not yet its values."""
        return [key for key in keys if key in self._block_of and self._allocated_in[self._block_of[key]] < before_step]

    def take(self, keys: list[bytes]) -> list[int]:
        """Hold these blocks to write in them, so that they are cached no longer. None, unless all can be had."""
        if len(self._unheld(keys)) < len(keys):
            return []
        for block in (blocks := self.acquire(keys)):
            del self._block_of[self._key_of.pop(block)]
        return blocks

    def acquire(self, keys: list[bytes]) -> list[int]:
        """Hold these cached blocks, and fetch those that are in host memory."""
        # All are secured first, because allocating a block may evict another from either tier.
        swapped = [key for key in keys if key not in self._block_of]
        for block in (self._block_of[key] for key in keys if key in self._block_of):
            self._ref_counts[block] += 1
            self._evictable.pop(block, None)
        self.swap.pin(swapped)
        for key in swapped:
            self.cache(block := self.allocate(), key)
            self.swap.fetch(key, block)
        return [self._block_of[key] for key in keys]

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            self._unconfirmed.pop(block, None)
            if key := self._key_of.pop(block, None):
                del self._block_of[key]
                self.swap.store(key, block, self.step)
        self._allocated_in[block] = self.step
        self._ref_counts[block] = 1
        return block

    def cache(self, block: int, key: bytes) -> None:
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def release(self, block: int, tag: object = None) -> None:
        """With a `tag`, it is kept as long as a cached block would be, in case `confirm` comes."""
        self._ref_counts[block] -= 1
        if tag is not None:
            self._unconfirmed[block] = tag
        if not self._ref_counts[block]:
            if tag is not None or block in self._key_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def touch(self, keys: list[bytes]) -> None:
        """Count these as just used, if they are still on the device."""
        for block in self._unheld(keys):
            self._evictable.move_to_end(block)

    def discard(self, keys: list[bytes]) -> None:
        """Empty these device blocks, unless a sequence holds them."""
        for block in self._unheld(keys):
            del self._block_of[self._key_of.pop(block)], self._evictable[block]
            self._empty.append(block)

    def confirm(self, block: int, tag: object, key: bytes) -> None:
        """Cache a block that was released with this tag, unless it has been allocated since."""
        if self._unconfirmed.get(block) == tag:
            del self._unconfirmed[block]
            self.cache(block, key)

    def forget_keys(self) -> None:
        """No block that is cached now can be found again. Sequences keep those that they hold."""
        for table in self._block_of, self._key_of, self._unconfirmed:
            table.clear()
        self.swap.clear()

    def end_step(self) -> tuple[Copies, Copies]:
        """The copies out and in, for the step that is now complete."""
        self.step += 1
        return self.swap.take_copies()

    def allocated_since(self, step: int) -> set[int]:
        return {block for block, allocated_in in enumerate(self._allocated_in) if allocated_in >= step}

    def index(self, without: set[int], before_step: int) -> BlockIndex:
        """Leaves out those device blocks, and the host blocks that this step or a later one writes."""
        keys = {block: key for key, block in self._block_of.items() if block not in without}
        device = {keys[block]: block for block in (*self._evictable, *reversed(keys)) if block in keys}
        return BlockIndex(device, self.swap.stored_before(before_step))

    def _unheld(self, keys: list[bytes]) -> list[int]:
        return [block for key in keys if (block := self._block_of.get(key, -1)) in self._evictable]
