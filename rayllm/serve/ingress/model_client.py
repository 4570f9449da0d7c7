"""One model as an ingress sees it: a backend over its replicas, kept informed by its supervisor."""

import asyncio
import time
from dataclasses import replace
from typing import Any

from ray.serve.handle import DeploymentHandle

from rayllm.config import ModelConfig
from rayllm.engine.recovery.supervision import FailoverStats, Heartbeat, ModelView
from rayllm.errors import Reason, RequestError
from rayllm.frontend.resume import Interrupted
from rayllm.protocol.health import Command, State
from rayllm.protocol.request import Limits, Request
from rayllm.serve.control.supervisor import COMMAND_S, WATCH_S
from rayllm.serve.ingress.balancer import Balancer
from rayllm.serve.ingress.prefill import PrefillRouter
from rayllm.serve.ingress.token_receiver import Attempt, IngressLink, TokenReceiver
from rayllm.serve.lifecycle import repeat
from rayllm.serve.rpc import ask
from rayllm.serve.token_stream import PING_S, Cached

SILENT_S = 1.0  # after which a replica's streams move, if there is another to take them
_EJECT_S = 5.0  # for which a lost replica is not routed to, until the supervisor's view of it can be trusted


class ModelClient:
    def __init__(
        self, config: ModelConfig, ingress: str, replicas: DeploymentHandle[Any], supervisor: DeploymentHandle[Any]
    ) -> None:
        self.config = config
        self.view = ModelView()
        self.known_limits: Limits | None = None
        self.draining = False
        self._outline: object = None  # of the view as the supervisor gave it
        self._ingress = ingress
        self._replicas = replicas
        self._supervisor = supervisor
        self._balancer = Balancer()
        self._prefill = PrefillRouter(config.prefill_config) if config.prefill_config else None
        self._receiver = TokenReceiver(self._balancer, self._interruption)
        self._settled = asyncio.Event()  # the limits are known, or will not be
        self._waking: asyncio.Task[object] | None = None  # a call that waits makes Serve start a replica
        self._own: list[Heartbeat] = []  # of the replicas with this ingress's checkpoint
        self._ejected: dict[str, float] = {}  # replica -> until when
        self._usable: list[str] = []
        self._failovers: dict[str, FailoverStats] = {}
        self._unadmitted = 0  # attempts that no replica has admitted yet
        self._shutdown: RequestError | None = None
        self._withdrawn = False
        self._checked_at = time.monotonic()

    async def start(self, host: str) -> None:
        await self._receiver.listen(host)
        self._tasks = [repeat(self._watch, 0), repeat(self._check_links, PING_S)]

    async def limits(self) -> Limits:
        if not self._settled.is_set():
            if self.config.scaling.min_replicas == 0 and (self._waking is None or self._waking.done()):
                self._waking = asyncio.create_task(ask(self._replicas.wake.remote(), self.config.recovery_timeout_s))
            try:
                await asyncio.wait_for(self._settled.wait(), self.config.recovery_timeout_s)
            except TimeoutError:
                raise self._unavailable() from None
        if self.known_limits is None:
            raise self._refusal() or self._unavailable()
        return self.known_limits

    async def open(self, request: Request) -> Attempt:
        """A replica that is too busy is passed over, and the request is refused only when all are."""
        if refusal := self._refusal():
            raise refusal
        most_unadmitted = self.config.max_queued_requests * max(
            sum(not each.prefills for each in self.view.replicas), 1
        )
        if self._unadmitted >= most_unadmitted and not request.resumed:
            problem = f"The server is too busy for this request: {self._unadmitted} wait for a replica. Try again."
            raise RequestError(problem, Reason.OVERLOADED, retry_after_s=1 if self.view.state is State.READY else 10)
        request = self._prefill.with_source(request) if self._prefill else request
        refusals: dict[str, RequestError] = {}
        while (untried := [name for name in self._usable if name not in refusals]) or not refusals:
            with self._balancer.route(request, untried) as route:
                attempt = Attempt(self._receiver, request, self._replicas, self.config.checkpoint, route.order)
                try:
                    link = await self._admission(attempt)
                except RequestError as error:
                    if error.reason is not Reason.OVERLOADED or (by := attempt.refused_by) is None or by in refusals:
                        raise
                    refusals[by] = error
                    continue
            self._balancer.admitted(link.peer, route.prefix, route.tokens)
            if route.prefix:
                link.send(Cached(route.prefix))
            return attempt
        raise min(refusals.values(), key=lambda error: error.retry_after_s or 0)

    async def _admission(self, attempt: Attempt) -> IngressLink:
        self._receiver.attempts[attempt.id] = attempt
        self._unadmitted += 1
        try:
            return await attempt.admission()
        except BaseException:
            attempt.close()
            raise
        finally:
            self._unadmitted -= 1

    @property
    def superseded(self) -> bool:
        """Replicas are serving, but all of them have another checkpoint, whose token ids mean other things."""
        return self.view.state is State.READY and not any(each.engine.state is State.READY for each in self._own)

    async def refresh(self) -> None:
        self._accept(await ask(self._supervisor.view.remote(), timeout_s=1))

    async def command(self, replica: str | None, command: Command) -> None:
        outcome = await ask(self._supervisor.command.remote(replica, command), COMMAND_S + 2)
        if outcome is None:
            raise RequestError("The model's supervisor is down. Try again.", Reason.ENGINE_UNAVAILABLE, retry_after_s=1)
        if isinstance(outcome, RequestError):
            raise outcome

    def shut_down(self, message: str) -> None:
        self._shutdown = RequestError(message, Reason.SHUTDOWN)
        self._settled.set()
        self._refuse_all()

    def withdraw(self) -> None:
        """An update has removed the model. Streams finish, but a request that waits for a replica will get none."""
        self._withdrawn = True
        self._settled.set()
        self._refuse_all()

    def _refusal(self) -> RequestError | None:
        if self._shutdown:
            return RequestError(self._shutdown.message, Reason.SHUTDOWN)
        if self._withdrawn or (self.draining and self.superseded):
            return RequestError("The model was replaced or removed while the request waited.", Reason.SHUTDOWN)
        return self._unavailable() if self.view.state is State.FAILED else None

    def _unavailable(self) -> RequestError:
        problem = f"The model {self.config.name} is not available: {self.view.detail}"
        return RequestError(problem, Reason.ENGINE_UNAVAILABLE)

    def _refuse_all(self) -> None:
        for attempt in self._receiver.attempts.values():
            # A model that has failed may still have a replica that finishes its streams as it drains.
            if (self._shutdown or attempt.link is None) and (refusal := self._refusal()):
                attempt.fail(refusal)

    async def _watch(self) -> None:
        failovers = dict(self._failovers)
        view = await ask(self._supervisor.watch.remote(self._ingress, failovers, self._outline), WATCH_S + 2)
        self._accept(view)
        if view is None:
            await asyncio.sleep(PING_S)
            return
        for replica, failover in failovers.items():
            if not failover.waiting and self._failovers[replica] is failover:
                del self._failovers[replica]

    def _accept(self, view: ModelView | None) -> None:
        if view is None:  # the supervisor is down, and serving goes on by what it last said
            self.view = replace(self.view, supervisor_pid=None)
            return
        self._outline = view.outline()
        if self.view.started_at:
            no_heartbeat = view.started_at is None and view.state is State.LOADING  # at a new supervisor
            view = replace(
                view, started_at=self.view.started_at, state=State.RECOVERING if no_heartbeat else view.state
            )
        self.view = view
        alike = [each for each in view.replicas if each.checkpoint == self.config.checkpoint]
        if self._prefill:
            self._prefill.update(alike)
        self._own = [each for each in alike if not each.prefills]
        self._balancer.update({each.replica: each.engine for each in self._own})
        if limits := [each.engine.limits for each in self._own if each.engine.state is State.READY]:
            self.known_limits = min(filter(None, limits), key=lambda each: each.max_model_len)
        if self.known_limits or self._shutdown or view.state is State.FAILED:
            self._settled.set()
        else:
            self._settled.clear()
        if self._refusal():
            self._refuse_all()
        self._reroute()

    def _reroute(self) -> None:
        now = time.monotonic()
        self._ejected = {replica: until for replica, until in self._ejected.items() if until > now}
        ready = (each.replica for each in self._own if each.engine.state is State.READY)
        before, self._usable = self._usable, [name for name in ready if name not in self._ejected]
        if self._usable and set(before) - set(self._usable):
            for attempt in self._receiver.attempts.values():
                if attempt.link is None and not set(attempt.order).issubset(self._usable):
                    attempt.fail(Interrupted())  # it may be on its way to the replica that has just dropped out

    async def _check_links(self) -> None:
        now = time.monotonic()
        held_up, self._checked_at = now - self._checked_at > 2 * PING_S, now
        for link in list(self._receiver.links):
            silent_s = 0.0 if held_up else now - link.heard_at
            # A node that has gone closes no socket. The supervisor stops listing its replicas.
            gone = self.view.supervisor_pid and all(each.replica != link.peer for each in self.view.replicas)
            if silent_s > SILENT_S and (set(self._usable) - {link.peer} or (gone and silent_s > _EJECT_S)):
                self._eject(link.peer)
                link.transport.abort()

    def _eject(self, replica: str) -> None:
        self._ejected[replica] = time.monotonic() + _EJECT_S
        self._reroute()

    def _interruption(self, link: IngressLink) -> Interrupted:
        replica = link.peer
        if replica not in self._ejected:
            self._eject(replica)
        stats = self._failovers.get(replica) or FailoverStats(began_at=time.time() - (time.monotonic() - link.heard_at))
        self._failovers[replica] = replace(stats, waiting=stats.waiting + 1, resumed=stats.resumed + 1)

        def recovered() -> None:
            stats = self._failovers[replica]
            self._failovers[replica] = replace(stats, waiting=stats.waiting - 1, moved_on_at=time.time())

        return Interrupted(replica, recovered)
