"""Whether the engine is saturated, by what, and what would help."""

import math
from collections import Counter, deque

from rayllm.core.batcher import Batcher
from rayllm.core.cost import Rates
from rayllm.core.scheduled_batch import ScheduledBatch
from rayllm.core.sequence import Sequence
from rayllm.protocol.health import Diagnosis

WINDOW_S = 20
LONG_WAIT_S = 2.0  # in the queue
_MIN_BUSY_S = 3.0  # of steps, to judge by


class BottleneckDetector:
    """Keeps counts for each of the last seconds: the work that came, the work done, and where the time went."""

    def __init__(self) -> None:
        self._seconds: deque[tuple[int, Counter[str]]] = deque(maxlen=WINDOW_S)

    def forget(self) -> None:
        """The engine has been idle, so what came before says nothing of what comes next."""
        self._seconds.clear()

    def arrived(self, sequences: list[Sequence], refused: bool, now: float) -> None:
        self._count(
            now,
            refused=int(refused),
            prompt_offered=sum(each.size for each in sequences if not each.choice.draw),
            output_offered=sum(each.expected_len - len(each.tokens) for each in sequences),
        )

    def stepped(self, batch: ScheduledBatch, elapsed_s: float, rates: Rates, now: float) -> None:
        decoding = batch.decoding
        decode_s = rates.decode_s(decoding, sum(batch.starts[:decoding])) if decoding else 0.0
        prefill_s = sum(map(rates.prefill_s, batch.starts[decoding:], batch.counts[decoding:]))
        self._count(
            now,
            steps=1,
            busy_ms=round(1000 * elapsed_s),
            prefill_ms=round(1000 * elapsed_s * prefill_s / (prefill_s + decode_s or 1)),
            prompt_done=sum(batch.counts[decoding:]),
            output_done=sum(batch.counts[:decoding]),
            **({f"lacked_{batch.lacked}_ms": round(1000 * elapsed_s)} if batch.lacked else {}),
        )

    def diagnose(self, batcher: Batcher, now: float) -> Diagnosis | None:
        totals = sum((counts for second, counts in self._seconds if now - second <= WINDOW_S), Counter[str]())
        busy_s, capacity, first = totals["busy_ms"] / 1000, batcher.capacity, batcher.waiting.first()
        if busy_s < _MIN_BUSY_S or not batcher.running:
            return None
        prefill, no_blocks, no_rows = (
            totals[name] / totals["busy_ms"] for name in ("prefill_ms", "lacked_blocks_ms", "lacked_rows_ms")
        )
        decode_s = busy_s * (1 - prefill) / totals["steps"]
        slow = decode_s > capacity.max_step_time_s and len(batcher.running) > 1
        if not (slow or totals["refused"] or (first and now - first.submitted_at > LONG_WAIT_S)):
            return None

        running, used = len(batcher.running), 1 - batcher.kv.free / capacity.pool.num_blocks
        by_prefill = prefill >= 0.5 and no_blocks + no_rows < 0.5
        unit = "prompt" if by_prefill else "output"
        rate = max(totals[f"{unit}_done"], 1) / busy_s
        load = self._arrival_rate(f"{unit}_offered", now) / rate
        more = max(1, math.ceil(load) - 1)
        arriving = f"{load:.1f} times as many keep arriving" if load > 1 else "is working off a backlog"
        facts = (
            f"It does {rate:,.0f} {unit} tokens/s, and {arriving}. "
            f"Running: {running}; waiting: {len(batcher.waiting)}; refused: {totals['refused']}."
        )
        replicas = f"{more} more replica{'s' * (more > 1)} like this one"
        if by_prefill:
            message = (
                f"Saturated by prefill compute, which takes {prefill:.0%} of the time. {facts} The KV cache is "
                f"{used:.0%} full and not the limit. What helps: {replicas}, a larger `tensor_parallel_size`, shorter "
                "prompts, or prompts that begin alike. `swap_space` helps only if long prompts come back."
            )
            return Diagnosis("prefill", load, more, message)
        if no_blocks >= max(no_rows, 0.25):
            message = (
                f"Saturated by KV memory: requests waited for it {no_blocks:.0%} of the time, and its "
                f"{capacity.pool.tokens:,} tokens hold only {running} of them. {facts} What "
                "helps: a larger `kv_cache_memory_bytes`, `gpu_memory_utilization` or `tensor_parallel_size`, or "
                f"{replicas}."
            )
            return Diagnosis("kv_cache", load, more, message)
        rows = f"a larger `max_num_seqs` (all {capacity.max_num_seqs} are in use), " if no_rows >= 0.25 else ""
        message = (
            f"Saturated by decoding, which takes {1 - prefill:.0%} of the time, {1000 * decode_s:.0f} ms a step. "
            f"{facts} What helps: {rows}{replicas}, or shorter outputs."
        )
        return Diagnosis("decode", load, more, message)

    def _arrival_rate(self, name: str, now: float) -> float:
        """The median over the window's thirds, so that one burst is not taken for lasting demand."""
        span_s = min(WINDOW_S, now - self._seconds[0][0])
        thirds = [0, 0, 0]
        for second, counts in self._seconds:
            if now - second <= span_s:
                thirds[min(int(3 * (now - second) / span_s), 2)] += counts[name]
        return 3 * sorted(thirds)[1] / span_s

    def _count(self, now: float, **amounts: int) -> None:
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append((int(now), Counter()))
        self._seconds[-1][1].update(amounts)
