"""The life of each request in an engine: admission, steps, crashes, and its one end."""

from collections import Counter, deque
from itertools import count

from rayllm.core.admission.controller import AdmissionController
from rayllm.core.batcher import Batcher
from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel, Work
from rayllm.core.diagnosis import BottleneckDetector
from rayllm.core.heap import Heap
from rayllm.core.in_flight import committed_tokens, spans_in_flight
from rayllm.core.kv.retained import RetainedKV, retain
from rayllm.core.lengths import OutputLengths
from rayllm.core.quarantine import Quarantine, Spans, is_poison
from rayllm.core.scheduled_batch import ScheduledBatch
from rayllm.core.sequence import Sequence
from rayllm.core.speculation.speculator import speculator
from rayllm.core.speculation.tuner import Tuner
from rayllm.errors import Reason, RequestError
from rayllm.protocol.constraint import Constraint
from rayllm.protocol.health import Diagnosis
from rayllm.protocol.request import CrashRecord, Event, KVSource, Note, Output, Request, TokenLogprobs
from rayllm.protocol.step import Masks, ModelRunnerOutput, Prefetch, Prefetched, SchedulerOutput

POISON_MESSAGE = (
    "This request crashed the engine again and again, also when run alone, so it was stopped. "
    "Sending it again will not help. The server's log has the cause of each crash."
)

_new = tuple.__new__  # in half the time of a named tuple's own constructor
_NOTHING_ELSE = Output("", 0)[3:]


class SpoiledKVCache(Exception):
    """Raised by `commit`, as a fault of the loop. The restart then drops the KV cache."""

    def __str__(self) -> str:
        return "a sequence failed in its first step on the KV cache that was kept from before the last restart"


def _is_for_export(choices: dict[int, Sequence]) -> bool:
    return next(iter(choices.values())).request.keeps_tail


class Scheduler:
    """Call `schedule` and `masks` until they give nothing, `commit` each result, and pass on `take_outputs`.

    Each sequence must fit the pool on its own. Whoever measures the steps feeds `cost`.
    """

    def __init__(self, capacity: Capacity, cost: CostModel, now: float) -> None:
        self.requests: dict[str, dict[int, Sequence]] = {}  # all that has not ended; it outlives a crash
        self.totals: Counter[str] = Counter()
        self.tuner = Tuner()
        self._cost = cost
        self._lengths = OutputLengths()
        self._admission = AdmissionController(cost, self.tuner)
        self._bottlenecks = BottleneckDetector()
        self._quarantine = Quarantine()
        self._deadlines = Heap(lambda sequence: sequence.deadline)
        self._outputs: list[Output] = []
        self._arrivals = count()
        self.epoch = 0
        self._down = False
        self._retained: RetainedKV | None = None  # from a crash until the restart
        self._readmitted: dict[Sequence, int] = {}  # at the last restart, each with the tokens that it got back
        self._dropped_kv = False  # in the present search for poison
        self._reset(capacity)

    def _reset(self, capacity: Capacity, retained: RetainedKV | None = None) -> None:
        self._in_flight: deque[ScheduledBatch] = deque()
        self._filling: ScheduledBatch | None = None
        self._trial_is_next = False
        self.epoch += 1
        self._admission.forget()
        for sequence in self.sequences():
            sequence.reset()
        candidates, drafts = self._quarantine.candidates, speculator(capacity, self._cost, self.tuner)
        self.batcher = Batcher(
            capacity, self._cost, self._lengths, self._tell, candidates, drafts, retained, self.totals
        )
        hoped_for = self._retained.sequences if self._retained else {}  # so that arrivals are not refused for them
        for sequence in self.sequences():
            if sequence.row < 0:
                self.batcher.enqueue(sequence, hoped_for[sequence].num_computed_tokens if sequence in hoped_for else 0)

    def sequences(self) -> list[Sequence]:
        return [sequence for choices in self.requests.values() for sequence in choices.values()]

    @property
    def first_pending_step(self) -> int:
        """All before it are committed."""
        return self._in_flight[0].step if self._in_flight else self.batcher.kv.blocks.step

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def diagnose(self, now: float) -> Diagnosis | None:
        return self._bottlenecks.diagnose(self.batcher, now)

    def reset_prefix_cache(self) -> None:
        self.batcher.kv.blocks.forget_keys()
        self._retained = None

    def set_limits(self, capacity: Capacity) -> None:
        """It may differ only in the bounds of the queue and of a step's time."""
        self.batcher.capacity = capacity
        self._admission.forget()

    # Requests

    def add(self, request: Request, constraint: Constraint | None, now: float) -> None:
        sequences = [Sequence(request, choice, constraint, next(self._arrivals), now) for choice in request.choices]
        first, ahead = sequences[0].choice.index, len(self.batcher.waiting)
        try:
            if request.resumed:
                self._take_over(sequences, now)
            else:
                self._admit(sequences, now)
        except RequestError as refusal:
            self.refuse(request, refusal)
            return
        self.requests[request.id] = {sequence.choice.index: sequence for sequence in sequences}
        self._admission.images.add(sequences)
        self._outputs.append(Output(request.id, first, note=Note(Event.ADMITTED, ahead)))
        if self._down:
            self._tell(sequences[0], Event.INTERRUPTED)
        if request.timeout_s is not None:
            for sequence in sequences:
                self._deadlines.push(sequence)

    def refuse(self, request: Request, error: RequestError) -> None:
        note, first = Note(Event.REFUSED, retry_after_s=error.retry_after_s), request.choices[0].index
        self._outputs.append(Output(request.id, first, reason=error.reason, message=error.message, note=note))

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """End a request, or one choice of it, with no further output. Unknown ones have ended already."""
        if choice is None:
            self._quarantine.close(request_id)
        for index, sequence in list(self.requests.get(request_id, {}).items()):
            if choice in (None, index):
                self._end(sequence, cut_short=choice is None)  # one choice is dropped when a stop string ends it

    def fail(self, request_id: str, reason: Reason, message: str) -> None:
        for index, sequence in self.requests.get(request_id, {}).items():
            sequence.ended = True  # so that no fault of the loop can make it run again
            self._outputs.append(Output(request_id, index, reason=reason, message=message))
        self.abort(request_id)

    def hand_over(self, source: KVSource | None) -> int:
        """End every request, each with a note to go on elsewhere. Returns how many sequences leave blocks behind."""
        committed = committed_tokens(self.batcher.running, self._in_flight) if self.batcher.kv.shares else {}
        for sequence, computed in committed.items():
            if computed == len(sequence.tokens) - 1:
                self.batcher.kv.publish_tail(sequence, computed)
        leaving = {request_id: choices for request_id, choices in self.requests.items() if not _is_for_export(choices)}
        for request_id, choices in leaving.items():
            has_blocks = any(committed.get(each) for each in choices.values())
            note = Note(Event.HANDED_OVER, kv_source=source if has_blocks else None)
            self._outputs.append(Output(request_id, next(iter(choices)), note=note))
            self.abort(request_id)
        return sum(computed > 0 for sequence, computed in committed.items() if sequence.ended)

    def expire(self, now: float) -> None:
        while (sequence := self._deadlines.first()) and sequence.deadline <= now:
            self.fail(sequence.request.id, Reason.DEADLINE_EXCEEDED, "The request did not finish by its deadline.")

    def _admit(self, sequences: list[Sequence], now: float) -> None:
        for sequence in sequences:
            sequence.expected_len = self._lengths.expected_len(sequence)
        if not self.requests:
            self._bottlenecks.forget()
        any_deadline = bool(self._deadlines.members) or sequences[0].request.timeout_s is not None
        in_flight_s = sum(self._cost.rates.of(Work.of(batch)) for batch in self._in_flight) if any_deadline else 0.0
        try:
            self._admission.admit(self.batcher, sequences, any_deadline, now, now + in_flight_s)
        except RequestError:
            self._bottlenecks.arrived(sequences, refused=True, now=now)
            raise
        self._bottlenecks.arrived(sequences, refused=False, now=now)

    def _take_over(self, sequences: list[Sequence], now: float) -> None:
        if any(each.choice.crash_record and is_poison(each.choice.crash_record) for each in sequences):
            raise RequestError(POISON_MESSAGE, Reason.POISON_REQUEST)
        self._quarantine.take_over(sequences, now)
        self._admission.forget()
        for sequence in sequences:
            if sequence.has_output:
                sequence.lost_tokens, sequence.lost_in_crash = (
                    len(sequence.tokens) - 1,
                    bool(sequence.choice.crash_record),
                )
            sequence.skips_cache = self._quarantine.crashed_alone(sequence.request.id)
            self.batcher.enqueue(sequence)

    def _end(self, sequence: Sequence, cut_short: bool) -> None:
        sequence.ended = True
        choices = self.requests[sequence.request.id]
        del choices[sequence.choice.index]
        if not choices:
            del self.requests[sequence.request.id]
            self._admission.images.forget(sequence.request.id)
        if sequence.has_output and sequence.stop_ids:
            self._lengths.observe(len(sequence.tokens) - len(sequence.choice.prompt), cut_short)
        if self._quarantine.forget(sequence):
            self._cleared(sequence.request.id)
        self._deadlines.discard(sequence)
        self.batcher.waiting.discard(sequence)
        self.batcher.running.pop(sequence, None)
        if sequence.row < 0:
            self.batcher.prefetches.release(sequence)
        elif not sequence.steps_in_flight:  # otherwise its last step's commit does this
            self.batcher.release(sequence)

    def _tell(self, sequence: Sequence, event: Event) -> None:
        self._outputs.append(Output(sequence.request.id, sequence.choice.index, note=Note(event)))
        if event is Event.PREEMPTED:
            self.totals["preemptions"] += 1
        elif event is Event.STARTED and sequence.lost_tokens:
            total = "crash_recomputed_tokens" if sequence.lost_in_crash else "recomputed_tokens"
            self.totals[total] += max(0, sequence.lost_tokens - sequence.num_computed_tokens)
            sequence.lost_tokens = 0

    # Scheduling

    def schedule(self, now: float) -> SchedulerOutput | None:
        in_flight, batcher = self._in_flight, self.batcher
        if in_flight and (
            len(in_flight) == batcher.capacity.steps_in_flight or in_flight[-1].trial or batcher.must_drain
        ):
            return None
        batcher.must_drain = False
        if self._quarantine.candidates:
            batch = self._take_turns(now)
        else:
            batcher.fill(batch := self._new_batch(), now, drained=not in_flight)
        if batch.sequences:
            in_flight.append(batch)
        self._filling = None
        if self._quarantine.cases and (batch.sequences or not in_flight):
            for request_id, record in self._quarantine.reports(
                spans_in_flight(in_flight), self._in_trial(), now
            ).items():
                self._report(request_id, record)
        if not batch.sequences:
            return None
        batcher.complete(batch)
        self.totals["swapped_in_tokens"] += batcher.kv.take_fetched_tokens()
        return batch.output(*batcher.kv.blocks.end_step())

    def _new_batch(self, trial: bool = False) -> ScheduledBatch:
        step, budget = self.batcher.kv.blocks.step, self.batcher.capacity.max_num_batched_tokens
        self._filling = ScheduledBatch(self.epoch, step, budget, trial)
        return self._filling

    def _take_turns(self, now: float) -> ScheduledBatch:
        """Ordinary steps and trials alternate. A trial is alone in flight, so that a crash has one step to blame."""
        quarantine = self._quarantine
        trials = quarantine.trials(now)
        if trials and self._in_flight:
            return self._new_batch()
        for group in [*trials, None] if self._trial_is_next else [None, *trials]:
            batch = self._new_batch(trial=group is not None)
            if group is None:
                self.batcher.fill(batch, now, drained=not self._in_flight, admit=not quarantine.lack_room())
            else:
                self.batcher.fill_trial(batch, [one for each in group for one in self.requests[each].values()], now)
                quarantine.tried(group, lacks_room=batch.lacked is not None)
            if batch.sequences:
                self._trial_is_next = not batch.trial
                break
        return batch

    def masks(self) -> Masks | None:
        """A step's masks, once all the tokens that they depend on are known: when it is the oldest, or in a pipeline
        as soon as it is scheduled.
        """
        place = -1 if self.batcher.capacity.stages > 1 else 0
        if not self._in_flight or not self._in_flight[place].masked:
            return None
        anything = b"\xff" * (-(-self.batcher.capacity.vocab_size // 32) * 4)
        batch, rows = self._in_flight[place], []
        drafts = dict(zip(batch.sequences, batch.drafts, strict=False))
        for sequence in batch.masked:
            masks = [anything] * (1 + drafts.get(sequence, 0))
            try:
                rows += masks if sequence.ended else sequence.masks(len(masks) - 1)
            except RequestError as error:
                self.fail(sequence.request.id, Reason.REQUEST_FAILED, error.message)
                rows += masks
        batch.masked = []
        return Masks(b"".join(rows))

    def prefetch(self) -> Prefetch | None:
        """Call it after each `schedule`, and send this before that step."""
        return self.batcher.prefetches.take_order(self.epoch)

    # Results

    def prefetched(self, news: Prefetched) -> None:
        self._admission.images.observe(self.batcher.prefetches.arrived(news.key), news.elapsed_s)

    def commit(self, result: ModelRunnerOutput, now: float) -> None:
        if result.epoch != self.epoch:
            return
        batch = self._in_flight[0]  # it stays in flight, and so to blame, until this has gone well
        assert result.step == batch.step, "results come in order"
        self.batcher.speculator.settle(batch, result)
        failures, logprobs, scores = dict(result.failures), dict(result.logprobs), dict(result.prompt_logprobs)
        if failures and not self._dropped_kv:
            for sequence, start in zip(batch.sequences, batch.starts, strict=True):
                if sequence.row in failures and not sequence.ended and self._readmitted.get(sequence) == start:
                    raise SpoiledKVCache
        kv = self.batcher.kv
        block_size, tokens, taken = self.batcher.capacity.pool.block_size, result.tokens, 0
        plain, pooled = not (failures or scores), dict(result.pooled)
        for sequence, start, computed, sampled in zip(
            batch.sequences, batch.starts, batch.counts, result.counts, strict=True
        ):
            taken += sampled
            row = sequence.row
            if failures and row in failures and not sequence.ended:
                self.batcher.prefetches.release(sequence, keep=False)
                self.fail(sequence.request.id, Reason.REQUEST_FAILED, f"The request failed: {failures[row]}.")
            sequence.steps_in_flight -= 1
            if sequence.ended:
                if not sequence.steps_in_flight:
                    self.batcher.release(sequence)
                continue
            computed += start
            if computed // block_size > sequence.cached_blocks:
                kv.publish(sequence, min(computed, len(sequence.tokens)))  # `_extend` adds the accepted drafts
            if plain and sampled == 1 and row not in logprobs:
                # Nearly every token: not the first, not the last, and with nothing beside it. `_extend` does the rest.
                token, choice = tokens[taken - 1], sequence.choice
                if len(choice.prompt) < computed < sequence.max_len - 1 and token not in sequence.stop_ids:
                    output = _new(Output, (sequence.request.id, choice.index, (token,)) + _NOTHING_ELSE)  # noqa: RUF005
                    sequence.tokens.append(token)
                    self._outputs.append(output)
                    sequence.num_placeholders -= 1
                    continue
            if scores and row in scores:
                sequence.prompt_logprobs += scores[row]
            if computed >= len(sequence.tokens):
                self._extend(sequence, tokens[taken - sampled : taken], logprobs.get(row, ()), pooled.get(row, b""))
        self.batcher.committed(batch)
        if self._quarantine.cases:
            self._review(batch, now)
        self._bottlenecks.stepped(batch, result.elapsed_s, self._cost.rates, now)
        self._in_flight.popleft()

    def _extend(
        self, sequence: Sequence, tokens: list[int], logprobs: tuple[TokenLogprobs, ...], pooled: bytes
    ) -> None:
        choice = sequence.choice
        reason = None
        if stops := [end for end, token in enumerate(tokens, 1) if token in sequence.stop_ids]:
            tokens, logprobs, reason = tokens[: stops[0]], logprobs[: stops[0]], Reason.STOP
        elif len(sequence.tokens) + len(tokens) >= sequence.max_len:
            reason = Reason.LENGTH
        output = Output(sequence.request.id, choice.index, tuple(tokens), logprobs, reason, pooled=pooled)
        if len(sequence.tokens) == len(choice.prompt):
            output = output._replace(
                cached_tokens=sequence.cached_tokens, prompt_logprobs=tuple(sequence.prompt_logprobs)
            )
            sequence.prompt_logprobs = []
        # A restart goes on from `tokens`, so nothing that can fail may stand between these three lines.
        sequence.tokens.fromlist(tokens)
        self._outputs.append(output)
        sequence.ended = reason is not None
        sequence.num_placeholders -= len(tokens)
        if len(tokens) > 1:
            self.batcher.kv.publish(sequence, len(sequence.tokens) - 1)
        if reason:
            if sequence.request.keeps_tail:
                self.batcher.kv.publish_tail(sequence, len(sequence.tokens))
            self._end(sequence, cut_short=reason is Reason.LENGTH)

    # Crashes

    def crashed(self, now: float) -> bool:
        """Drop the steps in flight, and note what KV memory still holds. True if a request may have been the cause."""
        if self._down:  # a restart has failed, and no step has run since the last crash
            self._reset(self.batcher.capacity)
            return False
        self._finish_ending()
        spans = spans_in_flight(self._in_flight)
        encoding = (each for each in self.batcher.prefetches.awaiting_encoder() if not each.ended)
        spans = {each: (0, len(each.tokens)) for each in encoding} | spans
        committed = committed_tokens(self.batcher.running, filter(None, (*self._in_flight, self._filling)))
        if admitting := self.batcher.admitting:
            spans = {admitting: (0, len(admitting.tokens))}
        self._dropped_kv &= bool(self._quarantine.candidates)
        poison = self._quarantine.crashed(spans, self._in_trial(), now)
        for sequence in self.sequences():
            sequence.skips_cache = self._quarantine.crashed_alone(sequence.request.id)
            if sequence in committed:
                sequence.lost_tokens, sequence.lost_in_crash = committed[sequence], True
            self._tell(sequence, Event.INTERRUPTED)
        self._retained, self._down = self._retain(committed, spans), True
        self._reset(self.batcher.capacity)
        for request_id in poison:
            self.fail(request_id, Reason.POISON_REQUEST, POISON_MESSAGE)
        return bool(spans)

    def restarted(self, capacity: Capacity, now: float, kv_kept: bool = False) -> bool:
        """Workers are ready again, perhaps with a pool of another size. True if the KV cache is used again.

        `kv_kept`: since the crash, nothing but the steps that were in flight has written to the device or host blocks.
        """
        before, retained, self._retained = self.batcher.capacity, self._retained, None
        if retained and kv_kept and (capacity.pool, capacity.max_num_seqs) == (before.pool, before.max_num_seqs):
            usable = {each: kept for each, kept in retained.sequences.items() if not (each.ended or each.skips_cache)}
            retained = RetainedKV(retained.index, usable)
        else:
            retained = None
        self._quarantine.restarted(now)
        self._reset(capacity, retained)
        self._readmitted = {each: each.num_computed_tokens for each in self.batcher.running}
        self._down = False
        return retained is not None

    def _finish_ending(self) -> None:
        """A fault of the loop may have come between a sequence's last output and its removal."""
        for sequence in self.sequences():
            if sequence.ended or sequence.is_complete:
                sequence.ended = True
                del self.requests[sequence.request.id][sequence.choice.index]
        for request_id in [request_id for request_id, choices in self.requests.items() if not choices]:
            del self.requests[request_id]
            self._admission.images.forget(request_id)
        self._quarantine.keep_only(set(self.sequences()))
        self._deadlines = Heap(lambda sequence: sequence.deadline)
        for sequence in self.sequences():
            if sequence.request.timeout_s is not None:
                self._deadlines.push(sequence)

    def _in_trial(self) -> bool:
        return bool(self._in_flight) and self._in_flight[0].trial

    def _retain(self, committed: dict[Sequence, int], spans: Spans) -> RetainedKV | None:
        """A crash in the first step to read the blocks that the last one left may come from those blocks."""
        readmitted, self._readmitted = self._readmitted, {}
        if not self._dropped_kv and any(readmitted.get(each) == committed.get(each, -1) for each in spans):
            self._dropped_kv = True
            return None
        return retain(self.batcher.kv, committed, self.first_pending_step)

    def _review(self, batch: ScheduledBatch, now: float) -> None:
        for sequence, start, tokens in zip(batch.sequences, batch.starts, batch.counts, strict=True):
            if self._quarantine.advanced(sequence, start + tokens, now):
                self._cleared(sequence.request.id)

    def _cleared(self, request_id: str) -> None:
        if not self._quarantine.cases:
            self._readmitted = {}
        for sequence in self.requests.get(request_id, {}).values():
            sequence.skips_cache = False
            self.batcher.waiting.resume(sequence)
        self._report(request_id, CrashRecord())

    def _report(self, request_id: str, record: CrashRecord) -> None:
        if choices := self.requests.get(request_id):
            note = Note(Event.CRASH_CANDIDATE, crash_record=record)
            self._outputs.append(Output(request_id, next(iter(choices)), note=note))
