"""How busy an engine is: in tokens for the routers, and in replicas for the autoscaler. Any thread may ask."""

from rayllm.core.cost import CostModel
from rayllm.core.scheduler import Scheduler
from rayllm.engine.recovery.watchdog import Watchdog
from rayllm.protocol.health import SEQUENCE_TOKENS

TARGET_USE = 0.8  # of whichever resource is scarcest
QUEUED_S = 10.0  # of prompts that wait for prefill: as much as one replica should hold
_CONTEXT_PER_TOKEN = 16  # tokens of held context that weigh as much as one of a prompt


class LoadMeter:
    def __init__(self, scheduler: Scheduler, cost: CostModel, watchdog: Watchdog, now: float) -> None:
        self._scheduler = scheduler
        self._cost = cost
        self._watchdog = watchdog
        self._last = now, watchdog.steps, watchdog.worked_s

    def tokens(self) -> int:
        """The work that a new request would wait for or run beside, in prompt tokens."""
        sequences, uncomputed, held = self._backlog()
        return uncomputed + SEQUENCE_TOKENS * sequences + held // _CONTEXT_PER_TOKEN

    def replicas(self, now: float) -> float:
        """How many replicas like this one its work needs, going by its queue and by the time since the last call."""
        batcher, rates = self._scheduler.batcher, self._cost.rates
        (then, steps, worked_s), self._last = self._last, (now, self._watchdog.steps, self._watchdog.worked_s)
        sequences, uncomputed, _ = self._backlog()
        pool, waiting = batcher.capacity.pool, len(batcher.waiting)
        blocks = pool.num_blocks - batcher.kv.free + waiting * pool.blocks_for(batcher.waiting.tokens // (waiting or 1))
        # Reading the weights takes as long for one stream as for all, so that part of a step is not use.
        computing_s = self._watchdog.worked_s - worked_s - (self._watchdog.steps - steps) * rates.step
        use = max(
            max(0.0, computing_s) / max(now - then, 1e-3),
            uncomputed * rates.token / QUEUED_S,
            blocks / max(pool.num_blocks, 1),
            sequences / max(batcher.capacity.max_num_seqs, 1),
        )
        # One sequence cannot use two replicas. And a queue grows for as long as a new replica loads, so it overstates
        # the need: a fleet at most doubles at a time.
        return min(use / TARGET_USE, max(sequences, 1), 2)

    def _backlog(self) -> tuple[int, int, int]:
        """Sequences, their uncomputed prompt tokens, and the tokens that they hold in the KV cache."""
        batcher = self._scheduler.batcher
        running, pool = list(batcher.running), batcher.capacity.pool
        uncomputed = max(0, batcher.waiting.tokens - batcher.imports.pending_tokens)
        uncomputed += sum(sequence.num_uncomputed_tokens for sequence in running)
        held = (pool.num_blocks - batcher.kv.free) * pool.block_size // len(pool.windows)
        return len(running) + len(batcher.waiting), uncomputed, held
