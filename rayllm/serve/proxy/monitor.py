"""Runs in Serve's HAProxy manager on each node. It restarts HAProxy, and knows how each of its processes ended."""

import asyncio
import logging
import os
import resource
from asyncio.subprocess import Process

import ray

from rayllm.serve import ray_compat
from rayllm.serve.lifecycle import repeat
from rayllm.serve.proxy.haproxy_config import edit_template, unavailable_reply
from rayllm.serve.proxy.limits import ProxyLimits
from rayllm.serve.watchdog import STOPPED_S, is_exiting, is_stopped, watch_event_loop

logger = logging.getLogger("ray.serve")

_OWN_DESCRIPTORS = 512  # for HAProxy's listeners, checks and threads
_TICK_S = 0.25
_PROCESSES_KEPT = 256  # each reload starts one


class HAProxyMonitor:
    def __init__(self, haproxy: ray_compat.HAProxy) -> None:
        self._haproxy = haproxy
        self._processes: dict[int, Process] = {}
        self._stopped_s: dict[int, float] = {}
        context = ray.get_runtime_context()
        haproxy.edit_template(
            lambda template: edit_template(template, context.get_node_id(), str(context.get_actor_id()))
        )
        haproxy.set_error_reply(unavailable_reply())
        self._serves_connections, self._serves_hard_stop_s = haproxy.limits()
        self._apply(ProxyLimits.default())
        # Threads that share cores with the ingress would only wake more often, for fewer tokens each time.
        haproxy.limit_threads(max(len(os.sched_getaffinity(0)) // 4, 1))
        haproxy.on_start(self._started)
        watch_event_loop("HAProxy's manager")
        self._tasks = [repeat(self._kill_frozen, _TICK_S), repeat(self._restart_dead, _TICK_S)]

    async def before_reload(self, applications: list[str]) -> None:
        """An ingress publishes its limits before it listens, and HAProxy is reloaded for each new ingress."""
        limits = await asyncio.to_thread(ProxyLimits.published, applications)
        if (connections := self._apply(limits)) <= limits.admitted:
            logger.warning(
                "This node's limit on open files lets HAProxy hold %d connections, but %d requests may be admitted. "
                "Further clients would wait, and get no 429. Raise `ulimit -Hn`, or lower `max_queued_requests`.",
                connections,
                limits.admitted,
            )

    async def died(self, pid: int) -> bool:
        """Not so for one that exited because it had been reloaded, and its last client had left."""
        if (process := self._processes.get(pid)) is None:
            return False  # it ended long ago
        return (process.returncode is not None or is_exiting(pid)) and await process.wait() != 0

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _apply(self, limits: ProxyLimits) -> int:
        """Returns the limit on connections. Serve's own number of them is left for idle clients and for refusals."""
        _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)  # HAProxy will not start without two for each
        connections = min(limits.admitted + self._serves_connections, (descriptors - _OWN_DESCRIPTORS) // 2)
        self._haproxy.set_limits(
            connections, max(limits.hard_stop_s, self._serves_hard_stop_s), limits.header_timeout_s
        )
        return connections

    def _started(self, process: Process) -> None:
        ended = [pid for pid, each in self._processes.items() if each.returncode is not None]
        for pid in ended[:-_PROCESSES_KEPT]:
            del self._processes[pid]
        self._processes[process.pid] = process

    async def _kill_frozen(self) -> None:
        """HAProxy ends itself when one of its threads is stuck, so only a stop from outside is left to find."""
        stopped = [pid for pid, each in self._processes.items() if each.returncode is None and is_stopped(pid)]
        self._stopped_s = {pid: self._stopped_s.get(pid, 0) + _TICK_S for pid in stopped}
        for pid, stopped_s in self._stopped_s.items():
            if stopped_s >= STOPPED_S:
                logger.warning("HAProxy (process %d) has been stopped for %g s. Killing it.", pid, stopped_s)
                self._processes[pid].kill()

    async def _restart_dead(self) -> None:
        if dead := await self._haproxy.restart_if_dead():
            logger.warning("HAProxy (process %d) ended with status %s, and was restarted.", dead.pid, dead.returncode)
