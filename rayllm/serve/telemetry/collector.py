"""The telemetry collector, deployed once as `ledger`. It hosts the response store too. Its death loses only history."""

import asyncio
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray.serve.handle import DeploymentHandle

from rayllm.config import ServiceConfig
from rayllm.engine.recovery.supervision import ModelView
from rayllm.protocol.health import State
from rayllm.serve.garbage import YOUNG_IN_INGRESS, keep_collecting
from rayllm.serve.lifecycle import log_through_serve, pulse, repeat, wait_until
from rayllm.serve.responses.service import ResponseService
from rayllm.serve.rpc import ask, find_actor
from rayllm.serve.teams.limits import LEARNING_S, Account, Accounts, Ask, Verdict
from rayllm.serve.telemetry.ray_metrics import RayMetrics
from rayllm.telemetry.entry import Entry
from rayllm.telemetry.event_buffer import EventBatch
from rayllm.telemetry.history import Activity, History
from rayllm.telemetry.metrics import families
from rayllm.telemetry.request_store import ModelHealth, RequestStore, Totals

LISTEN_S = 5.0  # the longest that `listen` waits for a flush request
FLUSH_WAIT_S = 2.0  # the longest that a reader waits for the ingresses
CANCEL_S = 5.0  # and that `cancel` waits for the request's end
_LATE_S = 0.5  # after which Ray is asked whether the ingress is alive
_IDLE_REFRESH_S = 5.0

FlushId = tuple[str, int]  # the collector process that asked, and the flush's number


@dataclass(slots=True)
class _IngressState:
    actor: str  # its name in Ray
    answered: int = -1  # the number of the last flush that it made
    pending_since: float | None = None  # when it was first asked for a flush that it has not made


def health_of(view: ModelView | None) -> ModelHealth:
    if view is None or view.supervisor_pid is None:
        return ModelHealth()
    return ModelHealth(view.state, True, {beat.replica: beat.engine for beat in view.replicas}, view.recoveries)


class Collector:
    """Ingresses send batches as they go. Every one is flushed before a read, which then has all that a client saw."""

    async def __init__(  # type: ignore[misc]
        self, config: ServiceConfig, supervisors: Mapping[str, DeploymentHandle[Any]]
    ) -> None:
        log_through_serve()
        self._store = RequestStore(supervisors, config.max_request_records, time.time())
        self._history = History(self._store, time.time())
        self._responses = ResponseService(config, self._store, self._flush_ingresses)
        self._accounts, self._started_at = Accounts(), time.monotonic()
        self._cancelling: list[str] = []
        self._supervisors = supervisors
        self._ray_metrics = RayMetrics()
        self._flush_id: FlushId = (secrets.token_hex(4), 0)
        self._ingresses: dict[str, _IngressState] = {}
        self._flush_requested = asyncio.Event()
        self._answered = asyncio.Event()
        self._refreshed_at = 0.0
        self._tasks = [repeat(self._tick, 1), repeat(self._reap, _LATE_S), repeat(self._export, _IDLE_REFRESH_S)]
        self._tasks.append(keep_collecting(lambda: self._store.in_flight, YOUNG_IN_INGRESS))

    async def listen(self, heard: FlushId | None) -> tuple[FlushId, list[str]]:
        """The latest flush request, as soon as it is not the one given, and the requests to cancel."""
        await wait_until(lambda: self._flush_id != heard, self._flush_requested, LISTEN_S)
        return self._flush_id, self._cancelling

    async def report(self, ingress: str, actor: str, batch: EventBatch, answers: FlushId | None) -> bool:
        self._store.take(ingress, batch)
        known = self._ingresses.setdefault(ingress, _IngressState(actor))
        if answers and answers[0] == self._flush_id[0] and answers[1] > known.answered:
            known.answered = answers[1]
            known.pending_since = None if answers == self._flush_id else time.monotonic()
            pulse(self._answered)
        return True

    async def responses(self, ingress: str, actor: str, method: str, *args: object) -> object:
        self._ingresses.setdefault(ingress, _IngressState(actor))  # so that its death is noticed from the first call
        return await getattr(self._responses, method)(*args)

    async def limits(
        self, ingress: str, changed: dict[str, Account], asks: list[Ask]
    ) -> tuple[list[Verdict], int] | None:
        """None leaves the decision to the ingress."""
        learning = time.monotonic() - self._started_at < LEARNING_S
        verdicts = self._accounts.exchange(ingress, changed, () if learning else asks, time.time())
        return None if learning else (verdicts, max(len(self._ingresses), 1))

    async def cancel(self, request_id: str) -> list[Entry]:
        """As `find`, once the request has ended."""
        found, deadline = await self.find(request_id, None), time.monotonic() + CANCEL_S
        for own_id in [entry.id for entry in found]:
            self._cancelling.append(own_id)
            try:
                while found and found[0].reason is None and time.monotonic() < deadline:
                    await asyncio.sleep(0.05)
                    found = await self.find(own_id, None)
            finally:
                self._cancelling.remove(own_id)
        return found

    async def deregister(self, ingress: str) -> None:
        self._accounts.lose(ingress, time.time())
        self._responses.lose(ingress)
        self._store.lose(ingress, time.time())
        self._ingresses.pop(ingress, None)
        pulse(self._answered)

    async def find(self, request_id: str, tenant: str | None) -> list[Entry]:
        """A list of one or none, since `ask` gives None for no answer."""
        entry = self._store.find(request_id, tenant)
        if entry is None or entry.reason is None or entry.id != request_id:  # a client's id may have a later request
            await self._flush_ingresses()
            entry = self._store.find(request_id, tenant)
        return [entry] if entry else []

    async def totals(self) -> tuple[Totals, dict[str, ModelHealth]]:
        await self._refresh()
        return self._store.totals(), self._store.health

    async def activity(self, tenant: str | None, since: float) -> Activity:
        return self._history.activity(tenant, since)

    async def pid(self) -> int:
        return os.getpid()

    async def _flush_ingresses(self) -> None:
        now, number = time.monotonic(), self._flush_id[1] + 1
        self._flush_id = (self._flush_id[0], number)
        for each in self._ingresses.values():
            each.pending_since = each.pending_since or now
        pulse(self._flush_requested)

        def awaited(each: _IngressState) -> bool:  # one that is frozen delays only the first readers
            return each.answered < number and now - (each.pending_since or now) < 2 * FLUSH_WAIT_S

        await wait_until(lambda: not any(map(awaited, self._ingresses.values())), self._answered, FLUSH_WAIT_S)

    async def _refresh(self) -> None:
        async def look(model: str, supervisor: DeploymentHandle[Any]) -> None:
            self._store.observe(model, health_of(await ask(supervisor.view.remote(), FLUSH_WAIT_S)))

        self._refreshed_at = time.monotonic()
        await asyncio.gather(self._flush_ingresses(), *(look(*each) for each in self._supervisors.items()))

    async def _tick(self) -> None:
        engines = [engine for health in self._store.health.values() for engine in health.engines.values()]
        busy = any(each.running or each.waiting or each.state is State.RECOVERING for each in engines)
        if busy or any(self._store.open_entries()) or time.monotonic() - self._refreshed_at > _IDLE_REFRESH_S:
            await self._refresh()
        self._history.advance(time.time())

    async def _reap(self) -> None:
        """Ends a dead ingress's requests. Silence is no proof: one that was only held up would end them again."""
        if not any(each.pending_since for each in self._ingresses.values()):
            await self._flush_requested.wait()
        for name, each in list(self._ingresses.items()):
            late = each.pending_since and time.monotonic() - each.pending_since > _LATE_S
            if late and await asyncio.to_thread(find_actor, each.actor) is None:
                await self.deregister(name)

    async def _export(self) -> None:
        self._ray_metrics.publish(families("rayllm_", self._store.totals(), self._store.health))
