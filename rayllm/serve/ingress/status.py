"""What `/health`, `/status` and the other reports answer."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rayllm.engine.recovery.supervision import Heartbeat
from rayllm.protocol.health import State
from rayllm.serve.control.serve_status import being_deleted
from rayllm.serve.ingress.model_client import ModelClient
from rayllm.serve.telemetry.collector import health_of
from rayllm.serve.telemetry.reporter import TelemetryReporter
from rayllm.telemetry.entry import Entry
from rayllm.telemetry.request_store import ModelHealth, Totals


class ServiceMonitor:
    def __init__(
        self, ingress: str, models: Mapping[str, ModelClient], reporter: TelemetryReporter, built_at: float
    ) -> None:
        self.stopping = False  # the whole service is, and not only this ingress for an update
        self._built_at = built_at
        self._ingress = ingress
        self._models = models
        self._reporter = reporter

    async def problem(self, model: str | None) -> str | None:
        """Answered from what the supervisors last said, so it never waits."""
        views = {name: each.view for name, each in self._models.items() if model in (None, name)}
        loading = {name: view for name, view in views.items() if view.started_at is None}
        started = [view for view in views.values() if view.started_at and view.state is not State.FAILED]
        # A model that an update adds does not take the service back to its first loading.
        if started and (not loading or any((view.started_at or 0) < self._built_at for view in started)):
            return None
        verb = "is loading" if loading else "has failed"
        return "; ".join(f"{name} {verb}: {view.detail}" for name, view in (loading or views).items())

    def max_model_len(self, model: str) -> int | None:
        limits = self._models[model].known_limits
        return limits.max_model_len if limits else None

    async def status(self) -> dict[str, object]:
        refreshes = (model.refresh() for model in self._models.values())
        pid, *_ = await asyncio.gather(self._reporter.ask("pid", timeout_s=1), *refreshes)
        clients = self._models.values()
        if not all(
            each.view.state is State.READY and each.view.supervisor_pid and not each.draining for each in clients
        ):
            with contextlib.suppress(Exception):  # the controller may be gone too
                self.stopping = self.stopping or await asyncio.wait_for(being_deleted(), 1)
        override = {"state": "stopping", "detail": "the server is stopping"} if self.stopping else {}
        return {
            "stopping": self.stopping,
            "models": [_model(model) | override for model in clients],
            "ingress": {"id": self._ingress, "pid": os.getpid()},
            "ledger": {"state": "up" if pid else "down", "pid": pid},
        }

    async def figures(self) -> tuple[Totals | None, Mapping[str, ModelHealth]]:
        answer: tuple[Totals, dict[str, ModelHealth]] | None = await self._reporter.ask("totals")
        return answer or (None, {name: health_of(model.view) for name, model in self._models.items()})

    async def find(self, request_id: str, tenant: str | None) -> Sequence[Entry] | None:
        found: list[Entry] | None = await self._reporter.ask("find", request_id, tenant)
        return found

    async def activity(self, tenant: str | None, since: float) -> Any:
        return await self._reporter.ask("activity", tenant, since)


def _model(model: ModelClient) -> dict[str, object]:
    view = model.view
    return {
        "name": model.config.name,
        "state": view.state,
        "detail": view.detail,
        "max_model_len": model.known_limits.max_model_len if model.known_limits else None,
        "supervisor": {"state": "up" if view.supervisor_pid else "down", "pid": view.supervisor_pid},
        "replicas": [replica_status(beat) for beat in view.replicas],
        "recoveries": [asdict(recovery) for recovery in view.recoveries],
    }


def replica_status(beat: Heartbeat) -> dict[str, object]:
    engine = beat.engine
    load = {
        "num_requests_running": engine.running,
        "num_requests_waiting": engine.waiting,
        "kv_cache_usage_perc": engine.kv_cache_usage,
    }
    return {
        "id": beat.replica,
        "role": "prefill" if beat.prefills else "decode",
        "state": engine.state,
        "detail": engine.detail,
        "pid": beat.pid,
        "node": beat.node,
        "restarts": engine.restarts,
        "workers": [asdict(worker) for worker in engine.workers],
        "standbys": [asdict(standby) for standby in engine.standbys],
        "keepers": list(engine.keepers),
        **(dict.fromkeys(load) if engine.state is State.UNRESPONSIVE else load),
        "num_preemptions": engine.preemptions,
        "recomputed_tokens": engine.recomputed_tokens,
        "crash_recomputed_tokens": engine.crash_recomputed_tokens,
        "swapped_in_tokens": engine.swapped_in_tokens,
        "kv_transferred_tokens": engine.kv_transferred_tokens,
        "speculation": asdict(engine.speculation) if engine.speculation else None,
        "adapters": list(engine.adapters),
        "step_s": round(engine.step_s, 3),
        "diagnosis": asdict(engine.diagnosis) if engine.diagnosis else None,
        "disabled": [asdict(each) for each in engine.disabled],
        "notices": list(engine.notices),
    }
