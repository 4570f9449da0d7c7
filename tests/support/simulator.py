"""A seeded world for the real scheduler and KV manager: fake workers, clients that leave, and crashes.

The fake worker has real block tables and a KV pool. A slot holds a hash of its token and of the slots that it can
see, read through the table, and the next token comes from the last slots. So any wrong block, stale slot, lost
token or early reuse changes the output, which is compared with a sequential oracle's.

A model may also have recurrent state. Each of a state's blocks then holds a hash of all the tokens so far, and is
updated in place.

With speculation, its drafts are the true continuation with some tokens changed.

KV memory may outlive a worker. Each step in flight has then run, or not, or has left rubbish wherever it writes.
"""

import linecache
import random
import sys
from collections import Counter, deque
from dataclasses import dataclass, field, replace

from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel, Work
from rayllm.core.scheduler import Scheduler, SpoiledKVCache
from rayllm.errors import Reason, RequestError
from rayllm.protocol.cache import KVPool
from rayllm.protocol.codec import MessageDecoder, encode
from rayllm.protocol.request import Choice, CrashRecord, Event, Request, Sampling, TokenLogprobs
from rayllm.protocol.speculation import Proposal, Speculated, SpeculationLimits
from rayllm.protocol.step import Masks, ModelRunnerOutput, SchedulerOutput, StateRole, ToWorker

VOCAB = 32
STOP = 0
NAN, POISON, DECODE_POISON, LATE_POISON = range(VOCAB, VOCAB + 4)  # prompt tokens that do harm; never sampled
LATE = 20  # the output token that LATE_POISON crashes on
DRAFT_S = 0.0005
SPOILED = "spoiled"  # a slot that crashes the worker which reads it


class Crash(Exception):
    pass


def slot_value(visible, token, group):
    return "nan" if token == NAN or "nan" in visible else hash((*visible, token, group))


def next_state(recurrent, token):
    return [slot_value([value], token, -index) for index, value in enumerate(recurrent)]


def oldest_visible(position, window):
    return 0 if window is None else max(0, position + 1 - window)


def state(values):
    """A token's final state, from its slot in each cache group."""
    return "nan" if "nan" in values else hash(tuple(values))


def choose(value, seed, draw, position, allowed):
    return allowed[hash((value, seed, draw, position)) % len(allowed)]


def step_s(work):
    return 0.01 + 0.001 * work.tokens + 1e-6 * work.pairs


def score(value):
    return TokenLogprobs(-(hash((value,)) % 1000) / 100, 1, (), ())


class Alternating:
    """A grammar: each token has the other parity than the one before it. It may give up at a given length."""

    def __init__(self, fails_at=None):
        self.fails_at = fails_at
        self.tokens = []

    def start(self):
        return Alternating(self.fails_at)

    def advance(self, token):
        self.tokens.append(token)

    def allowed(self):
        return [token for token in range(VOCAB) if not self.tokens or (token + self.tokens[-1]) % 2]

    def mask(self):
        if len(self.tokens) == self.fails_at:
            raise RequestError("the grammar gave up")
        return sum(1 << token for token in self.allowed()).to_bytes(4, "little")

    def masks_after(self, drafts, mask):
        before, masks = len(self.tokens), []
        for token in drafts:
            if token not in self.allowed():
                break
            self.advance(token)
            masks.append(self.mask())
        del self.tokens[before:]
        return masks


def oracle(request, choice, grammar, pool):
    """The choice's tokens and its prompt's scores, with no blocks, batches or steps."""
    windows, recurrent = pool.windows, [0] * pool.state_blocks
    slots, values, output = [[] for _ in windows], [], []

    def compute(token):
        for group, (own, window) in enumerate(zip(slots, windows, strict=True)):
            own.append(slot_value(own[oldest_visible(len(own), window) :], token, group))
        recurrent[:] = next_state(recurrent, token)
        values.append(state([own[-1] for own in slots] + recurrent))

    for token in choice.prompt:
        compute(token)
    scores = [score(value) for value in values[:-1]] if request.sampling.prompt_logprobs is not None else []
    matcher = grammar and grammar.start()
    while len(output) < choice.max_tokens and not set(output[-1:]) & set(request.sampling.stop_token_ids):
        allowed = matcher.allowed() if matcher else range(VOCAB)
        output.append(choose(values[-1], request.sampling.seed, choice.draw, len(values), allowed))
        compute(output[-1])
        if matcher:
            matcher.advance(output[-1])
    return output, scores


class FakeWorker:
    def __init__(self, capacity, guess=None):
        """`guess` gives the drafts that follow a row's tokens."""
        self.capacity, self.guess = capacity, guess
        self.drafts, self.speculated = {}, set()
        self.draft_model_computed = {}  # by row: the positions
        self.pool = ["never written"] * (capacity.pool.num_blocks * capacity.pool.block_size)
        self.host = {}
        self.rows, self.tokens, self.tables = {}, {}, {}
        self.state_blocks = {}  # by row and role: a position, and the first slot of each block
        self._recurrent = {}  # by row and position, for the step that is running

    def successor(self):
        """A new worker on the same memory."""
        worker = FakeWorker(self.capacity, self.guess)
        worker.pool, worker.host = self.pool, self.host
        return worker

    def tear(self, step, rng):
        """Die in the middle of a step."""
        self._update_rows(step)
        size, groups = self.capacity.pool.block_size, range(len(self.capacity.pool.windows))
        slots = [block * size + offset for block, _ in step.swap_in for offset in range(size)]
        for row, start, count in zip(step.rows, self._starts(step), step.counts, strict=True):
            slots += [self._slot(row, group, at) for group in groups for at in range(start, start + count)]
            slots += [slot for written in self._state_writes(row, start, count).values() for slot in written]
        for slot in slots:
            self.pool[slot] = rng.choice(["torn", "torn", self.pool[slot]])
        self.host |= {slot: ["torn"] * size for _, slot in step.swap_out}

    def _update_rows(self, step):
        assert 0 < sum(step.counts) <= self.capacity.max_num_batched_tokens
        assert len(set(step.rows)) == len(step.rows)
        for admission in step.admissions:
            assert 0 <= admission.row < self.capacity.max_num_seqs
            self.rows[admission.row] = admission
            self.tokens[admission.row], self.tables[admission.row] = list(admission.tokens), {}
            self.drafts[admission.row], self.draft_model_computed[admission.row] = [], set()
            self.speculated.discard(admission.row)
            self.state_blocks[admission.row] = dict.fromkeys(StateRole, (-1, []))
        if self.capacity.stages > 1:
            assert list(step.first_tokens) == [
                self.tokens[row][at] for row, at in zip(step.rows, step.starts, strict=True)
            ]
        for row, role, position, blocks in step.state_blocks:
            self.state_blocks[row][role] = position, [block * self.capacity.pool.block_size for block in blocks]
        for row, blocks, group, start in step.new_blocks:
            self.tables[row] |= {(group, index): block for index, block in enumerate(blocks, start)}

    def _starts(self, step):
        self.speculated.update(row for row, count in zip(step.rows, step.drafts, strict=False) if count)
        starts = []
        for row, start in zip(step.rows, step.starts, strict=True):
            starts.append(len(self.tokens[row]) - 1 if row in self.speculated else start)
            assert starts[-1] <= start
        return starts

    def execute(self, step, masks):
        self._update_rows(step)
        size = self.capacity.pool.block_size
        for block, slot in step.swap_out:
            assert 0 <= slot < self.capacity.pool.num_host_blocks
            self.host[slot] = self.pool[block * size : (block + 1) * size]
        for block, slot in step.swap_in:
            self.pool[block * size : (block + 1) * size] = self.host[slot]
        planned = dict(zip(step.rows, step.drafts, strict=False))
        verified = {row: min(count, len(self.drafts[row])) for row, count in planned.items()}
        computed = [
            n - planned.get(row, 0) + verified.get(row, 0) for row, n in zip(step.rows, step.counts, strict=True)
        ]
        spans = list(zip(step.rows, self._starts(step), computed, strict=True))
        for row, start, count in spans:  # first, so that a row which reads what another overwrites shows it
            for slot in self._state_writes(row, start, count).get(StateRole.CHECKPOINT, ()):
                self.pool[slot] = "not yet written"
        for row, start, count in spans:
            self.tokens[row] += self.drafts[row][: verified.get(row, 0)]
            self.drafts[row] = []
            self._compute(row, start, count)
        counts, sampled, scores, failures = [], [], [], []
        for row, start, count in spans:  # after all writes, so that rows which share a slot by mistake show it
            admission, values = self.rows[row], self._states(row, start, start + count)
            if admission.sampling.prompt_logprobs is not None:
                scores.append((row, tuple(map(score, values[: max(0, admission.prompt_len - 1 - start)]))))
            counts.append(0)
            if admission.samples and start + count == len(self.tokens[row]):
                tokens = self._sample(row, values[-1 - verified.get(row, 0) :], step, masks)
                counts[-1], count = len(tokens), count - verified.get(row, 0) + len(tokens) - 1
                sampled += tokens
            if "nan" in values[:count]:
                failures.append((row, "its hidden states were not finite"))
            self._write_states(row, start, count)
        work = Work.of(replace(step, counts=computed))
        output = ModelRunnerOutput(
            step.epoch, step.step, counts, sampled, step_s(work), (), tuple(scores), tuple(failures)
        )
        if not (step.drafts or step.proposals):
            return output
        for proposal in step.proposals:
            self._propose(*proposal)
        drafts = tuple((row, tuple(self.drafts[row])) for row in step.masked_rows if self.drafts[row])
        skipped = sum(step.counts) - sum(computed)
        return replace(output, speculated=Speculated(list(verified.values()), skipped, DRAFT_S, drafts))

    def _sample(self, row, values, step, masks):
        """`values` are the states of its last token and of each draft."""
        admission, tokens = self.rows[row], self.tokens[row]
        length, sampled = len(tokens) - len(values) + 1, []
        for offset, value in enumerate(values):
            allowed = self._allowed(row, offset, step, masks)
            if offset and (sampled[-1] != tokens[length + offset - 1] or not allowed or value == "nan"):
                break
            sampled.append(choose(value, admission.sampling.seed, admission.draw, length + offset, allowed))
        tokens[length:] = sampled
        return sampled

    def _propose(self, row, count, behind, computes):
        length, computed = len(self.tokens[row]), self.draft_model_computed[row]
        for group in range(len(self.capacity.pool.windows)) if count else ():
            self._slot(row, group, length + count - 1)
        self.drafts[row] = self.guess(self.rows[row], self.tokens[row], count)
        if behind:
            assert length - behind >= 0
            assert (computes == behind) == (count > 0)
            cached = min(computed, default=length - behind)
            assert computed >= set(range(cached, length - behind)), "the draft model skipped a token"
            computed -= set(range(length - 1, length + 64))
            computed |= set(range(length - behind, length - behind + computes + max(count - 1, 0)))

    def _compute(self, row, start, count):
        tokens = self.tokens[row]
        assert count > 0
        assert start + count <= len(tokens)
        decoding = start >= len(self.rows[row].tokens)
        if POISON in tokens[start : start + count] or (decoding and DECODE_POISON in tokens):
            raise Crash
        if start <= self.rows[row].prompt_len + LATE < start + count and LATE_POISON in tokens:
            raise Crash
        for group, window in enumerate(self.capacity.pool.windows):
            first = oldest_visible(start, window)
            values = [self.pool[self._slot(row, group, position)] for position in range(first, start)]
            if SPOILED in values:
                raise Crash
            for position in range(start, start + count):
                values.append(slot_value(values[oldest_visible(position, window) - first :], tokens[position], group))
                self.pool[self._slot(row, group, position)] = values[-1]
        self._recur(row, start, count)

    def _recur(self, row, start, count):
        blocks = self.state_blocks[row]
        _, slots = blocks[StateRole.SOURCE if blocks[StateRole.SOURCE][0] == start else StateRole.WORKING]
        recurrent = [self.pool[slot] for slot in slots] if start else [0] * self.capacity.pool.state_blocks
        if SPOILED in recurrent:
            raise Crash
        for position in range(start, start + count):
            self._recurrent[row, position] = recurrent = next_state(recurrent, self.tokens[row][position])

    def _write_states(self, row, start, count):
        blocks, size = self.state_blocks[row], self.capacity.pool.block_size
        for role, slots in self._state_writes(row, start, count).items():
            end = start + count if role is StateRole.WORKING else blocks[role][0]
            for slot, value in zip(slots, self._recurrent[row, end - 1], strict=True):
                self.pool[slot : slot + size] = [value] * size

    def _state_writes(self, row, start, count):
        blocks = self.state_blocks[row]
        reached = [StateRole.CHECKPOINT] * (start < blocks[StateRole.CHECKPOINT][0] <= start + count)
        return {role: blocks[role][1] for role in [StateRole.WORKING, *reached]}

    def _slot(self, row, group, position):
        size = self.capacity.pool.block_size
        return self.tables[row][group, position // size] * size + position % size

    def _states(self, row, start, end):
        groups = range(len(self.capacity.pool.windows))
        return [
            state([self.pool[self._slot(row, group, at)] for group in groups] + self._recurrent[row, at])
            for at in range(start, end)
        ]

    def _allowed(self, row, offset, step, masks):
        if row not in step.masked_rows or not masks.bits:
            return range(VOCAB)
        drafts = dict(zip(step.rows, step.drafts, strict=False))
        place = offset + sum(1 + drafts.get(each, 0) for each in step.masked_rows[: step.masked_rows.index(row)])
        bits = int.from_bytes(masks.bits[4 * place : 4 * place + 4], "little")
        return [token for token in range(VOCAB) if bits >> token & 1]


@dataclass
class Client:
    """What an ingress would keep of one choice."""

    request: Request
    choice: Choice
    grammar: Alternating | None
    sent_at: float
    times: list = field(default_factory=list)  # of its tokens
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    cached_tokens: int = 0
    reason: Reason | None = None
    ran: bool = False


class World:
    def __init__(self, seed, capacity=None, recurrent=False, method=None, max_drafts=4, stages=1):
        self.random = rng = random.Random(seed)
        windows = rng.choice([(None,), (None,), (None, 5, 5), (3,), (1, 9, None)])
        blocks = rng.randint(8, 24) * len(windows)
        self.capacity = capacity or Capacity(
            KVPool(blocks, rng.choice([1, 2, 4, 4]), windows, num_host_blocks=rng.choice([0, 0, 3, 40])),
            max_num_seqs=rng.randint(1, 8),
            max_num_batched_tokens=rng.choice([1, 3, 8, 32]),
            vocab_size=VOCAB,
            prefix_caching=rng.random() < 0.85,
            max_step_time_s=rng.choice([0.02, 0.2]),
        )
        if method == "draft_model" and None not in self.capacity.pool.windows:  # its layers have no window
            pool = replace(self.capacity.pool, windows=(*windows, None), num_blocks=2 * blocks)
            self.capacity = replace(self.capacity, pool=pool)
        if recurrent:
            pool, size = self.capacity.pool, rng.choice([1, 2, 5])
            blocks, interval = blocks + size * rng.randint(2, 6), pool.block_size * rng.choice([1, 2, 4])
            pool = replace(pool, num_blocks=blocks, state_blocks=size, checkpoint_interval=interval)
            self.capacity = replace(self.capacity, pool=pool)
        self.capacity = replace(self.capacity, stages=stages)
        self.now = 0.0
        self.cost = CostModel()
        for count in (1, 8, 64):
            work = Work.of(SchedulerOutput(0, 0, [0], [0], [count]))
            self.cost.observe(work, step_s(work))
        self.limits = method and SpeculationLimits(method, max_drafts, 1 << 20, 1 << 20, 64)
        self.acceptance = 0.8
        self.scheduler = self._new_scheduler()
        if capacity is None and rng.random() < 0.7:  # the worst forecast there can be, so that memory runs out
            self.scheduler._lengths.expected_len = lambda sequence: min(sequence.max_len, len(sequence.tokens) + 1)
        self.worker = self._new_worker()
        self.to_worker, self.to_driver = deque(), deque()
        self.clients = {}
        self.crashes = self.stale_results = self.computed_tokens = 0
        self._stems = [tuple(rng.choices(range(1, VOCAB), k=40)) for _ in range(2)]
        self._decoder = MessageDecoder(ToWorker)
        self.keeps_kv = 0.8  # the chance that KV memory outlives a worker
        self.pause_s = 5  # of a restart with new workers
        self.poison_kills_replica = False
        self._crash_records, self._continuations = {}, {}
        self._epoch_began = 0

    def submit(self, prompt, max_tokens, n=1, grammar=None, salt="", tenant="", priority=0, timeout_s=None, **sampling):
        choices = tuple(Choice(draw, tuple(prompt), max_tokens, draw) for draw in range(n))
        sampling = Sampling(seed=self.random.randrange(1000), **sampling)
        request = Request(f"r{len(self.clients)}", choices, sampling, None, salt, tenant, priority, timeout_s)
        clients = [Client(request, choice, grammar, self.now) for choice in choices]
        self.clients.update({(request.id, client.choice.index): client for client in clients})
        self.scheduler.add(request, grammar, self.now)
        self._deliver()
        return clients

    def submit_random(self, harm=None):
        rng = self.random
        room = self.capacity.pool.longest(48, chunk=1)
        length = rng.randint(1, rng.choice([room // 4, room - 4]))
        prompt = list(rng.choice(self._stems)[: rng.randint(0, length)])
        prompt += rng.choices(range(1, VOCAB), k=length - len(prompt))
        if harm:
            prompt[rng.randrange(length)] = harm
            return self.submit(prompt, room - length, n=rng.choice([1, 2]))
        return self.submit(
            prompt,
            rng.randint(0, room - length),
            n=rng.choice([1, 1, 1, 3]),
            grammar=rng.choice([None, None, None, Alternating(), Alternating(fails_at=rng.randint(0, 20))]),
            salt=rng.choice(["", "", "tenant"]),
            tenant=rng.choice("aab"),
            priority=rng.choice([0, 0, -1, 3]),
            stop_token_ids=rng.choice([(), (STOP,), (STOP,), (STOP,)]),
            prompt_logprobs=rng.choice([None, None, None, 0]),
        )

    def abort_random(self):
        if open_clients := self.open_clients():
            victim = self.random.choice(open_clients)
            choice = self.random.choice([None, victim.choice.index])
            self.scheduler.abort(victim.request.id, choice)
            for client in open_clients:
                if client.request is victim.request and choice in (None, client.choice.index):
                    client.reason = Reason.CLIENT_DISCONNECTED

    def open_clients(self):
        return [client for client in self.clients.values() if client.reason is None]

    def drive(self):
        """One turn of the engine loop."""
        self.scheduler.expire(self.now)
        while True:
            if masks := self.scheduler.masks():
                self._send(masks)
            if (step := self.scheduler.schedule(self.now)) is None:
                break
            self._send(step)
        self._deliver()

    def work(self):
        if not self.to_worker or (self.to_worker[0].masked_rows and len(self.to_worker) < 2):
            self.now += 0.05
            return
        step = self.to_worker.popleft()
        masks = self.to_worker.popleft() if step.masked_rows else None
        assert masks is None or isinstance(masks, Masks)
        try:
            result = self.worker.execute(step, masks)
        except Crash:
            while self.to_driver and self.random.random() < 0.8:  # its last results may or may not have left it
                self.commit()
            self.to_worker.clear()
            self.worker.tear(step, self.random)
            self.replace_replica() if self.poison_kills_replica else self.kill_workers()
            return
        work, speculated = Work.of(step), result.speculated or Speculated([], 0, 0.0)
        self.computed_tokens += work.tokens - speculated.skipped
        self.now += result.elapsed_s + speculated.draft_s
        self.cost.observe(work._replace(tokens=work.tokens - speculated.skipped), result.elapsed_s)
        self.to_driver.append(result)

    def commit(self):
        if self.to_driver:
            self.stale_results += self._epoch_began > 0
            self._epoch_began -= 1
            try:
                self.scheduler.commit(self.to_driver.popleft(), self.now)
            except SpoiledKVCache:
                self.crash_loop()
            self._deliver()

    def kill_workers(self):
        """They may have got further with the steps in flight, and their last results may still arrive."""
        rng = self.random
        while self.to_worker and rng.random() < 0.6:
            step = self.to_worker.popleft()
            try:
                if rng.random() < 0.4 or (step.masked_rows and not self.to_worker):
                    raise Crash
                self.worker.execute(step, self.to_worker.popleft() if step.masked_rows else None)
            except Crash:
                self.worker.tear(step, rng)
                break
        self.to_worker.clear()
        kv_kept = rng.random() < self.keeps_kv
        self.worker = self.worker.successor() if kv_kept else self._new_worker()
        self._restart(self.pause_s, kv_kept)

    def spoil_kv(self, spoiled=SPOILED):
        """A stray write, which also kills the worker."""
        self.worker.pool[:] = [self.random.choice([spoiled, value]) for value in self.worker.pool]
        self.kill_workers()

    def interrupt_loop(self):
        """The loop raises at a random line of the scheduler's work."""
        lines = self.random.randrange(self.random.choice([30, 300]))

        def trace(frame, event, _):
            nonlocal lines
            if "/core/" not in frame.f_code.co_filename or frame.f_code.co_name in ("take_outputs", "fail"):
                return None
            # A token, its output and its sequence's end are recorded by adjacent lines that cannot fail.
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if event == "line" and "_outputs.append" not in line and "ended = reason" not in line:
                lines -= 1
                if lines < 0:
                    raise Crash
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            self.random.choice([self.drive, self.commit])()
        except Crash:
            self.crash_loop()
        finally:
            sys.settrace(before)

    def crash_loop(self):
        """The workers stay, and go on with the steps that they have."""
        owed = sum(bool(each.masked_rows) if isinstance(each, SchedulerOutput) else -1 for each in self.to_worker)
        queued = [each for each in self.to_worker if isinstance(each, SchedulerOutput)]
        if owed:  # each step's masks follow it
            self.to_worker = deque(m for step in queued for m in ([step, Masks(b"")] if step.masked_rows else [step]))
        self._restart(pause_s=0.1, kv_kept=True)

    def replace_replica(self):
        """A new scheduler, which gets only what the ingress kept."""
        self.crashes += 1
        self.scheduler, self.worker = self._new_scheduler(), self._new_worker()
        self.to_worker.clear()
        self.to_driver.clear()
        self.take_over(self.open_clients())

    def take_over(self, moved):
        for request in {client.request.id: client.request for client in moved}.values():
            clients = [client for client in moved if client.request is request]
            record = self._crash_records.get(request.id, CrashRecord())
            choices = tuple(
                replace(client.choice, output=tuple(client.tokens), crash_record=record if client.ran else None)
                for client in clients
            )
            self.scheduler.add(replace(request, choices=choices, resumed=True), clients[0].grammar, self.now)
        self._deliver()

    def step(self):
        self.random.choice([self.drive, self.work, self.commit])()

    def turn(self):
        self.drive()
        self.work()
        self.commit()

    def run_until(self, time):
        while self.now < time:
            self.turn()

    def settle(self, turns=50_000):
        """A calm phase, which must end with every request ended and every block and row returned."""
        for _ in range(turns):
            self.drive()
            if not self.open_clients() and not self.to_worker and not self.to_driver:
                break
            self.work()
            self.commit()
        assert not self.open_clients(), "it did not converge"
        assert not self.scheduler.requests
        assert not self.scheduler.batcher.running
        self.check_blocks()
        assert self.scheduler.batcher.kv.free == self.capacity.pool.num_blocks
        assert sorted(self.scheduler.batcher.rows) == list(range(self.capacity.max_num_seqs))

    def check_blocks(self):
        """Each block is in exactly one state, and its count of holders is true."""
        scheduler, pool = self.scheduler, self.scheduler.batcher.kv.blocks
        sequences = {*scheduler.sequences(), *(each for batch in scheduler._in_flight for each in batch.sequences)}
        tables = (zip(each.first_blocks, each.block_tables, strict=True) for each in sequences)
        held = Counter(block for own in tables for first, table in own for block in table[first:])
        for each in getattr(scheduler.batcher.kv, "_states", {}).values():
            held.update([*each.working, *each.source, *(block for one in each.in_flight for block in one.blocks)])
            assert pool._key_of.keys().isdisjoint(each.working)
        everything = range(self.capacity.pool.num_blocks)
        assert pool._ref_counts == [held[block] for block in everything]
        assert sorted([*held, *pool._empty, *pool._evictable]) == list(everything)
        assert scheduler.batcher.reserved == sum(each.reserve for each in sequences)
        assert {block: key for key, block in pool._block_of.items()} == pool._key_of

    def check_outputs(self):
        for client in self.clients.values():
            prompt, siblings = client.choice.prompt, len(client.request.choices) > 1
            if client.reason is Reason.POISON_REQUEST:
                assert {POISON, DECODE_POISON, LATE_POISON} & set(prompt), "a harmless request was taken for poison"
            if NAN in prompt or POISON in prompt:
                assert not client.tokens
                assert client.reason in (Reason.CLIENT_DISCONNECTED, Reason.REQUEST_FAILED, Reason.POISON_REQUEST)
                continue
            tokens, scores = oracle(client.request, client.choice, client.grammar, self.capacity.pool)
            if client.reason in (Reason.STOP, Reason.LENGTH):
                assert (client.tokens, client.scores) == (tokens, scores)
                stopped = bool(set(tokens[-1:]) & set(client.request.sampling.stop_token_ids))
                assert client.reason is (Reason.STOP if stopped else Reason.LENGTH)
            else:
                assert client.tokens == tokens[: len(client.tokens)]
            if client.reason is Reason.REQUEST_FAILED:
                assert client.grammar.fails_at == len(client.tokens) or (
                    siblings and client.grammar.fails_at is not None
                )

    def _new_scheduler(self):
        scheduler = Scheduler(self.capacity, self.cost, self.now)
        if self.limits:
            scheduler.tuner.start(self.limits, ((Proposal(0, 1, 2, 2), DRAFT_S), (Proposal(0, 0, 64, 64), DRAFT_S)))
            scheduler.restarted(self.capacity, self.now)
        return scheduler

    def _new_worker(self):
        return FakeWorker(self.capacity, self._guess)

    def _guess(self, admission, tokens, count):
        """A lookup may find fewer than it was asked for."""
        rng, prompt = self.random, tuple(tokens[: admission.prompt_len])
        key = admission.sampling.seed, admission.draw, prompt
        if key not in self._continuations:
            client = next(
                c for c in self.clients.values() if (c.request.sampling.seed, c.choice.draw, c.choice.prompt) == key
            )
            self._continuations[key] = oracle(client.request, client.choice, client.grammar, self.capacity.pool)[0]
        right = self._continuations[key][len(tokens) - len(prompt) :] + [1] * count
        found = rng.choice([count, count, rng.randint(0, count)]) if self.limits.method == "ngram" else count
        return [
            token if rng.random() < self.acceptance else (token + rng.choice([1, 2])) % VOCAB for token in right[:found]
        ]

    def _restart(self, pause_s, kv_kept):
        self.crashes += 1
        self.scheduler.crashed(self.now)
        self.now += pause_s
        self.scheduler.restarted(self.capacity, self.now, kv_kept)
        self._epoch_began = len(self.to_driver) + sum(isinstance(each, SchedulerOutput) for each in self.to_worker)
        self._deliver()

    def _send(self, message):
        self.to_worker.extend(self._decoder.feed(encode(message)))

    def _deliver(self):
        for output in self.scheduler.take_outputs():
            client = self.clients[output.request_id, output.choice]
            assert client.reason is None, "an output came after the end"
            if output.note and output.reason:
                for choice in client.request.choices:
                    sibling = self.clients[output.request_id, choice.index]
                    sibling.reason = sibling.reason or output.reason
            elif output.note:
                client.ran |= output.note.event is Event.STARTED
                if output.note.crash_record:
                    self._crash_records[output.request_id] = output.note.crash_record
            client.times += [self.now] * len(output.tokens)
            client.tokens += output.tokens
            client.scores += output.prompt_logprobs
            client.cached_tokens += output.cached_tokens
            client.reason = output.reason


def roomy(num_blocks=200, windows=(None,), num_host_blocks=0, state_blocks=0, method=None, **changes):
    sizes = {"max_num_seqs": 16, "max_num_batched_tokens": 16} | changes
    pool = KVPool(num_blocks, 4, windows, num_host_blocks, state_blocks, checkpoint_interval=16)
    return World(0, Capacity(pool, vocab_size=VOCAB, **sizes), method=method)
