"""The cache of a model whose layers keep recurrent state beside their keys and values.

A running sequence holds one working state, which each step updates in place. A step that is not committed may have
left anything there, so the working state is never cached, and never read after a crash. Instead, a step may also write
a checkpoint: a copy of the state at the end of a full block. Once that step is committed, the checkpoint is cached
under that block's hash, and is evicted and swapped like any blocks. A prefix hit, a preempted sequence and one that has
been through a crash all go on from a checkpoint.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rayllm.core.kv.manager import KVCacheManager
from rayllm.core.kv.pool import BlockIndex
from rayllm.core.scheduled_batch import ScheduledBatch
from rayllm.core.sequence import Sequence
from rayllm.protocol.cache import KVPool
from rayllm.protocol.step import StateBlocks, StateRole


class _Checkpoint(NamedTuple):
    position: int
    blocks: list[int]
    lasting: bool  # otherwise the sequence's next checkpoint replaces it


@dataclass(slots=True)
class _State:
    working: list[int]
    source: list[int]  # the checkpoint that its first step reads, which it holds until that step is scheduled
    promised: list[int]  # rising positions where it is yet to write a checkpoint that others may wait for
    latest: int  # the position of its last checkpoint
    lasting: list[int]  # the positions of those that stay cached, beginning with the one that it started from
    replaceable: int = 0  # the position of the cached one that its next replaces
    in_flight: deque[_Checkpoint] = field(default_factory=deque)
    announced: bool = False


class StateCacheManager(KVCacheManager):
    """Checkpoints go at the end of a prompt, where a prompt leaves a cached prefix, and at regular intervals.

    Of the regular ones, a sequence keeps its latest, and one for each stretch whose keys and values are as large as a
    state. A checkpoint for which no blocks are free is skipped.
    """

    def __init__(self, pool: KVPool, prefix_caching: bool, index: BlockIndex, held: Iterable[int] = ()) -> None:
        super().__init__(pool, prefix_caching, index, held)
        self._caching = True  # without prefix caching, a sequence still finds its own checkpoints
        self._suffixes = [b"state%d" % block for block in range(pool.state_blocks)]
        self._interval = pool.checkpoint_interval
        self._lasting_interval = max(self._interval, pool.state_blocks // len(pool.windows) * pool.block_size)
        self._states: dict[Sequence, _State] = {}
        self._promised: dict[bytes, Sequence] = {}  # by the checkpoint's first key

    def cached_tokens(self, sequence: Sequence) -> int:
        for hit in reversed(self._hits(sequence, self._in_progress.__contains__)):
            if self._is_cached(sequence, end := hit * self.block_size) or self._name(sequence, end) in self._promised:
                return end
        return 0

    def admit(self, sequence: Sequence, row: int, wanted: int) -> bool:
        shared = max(self._hits(sequence, self._in_progress.__contains__), default=0) * self.block_size
        if not super().admit(sequence, row, wanted):
            return False
        # A conversation's next turn leaves the last one within an interval of its last checkpoint. That is no branch.
        if shared > sequence.num_computed_tokens + self._interval:
            self._promise(sequence, shared)
        return True

    def readmit(self, sequence: Sequence, row: int, tables: list[list[int]], computed: int, source: list[int]) -> None:
        super().readmit(sequence, row, tables, computed, source)
        self._start(sequence, computed, source)

    def resume_point(self, sequence: Sequence, committed: int, index: BlockIndex) -> tuple[int, list[int]]:
        visible, full = self.first_visible(committed), min(committed // self.block_size, len(sequence.block_hashes))
        for position in range(full * self.block_size, 0, -self.block_size):
            if self._name(sequence, position) in index.device and self.first_visible(position) == visible:
                keys = self._keys(sequence, position)
                if all(key in index.device for key in keys):
                    return position, [index.device[key] for key in keys]
        return 0, []

    def longest_chunk(self, sequence: Sequence) -> int:
        """A step writes one checkpoint of a sequence at most."""
        promised, most = self._states[sequence].promised, super().longest_chunk(sequence)
        return min(most, promised[1] - 1 - sequence.num_computed_tokens) if len(promised) > 1 else most

    def add_states(self, batch: ScheduledBatch) -> None:
        read = []
        for sequence, start in zip(batch.sequences, batch.starts, strict=True):
            state, end = self._states[sequence], sequence.num_computed_tokens
            if not state.announced:
                batch.state_blocks.append(StateBlocks(sequence.row, StateRole.WORKING, 0, tuple(state.working)))
                batch.state_blocks.append(StateBlocks(sequence.row, StateRole.SOURCE, start, tuple(state.source)))
                read += state.source
                state.source, state.announced = [], True
            if state.promised and state.promised[0] <= end + self._interval:  # no regular one takes its blocks
                if state.promised[0] <= end:
                    self._checkpoint(batch, sequence, state.promised.pop(0), lasting=True)
            elif state.in_flight and state.in_flight[-1].position > start - sequence.num_drafts:
                continue  # if drafts are rejected, it has yet to reach that checkpoint
            elif end >= state.latest + self._interval and (position := end - end % self.block_size) > start:
                self._checkpoint(batch, sequence, position, position >= state.lasting[-1] + self._lasting_interval)
        for block in read:  # workers run steps in order, so any later step may overwrite them
            self.blocks.release(block)

    def usable_blocks(self, sequence: Sequence) -> int:
        return super().usable_blocks(sequence) + len(self._suffixes)

    def publish(self, sequence: Sequence, computed: int) -> None:
        super().publish(sequence, computed)
        state = self._states[sequence]
        while state.in_flight and state.in_flight[0].position <= computed:
            position, blocks, lasting = state.in_flight.popleft()
            keys = self._keys(sequence, position)
            self.blocks.discard(keys)  # what eviction has left of an older copy would be evicted first
            for block, key in zip(blocks, keys, strict=True):
                self.blocks.cache(block, key)
                self.blocks.release(block)
            if state.replaceable:
                self.blocks.discard(self._keys(sequence, state.replaceable))
            state.replaceable = 0 if lasting else position
            self._end_promise(sequence, position)

    def release(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence)
        for position in (*state.promised, *(each.position for each in state.in_flight)):
            self._end_promise(sequence, position)
        for blocks in (state.source, *(each.blocks for each in state.in_flight), state.working):
            for block in blocks:
                self.blocks.release(block)
        for position in (*reversed(state.lasting), state.replaceable):  # its keys and values are no use without them
            if 0 < position <= sequence.cached_blocks * self.block_size:
                self.blocks.touch(self._keys(sequence, position))
        super().release(sequence)

    def resume_keys(self, sequence: Sequence, held_blocks: int) -> list[bytes]:
        hit = self._longest_hit(sequence)
        return (
            super().resume_keys(sequence, held_blocks) + self._keys(sequence, hit * self.block_size)
            if hit > held_blocks
            else []
        )

    def _partial_keys(self, sequence: Sequence, computed: int) -> list[bytes]:
        """Keys and values are no use beyond the last checkpoint."""
        return []

    def _awaited(self, sequence: Sequence) -> bytes | None:
        end = self.cached_tokens(sequence)
        if not end or end == self._longest_hit(sequence) * self.block_size:
            return None
        return name if (name := self._name(sequence, end)) in self._promised else None

    def _longest_hit(self, sequence: Sequence) -> int:
        return next((hit for hit in self._hits(sequence)[::-1] if self._is_cached(sequence, hit * self.block_size)), 0)

    def _acquire(self, sequence: Sequence, hit: int, keys: list[bytes]) -> list[int]:
        computed = hit * self.block_size
        found = self.blocks.acquire(keys + self._keys(sequence, computed) if hit else keys)
        self._start(sequence, computed, found[len(keys) :])
        return found[: len(keys)]

    def _start(self, sequence: Sequence, computed: int, source: list[int]) -> None:
        self._states[sequence] = _State(self._allocate_state(), source, [], computed, [computed])
        # The same prompt again computes its last token, for its logits.
        if (end := (len(sequence.choice.prompt) - 1) // self.block_size * self.block_size) > computed:
            self._promise(sequence, end)

    def _promise(self, sequence: Sequence, position: int) -> None:
        state = self._states[sequence]
        state.promised = sorted({*state.promised, position})
        self._hash(sequence, position // self.block_size)
        self._promised.setdefault(self._name(sequence, position), sequence)

    def _end_promise(self, sequence: Sequence, position: int) -> None:
        hashed = position <= len(sequence.block_hashes) * self.block_size
        if hashed and self._promised.get(name := self._name(sequence, position)) is sequence:
            del self._promised[name]
            self.woken += self._awaiting.pop(name, ())

    def _checkpoint(self, batch: ScheduledBatch, sequence: Sequence, position: int, lasting: bool) -> None:
        if self.free < len(self._suffixes):
            self._end_promise(sequence, position)
            return
        state, blocks = self._states[sequence], self._allocate_state()
        state.in_flight.append(_Checkpoint(position, blocks, lasting := lasting and self.shares))
        state.latest = position
        state.lasting += [position] * lasting
        batch.state_blocks.append(StateBlocks(sequence.row, StateRole.CHECKPOINT, position, tuple(blocks)))

    def _allocate_state(self) -> list[int]:
        return [self.blocks.allocate() for _ in self._suffixes]

    def _is_cached(self, sequence: Sequence, position: int) -> bool:
        return self._name(sequence, position) in self.blocks and all(
            key in self.blocks for key in self._keys(sequence, position)
        )

    def _name(self, sequence: Sequence, position: int) -> bytes:
        """The first of a checkpoint's keys."""
        return sequence.block_hashes[position // self.block_size - 1] + self._suffixes[0]

    def _keys(self, sequence: Sequence, position: int) -> list[bytes]:
        block_hash = sequence.block_hashes[position // self.block_size - 1]
        return [block_hash + suffix for suffix in self._suffixes]
