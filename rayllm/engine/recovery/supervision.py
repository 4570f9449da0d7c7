"""What a model's supervisor knows and decides. It has no I/O, and Unix time is an argument."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rayllm.engine.recovery.poison import PoisonList
from rayllm.engine.recovery.policy import STALL_S, Order, RestartPolicy
from rayllm.protocol.health import EngineStatus, Recovery, Scope, State

logger = logging.getLogger(__name__)

UNRESPONSIVE_S = 3.0  # of silence, after which a replica is passed over
LOST_S = 15.0  # of silence, after which it is replaced
SETTLE_S = 2.5  # for every ingress to say what a replica's loss cost it
_KEPT = 64


@dataclass(frozen=True, slots=True)
class Heartbeat:
    replica: str
    actor: str  # its name in Ray
    pid: int
    node: str
    engine: EngineStatus
    poison: dict[str, float]
    checkpoint: str = ""
    command_done: str = ""  # the id of the last
    drained: bool = False  # by an admin
    prefills: bool = False  # it computes prompts for the others, and takes no request itself


@dataclass(frozen=True, slots=True)
class FailoverStats:
    """What one replica's loss has cost one ingress so far."""

    waiting: int = 0  # requests that have yet to move on
    resumed: int = 0
    began_at: float = 0.0
    moved_on_at: float = 0.0  # when the last of them did


@dataclass(frozen=True, slots=True)
class ModelView:
    state: State = State.LOADING
    detail: str = "waiting for a replica to start"
    started_at: float | None = None  # when its first loading ended, or was found not to be due
    replicas: tuple[Heartbeat, ...] = ()
    recoveries: tuple[Recovery, ...] = ()
    supervisor_pid: int | None = None

    def outline(self) -> object:
        """The parts whose change is urgent."""
        return self.state, [(each.replica, each.engine.state, sorted(each.engine.adapters)) for each in self.replicas]


@dataclass(slots=True)
class _Watched:
    beat: Heartbeat
    heard_at: float
    policy: RestartPolicy


@dataclass(slots=True)
class _Loss:
    cause: str
    began_at: float
    noticed_at: float
    ready_at: float | None = None
    failovers: dict[str, FailoverStats] = field(default_factory=dict)  # by ingress


class Supervision:
    def __init__(self, max_restarts: int) -> None:
        self.poison = PoisonList()
        self._max_restarts = max_restarts
        self._watched: dict[str, _Watched] = {}
        self._gone: dict[str, None] = {}  # so that a late heartbeat does not bring one back
        self._losses: dict[str, _Loss] = {}
        self._accounted: dict[str, float] = {}  # replica -> the end of its last recorded loss
        self._recoveries: dict[str, Recovery] = {}
        self._started_at: float | None = None
        self._without_replicas = State.LOADING  # its state while none is ready
        self._failure: str | None = None  # stands until some replica is ready

    def heartbeat(self, beat: Heartbeat, now: float) -> Order | None:
        if beat.replica in self._gone:
            return None
        watched = self._watched.setdefault(beat.replica, _Watched(beat, now, RestartPolicy(self._max_restarts)))
        watched.beat, watched.heard_at = beat, now
        self.poison.merge(beat.poison, now)
        self._remember(beat.engine.recoveries)
        if beat.prefills:  # the model serves without it, so its state is not the model's
            return watched.policy.decide(beat.engine, now)
        if self._without_replicas is State.SCALED_TO_ZERO:
            self._without_replicas = State.LOADING
        if beat.engine.state is State.FAILED:
            self._failure, self._started_at = beat.engine.detail, self._started_at or now
            self.retire(beat.replica)
            return None
        if beat.engine.state is State.READY:
            self._failure, self._started_at, self._without_replicas = None, self._started_at or now, State.RECOVERING
            for loss in self._losses.values():
                loss.ready_at = loss.ready_at or now
        order = watched.policy.decide(beat.engine, now)
        if order and order.action == "give_up":
            if beat.engine.state is not State.LOADING:  # in which case the replica says so itself
                logger.error("Giving up replica %s, which Serve will replace: %s", beat.replica, order.cause)
            self._failure, self._started_at = order.cause, self._started_at or now
        return order

    @property
    def missing_replicas(self) -> bool:
        """It has no replica, and is not known to be scaled to zero."""
        return (
            all(each.beat.prefills for each in self._watched.values())
            and self._without_replicas is not State.SCALED_TO_ZERO
        )

    def scaled_to_zero(self, now: float) -> None:
        self._failure, self._started_at, self._without_replicas = None, self._started_at or now, State.SCALED_TO_ZERO

    def silent(self, now: float) -> list[tuple[Heartbeat, float]]:
        """Replicas that have missed a heartbeat, and for how many seconds they have been silent."""
        return [(each.beat, now - each.heard_at) for each in self._watched.values() if now - each.heard_at > 1.5]

    def reset_heartbeat_timers(self, now: float) -> None:
        """The supervisor itself was held up, so the missing heartbeats say nothing of the replicas."""
        for watched in self._watched.values():
            watched.heard_at = now

    def retire(self, replica: str) -> None:
        self._watched.pop(replica, None)
        self._gone = dict.fromkeys([*self._gone, replica][-_KEPT:])

    def lose(self, replica: str, cause: str, now: float) -> None:
        watched = self._watched.get(replica)
        if watched and watched.heard_at > self._accounted.get(replica, 0.0):
            loss = self._losses.setdefault(replica, _Loss(cause, watched.heard_at, now))
            loss.cause = cause
            if (stalled_s := watched.beat.engine.stalled_s) >= STALL_S:  # it fell silent long before its link did
                loss.began_at = watched.heard_at - stalled_s
        self.retire(replica)

    def add_failovers(self, ingress: str, failovers: Mapping[str, FailoverStats], now: float) -> None:
        for replica, failover in failovers.items():
            if failover.began_at > self._accounted.get(replica, 0.0):
                loss = self._losses.setdefault(replica, _Loss("the replica stopped answering", failover.began_at, now))
                loss.failovers[ingress] = failover

    def close_losses(self, now: float) -> None:
        """Write the one entry for each lost replica whose requests have all moved on."""
        for replica, loss in list(self._losses.items()):
            failovers = loss.failovers.values()
            if loss.ready_at is None or now - loss.noticed_at < SETTLE_S or any(each.waiting for each in failovers):
                continue
            began_at = min([loss.began_at, *(failover.began_at for failover in failovers)])
            ended_at = max((failover.moved_on_at for failover in failovers), default=loss.ready_at)
            ready_at = min(loss.ready_at, ended_at)
            resumed = sum(failover.resumed for failover in failovers)
            times = round(ready_at - began_at, 3), round(ended_at - ready_at, 3), now
            recovery = Recovery(f"{replica}@{began_at:.0f}", replica, Scope.REPLICA, loss.cause, None, resumed, *times)
            logger.warning("%s", recovery.describe())
            self._remember((recovery,))
            del self._losses[replica]
            self._accounted = dict([*self._accounted.items(), (replica, ended_at)][-_KEPT:])

    def view(self, now: float) -> ModelView:
        replicas = []
        for watched in self._watched.values():
            engine = replace(watched.beat.engine, recoveries=())
            if (silent_s := now - watched.heard_at) > UNRESPONSIVE_S:
                detail, stalled_s = f"no heartbeat for {silent_s:.0f} s", engine.stalled_s + silent_s
                engine = replace(engine, state=State.UNRESPONSIVE, detail=detail, stalled_s=stalled_s)
            replicas.append(replace(watched.beat, engine=engine, poison={}))
        detail = next((each.engine.detail for each in replicas if each.engine.detail), ModelView().detail)
        if any(each.engine.state is State.READY and not each.prefills for each in replicas):
            state, detail = State.READY, ""
        elif self._failure:
            state, detail = State.FAILED, self._failure
        else:
            state = self._without_replicas
            detail = "scaled to zero, until a request comes" if state is State.SCALED_TO_ZERO else detail
        return ModelView(state, detail, self._started_at, tuple(replicas), tuple(self._recoveries.values()))

    def _remember(self, recoveries: tuple[Recovery, ...]) -> None:
        if any(recovery.id not in self._recoveries for recovery in recoveries):
            merged = self._recoveries | {recovery.id: recovery for recovery in recoveries}
            self._recoveries = dict(sorted(merged.items(), key=lambda entry: entry[1].ended_at)[-_KEPT:])
