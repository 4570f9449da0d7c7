"""KV blocks on their way between replicas. They leave one prefix cache and enter another, under the same keys.

So a sequence knows nothing of a transfer but that it waited. It then starts with whatever prefix has arrived, and a
transfer that failed costs only the recomputing of the rest.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from rayllm.core.kv.manager import KVCacheManager
from rayllm.core.sequence import Sequence
from rayllm.protocol.request import KVSource, Request
from rayllm.protocol.transfer import KVRead, Offer

MAX_OFFERED_BLOCKS = 1024


@dataclass(slots=True, eq=False)
class Import:
    sequence: Sequence
    source: KVSource
    held_blocks: int
    reserve: int  # free blocks that other sequences leave for it
    arriving: list[tuple[bytes, int]] = field(default_factory=list)  # keys, with the blocks that it holds for them
    ended: bool = False

    @property
    def request(self) -> Request:
        """As the source must see it. To compute it is to compute all but its last token, and to sample nothing."""
        sequence = self.sequence
        tokens = tuple(sequence.tokens)
        choice = replace(sequence.choice, prompt=tokens, output=(), max_tokens=0, crash_record=None)
        sampling = replace(sequence.request.sampling, logprobs=None, prompt_logprobs=None)
        return replace(sequence.request, choices=(choice,), sampling=sampling, grammar=None, kv_source=None)


class Imports:
    """It lasts for one epoch. A sequence gets one try."""

    def __init__(self, kv: KVCacheManager, totals: Counter[str]) -> None:
        self.woken: list[Sequence] = []
        self.begun: list[Import] = []  # for the engine to take
        self.reserved = 0
        self._kv, self._totals = kv, totals
        self._active: dict[Sequence, Import] = {}
        self._siblings: dict[str, list[Sequence]] = {}  # by request: those that wait for another choice's prompt

    @property
    def pending_tokens(self) -> int:
        """That other replicas are computing for this one. Any thread may ask."""
        return sum(len(each.sequence.tokens) for each in list(self._active.values()) if each.source.computes)

    def wants(self, sequence: Sequence) -> bool:
        source = sequence.request.kv_source
        if source is None or sequence.held_before_import >= 0 or sequence.needs_scores or sequence.skips_cache:
            return False
        return self._kv.shares and len(sequence.tokens) - self._kv.cached_tokens(sequence) >= source.min_tokens

    def is_pending(self, sequence: Sequence) -> bool:
        return sequence in self._active

    def begin(self, sequence: Sequence, blocks: int) -> None:
        """It appears in `woken` once it should try to start again."""
        request = sequence.request
        assert request.kv_source is not None
        if not sequence.has_output:
            if request.id in self._siblings:
                self._siblings[request.id].append(sequence)
                return
            self._siblings[request.id] = []
        sequence.held_before_import = held = self._kv.ready_tokens(sequence)
        self._active[sequence] = job = Import(sequence, request.kv_source, held // self._kv.block_size, blocks)
        self.reserved += blocks
        self.begun.append(job)

    def __len__(self) -> int:
        return len(self._active)

    def read(self, job: Import, offer: Offer, epoch: int, number: int) -> KVRead | None:
        """None if there is no room, or no longer any use."""
        pool, sequence = self._kv.blocks, job.sequence
        wanted = {key: block for key, block in zip(offer.keys, offer.blocks, strict=True) if key not in pool}
        if job.ended or sequence.ended or len(wanted) > pool.free:
            return None
        # So that making room for a block does not evict those before it.
        pool.touch(self._kv.lasting_keys(sequence, 0, len(sequence.tokens))[::-1])
        job.arriving = [(key, pool.allocate()) for key in wanted]
        self._reserve(job, -len(job.arriving))
        blocks = tuple(wanted.values()), tuple(block for _, block in job.arriving)
        return KVRead(epoch, number, offer.workers, *blocks, job.source.collective, *pool.swap.take_copies())

    def settle(self, job: Import, arrived: bool) -> None:
        """No worker writes its blocks any more."""
        for key, block in reversed(job.arriving):
            if arrived:
                self._kv.blocks.cache(block, key)
            self._kv.blocks.release(block)
        self._reserve(job, len(job.arriving))
        job.arriving = []

    def end(self, job: Import, failed: bool) -> None:
        sequence, job.ended = job.sequence, True
        self._reserve(job, -job.reserve)
        del self._active[sequence]
        self.woken += (sequence, *(() if sequence.has_output else self._siblings.pop(sequence.request.id)))
        self._totals["kv_transfer_failures"] += failed and not sequence.ended

    def started(self, sequence: Sequence) -> None:
        """What another replica computed for it is no hit of the prefix cache."""
        if sequence.held_before_import >= 0 and not sequence.counted_import:
            self._totals["kv_transferred_tokens"] += max(0, sequence.cached_tokens - sequence.held_before_import)
            sequence.cached_tokens = min(sequence.cached_tokens, sequence.held_before_import)
            sequence.counted_import = True

    def _reserve(self, job: Import, more: int) -> None:
        job.reserve += more
        self.reserved += more


class Export:
    """What one receiver has yet to be offered. It holds the blocks of its last offer, and no others."""

    def __init__(self, kv: KVCacheManager, wanted: Sequence, held_blocks: int, computing: Sequence | None) -> None:
        self.kv = kv
        self._wanted, self._computing = wanted, computing
        self._held_blocks = self._position = held_blocks
        self._offered: set[bytes] = set()
        self._rest: list[bytes] | None = None  # once the source computes no more
        self._held: list[int] = []

    @property
    def has_news(self) -> bool:
        """Any thread may ask."""
        return not self._computing or self._computing.ended or self._computing.cached_blocks > self._position

    def offer(self, first_pending_step: int) -> Offer:
        """Blocks go as the prompt is computed, except those that matter only at its end: a window's, or a state's."""
        self.release()
        if self._computing and not self._computing.ended:
            first = self._position
            self._position = max(first, min(self._computing.cached_blocks, first + MAX_OFFERED_BLOCKS))
            keys = self.kv.lasting_keys(self._wanted, first, self._position)
        else:
            if self._rest is None:
                self._rest = [
                    key for key in self.kv.resume_keys(self._wanted, self._held_blocks) if key not in self._offered
                ]
            if not self._rest:
                return Offer(last=True)
            keys, self._rest = self._rest[:MAX_OFFERED_BLOCKS], self._rest[MAX_OFFERED_BLOCKS:]
        keys = self.kv.blocks.on_device(keys, first_pending_step)
        self._offered.update(keys)
        self._held = self.kv.blocks.acquire(keys)
        return Offer(tuple(keys), tuple(self._held))

    def release(self) -> None:
        while self._held:
            self.kv.blocks.release(self._held.pop())
