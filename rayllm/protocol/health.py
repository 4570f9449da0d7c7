"""What an engine reports about itself, and what its supervisor may order."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from rayllm.protocol.channel import Address
from rayllm.protocol.request import Limits
from rayllm.protocol.startup import Feature

SEQUENCE_TOKENS = 64  # what one sequence adds to an engine's load, which is counted in prompt tokens

Command = Literal["drain", "resume", "restart", "reset_prefix_cache"]  # an admin's, for a replica


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"
    RECOVERING = "recovering"
    DRAINING = "draining"
    UNRESPONSIVE = "unresponsive"
    FAILED = "failed"
    SCALED_TO_ZERO = "scaled_to_zero"  # of a model, never of a replica


class Scope(StrEnum):
    """The levels of recovery: what has to be replaced."""

    LOOP = "loop"
    WORKERS = "workers"
    REPLICA = "replica"


class Cause(StrEnum):
    """The kinds of fault that restarts are counted by."""

    LOOP_FAULT = "loop_fault"
    WORKER_FAULT = "worker_fault"  # it died, or raised
    WORKER_HANG = "worker_hang"
    REPLICA_LOST = "replica_lost"


@dataclass(frozen=True, slots=True)
class Fault:
    """The engine has stopped, and waits for an order."""

    number: int  # of the engine's faults, from 1; an order names it, so that a repeated one does nothing
    scope: Scope
    cause: str
    rank: int | None
    failed_restarts: int  # in a row, up to this fault
    bad_config: bool = False


@dataclass(frozen=True, slots=True)
class Recovery:
    id: str
    replica: str
    scope: Scope
    cause: str
    rank: int | None
    resumed: int  # requests
    pause_s: float  # from the last progress until an engine was ready again
    recompute_s: float  # from then until every resumed request had moved on
    ended_at: float  # Unix time

    def describe(self) -> str:
        replaced = {Scope.LOOP: "restarting the loop", Scope.WORKERS: "new workers", Scope.REPLICA: "another replica"}
        return (
            f"Recovered by {replaced[self.scope]}. Cause: {self.cause.rstrip('.')}. Replica: {self.replica}. "
            f"Rank: {'none' if self.rank is None else self.rank}. Pause: {self.pause_s:.2f} s, "
            f"then {self.recompute_s:.2f} s of recomputing. Requests resumed: {self.resumed}."
        )


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Why an engine is saturated."""

    bottleneck: Literal["prefill", "decode", "kv_cache"]
    load: float  # the rate at which work keeps arriving, over the rate at which it is done; near 0 after a burst
    more_replicas: int  # that would carry it, for each one like this
    message: str


@dataclass(frozen=True, slots=True)
class Disabled:
    """A feature that was turned off because a start failed with it."""

    feature: Feature
    cost: str
    setting: str  # that turns it off from the first try
    cause: str

    def describe(self) -> str:
        return f"`{self.feature}` is off: {self.cost}. To start without it, set `{self.setting}`."


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    rank: int
    pid: int
    node: str


@dataclass(frozen=True, slots=True)
class StandbyStatus:
    state: Literal["starting", "ready", "cold"]  # a cold one has only imported its libraries
    workers: tuple[WorkerInfo, ...]


@dataclass(frozen=True, slots=True)
class SpeculationStats:
    method: str
    drafts: int  # that were verified
    draft_tokens: int
    accepted_by_position: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class EngineStatus:
    state: State
    detail: str  # how far loading has got, or what went wrong
    limits: Limits | None
    workers: tuple[WorkerInfo, ...]
    running: int  # sequences, as is `waiting`
    waiting: int
    kv_cache_usage: float  # the share of blocks that sequences hold
    preemptions: int
    recomputed_tokens: int  # that preemption made it compute again
    swapped_in_tokens: int
    diagnosis: Diagnosis | None
    restarts: int
    stalled_s: float  # since the loop's last iteration; 0 while it has nothing to do
    fault: Fault | None
    recoveries: tuple[Recovery, ...]  # the latest few
    step_s: float = 0.0  # how long the oldest unfinished step has run
    restart_causes: tuple[tuple[Cause, int], ...] = ()  # `restarts`, by cause
    prefix_cache_tokens: int = 0  # the most that it can hold, in host memory too
    disabled: tuple[Disabled, ...] = ()
    notices: tuple[str, ...] = ()  # of its workers' last start
    standbys: tuple[StandbyStatus, ...] = ()
    keepers: tuple[int, ...] = ()  # the process ids of those that live
    crash_recomputed_tokens: int = 0
    speculation: SpeculationStats | None = None
    adapters: tuple[str, ...] = ()  # the keys of those that its workers hold
    load_tokens: int = 0  # the work that a new request would wait for or run beside
    kv_format: str = ""
    kv_address: Address | None = None  # from which other replicas pull blocks
    kv_transferred_tokens: int = 0  # that sequences here did not compute, because another replica had
    kv_transfer_failures: int = 0
