"""The engine loop: a thread that feeds a scheduler's steps to workers, and its outputs to a callback."""

import ctypes
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rayllm.config import ModelConfig
from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel, Work
from rayllm.core.scheduler import Scheduler
from rayllm.engine.executor import Executor
from rayllm.engine.load import LoadMeter
from rayllm.engine.queue_positions import QueuePositions
from rayllm.engine.recovery.outages import Outages
from rayllm.engine.recovery.policy import STALL_S, Order
from rayllm.engine.recovery.watchdog import StepHang, Watchdog
from rayllm.engine.saturation import Saturation
from rayllm.engine.transfer.loop_access import LoopAccess
from rayllm.engine.transfer.receiver import Receiver
from rayllm.engine.transfer.source import Source
from rayllm.engine.worker_manager import WorkerManager
from rayllm.engine.workers import News, WorkerFault, WorkerHang
from rayllm.errors import Reason, RequestError
from rayllm.protocol.channel import Address
from rayllm.protocol.constraint import Constraint
from rayllm.protocol.health import Cause, EngineStatus, Fault, Scope, State
from rayllm.protocol.request import KVSource, Output, Request
from rayllm.protocol.startup import Progress, Stage
from rayllm.protocol.step import Masks, ModelRunnerOutput, Prefetched, Ready, SchedulerOutput
from rayllm.protocol.transfer import KVReadDone
from rayllm.telemetry.activity import Activity

logger = logging.getLogger(__name__)

_TICK_S = 0.25  # the longest wait for a message while there is work, so that deadlines are kept
_HOUSEKEEPING_S = 90.0  # that an iteration may spend in ending or launching workers
_COMMANDS_S = 0.004  # of each iteration, so that a burst of arrivals does not hold up the steps


class LoopStalled(Exception):
    """Raised inside the loop's thread, wherever it is stuck."""

    def __str__(self) -> str:
        return "it stopped turning, and was interrupted"


class Engine:
    """Any thread may call the public methods; they leave a command for the loop. The callbacks run in its thread.

    After a fault the engine keeps its requests, takes new ones, and waits for an order: whether and when to
    restart is the supervisor's decision.
    """

    def __init__(
        self,
        config: ModelConfig,
        executor: Executor,
        deliver: Callable[[list[Output]], None],
        changed: Callable[[], None],
        name: str = "engine",
        host: str = "127.0.0.1",
        transfers: bool = False,
    ) -> None:
        """With `transfers`, it exchanges KV blocks with other engines."""
        self._config = config
        self._deliver = deliver
        self._changed = changed
        self._workers = WorkerManager(config, executor, host, transfers)
        self._cost = cost = CostModel()
        self._watchdog = Watchdog(config.step_timeout_s, cost, self._observe, config.pipeline_parallel_size)
        self._saturation = Saturation(config.name)
        self._outages = Outages(name)
        self._commands: deque[Callable[[], None]] = deque([self._start_workers])
        self._scheduler = Scheduler(Capacity(), cost, monotonic())
        self.meter = LoadMeter(self._scheduler, cost, self._watchdog, monotonic())
        access = LoopAccess(self._scheduler, self._command)
        self._receiver = Receiver(access, self._workers.send)
        self.kv_source = (
            Source(access, host, lambda request: self._add(request, None), self._kv_ends) if transfers else None
        )
        self._ready: Ready | None = None
        self._state = State.LOADING
        self._detail = Stage.START.value
        self._fault: Fault | None = None
        self._restarts = 0
        self._cause = Cause.LOOP_FAULT  # of the fault
        self._causes: Counter[Cause] = Counter()
        self._positions = QueuePositions()
        self._masks_pending = 0
        self._iterated_at = monotonic()
        self._had_work = self._delivering = self._idle = False
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="rayllm-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, constraint: Constraint | None = None) -> None:
        self._command(lambda: self._add(request, constraint))

    def abort(self, request_id: str, choice: int | None = None) -> None:
        self._command(lambda: self._scheduler.abort(request_id, choice))

    def hand_over(self) -> None:
        """Every request ends here with a note, by which another engine can take it and pull its blocks."""

        def hand_over() -> None:
            source = self.kv_source
            pulls = self._scheduler.hand_over(KVSource(source.address) if source else None)
            if source:
                source.expect(pulls)

        self._command(hand_over)

    def reset_prefix_cache(self) -> None:
        self._command(self._scheduler.reset_prefix_cache)

    def reconfigure(self, config: ModelConfig) -> None:
        """It may differ only in the `LIVE_SETTINGS`."""

        def apply() -> None:
            self._config = self._workers.config = config
            self._watchdog.floor_s = config.step_timeout_s
            if self._ready:
                self._scheduler.set_limits(Capacity.of(config, self._ready))

        self._command(apply)

    def obey(self, order: Order) -> bool:
        """False for an order that only the engine's owner can carry out."""
        if order.action == "restart":
            self._command(lambda: self._restart(order.fault_number))
        elif order.action == "interrupt" and self._stalled_s() >= STALL_S:  # it may have moved on meanwhile
            # This turns a stall into a fault when the loop next runs Python code, which may be never.
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(LoopStalled))
        return order.action in ("restart", "interrupt")

    def close(self) -> None:
        self._closed = True
        self._workers.wake()
        if self._thread is not threading.current_thread():  # a finalizer can run anywhere
            self._thread.join(timeout=60)

    def status(self) -> EngineStatus:
        """Read from the state as it stands, so it is true even while the loop is stuck."""
        scheduler = self._scheduler
        batcher = scheduler.batcher
        blocks, running = batcher.capacity.pool.num_blocks, len(batcher.running)
        return EngineStatus(
            state=self._state,
            detail=self._detail,
            limits=self._ready.limits if self._ready else None,
            workers=self._workers.workers,
            running=running,
            waiting=max(0, sum(map(len, list(scheduler.requests.values()))) - running),
            kv_cache_usage=1 - batcher.kv.free / blocks if blocks else 0.0,
            preemptions=scheduler.totals["preemptions"],
            recomputed_tokens=scheduler.totals["recomputed_tokens"],
            swapped_in_tokens=scheduler.totals["swapped_in_tokens"],
            diagnosis=self._saturation.diagnosis,
            restarts=self._restarts,
            stalled_s=self._stalled_s(),
            fault=self._fault,
            recoveries=self._outages.recoveries,
            step_s=monotonic() - self._watchdog.since if self._watchdog.busy else 0.0,
            restart_causes=tuple(self._causes.items()),
            prefix_cache_tokens=batcher.capacity.prefix_cache_tokens,
            disabled=self._workers.fallbacks.disabled,
            notices=self._ready.notices if self._ready else (),
            standbys=self._workers.standbys,
            keepers=self._workers.memory.pids,
            crash_recomputed_tokens=scheduler.totals["crash_recomputed_tokens"],
            speculation=scheduler.tuner.stats(),
            adapters=batcher.prefetches.adapters,
            load_tokens=self.meter.tokens(),
            kv_format=self._ready.kv_format if self._ready else "",
            kv_address=self.kv_source.address if self.kv_source else None,
            kv_transferred_tokens=scheduler.totals["kv_transferred_tokens"],
            kv_transfer_failures=scheduler.totals["kv_transfer_failures"],
        )

    def _kv_ends(self) -> tuple[str, tuple[Address, ...]]:
        if self._state is not State.READY or self._ready is None:
            raise ConnectionError("the engine is not ready")
        return self._ready.kv_format, self._workers.kv_addresses

    def _stalled_s(self) -> float:
        waited_s = monotonic() - self._iterated_at
        starting = self._state is not State.READY and self._thread.is_alive() and waited_s < _HOUSEKEEPING_S
        return 0.0 if starting or self._idle else waited_s

    def _command(self, command: Callable[[], None]) -> None:
        self._commands.append(command)
        self._workers.wake()

    def _run(self) -> None:
        while not self._closed:
            try:
                self._iterate()
            except WorkerFault as fault:
                self._cause = Cause.WORKER_HANG if isinstance(fault, WorkerHang) else Cause.WORKER_FAULT
                self._stop(Scope.WORKERS, str(fault), fault.rank, fault.bad_config, self._log_fault(fault))
            except Exception as error:
                logger.exception("The engine loop raised.")
                self._cause = Cause.LOOP_FAULT
                # Only workers that were serving can be kept: any other group is in an unknown stage of starting.
                scope = Scope.LOOP if self._state is State.READY else Scope.WORKERS
                if self._delivering:  # only the ingress knows which tokens arrived, so it must do the resuming
                    scope = Scope.REPLICA
                self._stop(scope, f"the engine loop raised {type(error).__name__}: {error}")
        if self.kv_source:
            self.kv_source.close()
        self._workers.close()

    def _iterate(self) -> None:
        scheduler = self._scheduler
        if self._state is State.READY and not (self._had_work or self._commands or self._outages.open):
            with self._waiting():  # an idle engine uses no CPU
                self._workers.wait()
        for message in self._workers.poll(0 if self._commands else _TICK_S):
            self._receive(message, monotonic())
        now = self._iterated_at = monotonic()
        for _ in range(len(self._commands)):
            self._commands.popleft()()
            if monotonic() - now > _COMMANDS_S:
                break
        scheduler.expire(now)
        self._saturation.check(scheduler, now)
        if self._state is State.READY:
            self._flush()  # before scheduling, so that tokens never wait for a grammar's masks
            self._feed_workers(now)
            if scheduler.batcher.imports.begun:
                self._receiver.start_pulls(self._kv_ends()[0])
            self._flush()
            if positions := self._positions.updates(scheduler.batcher.waiting, now):
                self._deliver(positions)
            if self._outages.open and self._outages.caught_up(now):
                self._workers.replenish()
                self._changed()
        if not self._fault and self._ready and (hang := self._watchdog.check(self._ready.device == "cpu", now)):
            self._confirm(hang)
        self._flush()
        if self._had_work and not scheduler.requests and not self._watchdog.busy:
            self._changed()
        self._had_work = bool(scheduler.requests) or self._watchdog.busy

    def _confirm(self, hang: StepHang) -> None:
        """Taking stacks takes time, in which the workers may have answered."""
        heard = False
        for message in self._workers.poll(0):
            heard = True
            self._receive(message, monotonic())
        if not heard:
            raise WorkerHang(hang.cause, hang.rank, stacks=hang.stacks)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """This time is no stall."""
        self._idle = True
        try:
            yield
        finally:
            self._iterated_at, self._idle = monotonic(), False

    def _observe(self, stacks: bool) -> list[Activity]:
        with self._waiting():
            return self._workers.observe(stacks)

    def _feed_workers(self, now: float) -> None:
        while True:
            if masks := self._scheduler.masks():
                self._workers.send(masks)
                self._masks_pending -= 1
            step = self._scheduler.schedule(now)
            if step:
                self._flush()  # the note that a request runs alone must go before the step that may kill this process
            if prefetch := self._scheduler.prefetch():
                self._workers.send(prefetch)
            if step is None:
                return
            self._workers.send(step)
            self._masks_pending += bool(step.masked_rows)
            self._watchdog.sent(step, now)

    def _flush(self) -> None:
        self._delivering = True
        if outputs := self._scheduler.take_outputs():
            self._deliver(outputs)
        self._delivering = False

    def _add(self, request: Request, constraint: Constraint | None) -> None:
        try:
            self._scheduler.add(request, constraint, monotonic())
        except Exception:
            self._scheduler.requests.pop(request.id, None)  # the restart rebuilds all else
            self._scheduler.refuse(
                request, RequestError("The engine failed to take the request.", Reason.REQUEST_FAILED)
            )
            raise
        self._check_length(request)

    def _check_length(self, request: Request) -> None:
        """New workers may have found less memory than those for which the request was checked."""
        longest = max(len(choice.prompt) + choice.max_tokens for choice in request.choices)
        if self._ready and longest > (limit := self._ready.limits.max_model_len):
            message = f"The request may need {longest} tokens, but this replica has memory for only {limit}."
            self._scheduler.fail(request.id, Reason.REQUEST_FAILED, message)

    def _receive(self, message: News | ModelRunnerOutput, now: float) -> None:
        if isinstance(message, ModelRunnerOutput):
            self._watchdog.answered(message.elapsed_s, now, message.speculated)
            self._scheduler.commit(message, now)
            if self.kv_source:
                self.kv_source.stepped()
            if self._state is State.READY:
                self._outages.made_tokens()
        elif isinstance(message, KVReadDone):
            self._receiver.reported(message)
        elif isinstance(message, Prefetched):
            self._scheduler.prefetched(message)
        elif isinstance(message, Progress) and self._watchdog.busy:
            self._watchdog.advanced(now)
        elif isinstance(message, Progress) and self._state is not State.READY:
            if self._detail != (detail := message.describe()):
                self._detail = detail
                self._changed()
        elif isinstance(message, Ready):
            self._ready = message
            if self._state is State.LOADING:
                self._log_loaded(message)
            for tokens, elapsed_s in message.timings:
                self._cost.observe(Work.of(SchedulerOutput(0, 0, [0], [0], [tokens])), elapsed_s)
            self._scheduler.tuner.start(message.speculation, message.draft_timings)
            self._serve(now, kv_kept=self._workers.serves(message))
            if not self._outages.open:
                self._workers.replenish()

    def _log_loaded(self, ready: Ready) -> None:
        for notice in (*(each.describe() for each in self._workers.fallbacks.disabled), *ready.notices):
            logger.warning("%s: %s", self._config.name, notice)
        logger.info(
            "Loaded %s on %s in %s, with a context of %d tokens and a KV cache of %d.",
            self._config.name,
            ready.device,
            ready.dtype,
            ready.limits.max_model_len,
            ready.pool.tokens,
        )

    def _serve(self, now: float, kv_kept: bool) -> None:
        assert self._ready is not None
        self._scheduler.restarted(Capacity.of(self._config, self._ready), now, kv_kept)
        self._positions = QueuePositions()  # every waiting request must be told its position again
        for request in {sequence.request.id: sequence.request for sequence in self._scheduler.sequences()}.values():
            self._check_length(request)
        self._outages.ready(self._scheduler.sequences(), now)
        self._iterated_at = now
        self._state, self._detail = State.READY, ""
        self._changed()

    def _start_workers(self) -> None:
        self._detail = Stage.START.value
        if ready := self._workers.start():
            self._receive(ready, monotonic())

    def _log_fault(self, fault: WorkerFault) -> bool:
        """What cannot wait for the recovery's entry. True if the retry of a failed start will turn a feature off."""
        if fault.failed_in is None:
            if fault.stacks:
                logger.error("%s: %s\n%s", self._config.name, fault, fault.stacks)
            return False
        if fault.bad_config and self._state is State.LOADING:  # which the owner reports
            return False
        return self._workers.failed_start(fault)

    def _stop(
        self, scope: Scope, cause: str, rank: int | None = None, bad_config: bool = False, stepped_down: bool = False
    ) -> None:
        now = monotonic()
        began_at = min(self._iterated_at, self._watchdog.since if self._watchdog.busy else now)
        if self._state is not State.LOADING:
            self._state = State.RECOVERING
        elif bad_config:
            self._state = State.FAILED
        self._detail = cause
        explained = self._scheduler.crashed(now)
        self._receiver.reset()
        if scope is not Scope.LOOP:
            self._workers.stop()
            self._watchdog.clear()
        else:
            for _ in range(self._masks_pending):
                self._workers.send(Masks(b""))
        self._masks_pending = 0
        self._fault = self._outages.fault(scope, cause, rank, bad_config, explained, stepped_down, began_at, now)
        self._changed()

    def _restart(self, fault_number: int) -> None:
        fault = self._fault
        if fault is None or fault.number != fault_number or self._state is State.FAILED:
            return
        self._fault = None
        self._restarts += 1
        self._causes[self._cause] += 1
        if fault.scope is Scope.WORKERS:
            self._start_workers()
        else:
            self._serve(monotonic(), kv_kept=True)
