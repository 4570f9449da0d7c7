"""Every private use or patch of Ray. Its version is pinned, and the cluster tests fail if one stops working."""

import asyncio
import logging
import os
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable
from functools import partial, partialmethod
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import serve
from ray._common.formatters import JSONFormatter
from ray._private import label_utils, state, utils, worker
from ray._private.parameter import RayParams
from ray._private.worker import global_worker
from ray._raylet import node_labels_match_selector  # type: ignore[attr-defined]
from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]
from ray.experimental import internal_kv
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.constants import SERVE_PROXY_NAME
from ray.serve.context import _get_global_client
from ray.serve.schema import ProxyStatus, ServeDeploySchema

HEAD_NODE = "node:__internal_head__"  # a resource that only the head node has

# Ray's public calls give free resources only as a cluster's total, and cannot check or apply a label selector.
free_resources_by_node: Callable[[], dict[str, dict[str, float]]] = state.available_resources_per_node
selector_problem: Callable[[dict[str, str]], str | None] = label_utils.validate_label_selector
labels_match: Callable[[dict[str, str], dict[str, str]], bool] = node_labels_match_selector


def use_any_dashboard_agent_port() -> None:
    """`ray.init` has no argument for it. With the fixed default, a second Ray on a machine would show no logs."""
    RayParams.__init__ = partialmethod(RayParams.__init__, dashboard_agent_listen_port=0)  # type: ignore[assignment,method-assign]


def hide_raylets_last_words() -> None:
    """When the raylet dies, Ray prints the end of its log, which is mostly statistics."""
    print_lines = worker.print_to_stdstream

    def print_other_lines(data: dict[str, Any], ignore_prefix: bool) -> None:
        if not any(line.startswith("Raylet is terminated") for line in data["lines"]):
            print_lines(data, ignore_prefix)

    worker.print_to_stdstream = print_other_lines


def logs_folder() -> str:
    node: Any = global_worker.node
    return str(node.get_logs_dir_path())


def deploy(config: ServeDeploySchema) -> None:
    """As `serve run FILE` does: there is no public call for a whole config."""
    client: Any = _get_global_client()
    client.deploy_apps(config)


def begin_deleting(application: str) -> None:
    """The public form gives up after 60 s, and a drain may take longer."""
    serve.delete(application, _blocking=False)


def http_host() -> str | None:
    """Where Serve listens, if it is running. An application's builder is not told."""
    client = _get_global_client(raise_if_no_controller_running=False) if ray.is_initialized() else None
    return str(client.http_config.host) if client else None


class _KeepsItsVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: object) -> None:
        if name != "version":
            super().__setattr__(name, value)


def set_version(deployment: serve.Deployment, version: str) -> None:
    """Serve would overwrite it with one version for the whole application, and has no public way to keep it."""
    fields: dict[str, Any] = dict(deployment._deployment_config) | {"version": version}
    deployment._deployment_config = _KeepsItsVersion.model_construct(**fields)


def writes_json(handler: logging.Handler) -> bool:
    """A replica is not told its logging config, so only the formatter's class shows it."""
    return isinstance(handler.formatter, JSONFormatter)


def watch_shutdown(
    begun: Callable[[], object], before_closing: Callable[[], Awaitable[None]] | None
) -> tuple[Callable[[], Awaitable[None]], Callable[[], int]]:
    """Calls `begun`, from any thread, once this replica drains. Returns calls to drain it and to count its requests.

    Serve tells a deployment nothing until its last request has ended, which is too late to end them well.
    A drain that Serve ordered waits for `before_closing`.
    """
    actor_id = ray.ActorID.from_hex(str(ray.get_runtime_context().get_actor_id()))
    replica = global_worker.actors[actor_id]._replica_impl
    shut_down = replica.perform_graceful_shutdown

    async def notify_and_shut_down(ordered: bool = True) -> None:
        begun()  # off the fast path, Serve calls this from a loop of its own
        if ordered and before_closing:
            await before_closing()
        await shut_down()

    replica.perform_graceful_shutdown = notify_and_shut_down
    if replica._graceful_shutdown_task is not None:
        begun()
    return partial(notify_and_shut_down, ordered=False), replica.get_num_ongoing_requests


def write_shared(key: str, value: str, overwrite: bool = True) -> bool:
    """Ray's key-value store, for what proxies must read or what outlives every actor. True if the key was there."""
    return bool(internal_kv._internal_kv_put(key, value, overwrite, namespace="rayllm"))


def delete_shared(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace="rayllm")


def list_shared(prefix: str) -> list[str]:
    return sorted(key.decode() for key in internal_kv._internal_kv_list(prefix, namespace="rayllm"))


def read_shared(key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace="rayllm")
    return value


def proxy_name(node_id: str) -> str:
    """Of the actor that manages a node's HAProxy."""
    return f"{SERVE_PROXY_NAME}-{node_id}"


def actor_id_of(actor: Any) -> str:
    return str(actor._actor_id.hex())


# The rest runs only in Serve's controller and HAProxy's manager. Replicas need not wait for the modules it imports.


def wait_longer_for_proxies() -> None:
    """On a busy machine a proxy takes longer to start than Serve's three checks of 5 s, and `serve run` then fails."""
    from ray.serve._private import proxy_state

    if "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S" not in os.environ:
        vars(proxy_state)["PROXY_READY_CHECK_TIMEOUT_S"] = 60.0


def quarantine_ports_for(seconds: float) -> None:
    """A reloaded HAProxy may still send to an ingress's old port, which no other replica may have meanwhile."""
    from ray.serve._private import node_port_manager

    if "RAY_SERVE_PORT_QUARANTINE_S" not in os.environ:
        names = vars(node_port_manager)
        names["RAY_SERVE_PORT_QUARANTINE_S"] = max(names["RAY_SERVE_PORT_QUARANTINE_S"], seconds)


def replace_dead_proxies_at_once() -> None:
    """Serve would wait for three health checks, 10 s apart. Quicker checks would also restart a proxy that is busy."""
    from ray.serve._private.proxy_state import ProxyState

    reconcile = ProxyState.reconcile

    def notice_death_and_reconcile(self: ProxyState, draining: bool = False) -> None:
        in_use = self.status != ProxyStatus.STARTING and not self._shutting_down
        if in_use and self.actor_handle._get_local_state() == ActorTableData.DEAD:
            logging.getLogger("ray.serve").warning("The proxy %s died. Starting another.", self.actor_name)
            self._set_status(ProxyStatus.UNHEALTHY)
        reconcile(self, draining)

    ProxyState.reconcile = notice_death_and_reconcile  # type: ignore[method-assign]


class HAProxy:
    """One node's HAProxy, from inside the actor that manages it."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._api = manager, manager._haproxy

    def edit_template(self, edit: Callable[[str], str]) -> None:
        from ray.serve._private import haproxy, haproxy_templates

        vars(haproxy)["HAPROXY_CONFIG_TEMPLATE"] = edit(haproxy_templates.HAPROXY_CONFIG_TEMPLATE)

    def set_error_reply(self, reply: bytes) -> None:
        """In place of Serve's plain 500, for when no replica can be reached, or one closes before it has answered."""
        Path(self._api.cfg.error_file_path).write_bytes(reply)

    def limits(self) -> tuple[int, int]:
        """The most connections, and the seconds for which a reloaded process keeps its own."""
        return self._api.cfg.maxconn, self._api.cfg.hard_stop_after_s

    def set_limits(self, connections: int, hard_stop_s: int, header_timeout_s: int) -> None:
        config = self._api.cfg
        config.maxconn, config.hard_stop_after_s = connections, hard_stop_s
        config.timeout_http_request_s = header_timeout_s

    def limit_threads(self, most: int) -> None:
        if "RAY_SERVE_HAPROXY_NBTHREAD" not in os.environ:
            self._api.cfg.nbthread = min(self._api.cfg.nbthread, most)

    def on_start(self, started: Callable[[Process], None]) -> None:
        """Each process also dies with the manager. One that lived on would hold the port, with nobody to stop it."""
        create = asyncio.create_subprocess_exec  # the manager starts nothing else with it
        tie = utils.set_kill_on_parent_death_linux if utils.detect_fate_sharing_support_linux() else None

        async def create_tied(*arguments: str, **options: Any) -> Process:
            started(process := await create(*arguments, preexec_fn=tie, **options))
            return process

        vars(asyncio)["create_subprocess_exec"] = create_tied

    async def restart_if_dead(self) -> Process | None:
        """Returns the process that had died. Serve would replace the whole manager, half a minute later."""
        async with self._manager._reload_lock:  # during a reload, the old process may end before the new one is known
            last: Process | None = self._api._proc
            if last is None or last.returncode is None:
                return None
            await self._api.start()
            return last


class ManagerExtension(Protocol):
    async def before_reload(self, applications: list[str]) -> None: ...

    async def died(self, pid: int) -> bool: ...

    def close(self) -> None: ...


def extend_haproxy_manager(extension: Callable[[HAProxy], ManagerExtension]) -> None:
    """Each manager that the controller starts from now on makes an `extension` before it starts HAProxy."""
    from ray.serve._private import controller, haproxy

    serves: Any = vars(haproxy)["HAProxyManager"].__ray_actor_class__

    class HAProxyManager(serves):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self._extension = extension(HAProxy(self))

        async def haproxy_died(self, pid: int) -> bool:
            return await self._extension.died(pid)

        async def routes_to(self, replica_id: str) -> bool:
            groups = self._applied_target_groups or ()
            return any(target.name.endswith(f"#{replica_id}") for group in groups for target in group.targets)

        async def shutdown(self) -> None:
            self._extension.close()
            await super().shutdown()

        async def _reload_haproxy(self) -> None:
            await self._extension.before_reload([group.app_name for group in self._target_groups])
            await super()._reload_haproxy()

    vars(controller)["HAProxyManager"] = ray.remote(num_cpus=0)(HAProxyManager)
