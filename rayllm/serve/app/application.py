"""The deployments of the Serve application, and their options."""

import logging
import os
import time
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from rayllm.checkpoint import pinned
from rayllm.config import LIVE_SETTINGS, ModelConfig, ServiceConfig
from rayllm.errors import ConfigError
from rayllm.models.families.registry import read_architecture
from rayllm.models.lora.plan import check_adapters
from rayllm.serve import ray_compat
from rayllm.serve.app.autoscaling import scaling_options
from rayllm.serve.app.placement import cluster_may_grow, place, service_options
from rayllm.serve.app.versions import one_replica, restarted_by, stamped, without
from rayllm.serve.control.serve_status import INGRESS, deployment_name
from rayllm.serve.control.supervisor import Supervisor
from rayllm.serve.ingress.deployment import Ingress
from rayllm.serve.launch.spec import CALLBACK, FAST_PATH, behind_haproxy, has_proxy_extension
from rayllm.serve.replica.deployment import ModelReplica
from rayllm.serve.replica.ray_executor import replica_options
from rayllm.serve.teams.keys import load_api_keys
from rayllm.serve.telemetry.collector import Collector
from rayllm.telemetry.tracing import otlp_protocol

logger = logging.getLogger("ray.serve")

_UNBOUNDED = 1_000_000  # Serve must never queue or refuse a request: rayllm does that, with a reason
_KILL_GRACE_S = 5.0  # between our own shutdown deadline and Serve's kill

# What Serve reads in each replica. A value that the operator has set wins.
_BEHIND_HAPROXY = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # That mode would otherwise hide the log, and buffer lines that a crash loses.
    "RAY_SERVE_LOG_TO_STDERR": "1",
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    # No load balancer has to notice that an ingress is going, so it need not wait 30 s for one.
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",
    # Serve would update its own metrics ten times a second, even when idle. Ray exports them every 10 s.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
}


class BuildError(ConfigError, RayServeException):
    """Serve reports an error of its own kind by its message alone. For any other it gives a traceback, and retries."""


def check(config: ServiceConfig) -> None:
    """Refuse what can be refused before any process has started."""
    if len({deployment_name("", model) for model in config.models}) < len(config.models):
        raise ConfigError("Two models' names differ only in punctuation. Change one's `served_model_name`.")
    for model in config.models:
        check_adapters(model, read_architecture(model))
    load_api_keys(config)
    otlp_protocol()


def assemble(config: ServiceConfig) -> serve.Application:
    config = replace(config, models=tuple(stamped(pinned(model)) for model in config.models))
    check(config)
    config = place(config, cluster_may_grow())
    if (host := ray_compat.http_host()) and (warning := exposure(config, host)):
        logger.warning("%s", warning)
    if behind_haproxy() and not has_proxy_extension():
        problem = "HAProxy will miss some hang-ups, cut long streams in an update, and recover slowly from a crash."
        logger.warning("%s Set %s to %s.", problem, CALLBACK, FAST_PATH[CALLBACK])
    supervisors = {model.name: _supervisor(model, config) for model in config.models}
    replicas = {model.name: _replicas(model, config, supervisors[model.name]) for model in config.models}
    prefills = [
        _replicas(own, config, supervisors[own.name], "prefill")
        for own in (each.prefill for each in config.models)
        if own
    ]
    kept = config.max_request_records, config.response_store_bytes, config.response_ttl_s
    collector = _single(Collector, "ledger", config, sorted(supervisors), *kept)
    return _ingress(config).bind(
        config, time.time(), replicas, supervisors, collector.bind(config, supervisors), prefills
    )


def exposure(config: ServiceConfig, host: str) -> str | None:
    if load_api_keys(config) or host in ("localhost", "::1") or host.startswith("127."):
        return None
    return f"Listening on {host} with no API key: anyone who can reach it can use it. See RAYLLM_API_KEYS."


def _ingress(config: ServiceConfig) -> serve.Deployment:
    scaling = config.ingress_autoscaling_config
    deployment: serve.Deployment = serve.deployment(
        serve.ingress()(Ingress),
        name=INGRESS,
        max_surge_percent=100,  # a new ingress listens before the old one stops
        graceful_shutdown_timeout_s=config.shutdown_timeout_s + _KILL_GRACE_S,
        **scaling_options(config.num_ingress_replicas, scaling),
        **service_options(config, alone=config.num_ingress_replicas == 1 and not scaling),
        **_common(config),
    )
    return _with_env_vars(deployment, config)


def _single(kind: type, name: str, config: ServiceConfig, *parts: object) -> serve.Deployment:
    """A supervisor, or the telemetry collector, whose deployment is named `ledger`."""
    deployment = serve.deployment(
        kind,
        name=name,
        health_check_timeout_s=5,
        graceful_shutdown_timeout_s=2,
        **service_options(config, alone=True),
        **_common(config),
    )
    return restarted_by(_with_env_vars(deployment, config), config.log_format, config.env_vars, *parts)


def _supervisor(model: ModelConfig, config: ServiceConfig) -> serve.Application:
    may_sleep = model.scaling.min_replicas == 0
    arguments = deployment_name("model", model), model.max_restarts, may_sleep
    return _single(Supervisor, deployment_name("supervisor", model), config, *arguments).bind(*arguments)


def _replicas(
    model: ModelConfig, config: ServiceConfig, supervisor: serve.Application, role: str = "model"
) -> serve.Application:
    deployment = serve.deployment(
        ModelReplica,
        name=deployment_name(role, model),
        request_router_config={"request_router_class": "rayllm.serve.ingress.router:ReplicaRouter"},
        max_surge_percent=model.max_surge_percent or 0,
        user_config={name: getattr(model, name) for name in LIVE_SETTINGS}
        | {"shutdown_timeout_s": config.shutdown_timeout_s},
        graceful_shutdown_timeout_s=config.shutdown_timeout_s + _KILL_GRACE_S,
        **scaling_options(model.num_replicas, model.autoscaling_config),
        **replica_options(model),
        **_common(config),
    )
    fixed = without(one_replica(model), LIVE_SETTINGS)
    deployment = restarted_by(_with_env_vars(deployment, config), config.log_format, config.env_vars, fixed)
    return deployment.bind(one_replica(model), config.shutdown_timeout_s, supervisor, role == "prefill")


def _with_env_vars(deployment: serve.Deployment, config: ServiceConfig) -> serve.Deployment:
    """A deployment that has a `runtime_env` gets none of the application's, so that is repeated in it."""
    tuning = {name: os.environ.get(name, value) for name, value in _BEHIND_HAPROXY.items() if behind_haproxy()}
    if not (own := tuning | dict(config.env_vars)):
        return deployment
    inherited = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    runtime_env = inherited | {"env_vars": inherited.get("env_vars", {}) | own}
    return deployment.options(ray_actor_options={**(deployment.ray_actor_options or {}), "runtime_env": runtime_env})


def _common(config: ServiceConfig) -> dict[str, Any]:
    return {
        "max_ongoing_requests": _UNBOUNDED,
        "health_check_period_s": 1,  # this is how soon Serve learns that a replica has died
        "graceful_shutdown_wait_loop_s": 0.25,
        "logging_config": {"log_level": "INFO", "enable_access_log": False, "encoding": config.log_format.upper()},
    }
