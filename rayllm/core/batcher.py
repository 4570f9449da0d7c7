"""Filling one step: which sequences decode, which prefill and how far, and which make room."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterator

from rayllm.core.capacity import Capacity
from rayllm.core.chunks import fit_chunk, shortest_chunk
from rayllm.core.cost import CostModel
from rayllm.core.kv.manager import KVCacheManager
from rayllm.core.kv.pool import BlockIndex
from rayllm.core.kv.retained import RetainedKV, RetainedSequence
from rayllm.core.kv.state import StateCacheManager
from rayllm.core.kv.transfers import Imports
from rayllm.core.lengths import OutputLengths
from rayllm.core.microbatch import decodes, microbatch
from rayllm.core.policy import MIN_CHUNK, OVERTAKING_SHARE, may_overtake, may_overtake_streams, prefill_budget_s
from rayllm.core.prefetch import Prefetches
from rayllm.core.scheduled_batch import ScheduledBatch
from rayllm.core.sequence import Sequence
from rayllm.core.speculation.speculator import Speculator
from rayllm.core.waiting import WaitingQueue
from rayllm.protocol.request import Event

_MAX_PASSED_OVER = 64  # waiting sequences in one step, so that its cost does not grow with the queue

_Start = Callable[[], Sequence | None]  # starts the next sequence, if one can start


class Batcher:
    """Owns the rows, the blocks and the queue. It lasts for one epoch."""

    def __init__(
        self,
        capacity: Capacity,
        cost: CostModel,
        lengths: OutputLengths,
        tell: Callable[[Sequence, Event], None],
        candidates: Container[str],
        speculator: Speculator,
        retained: RetainedKV | None = None,
        totals: Counter[str] | None = None,
    ) -> None:
        """`candidates` are the requests that run only in trials. The `retained` sequences run from the start."""
        retained = retained or RetainedKV(BlockIndex(), {})
        tables = (table for each in retained.sequences.values() for table in (*each.block_tables, each.checkpoint))
        held = (block for table in tables for block in table if block >= 0)
        self.capacity = capacity
        manager = StateCacheManager if capacity.pool.state_blocks else KVCacheManager
        self.kv = manager(capacity.pool, capacity.prefix_caching, retained.index, held)
        self.imports = Imports(self.kv, Counter() if totals is None else totals)
        self.speculator = speculator
        self.prefetches = Prefetches(capacity)
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.rows = list(reversed(range(capacity.max_num_seqs)))
        self.reserved = 0  # blocks that running sequences are expected to want yet
        self.must_drain = False  # it has to preempt, which waits until no step in flight uses the victim's blocks
        self.admitting: Sequence | None = None  # to be blamed if admission itself raises
        self._cost = cost
        self._lengths = lengths
        self._tell = tell
        self._candidates = candidates
        self._has_windows = any(capacity.pool.windows)
        self._passed_over = 0  # in this step
        for sequence, kept in retained.sequences.items():
            self._readmit(sequence, kept)

    def enqueue(self, sequence: Sequence, retained_tokens: int = 0) -> None:
        sequence.size = len(sequence.tokens) - (retained_tokens or self.kv.cached_tokens(sequence))
        sequence.passing_size = len(sequence.tokens) if self.kv.awaits_prefix(sequence) else sequence.size
        sequence.expected_len = self._lengths.expected_len(sequence)
        self.waiting.push(sequence)

    def release(self, sequence: Sequence) -> None:
        self.kv.release(sequence)
        self.prefetches.release(sequence)
        self.rows.append(sequence.row)
        self.reserved -= sequence.reserve
        sequence.reset()

    def fill(self, batch: ScheduledBatch, now: float, drained: bool, admit: bool = True) -> None:
        """An ordinary step. `drained`: no other step is in flight. `admit`: waiting sequences may start."""
        running = list(self.running)
        if self._candidates:
            running = [sequence for sequence in running if sequence.request.id not in self._candidates]
        shared = len(running) < len(self.running) and bool(self._candidates)
        if self.capacity.stages > 1:
            batches = 1 if self._candidates else self.capacity.stages  # between trials, a step is alone in flight
            shared, running = shared or any(map(decodes, running)), microbatch(running, batches)
        prefilling = self._decode(batch, running, drained)
        if batch.budget and not self.must_drain and (prefilling or (admit and self.waiting)):
            self._passed_over = 0
            while self.imports.woken:
                if (sequence := self.imports.woken.pop()) in self.waiting:  # with far less left to compute
                    self.waiting.discard(sequence)
                    self.enqueue(sequence)
            for woken in self.kv.woken, self.prefetches.woken:
                while woken:
                    self.waiting.resume(woken.pop())
            seconds = self._prefill_budget_s(batch, now, shared)
            start = (lambda: self._start_next(batch, self.waiting.first)) if admit else (lambda: None)
            self._prefill(batch, prefilling, seconds, start, admit)

    def fill_trial(self, batch: ScheduledBatch, members: list[Sequence], now: float) -> None:
        """A step of these crash candidates alone. No other step may be in flight."""
        chosen = set(members)
        running = [sequence for sequence in self.running if sequence in chosen]
        shared = len(running) < len(self.running)
        prefilling = self._decode(batch, running, drained=True)
        waiting = sorted((each for each in members if each.row < 0), key=lambda each: not each.has_output)

        def starts() -> Iterator[Sequence]:
            for sequence in waiting:
                if self._start(batch, sequence):
                    yield sequence
                elif batch.lacked:
                    return

        started, seconds = starts(), self._prefill_budget_s(batch, now, shared)
        self._prefill(batch, prefilling, seconds, lambda: next(started, None), admit=False)

    def complete(self, batch: ScheduledBatch) -> None:
        """Nothing more joins the step. A prefill gives back its windows' blocks at once, so it holds only one chunk."""
        self.kv.add_states(batch)
        if self.capacity.stages > 1:
            batch.first_tokens = tuple(each.tokens[at] for each, at in zip(batch.sequences, batch.starts, strict=True))
        self.speculator.propose(batch, self._look_ahead)
        for sequence in batch.sequences[: batch.decoding] if batch.proposals else ():
            batch.new_blocks += sequence.new_blocks
            sequence.new_blocks = []
        for sequence in batch.sequences[batch.decoding :] if self._has_windows else ():
            if self.kv.slide(sequence, sequence.num_computed_tokens, in_flight=True):
                self._reserve(sequence)

    def committed(self, batch: ScheduledBatch) -> None:
        """A stream keeps what its step reads until now, so that a crash never costs it its window."""
        for index in range(batch.decoding, len(batch.sequences)):
            images = batch.sequences[index].request.images
            if images and batch.starts[index] + batch.counts[index] >= images[-1].end:
                self.prefetches.prefilled(batch.sequences[index])
        if self._has_windows:
            for sequence, start, count in zip(
                batch.sequences[: batch.decoding], batch.starts, batch.counts, strict=False
            ):
                if not sequence.ended and self.kv.slide(sequence, start + count, in_flight=False):
                    self._reserve(sequence)

    def _decode(self, batch: ScheduledBatch, running: list[Sequence], drained: bool) -> list[Sequence]:
        """Add those that need one token, and return those that need more."""
        prefilling = []
        for sequence in running:  # oldest first, so that one which is preempted is not yet in the batch
            computed = sequence.num_computed_tokens
            remaining = len(sequence.tokens) + sequence.num_placeholders - computed
            if sequence.row < 0 or not remaining or (sequence.num_placeholders and computed + 1 >= sequence.max_len):
                continue  # just preempted, or all that it needs is in flight
            if not batch.budget or self.must_drain:
                break
            if computed < sequence.num_slots or self._make_room(sequence, drained):
                if remaining > 1:
                    prefilling.append(sequence)
                else:
                    batch.add(sequence, 1, completes=True)
        batch.decoding = len(batch.sequences)
        self.speculator.verify(batch, shared=bool(prefilling or self.waiting))
        return prefilling

    def _start_next(self, batch: ScheduledBatch, pick: Callable[[], Sequence | None]) -> Sequence | None:
        """Start the one that `pick` gives. One that waits for something other than room is passed over."""
        while self._passed_over < _MAX_PASSED_OVER and (sequence := pick()):
            if sequence.request.id not in self._candidates:
                lacked, batch.lacked = batch.lacked, None
                started = self._start(batch, sequence)
                lacks_room, batch.lacked = batch.lacked is not None, batch.lacked or lacked
                if started or lacks_room:
                    return sequence if started else None
            self.waiting.suspend(sequence)
            self._passed_over += 1
        return None

    def _start(self, batch: ScheduledBatch, sequence: Sequence) -> bool:
        """Give it a row and blocks, if it can be expected to finish without preempting anyone."""
        self.admitting = sequence
        # One state's blocks stay free, for the checkpoint that it starts from and for those that steps write.
        own = self._expected_blocks(sequence, sequence.size)
        wanted = self.reserved + self.imports.reserved + own + self.capacity.pool.state_blocks
        if self.imports.is_pending(sequence):
            pass
        elif len(self.rows) <= len(self.imports):
            batch.lacked = "rows"
        elif self.kv.still_lacks(sequence, wanted):
            batch.lacked = "blocks"
        elif not batch.trial and self.imports.wants(sequence):
            if (needed := self.kv.blocks_needed(sequence, wanted)) is None:
                batch.lacked = "blocks"
            else:
                self.imports.begin(sequence, own - (wanted - needed))
        elif not self.kv.await_prefix(sequence) and self._is_prefetched(sequence, patient=not batch.trial):
            if self.kv.admit(sequence, self.rows[-1], wanted):
                self.waiting.start(sequence)
                self.imports.started(sequence)
                self._run(sequence)
            else:
                batch.lacked = "blocks"
        self.admitting = None
        return sequence.row >= 0

    def _is_prefetched(self, sequence: Sequence, patient: bool) -> bool:
        return self.prefetches.ready(
            sequence, self.kv.ready_tokens(sequence) if sequence.request.images else 0, patient
        )

    def _readmit(self, sequence: Sequence, kept: RetainedSequence) -> None:
        self.kv.readmit(sequence, self.rows[-1], kept.block_tables, kept.num_computed_tokens, kept.checkpoint)
        sequence.cached_tokens, sequence.shared_blocks = kept.cached_tokens, kept.shared_blocks
        sequence.prompt_logprobs = list(kept.prompt_logprobs)
        sequence.size = len(sequence.tokens) - kept.cached_tokens
        self._run(sequence)

    def _run(self, sequence: Sequence) -> None:
        sequence.row = self.rows.pop()
        self.running[sequence] = None
        self.prefetches.start(sequence, sequence.num_computed_tokens)
        self._reserve(sequence)
        self._tell(sequence, Event.STARTED)

    def _make_room(self, sequence: Sequence, drained: bool) -> bool:
        """Find a slot for its next token, by preempting if need be. False if it must wait, or was itself preempted."""
        while sequence.row >= 0 and not self._allocate(sequence, 1):
            if not drained:
                self.must_drain = True
                return False
            victim, _ = self.running.popitem()  # the newest, so the oldest always finishes
            victim.lost_tokens, victim.lost_in_crash = victim.num_computed_tokens, False
            self.release(victim)
            self.enqueue(victim)
            self._tell(victim, Event.PREEMPTED)
        return sequence.row >= 0

    def _allocate(self, sequence: Sequence, count: int) -> int:
        """How many of its next `count` tokens have slots."""
        if (end := sequence.num_computed_tokens + count) > sequence.num_slots:
            self.kv.allocate(sequence, end)
            self._reserve(sequence)
        return min(end, sequence.num_slots) - sequence.num_computed_tokens

    def _look_ahead(self, sequence: Sequence, count: int) -> int:
        """As `_allocate`, but for drafts, which take no block that another sequence is expected to need."""
        pool, held = self.capacity.pool, sequence.num_slots - sequence.num_computed_tokens
        spare = self.kv.free - self.reserved + sequence.reserve - pool.state_blocks
        return self._allocate(sequence, min(count, held + max(spare, 0) // len(pool.windows) * pool.block_size))

    def _expected_blocks(self, sequence: Sequence, uncomputed: int) -> int:
        sequence.expected_len = self._lengths.expected_len(sequence)
        pool, chunk = self.capacity.pool, min(max(uncomputed, 1), self.capacity.max_num_batched_tokens)
        return min(pool.blocks_for(sequence.expected_len, chunk), pool.usable_blocks)  # chunks shrink to fit the pool

    def _reserve(self, sequence: Sequence) -> None:
        expected = self._expected_blocks(sequence, sequence.num_uncomputed_tokens)
        reserve = max(0, expected - self.kv.usable_blocks(sequence))
        self.reserved += reserve - sequence.reserve
        sequence.reserve = reserve

    def _prefill(
        self, batch: ScheduledBatch, prefilling: list[Sequence], seconds: float, start: _Start, admit: bool
    ) -> None:
        """Oldest first. But short ones may overtake one that cannot finish in this step, or a line of streams."""
        least, rates, first = MIN_CHUNK, self._cost.rates, True
        while batch.budget and (head := prefilling.pop(0) if prefilling else start()):
            left = head.num_uncomputed_tokens
            streams = self.waiting.mid_stream_size if head.has_output and first else 0
            long = rates.chunk(head.num_computed_tokens, seconds, min(left, batch.budget)) < left
            if (long or streams) and shortest_chunk(self.capacity.together, head) == 1:
                share_s = seconds * OVERTAKING_SHARE
                seconds -= self._overtake(batch, head, prefilling, share_s, admit, left if long else 0, streams)
            seconds -= self._add_within(batch, head, seconds, batch.budget, least)
            if head.num_uncomputed_tokens > 1 or seconds <= rates.token:
                return
            least, first = 1, False

    def _overtake(
        self,
        batch: ScheduledBatch,
        head: Sequence,
        prefilling: list[Sequence],
        seconds: float,
        admit: bool,
        ahead: int,
        mid_stream_size: int,
    ) -> float:
        def allowed(sequence: Sequence, size: int) -> bool:
            ours, theirs = sequence.request, head.request
            outranked = ours.tenant == theirs.tenant and ours.priority > theirs.priority
            passes_streams = not sequence.has_output and may_overtake_streams(size, mid_stream_size)
            return (passes_streams or may_overtake(size, ahead)) and not outranked

        def pick() -> Sequence | None:
            shortest = self.waiting.shortest_new() if mid_stream_size else None, self.waiting.shortest()
            return next((each for each in shortest if each and allowed(each, each.passing_size)), None)

        keep, spent_s = batch.budget - int(batch.budget * OVERTAKING_SHARE), 0.0
        while batch.budget > keep and spent_s < seconds:
            started = (each for each in prefilling if allowed(each, each.num_uncomputed_tokens))
            if short := min(started, key=lambda each: each.num_uncomputed_tokens, default=None):
                prefilling.remove(short)
            elif not (admit and (short := self._start_next(batch, pick))):
                break
            spent_s += self._add_within(batch, short, seconds - spent_s, batch.budget - keep, least=1)
            if short.num_uncomputed_tokens > 1:
                break
        return spent_s

    def _prefill_budget_s(self, batch: ScheduledBatch, now: float, shared: bool) -> float:
        """The policy's budget, or less while a decoding sequence is short of time. `shared`: others await a turn."""
        decode_s = self._cost.rates.decode_s(sum(batch.counts), sum(batch.starts))
        budget_s = prefill_budget_s(self.capacity, decode_s, len(batch.sequences) + shared)
        for sequence in batch.sequences:
            if sequence.deadline < math.inf:
                pace_s = (sequence.deadline - now) / (max(sequence.expected_len - sequence.num_computed_tokens, 0) + 3)
                if 0 < pace_s - decode_s < budget_s:  # one that is too late already must not slow the others down
                    budget_s = max(pace_s - decode_s, decode_s / 2)
        return budget_s

    def _add_within(self, batch: ScheduledBatch, sequence: Sequence, seconds: float, most: int, least: int) -> float:
        """Add the longest chunk that fits in `seconds`, and return the time that it adds to the step."""
        start, most, rates = sequence.num_computed_tokens, min(most, self.kv.longest_chunk(sequence)), self._cost.rates
        together, wanted = self.capacity.together, max(rates.chunk(start, seconds, most), min(least, most))
        held = self._allocate(sequence, min(fit_chunk(together, sequence, wanted), most))  # one has a slot
        if (count := fit_chunk(together, sequence, held)) > held:
            return 0.0
        batch.add(sequence, count, completes=count == sequence.num_uncomputed_tokens)
        return rates.prefill_s(start, count)
