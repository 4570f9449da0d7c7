"""An engine's workers through all its restarts: the group that serves, its standbys, and their keepers."""

import logging
import threading
from collections.abc import Iterator
from dataclasses import replace

from rayllm.config import ModelConfig
from rayllm.engine.executor import Executor
from rayllm.engine.recovery.fallbacks import Fallbacks
from rayllm.engine.recovery.kept_memory import KeptMemory
from rayllm.engine.recovery.standby import Standby
from rayllm.engine.workers import News, WorkerFault, WorkerGroup
from rayllm.protocol.channel import Address
from rayllm.protocol.health import StandbyStatus, WorkerInfo
from rayllm.protocol.step import Load, ModelRunnerOutput, Ready, ToWorker
from rayllm.telemetry.activity import Activity

logger = logging.getLogger(__name__)


class WorkerManager:
    """For the engine's thread. Others may call `wake`, and read its properties."""

    def __init__(self, config: ModelConfig, executor: Executor, host: str, transfers: bool = False) -> None:
        self._transfers = transfers
        self.config = config
        self._executor = executor
        self._host = host
        self._group: WorkerGroup | None = None
        self._standbys: list[Standby] = []
        self._woken = threading.Event()  # while there is no group to wait on
        self._loaded = False
        self.fallbacks = Fallbacks()
        self.memory = KeptMemory(config.name, executor)

    @property
    def workers(self) -> tuple[WorkerInfo, ...]:
        group = self._group
        return group.workers if group else ()

    @property
    def standbys(self) -> tuple[StandbyStatus, ...]:
        return tuple(each.status() for each in list(self._standbys))

    @property
    def kv_addresses(self) -> tuple[Address, ...]:
        return tuple(address for _, address in sorted(self._group.kv_addresses.items())) if self._group else ()

    def start(self) -> Ready | None:
        """A standby takes over if there is one. If that is not ready yet, Ready comes from `poll`."""
        group = self._take_standby()
        if not (group and group.ready):
            if group and isinstance(group.order, Load) and group.order.keepers != self.memory.addresses:
                group.close()
                group = None
            if not self.memory.addresses:
                self._close_standbys()  # they would hold the old memory while the new is loaded
        self._group = group = group or self._launch()
        if group.order is None:
            group.start(replace(self._load(), keepers=self.memory.renew(), calibrate=not self._loaded))
        return group.ready

    def serves(self, ready: Ready) -> bool:
        """True if these workers have the KV cache that the last ones left."""
        self._loaded = True
        self.fallbacks.started()
        return self.memory.serves(ready.kv_id)

    def replenish(self) -> None:
        """Call this once the engine has caught up, because a standby's start competes with it."""
        while len(self._standbys) < self.config.standby_workers:
            self._standbys.append(Standby(self.config.name, self._launch, self._standby_order, self._host))

    def stop(self) -> None:
        group, self._group = self._group, None
        if group and not self.memory.workers_ended(group.damage, exited=group.close()):
            self._close_standbys()

    def failed_start(self, fault: WorkerFault) -> bool:
        """Log it at once. True if the retry will turn a feature off."""
        assert fault.failed_in is not None
        may_help = self.config.max_restarts and not fault.bad_config
        disabled = self.fallbacks.step_down(fault.failed_in, str(fault)) if may_help else None
        retry = f"Trying again. {disabled.describe()}" if disabled else ""
        lines = f"{self.config.name} did not start: {fault}", retry, fault.stacks
        logger.error("%s", "\n".join(filter(None, lines)))
        if disabled:
            self._close_standbys()
        return disabled is not None

    def close(self) -> None:
        self._close_standbys()
        if self._group:
            self._group.close()
        self.memory.drop()

    def wake(self) -> None:
        if group := self._group:
            group.wake()
        else:
            self._woken.set()

    def send(self, message: ToWorker) -> None:
        assert self._group is not None
        self._group.send(message)

    def wait(self) -> None:
        assert self._group is not None
        self._group.wait()

    def poll(self, timeout_s: float) -> Iterator[News | ModelRunnerOutput]:
        if self._group:
            return self._group.poll(timeout_s)
        self._woken.wait(timeout_s)
        self._woken.clear()
        return iter(())

    def observe(self, stacks: bool) -> list[Activity]:
        assert self._group is not None
        return self._group.processes.observe(stacks)

    def _launch(self) -> WorkerGroup:
        return WorkerGroup(self.config, self._executor, self._host)

    def _load(self) -> Load:
        return Load(
            self.fallbacks.apply(self.config), calibrate=False, nvls=self.fallbacks.nvls, transfers=self._transfers
        )

    def _standby_order(self) -> Load | None:
        keepers = self.memory.addresses if self.memory.holds_kv else ()
        return replace(self._load(), keepers=keepers, standby=True) if keepers else None

    def _take_standby(self) -> WorkerGroup | None:
        if not self._standbys:
            return None
        best = max(self._standbys, key=lambda each: each.status().state == "ready")
        self._standbys.remove(best)
        return best.take()

    def _close_standbys(self) -> None:
        while self._standbys:
            if group := self._standbys.pop().take():
                group.close()
