"""Launches workers on a Ray of its own that declares GPUs it does not have, and prints what each was given, as JSON."""

import json
import os
import signal
import sys

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayllm.config import ModelConfig, ServiceConfig
from rayllm.engine.workers import WorkerFault, WorkerGroup
from rayllm.errors import ConfigError
from rayllm.protocol.step import Load
from rayllm.serve import build_app
from rayllm.serve.app.placement import place
from rayllm.serve.replica.ray_executor import BUNDLE_CPUS, RayExecutor
from tests.support.server import wait_for


def visible(worker):
    return os.environ["CUDA_VISIBLE_DEVICES"]


def ask(group):
    return ray.get([each.actor.__ray_call__.remote(visible) for each in group.processes.workers], timeout=200)


def drive(config):
    """Runs in a replica's placement group. No worker finds its GPU, and each says which one it looked for."""
    launcher = RayExecutor(config, "replica")
    standby = WorkerGroup(config, launcher, "127.0.0.1")
    report = {"standby": [], "running": [], "sought": [], "left": []}
    for _ in range(2):
        group, standby = standby, WorkerGroup(config, launcher, "127.0.0.1")
        group.start(Load(config))
        sought, workers = {}, ()
        for _ in range(800):
            try:
                list(group.poll(0.25))
            except WorkerFault as fault:
                if fault.bad_config:
                    sought[fault.rank] = str(fault).partition(",")[0]
            if (workers := group.workers) and not group._peers:
                break
        report["sought"].append(sought)
        report["running"].append(ask(group))
        report["standby"].append(ray.get([each.gpu for each in standby.processes.workers], timeout=200))
        os.kill(workers[1].pid, signal.SIGSTOP)  # hung, and no longer connected
        assert group.close()
        processes = [psutil.Process(each.pid) for each in workers if psutil.pid_exists(each.pid)]
        report["left"] += [process.pid for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    standby.close()
    return report


def main(model):
    ray.init(address="local", num_cpus=1, num_gpus=4, include_dashboard=False, log_to_driver=False)
    settings = {"model": model, "tensor_parallel_size": 2, "standby_workers": 1, "kernels": "reference"}
    (config,) = place(ServiceConfig((ModelConfig(**settings),)), may_grow=False).models
    report = {"device": config.device}
    too_many = {"models": [settings | {"num_replicas": 3}]}
    try:
        build_app(too_many)
    except ConfigError as error:
        report["refusal"] = str(error)
    os.environ["RAY_NODE_TYPE_NAME"] = "head"
    report["waits"] = build_app(too_many) is not None

    bundles = [{"CPU": BUNDLE_CPUS}, *[{"CPU": BUNDLE_CPUS, "GPU": 1}] * 2]
    ray.get(ray.util.placement_group([{"GPU": 1}]).ready())  # another model has the first GPU
    replica = ray.util.placement_group(bundles, "STRICT_PACK")
    strategy = PlacementGroupSchedulingStrategy(replica, 0)
    report |= ray.get(ray.remote(drive).options(num_cpus=0, scheduling_strategy=strategy).remote(config), timeout=400)
    wait_for(lambda: ray.available_resources().get("GPU") == 1)
    sizes = [ServiceConfig((ModelConfig(model, tensor_parallel_size=size),)) for size in (1, 2)]
    sizes.append(ServiceConfig((ModelConfig.parse({"model": model, "prefill_config": {}}),)))
    report["surges"] = [place(each, may_grow=False).models[0].max_surge_percent for each in sizes]
    ray.shutdown()
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
