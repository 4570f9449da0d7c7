"""An ingress replica: the HTTP application, wired to each model's replicas and supervisor."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from rayllm.config import ServiceConfig
from rayllm.frontend.resume import ResumingBackend
from rayllm.serve.app.autoscaling import NEED
from rayllm.serve.control.serve_status import any_ingress, removed
from rayllm.serve.garbage import YOUNG_IN_INGRESS, keep_collecting
from rayllm.serve.ingress.control import ServiceControl
from rayllm.serve.ingress.http.direct import Piece, post
from rayllm.serve.ingress.memory import keep_trimming
from rayllm.serve.ingress.model_client import ModelClient
from rayllm.serve.ingress.status import ServiceMonitor
from rayllm.serve.lifecycle import log_through_serve, repeat, wait_for_drain
from rayllm.serve.proxy.deregistration import wait_until_deregistered
from rayllm.serve.proxy.limits import ProxyLimits
from rayllm.serve.responses.client import StoreClient
from rayllm.serve.teams.keyring import POLL_S, Keyring
from rayllm.serve.teams.quotas import Quotas
from rayllm.serve.telemetry.reporter import TelemetryReporter
from rayllm.serve.watchdog import watch_event_loop
from rayllm.telemetry.event_buffer import EventBuffer
from rayllm.telemetry.record import Record
from rayllm.telemetry.tracing import open_tracer

if TYPE_CHECKING:
    from rayllm.serve.responses.background import BackgroundRunner

_LEDGER_S = 1.0  # after which this ingress decides alone whether a team is within its limits
_TARGET_CORES = 0.5  # its event loop can use one at most, and streams stutter well before that


class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        config: ServiceConfig,
        built_at: float,
        replicas: Mapping[str, DeploymentHandle[Any]],
        supervisors: Mapping[str, DeploymentHandle[Any]],
        collector: DeploymentHandle[Any],
        prefills: Sequence[DeploymentHandle[Any]] = (),
    ) -> None:
        """No call goes to `prefills`, but Serve deploys only what the ingress is given."""
        log_through_serve()
        ingress = serve.get_replica_context().replica_id.unique_id
        application = serve.get_replica_context().app_name
        self._models = {
            model.name: ModelClient(model, ingress, replicas[model.name], supervisors[model.name])
            for model in config.models
        }
        for model in self._models.values():
            await model.start(ray.util.get_node_ip_address())
        self._tracer = await asyncio.to_thread(open_tracer, ingress)
        self._events = EventBuffer(self._tracer.export if self._tracer else None)
        self._reporter = TelemetryReporter(ingress, self._events, collector)
        self._monitor = ServiceMonitor(ingress, self._models, self._reporter, built_at)
        self._keyring = await asyncio.to_thread(Keyring, config, application)
        if config.api_keys_file:
            self._reloading = repeat(partial(asyncio.to_thread, self._keyring.reload), POLL_S)
        ask_ledger = partial(self._reporter.ask, "limits", ingress, timeout_s=_LEDGER_S)
        self._quotas = Quotas(ask_ledger, config.num_ingress_replicas)
        self._store = StoreClient(ingress, self._reporter.ask_store)
        self._background: BackgroundRunner | None = None
        self._app = await asyncio.to_thread(self._create_app, config, application)
        # While an update loads another checkpoint, the ingress that has the old one's tokenizer goes on serving.
        while any(model.superseded for model in self._models.values()) and await any_ingress("RUNNING"):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        if self._background:
            self._background.start(self._adopted)
        await asyncio.to_thread(ProxyLimits.of(config).publish, application)
        watch_event_loop("The ingress")
        self._trimming = keep_trimming()
        self._collecting = keep_collecting(lambda: self._events.open_requests, YOUNG_IN_INGRESS)
        self._draining = asyncio.create_task(self._drain(ingress, config.shutdown_timeout_s))
        self._asked_at = time.monotonic(), time.process_time()

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> AsyncIterator[Piece]:
        """For `ModelHandle`."""
        async with aclosing(post(self._app, path, body, headers)) as pieces:
            async for piece in pieces:
                yield piece

    async def record_autoscaling_stats(self) -> dict[str, float]:
        (then, used_s), self._asked_at = self._asked_at, (time.monotonic(), time.process_time())
        return {NEED: min((self._asked_at[1] - used_s) / max(self._asked_at[0] - then, 0.1), 1) / _TARGET_CORES}

    async def __del__(self) -> None:
        if self._background:
            await self._background.close()
        await self._reporter.close()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        from rayllm.serve.proxy.client import with_proxy_check  # it imports the HTTP code: see `_create_app`

        return with_proxy_check(self._app)

    def _create_app(self, config: ServiceConfig, application: str) -> ASGIApp:
        # Imported here because they are slow to load, and the process that builds the application needs none.
        from rayllm.frontend.generate import ServedModel
        from rayllm.serve.ingress.http.app import create_app
        from rayllm.serve.responses.background import BackgroundRunner
        from rayllm.text.tokenizer import Tokenizer, keep_torch_out

        keep_torch_out()
        served = {
            name: ServedModel(
                each.config, Tokenizer(each.config), ResumingBackend(each, each.config.recovery_timeout_s)
            )
            for name, each in self._models.items()
        }
        if config.response_store_bytes:
            self._background = BackgroundRunner(config, self._store, served, self._events)
        teams = self._keyring, self._quotas, ServiceControl(self._models, self._reporter)
        return create_app(config, served, self._monitor, self._events, self._background, application, *teams)

    def _adopted(self, record: Record) -> None:
        if team := next((each for each in self._keyring.keys.values() if each.tenant == record.tenant), None):
            self._quotas.adopt(team, record)

    async def _drain(self, ingress: str, timeout_s: float) -> None:
        """Serve stops new requests and waits for the open ones. Those still open at the timeout are told why."""
        if not await wait_for_drain(lambda: wait_until_deregistered(ingress)):
            self._monitor.stopping = True
        self._store.stop_adopting()
        for model in self._models.values():
            model.draining = True
        self._noticing = repeat(self._notice_removals, 1)
        await asyncio.sleep(timeout_s)
        problem = f"The server is stopping, and the request did not finish within {timeout_s:g} s. Try again."
        self._store.end_readers(problem)
        for model in self._models.values():
            model.shut_down(problem)

    async def _notice_removals(self) -> None:
        for model in self._models.values():
            if not model.view.supervisor_pid and await removed(model.config):
                model.withdraw()
