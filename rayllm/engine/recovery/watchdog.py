"""Telling a hung step from a long one, and from one that a busy machine holds up. Time is an argument."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rayllm.core.cost import CostModel, Work
from rayllm.protocol.speculation import Speculated
from rayllm.protocol.step import SchedulerOutput
from rayllm.telemetry.activity import Activity, describe_stacks

HANG_FACTOR = 10  # a step that keeps its device busy may be silent for this many times its predicted time
_LOOK_S = 0.5  # of silence, before the workers are observed, and between observations
_LONGEST_INTERVAL_S = 2.0  # a longer one means that the driver was held up too


@dataclass(frozen=True, slots=True)
class StepHang:
    cause: str
    rank: int | None  # None where no one rank can be named
    stacks: str


@dataclass(slots=True)
class _Silence:
    """The time since the workers' last message, less what they spent waiting for a core or a disk."""

    looked_at: float
    seen: list[Activity]
    counted_s: float
    idle_s: float = 0.0  # the last part of it, in which no rank computed anything

    def look(self, seen: list[Activity], on_cpu: bool, now: float) -> None:
        pairs = list(zip(self.seen, seen, strict=True))
        interval_s = min(now - self.looked_at, _LONGEST_INTERVAL_S)
        self.looked_at, self.seen = now, seen
        frozen = any(before.stopped and after.stopped for before, after in pairs)
        if not frozen and any(after.reads > before.reads for before, after in pairs):
            return
        if not frozen and any(each.runnable for each in seen):
            interval_s = min(interval_s, max(0.0, *(after.cpu_s - before.cpu_s for before, after in pairs)))
        self.counted_s += interval_s
        # A host that sleeps while its GPU works is not idle.
        idle = frozen or (on_cpu and all(after.cpu_ticks == before.cpu_ticks for before, after in pairs))
        self.idle_s = self.idle_s + interval_s if idle else 0.0


class Watchdog:
    """Follows every step that workers have not answered, those of past epochs too.

    Workers report as they finish layers, so a long step on a CPU is not silent. `observe` takes whether to get stacks.
    """

    def __init__(
        self, floor_s: float, cost: CostModel, observe: Callable[[bool], list[Activity]], stages: int = 1
    ) -> None:
        self.floor_s, self._stages = floor_s, stages
        self._cost = cost
        self._observe = observe
        self._unanswered: deque[Work] = deque()
        self._heard_at = 0.0
        self._silence: _Silence | None = None
        self.since = 0.0  # when the oldest of them could begin
        self.steps = 0  # answered so far, and the time that they took
        self.worked_s = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._unanswered)

    def sent(self, step: SchedulerOutput, now: float) -> None:
        if not self._unanswered:
            self.since = now
            self.advanced(now)
        self._unanswered.append(Work.of(step))

    def advanced(self, now: float) -> None:
        self._heard_at, self._silence = now, None

    def answered(self, elapsed_s: float, now: float, speculated: Speculated | None = None) -> None:
        work = self._unanswered.popleft()
        if speculated:
            tokens = work.tokens - speculated.skipped
            work = work._replace(tokens=tokens, pairs=work.pairs * tokens // work.tokens)
            self.worked_s += speculated.draft_s
        self._cost.observe(work, elapsed_s)
        self.steps += 1
        self.worked_s += elapsed_s
        self.since = now
        self.advanced(now)

    def clear(self) -> None:
        self._unanswered.clear()

    def check(self, on_cpu: bool, now: float) -> StepHang | None:
        silence = self._silence
        if not self._unanswered or now - (silence.looked_at if silence else self._heard_at) < _LOOK_S:
            return None
        predicted_s = self._stages * self._cost.rates.of(self._unanswered[0])
        if silence is None:
            # A GPU's host queues all the layers at once, so a healthy step is silent for as long as it runs.
            usual_s = _LOOK_S if on_cpu else max(_LOOK_S, min(2 * predicted_s, self.floor_s))
            if now - self._heard_at >= usual_s:
                self._silence = _Silence(now, self._observe(False), usual_s)
            return None
        before = silence.seen
        silence.look(self._observe(False), on_cpu, now)
        idle = silence.idle_s >= max(self.floor_s - _LOOK_S, _LOOK_S)
        if not idle and silence.counted_s < max(self.floor_s, HANG_FACTOR * predicted_s):
            return None
        seen = self._observe(True)
        pairs = zip(before, seen, strict=True)
        if not idle and any(new.compiling and (new.runnable or new.cpu_ticks > old.cpu_ticks) for old, new in pairs):
            self.advanced(now)
            return None
        cause = (
            f"a step hung: it was predicted to take {predicted_s:.2f} s, but made no progress for "
            f"{now - self._heard_at:.1f} s (see `step_timeout_s`)"
        )
        stacks = describe_stacks([("in a step", each) for each in seen])
        return StepHang(cause, _culprit(seen, on_cpu), stacks)


def _culprit(seen: list[Activity], on_cpu: bool) -> int | None:
    """On GPUs the wait for another rank is on the device, so stacks do not show who causes it."""
    ranks = [rank for rank, each in enumerate(seen) if each.stopped or len(seen) == 1]
    if not ranks and on_cpu:
        ranks = [rank for rank, each in enumerate(seen) if not each.waits_for_ranks]
    return ranks[0] if len(ranks) == 1 else None
