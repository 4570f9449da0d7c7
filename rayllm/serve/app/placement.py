"""Where replicas go, and whether the cluster has room. Serve itself would leave them pending for ever."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from rayllm.config import ModelConfig, ServiceConfig
from rayllm.errors import ConfigError
from rayllm.serve import ray_compat

logger = logging.getLogger("ray.serve")


def service_options(config: ServiceConfig, alone: bool) -> dict[str, Any]:
    """For the ingress, a supervisor or the collector.

    One that is `alone` stays on the head node, so that any other node can be lost or given back.
    """
    where: dict[str, object] = {"resources": {ray_compat.HEAD_NODE: 0.001}} if alone else {}
    if config.ingress_label_selector:
        where = {"label_selector": dict(config.ingress_label_selector)}
    # No `runtime_env` here: a deployment that has one gets none of the application's, and so not its API keys.
    return {"ray_actor_options": {"num_cpus": 0, **where}}


def place(config: ServiceConfig, may_grow: bool) -> ServiceConfig:
    """Settle each model's device and surge. Too small a cluster is a ConfigError, unless it `may_grow`."""
    nodes = [node for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []
    unused = ray_compat.free_resources_by_node() if nodes else {}

    def gpus(selector: tuple[tuple[str, str], ...], free: bool = False) -> list[int]:
        if invalid := ray_compat.selector_problem(dict(selector)):
            raise ConfigError(f"Ray refuses the label selector {dict(selector)}: {invalid}")
        matching = (node for node in nodes if ray_compat.labels_match(node["Labels"], dict(selector)))
        return [int((unused.get(node["NodeID"], {}) if free else node["Resources"]).get("GPU", 0)) for node in matching]

    def lack(service: ServiceConfig) -> str | None:
        service = replace(service, models=(*service.models, *filter(None, (each.prefill for each in service.models))))
        for selector in sorted({service.ingress_label_selector, *(each.label_selector for each in service.models), ()}):
            if selector and not gpus(selector):
                return f"No node has the labels {dict(selector)}. Start one with them, or change the label selector."
            models = tuple(each for each in service.models if selector in ((), each.label_selector))
            if problem := shortage(replace(service, models=models), gpus(selector)):
                return f"On the nodes with {dict(selector)}: {problem}" if selector else problem
        return None

    def surge_percent(model: ModelConfig) -> int:
        """A surge that cannot be placed would hold the update up for ever. Serve rounds 1% up to one replica.

        It must fit beside this config's replicas, and beside those that run now, which may be larger or more.
        """
        for percent in 100, 1:
            surge, both = _surged(model, percent, alone=True), _surged(model, percent, alone=False)
            later = lack(replace(config, models=tuple(both if each is model else each for each in config.models)))
            roles = [*filter(None, (surge, surge.prefill))]
            groups = {
                selector: tuple(each for each in roles if selector in ((), each.label_selector))
                for selector in (surge.label_selector, roles[-1].label_selector)
            }
            if not later and not any(
                shortage(replace(config, models=models), gpus(selector, free=True))
                for selector, models in groups.items()
            ):
                return percent
        return 0

    config = replace(config, models=tuple(_on_nodes(each, gpus(each.label_selector)) for each in config.models))
    if problem := lack(config):
        if not may_grow:
            raise ConfigError(problem)
        logger.warning("%s This cluster can grow, so the models wait for more nodes.", problem)
    models = (
        replace(each, max_surge_percent=100 if may_grow else surge_percent(each))
        if each.max_surge_percent is None
        else each
        for each in config.models
    )
    return replace(config, models=tuple(models))


def _surged(model: ModelConfig, percent: int, alone: bool) -> ModelConfig:
    """With the replicas that an update adds in each role, `alone` or beside the first ones."""

    def count(role: ModelConfig) -> int:
        return (role.scaling.max_replicas if percent == 100 else 1) + (0 if alone else role.scaling.first_replicas)

    if (own := model.prefill_config) and model.prefill:
        own = replace(own, num_replicas=count(model.prefill), autoscaling_config=None)
    return replace(model, num_replicas=count(model), autoscaling_config=None, prefill_config=own)


def _on_nodes(model: ModelConfig, per_node: list[int]) -> ModelConfig:
    """As in vLLM on Ray, a pipeline that no node can hold is spread over the fewest that can."""
    if model.device == "auto":
        model = replace(model, device="cuda" if any(per_node) else "cpu")
    if model.device == "cuda" and model.nnodes == 1:
        model = replace(model, nnodes=model.fewest_nodes(max(per_node, default=0)))
    if model.device == "cuda" and model.standby_workers and 1 < model.nnodes < model.world_size:
        raise ConfigError(
            "`standby_workers` cannot be used with `nnodes` where a node holds several GPUs of a replica."
        )
    return model


def shortage(config: ServiceConfig, per_node: list[int]) -> str | None:
    """GPUs that are enough in all may still be in the wrong places. `per_node` has each node's."""
    for model in config.models:
        able = sum(gpus >= model.ranks_per_node or model.device != "cuda" for gpus in per_node)
        if model.nnodes > max(able, 1):
            kind = f" with {model.ranks_per_node} GPUs each" if model.device == "cuda" else ""
            return f"{model.name} needs {model.nnodes} nodes{kind}, but has {able}. Add nodes, or lower `nnodes`."
    on_gpus = [each for each in config.models if each.device == "cuda"]
    # Models that scale to zero may take turns on the same GPUs, but each must be able to start.
    wanted = [each for each in on_gpus for _ in range(each.scaling.first_replicas)]
    for replicas in (wanted, *([*wanted, each] for each in on_gpus if not each.scaling.first_replicas)):
        parts = [each.ranks_per_node for each in replicas for _ in range(each.nnodes)]
        crowded = any(sum(other >= size for other in parts) > sum(gpus // size for gpus in per_node) for size in parts)
        if sum(parts) > sum(per_node) or crowded:
            needed = " + ".join(str(each.world_size) for each in replicas)
            where = "each on one node" if len(parts) == len(replicas) else "each over its `nnodes`"
            found = " + ".join(str(gpus) for gpus in sorted(per_node, reverse=True) if gpus)
            return (
                f"The models need {sum(parts)} GPUs ({needed} by replica, {where}), but the cluster has "
                f"{f'{sum(per_node)} ({found} by node)' if found else 'none'}. Add GPUs, lower "
                "`tensor_parallel_size` or `num_replicas`, span nodes with `nnodes`, or set `device: cpu`."
            )
    return None


def cluster_may_grow() -> bool:
    """Ray has no call that tells, so this goes by what its managers leave on the nodes that they start."""
    if not ray.is_initialized():
        return True  # the application is being built for a cluster that is elsewhere
    # KubeRay sets these with or without its autoscaler. Either way, worker pods may join long after the head.
    if os.environ.get("RAY_NODE_TYPE_NAME") or os.environ.get("RAY_CLOUD_INSTANCE_ID"):
        return True
    launched_by = Path("~/ray_bootstrap_config.yaml").expanduser()  # `ray up`
    return launched_by.is_file() and b"available_node_types" in launched_by.read_bytes()
