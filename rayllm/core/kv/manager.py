"""Each sequence's block tables, and the prefixes that it need not compute."""

from collections.abc import Callable, Iterable
from hashlib import blake2b
from itertools import takewhile

from rayllm.core.kv.pool import BlockIndex, BlockPool
from rayllm.core.scheduled_batch import ScheduledBatch
from rayllm.core.sequence import Sequence
from rayllm.protocol.cache import KVPool
from rayllm.protocol.step import NewBlocks


class KVCacheManager:
    """A full block's key is its group and a hash of the request's cache identity and of all tokens up to its end.

    The hash is cryptographic, so that no prompt can be made to read another's keys and values.
    """

    def __init__(self, pool: KVPool, prefix_caching: bool, index: BlockIndex, held: Iterable[int] = ()) -> None:
        self.blocks = BlockPool(pool.num_blocks, pool.num_host_blocks, index, held)
        self.woken: list[Sequence] = []  # whose `await_prefix` is over
        self.block_size = pool.block_size
        self._fetched_blocks = 0  # of keys and values, from host memory, for the step that is being scheduled
        self._windows = pool.windows
        self.shares = prefix_caching
        # Without prefix caching, a preempted sequence still finds its own blocks again in host memory.
        self._caching = prefix_caching or pool.num_host_blocks > 0
        self._in_progress: dict[bytes, Sequence] = {}  # the hashes of blocks that a running sequence has yet to compute
        self._awaiting: dict[bytes, dict[Sequence, None]] = {}  # by the last of those blocks that each waits for
        self._last_refused: tuple[Sequence, int] | None = None  # since the last admission, with its shared blocks

    @property
    def free(self) -> int:
        return self.blocks.free

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens it would not have to compute, were it to start once running prefills are done."""
        return self.block_size * max(self._hits(sequence, self._in_progress.__contains__), default=0)

    def ready_tokens(self, sequence: Sequence) -> int:
        """Likewise, were it to start now."""
        return self.block_size * self._longest_hit(sequence)

    def awaits_prefix(self, sequence: Sequence) -> bool:
        """True while another sequence computes its next block. Waiting for that beats computing it twice."""
        return self._awaited(sequence) is not None

    def await_prefix(self, sequence: Sequence) -> bool:
        """As `awaits_prefix`. If so, it appears in `woken` once those blocks are computed or given up."""
        if awaited := self._awaited(sequence):
            self._awaiting.setdefault(awaited, {})[sequence] = None
        return awaited is not None

    def still_lacks(self, sequence: Sequence, wanted: int) -> bool:
        """True if `admit` would refuse it again. Asking that at every step would walk its whole prefix."""
        last = self._last_refused
        return last is not None and last[0] is sequence and wanted - last[1] > self.free

    def blocks_needed(self, sequence: Sequence, wanted: int, hit: int | None = None) -> int | None:
        """`wanted`, less those that it can share. None if so many are not free."""
        hit = self._longest_hit(sequence) if hit is None else hit
        # A shared block saves it a free one only if it stays in the window to the end.
        shared = self.blocks.count_held(_keys(sequence.block_hashes, self.first_visible(sequence.expected_len), hit))
        self._last_refused = (sequence, shared) if wanted - shared > self.free else None
        return None if self._last_refused else wanted - shared

    def admit(self, sequence: Sequence, row: int, wanted: int) -> bool:
        """If `wanted` blocks are free or can be shared, give it its cached ones and those for its next token.

        A group without a window gets blocks for all its tokens at once.
        """
        if self.blocks_needed(sequence, wanted, hit := self._longest_hit(sequence)) is None:
            return False
        computed, hashes = hit * self.block_size, sequence.block_hashes
        firsts = self.first_visible(computed)
        keys = _keys(hashes, firsts, hit)
        sequence.shared_blocks = hit if self.blocks.count_held(keys[-1:]) else 0
        self._fetched_blocks += self.blocks.count_swapped(keys)
        tail = self.blocks.take(self._tail_keys(sequence, hit)) if sequence.request.kv_source else []
        found = iter(self._acquire(sequence, hit, keys))
        sequence.first_blocks, sequence.cached_blocks = firsts, hit
        sequence.num_computed_tokens = sequence.cached_tokens = len(sequence.tokens) - 1 if tail else computed
        for group, (first, window) in enumerate(zip(firsts, self._windows, strict=True)):
            table = [-1] * first + [next(found) for _ in range(first, hit)] + tail[group : group + 1]
            length = hit + 1 if window else -(-len(sequence.tokens) // self.block_size)
            table += [self.blocks.allocate() for _ in range(len(table), length)]
            sequence.block_tables.append(table)
            sequence.new_blocks.append(NewBlocks(row, tuple(table[first:]), group, first))
        sequence.num_slots = self.block_size * min(map(len, sequence.block_tables))
        for each in hashes[hit:]:
            self._in_progress.setdefault(each, sequence)
        return True

    def readmit(self, sequence: Sequence, row: int, tables: list[list[int]], computed: int, source: list[int]) -> None:
        """Give it back its tables after a crash, at its `resume_point`. The pool began with all these blocks held."""
        sequence.block_tables, sequence.first_blocks = [list(table) for table in tables], self.first_visible(computed)
        sequence.num_computed_tokens, sequence.num_slots = computed, self.block_size * len(tables[0])
        for group, (first, table) in enumerate(zip(sequence.first_blocks, tables, strict=True)):
            if table[first:]:
                sequence.new_blocks.append(NewBlocks(row, tuple(table[first:]), group, first))
        sequence.cached_blocks = computed // self.block_size
        for each in self._reusable(sequence)[sequence.cached_blocks :]:
            self._in_progress.setdefault(each, sequence)

    def resume_point(self, sequence: Sequence, committed: int, index: BlockIndex) -> tuple[int, list[int]]:
        """Where it can go on after a crash that leaves `index`, and the blocks that hold its recurrent state there."""
        return committed, []

    def longest_chunk(self, sequence: Sequence) -> int:
        return sequence.num_uncomputed_tokens

    def add_states(self, batch: ScheduledBatch) -> None:
        """Once the step is complete, say where it reads and writes recurrent state."""

    def take_fetched_tokens(self) -> int:
        blocks, self._fetched_blocks = self._fetched_blocks, 0
        return blocks * self.block_size // len(self._windows)

    def allocate(self, sequence: Sequence, end: int) -> None:
        """Give it slots for the positions up to `end`, or for as many as the free blocks allow."""
        length = sequence.num_slots // self.block_size
        short = [(group, table) for group, table in enumerate(sequence.block_tables) if len(table) == length]
        if count := min(-(-end // self.block_size) - length, self.free // len(short)):
            for group, table in short:
                table += [self.blocks.allocate() for _ in range(count)]
                sequence.new_blocks.append(NewBlocks(sequence.row, tuple(table[length:]), group, length))
            sequence.num_slots += count * self.block_size

    def slide(self, sequence: Sequence, position: int, in_flight: bool) -> bool:
        """Release the blocks that the token at `position` cannot see. True if there were any.

        If the step that gets there is `in_flight`, it must be complete: workers run steps in order, so a later one may
        overwrite what it reads. Such blocks are the last to be reused, since a crash would need them again.
        """
        moved = False
        for group, first in enumerate(self.first_visible(position)):
            for index in range(sequence.first_blocks[group], first):
                self.blocks.release(sequence.block_tables[group][index], _tag(sequence, index) if in_flight else None)
                sequence.first_blocks[group], moved = first, True
        return moved

    def usable_blocks(self, sequence: Sequence) -> int:
        """The blocks that it holds, less the shared ones that will leave its window: releasing those frees nothing."""
        firsts, count = sequence.first_blocks, sum(map(len, sequence.block_tables))
        if sequence.shared_blocks and any(self._windows):
            lasting = self.first_visible(sequence.expected_len)
            firsts = [max(first, min(end, sequence.shared_blocks)) for first, end in zip(firsts, lasting, strict=True)]
        return count - sum(firsts)

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Cache the full blocks among its first `computed` tokens, which a worker has reported as finite."""
        full = computed // self.block_size
        if self._caching:
            self._hash(sequence, full)
            for index in range(sequence.cached_blocks, full):
                block_hash = sequence.block_hashes[index]
                if self._in_progress.pop(block_hash, None):
                    self.woken += self._awaiting.pop(block_hash, ())
                for group, table in enumerate(sequence.block_tables):
                    if index >= sequence.first_blocks[group]:
                        self.blocks.cache(table[index], _key(block_hash, group))
                    else:
                        self.blocks.confirm(table[index], _tag(sequence, index), _key(block_hash, group))
        sequence.cached_blocks = full

    def publish_tail(self, sequence: Sequence, computed: int) -> None:
        """For another replica, cache its last, partial block too. That has a key for exactly these tokens."""
        index = computed // self.block_size
        for key, table in zip(self._partial_keys(sequence, computed), sequence.block_tables, strict=False):
            self.blocks.cache(table[index], key)

    def lasting_keys(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        """Of those blocks, in the groups that have no window."""
        groups = [group for group, window in enumerate(self._windows) if window is None]
        return [_key(block_hash, group) for block_hash in self._reusable(sequence)[first:end] for group in groups]

    def resume_keys(self, sequence: Sequence, held_blocks: int) -> list[bytes]:
        """All that is cached here, and that it would start from on a replica which has its first `held_blocks`."""
        if (hit := self._longest_hit(sequence)) < held_blocks:
            return []
        firsts = [max(first, held_blocks) for first in self.first_visible(hit * self.block_size)]
        return _keys(sequence.block_hashes, firsts, hit) + self._tail_keys(sequence, hit)

    def _tail_keys(self, sequence: Sequence, hit: int) -> list[bytes]:
        """For all its tokens but the last, if `hit` blocks are all the full ones."""
        computed = len(sequence.tokens) - 1
        usable = hit == computed // self.block_size and not (sequence.needs_scores or sequence.skips_cache)
        return self._partial_keys(sequence, computed) if usable else []

    def _partial_keys(self, sequence: Sequence, computed: int) -> list[bytes]:
        full, rest = divmod(computed, self.block_size)
        if not (rest and self.shares):
            return []
        self._hash(sequence, full)
        tail_hash = self._digest_of(sequence, full, computed) + b"tail"
        return [_key(tail_hash, group) for group in range(len(self._windows))]

    def release(self, sequence: Sequence) -> None:
        """Take its blocks back. No step in flight may use them."""
        for block_hash in sequence.block_hashes[sequence.cached_blocks :]:
            if self._in_progress.get(block_hash) is sequence:
                del self._in_progress[block_hash]
                self.woken += self._awaiting.pop(block_hash, ())
        held = list(zip(sequence.first_blocks, sequence.block_tables, strict=True))
        for index in reversed(range(max(map(len, sequence.block_tables)))):  # a prefix outlives its continuations
            for first, table in held:
                if first <= index < len(table):
                    self.blocks.release(table[index])

    def first_visible(self, position: int) -> list[int]:
        """In each group, the first block that the token at `position` reads."""
        return [0 if window is None else max(0, position + 1 - window) // self.block_size for window in self._windows]

    def _awaited(self, sequence: Sequence) -> bytes | None:
        """The last of its next blocks that other sequences are computing."""
        coming = self._reusable(sequence)[self._longest_hit(sequence) :]
        return next(reversed(list(takewhile(self._in_progress.__contains__, coming))), None)

    def _acquire(self, sequence: Sequence, hit: int, keys: list[bytes]) -> list[int]:
        """Hold all that it needs to skip `hit` blocks, and return the blocks that have these keys."""
        return self.blocks.acquire(keys)

    def _longest_hit(self, sequence: Sequence) -> int:
        return max(self._hits(sequence), default=0)

    def _hits(self, sequence: Sequence, coming: Callable[[bytes], bool] = lambda block_hash: False) -> list[int]:
        """Each number of leading blocks that it can skip: each group must have all that the next token would read."""
        hits: list[int] = []
        needed = 0  # a hit must reach `needed` to leave the last missing block outside every window
        for index, block_hash in enumerate(self._reusable(sequence)):
            for group, window in enumerate(self._windows):
                if _key(block_hash, group) not in self.blocks and not coming(block_hash):
                    if window is None:
                        return hits
                    needed = max(needed, index + 1 + -(-(window - 1) // self.block_size))
            if index + 1 >= needed:
                hits.append(index + 1)
        return hits

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        """The last token is always computed, for its logits. So is all of a prompt that is to be scored."""
        if not self._caching:
            return []
        self._hash(sequence, len(sequence.tokens) // self.block_size)
        if sequence.needs_scores or sequence.skips_cache:
            return []
        return sequence.block_hashes[: (len(sequence.tokens) - 1) // self.block_size]

    def _hash(self, sequence: Sequence, blocks: int) -> None:
        for index in range(len(sequence.block_hashes), blocks):
            sequence.block_hashes.append(self._digest_of(sequence, index, (index + 1) * self.block_size))

    def _digest_of(self, sequence: Sequence, index: int, end: int) -> bytes:
        """Of the tokens up to `end`, which is in that block."""
        parent, start = sequence.block_hashes[index - 1] if index else self._root(sequence), index * self.block_size
        images = sequence.request.images_between(start, end) if sequence.request.images else b""
        return _digest(parent + sequence.tokens[start:end].tobytes() + images)

    def _root(self, sequence: Sequence) -> bytes:
        return _digest(sequence.request.cache_identity if self.shares else b"%d" % sequence.arrival)


def _key(block_hash: bytes, group: int) -> bytes:
    return block_hash + b"%c" % group if group else block_hash


def _keys(hashes: list[bytes], firsts: list[int], end: int) -> list[bytes]:
    return [_key(each, group) for group, first in enumerate(firsts) for each in hashes[first:end]]


def _tag(sequence: Sequence, index: int) -> tuple[int, int]:
    return sequence.arrival, index


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
