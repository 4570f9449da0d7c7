"""The supervisor actor, one for each model. It is off the token path: serving goes on while it is down."""

import asyncio
import os
import time
from collections.abc import Mapping
from dataclasses import replace

import ray

from rayllm.engine.recovery.policy import Order
from rayllm.engine.recovery.supervision import LOST_S, FailoverStats, Heartbeat, ModelView, Supervision
from rayllm.errors import Reason, RequestError
from rayllm.protocol.health import Command, State
from rayllm.serve.control.commands import Commands, Issued
from rayllm.serve.control.serve_status import scaled_to_zero
from rayllm.serve.lifecycle import log_through_serve, pulse, repeat, wait_until
from rayllm.serve.rpc import find_actor

WATCH_S = 1.0  # the longest that `watch` waits for a change
COMMAND_S = 30.0  # and that `command` waits for the replicas
_TICK_S = 0.5


class Supervisor:
    """A deployment of its own, so that Serve brings it back. Heartbeats then tell it all that it needs."""

    async def __init__(self, deployment: str, max_restarts: int, may_sleep: bool) -> None:  # type: ignore[misc]
        log_through_serve()
        self._deployment = deployment
        self._supervision = Supervision(max_restarts)
        self._commands = Commands()
        self._changed = asyncio.Event()
        self._to_kill: set[str] = set()  # actors, until they are gone
        self._ticked_at = time.time()
        self._tasks = [repeat(self._tick, _TICK_S), *([repeat(self._check_scaled_to_zero, 1)] if may_sleep else [])]

    async def heartbeat(self, beat: Heartbeat) -> tuple[Order | None, dict[str, float], Issued | None]:
        """Returns what the replica must do, the poison list, and an admin's command."""
        order = self._supervision.heartbeat(beat, time.time())
        # A replica that is given up before it has ever served fails its own start, which tells Serve the cause.
        if order and (
            order.action == "replace" or (order.action == "give_up" and beat.engine.state is not State.LOADING)
        ):
            self._kill_replica(beat, order.cause)
        if self._commands.acknowledge(beat.replica, beat.command_done) == "restart":
            self._supervision.retire(beat.replica)
            self._to_kill.add(beat.actor)
        self._announce()
        return order, self._supervision.poison.entries(), self._commands.next(beat.replica)

    async def command(self, replica: str | None, command: Command) -> RequestError | bool:
        """For one replica, or for all. True once it is done."""
        replicas = {beat.replica: beat for beat in self._supervision.view(time.time()).replicas}
        serving = {name for name, beat in replicas.items() if not beat.prefills}
        others = (name for name in serving if name != replica and replicas[name].engine.state is State.READY)
        if command == "drain" and replica in serving and all(map(self._commands.leaving, others)):
            problem = "No other replica of the model is ready, so its requests would have nowhere to go. Add one first."
            return RequestError(problem, code="last_replica")
        issued = {name: self._commands.issue(name, command) for name in replicas if replica in (None, name)}

        def done() -> bool:
            return not any(self._commands.is_pending(*each) for each in issued.items())

        await wait_until(done, self._changed, COMMAND_S)
        late = f"A replica has not done it within {COMMAND_S:g} s. It still will, unless it is replaced first."
        return done() or RequestError(late, Reason.DEADLINE_EXCEEDED)

    async def deregister(self, replica: str) -> None:
        self._supervision.retire(replica)
        self._announce()

    async def view(self) -> ModelView:
        return replace(self._supervision.view(time.time()), supervisor_pid=os.getpid())

    async def watch(self, ingress: str, failovers: Mapping[str, FailoverStats], outline: object) -> ModelView:
        """The view, as soon as its outline differs from the one given."""
        self._supervision.add_failovers(ingress, failovers, time.time())
        self._announce()
        await wait_until(lambda: self._supervision.view(time.time()).outline() != outline, self._changed, WATCH_S)
        return await self.view()

    def _announce(self) -> None:
        self._supervision.close_losses(time.time())
        pulse(self._changed)

    async def _tick(self) -> None:
        now = time.time()
        if now - self._ticked_at > 4 * _TICK_S:
            self._supervision.reset_heartbeat_timers(now)
        for beat, silent_s in self._supervision.silent(now):
            if silent_s > LOST_S:
                self._kill_replica(beat, f"the replica's process {beat.pid} was silent for {silent_s:.0f} s")
            elif await asyncio.to_thread(find_actor, beat.actor) is None:
                self._supervision.lose(beat.replica, f"the replica's process {beat.pid} died", now)
        for name in list(self._to_kill):
            if actor := await asyncio.to_thread(find_actor, name):
                await asyncio.to_thread(ray.kill, actor)
            else:
                self._to_kill.remove(name)
        self._review_commands(self._supervision.view(now).replicas)
        self._ticked_at = time.time()
        self._announce()

    def _review_commands(self, replicas: tuple[Heartbeat, ...]) -> None:
        """If scaling down has left only drained replicas, one of them must serve."""
        self._commands.keep_only({beat.replica for beat in replicas})
        serving = [beat for beat in replicas if not beat.prefills]
        if serving and all(beat.drained and not self._commands.next(beat.replica) for beat in serving):
            self._commands.issue(serving[0].replica, "resume")

    async def _check_scaled_to_zero(self) -> None:
        supervision = self._supervision
        if supervision.missing_replicas and await scaled_to_zero(self._deployment) and supervision.missing_replicas:
            supervision.scaled_to_zero(time.time())
            self._announce()

    def _kill_replica(self, beat: Heartbeat, cause: str) -> None:
        self._supervision.lose(beat.replica, cause, time.time())
        self._announce()  # first, so that the ingress knows why its streams are about to break
        self._to_kill.add(beat.actor)
