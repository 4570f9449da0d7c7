"""A model replica: the driver process, which puts an engine behind a Serve handle and reports to the supervisor."""

import asyncio
import contextlib
import logging
import os
import threading
import time
from dataclasses import replace
from typing import Any, NoReturn

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from rayllm.checkpoint import tokenizer_folder
from rayllm.config import ModelConfig
from rayllm.engine.loop import Engine
from rayllm.engine.recovery.poison import PoisonList
from rayllm.engine.recovery.supervision import Heartbeat
from rayllm.errors import ConfigError, Reason, RequestError
from rayllm.grammar.compiler import GrammarCompiler
from rayllm.protocol.channel import Address
from rayllm.protocol.health import Command, EngineStatus, Fault, Scope, State
from rayllm.protocol.request import Output, Request
from rayllm.serve.app.autoscaling import NEED
from rayllm.serve.control.serve_status import any_ingress
from rayllm.serve.garbage import YOUNG_IN_DRIVER, keep_collecting
from rayllm.serve.lifecycle import log_through_serve, repeat, wait_for_drain, wait_until
from rayllm.serve.replica.ray_executor import RayExecutor
from rayllm.serve.replica.succession import can_take_over
from rayllm.serve.replica.token_sender import TokenSender
from rayllm.serve.rpc import ask
from rayllm.serve.token_stream import PING_S

logger = logging.getLogger(__name__)

_HEARTBEAT_S = 0.5
_SWITCH_S = 3.0  # for HAProxy to turn from the old ingresses to the new
_HAND_OVER_S = 2.0
_SIGTERM_S = 30.0  # Serve knows nothing of a signal, and starts no successor until this process has gone
_REPORT_FAILURE_S = 5.0  # for `rayllm serve` to read a failed start from the supervisor, print it, and end
_KNOWN_POISON = "An identical request crashed the engine a short while ago, so this one was refused."


class ModelReplica:
    async def __init__(  # type: ignore[misc]
        self, config: ModelConfig, shutdown_timeout_s: float, supervisor: DeploymentHandle[Any], prefills: bool = False
    ) -> None:
        log_through_serve()
        self._id = serve.get_replica_context().replica_id.unique_id
        self._actor = str(ray.get_runtime_context().get_actor_name())
        self._node = ray.util.get_node_ip_address()
        self._supervisor, self._prefills = supervisor, prefills
        self._config, self._shutdown_timeout_s = config, shutdown_timeout_s
        self._checkpoint = config.checkpoint
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._poison = PoisonList()
        self._stopping = False
        self._drained = False  # by an admin
        self._command_begun = self._command_done = ""
        self._given_up: str | None = None  # why, if its first start has failed for good
        self._executor = RayExecutor(config, self._id)
        self._engine = Engine(
            config, self._executor, self._deliver, self._notify, self._id, self._node, config.enable_prefix_caching
        )
        self._sender = TokenSender(self._id, self._engine.abort)
        self._tasks = [repeat(self._heartbeat, 0), repeat(self._ping, PING_S)]
        while (status := self._status()).state is State.LOADING:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        if status.state is State.FAILED:
            await self._fail(config, status.detail)
        assert status.limits is not None
        self._grammars = GrammarCompiler(await asyncio.to_thread(tokenizer_folder, config), status.limits.vocab_size)
        with contextlib.suppress(RequestError):  # a tokenizer that grammars cannot use fails only requests for one
            await asyncio.to_thread(self._grammars.load_vocabulary)
        await self._await_own_ingress()
        self._tasks.append(keep_collecting(self._sender.deliveries.__len__, YOUNG_IN_DRIVER))
        self._tasks.append(asyncio.create_task(self._drain()))

    async def reconfigure(self, settings: dict[str, Any]) -> None:
        settings = dict(settings)
        self._shutdown_timeout_s = settings.pop("shutdown_timeout_s")
        self._engine.reconfigure(replace(self._config, **settings))

    async def wake(self) -> None:
        """A call for Serve to hold while it starts a replica."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {NEED: 1.0 if self._drained else self._engine.meter.replicas(time.monotonic())}

    async def generate(
        self, request: Request, ingress: Address, checkpoint: str, order: tuple[str, ...]
    ) -> bool | RequestError:
        """Tokens go to `ingress` by its link. This call stays open meanwhile, so that Serve counts the request.

        Returns True when it has ended, False if it must go to another replica, or the refusal. Only the router
        reads `order`.
        """
        if checkpoint != self._checkpoint:
            return False
        if self._poison.refuses(request, time.time()):
            return RequestError(_KNOWN_POISON, Reason.POISON_REQUEST)
        constraint = None
        if request.grammar is not None:
            try:
                stops = request.sampling.stop_token_ids
                constraint = await asyncio.to_thread(self._grammars.compile, request.grammar, stops)
            except RequestError as refusal:
                return refusal
        try:
            link = await self._sender.connect(ingress)
        except OSError as error:
            logger.warning("Cannot reach the ingress at %s:%d: %r", ingress.host, ingress.port, error)
            return False
        if self._draining or link.transport.is_closing():
            return False
        delivery = self._sender.open(request, link)
        try:
            self._engine.submit(request, constraint)
            return await delivery.done
        finally:
            self._sender.close(request.id, finished=True)

    async def __del__(self) -> None:
        await self._serve_pulls()
        for task in self._tasks:
            task.cancel()
        await ask(self._supervisor.deregister.remote(self._id), timeout_s=1)
        await asyncio.to_thread(self._engine.close)
        if hasattr(self, "_grammars"):  # Serve calls this after a failed start too
            self._grammars.close()

    async def _fail(self, config: ModelConfig, cause: str) -> NoReturn:
        """Only an exception tells Serve that a start failed, and it logs a traceback for one. So that comes last."""
        await ask(self._supervisor.view.remote(), timeout_s=60)  # it may still be starting, and must hear of this
        await self._report()
        await asyncio.sleep(_REPORT_FAILURE_S)
        logger.error("%s cannot start: %s", config.name, cause)
        await asyncio.sleep(_REPORT_FAILURE_S)
        raise ConfigError(cause)

    @property
    def _draining(self) -> bool:
        return self._stopping or self._drained

    def _status(self) -> EngineStatus:
        status = self._engine.status()
        if self._given_up:
            return replace(status, state=State.FAILED, detail=self._given_up)
        return replace(status, state=State.DRAINING) if self._draining and status.state is State.READY else status

    async def _await_own_ingress(self) -> None:
        """Serve stops an old replica once this one has started. If their checkpoints differ, old ingresses need it."""
        view = await ask(self._supervisor.view.remote(), timeout_s=2)
        if view and any(each.checkpoint != self._checkpoint for each in view.replicas):
            while await any_ingress("STARTING"):  # noqa: ASYNC110
                await asyncio.sleep(0.25)
            await asyncio.sleep(_SWITCH_S)

    async def _ping(self) -> None:
        self._sender.ping(self._engine.meter.tokens())

    def _notify(self) -> None:
        self._loop.call_soon_threadsafe(self._changed.set)

    def _deliver(self, outputs: list[Output]) -> None:
        """Runs in the engine's thread."""
        self._loop.call_soon_threadsafe(self._send, outputs)
        if (note := outputs[-1].note) and note.crash_record:  # a crash candidate runs next, and may kill this process
            sent = threading.Event()
            self._loop.call_soon_threadsafe(sent.set)
            sent.wait(timeout=1)

    def _send(self, outputs: list[Output]) -> None:
        poisoned = {output.request_id for output in outputs if output.reason is Reason.POISON_REQUEST}
        for request_id in poisoned.intersection(self._sender.deliveries) if poisoned else ():
            self._poison.add(self._sender.deliveries[request_id].request, time.time())
            self._changed.set()
        self._sender.send(outputs)

    async def _heartbeat(self) -> None:
        self._changed.clear()
        await self._report()
        await wait_until(self._changed.is_set, self._changed, _HEARTBEAT_S)

    async def _report(self) -> None:
        status = self._status()
        if (
            status.fault is None
            and status.state is State.RECOVERING
            and await asyncio.to_thread(self._executor.lost_node)
        ):
            fault = Fault(0, Scope.REPLICA, "a node that held some of the replica's workers was lost", None, 0)
            status = replace(status, fault=fault)
        poison = self._poison.entries()
        beat = Heartbeat(
            self._id,
            self._actor,
            os.getpid(),
            self._node,
            status,
            poison,
            self._checkpoint,
            self._command_done,
            self._drained,
            self._prefills,
        )
        order, poison, issued = await ask(self._supervisor.heartbeat.remote(beat), timeout_s=2) or (None, {}, None)
        if issued and issued[0] != self._command_begun:
            self._command_begun = issued[0]
            self._commanded = asyncio.create_task(self._carry_out(*issued))
        self._poison.merge(poison, time.time())
        if order and order.action == "give_up" and status.state is State.LOADING:
            self._given_up = order.cause
        elif order:
            self._engine.obey(order)

    async def _carry_out(self, command_id: str, command: Command) -> None:
        if command == "reset_prefix_cache":
            self._engine.reset_prefix_cache()
        else:
            self._drained = command != "resume"
            if self._drained:
                await self._hand_over()
                await self._serve_pulls()
        self._command_done = command_id
        self._changed.set()

    async def _drain(self) -> None:
        ordered = await wait_for_drain()
        self._stopping = True
        self._changed.set()
        deadline = time.monotonic() + (
            self._shutdown_timeout_s if ordered else min(self._shutdown_timeout_s, _SIGTERM_S)
        )
        # Twice in a row, because replicas that are stopped together each see the others as ready at first.
        seen = 0
        while self._sender.deliveries and seen < 2 and (left_s := deadline - time.monotonic()) > 0:
            await asyncio.sleep(min(left_s, 2 * _HEARTBEAT_S))
            view = await ask(self._supervisor.view.remote(), timeout_s=1)
            others = [each.engine for each in (view.replicas if view else ()) if not each.prefills]
            seen = seen + 1 if can_take_over(others, self._engine.status()) else 0
        await self._hand_over()

    async def _hand_over(self) -> None:
        if not (deliveries := self._sender.deliveries):
            return
        logger.info("Handing %d requests over to other replicas.", len(deliveries))
        await self._report()  # so that no ingress sends them straight back
        self._engine.hand_over()
        if deliveries:
            await asyncio.wait([each.done for each in deliveries.values()], timeout=_HAND_OVER_S)
        for request_id in list(deliveries):  # the engine's loop is stuck
            self._sender.close(request_id, finished=False)

    async def _serve_pulls(self) -> None:
        """Other replicas may still want blocks from this one."""
        source, deadline = self._engine.kv_source, time.monotonic() + self._shutdown_timeout_s
        while source and source.busy and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
