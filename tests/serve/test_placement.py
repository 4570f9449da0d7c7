"""Models get the GPUs that they need, or start-up says why not."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from rayllm.config import ServiceConfig
from rayllm.models.families.shapes import built_in_config
from rayllm.serve.app.placement import shortage
from rayllm.serve.launch.spec import FAST_PATH, Spec
from tests.support.server import ROOT, loopback_environment


def service(*replicas):
    models = [
        {"model": f"m{place}", "device": "cuda", "tensor_parallel_size": size, "num_replicas": count}
        for place, (size, count) in enumerate(replicas)
    ]
    return ServiceConfig.parse({"models": [*models, {"model": "small", "device": "cpu"}]})


@pytest.mark.parametrize(
    ("replicas", "per_node", "fits"),
    [
        ([], [0], True),
        ([(4, 2)], [0, 8], True),
        ([(4, 1), (2, 2)], [6, 2], True),
        ([(4, 1)], [2, 2], False),
        ([(4, 2)], [6, 2], False),
        ([(4, 1), (1, 1)], [4], False),
    ],
)
def test_each_replica_needs_its_gpus_on_one_node(replicas, per_node, fits):
    assert (shortage(service(*replicas), per_node) is None) == fits


@pytest.mark.parametrize(("name", "gpus"), [("llama70b", 4), ("llama8b", 1)])
def test_the_gpu_configs_say_what_they_need_and_what_was_found(name, gpus):
    spec = Spec.from_file(str(ROOT / f"configs/{name}.yaml"), {})
    assert spec.application["runtime_env"]["env_vars"] == FAST_PATH
    assert built_in_config(spec.service.models[0].model)
    assert shortage(spec.service, [gpus]) is None
    assert f"({gpus} by replica, each on one node), but the cluster has none" in shortage(spec.service, [0])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the workers must fail to find their GPUs")
def test_ranks_and_their_standbys_get_their_own_gpus_on_a_cluster_that_declares_some():
    with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as home:  # short: Ray's socket paths go in it
        Path(home, "config.json").write_text(json.dumps(built_in_config("meta-llama/Llama-3.1-8B")))
        # As on a shared machine, Ray's GPUs 0 to 3 are other ones to CUDA.
        environment = loopback_environment(Path(home)) | {"CUDA_VISIBLE_DEVICES": "7,5,3,1"}
        command = [sys.executable, "-m", "tests.support.declared_gpus", home]
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])

    assert report["device"] == "cuda"
    assert "need 6 GPUs (2 + 2 + 2 by replica, each on one node), but the cluster has 4" in report["refusal"]
    assert report["waits"]
    assert report["surges"] == [100, 0, 0]  # with one GPU free: for a replica of one, of two, and a split pair
    own = report["standby"][0]
    assert len(set(own)) == 2
    assert set(own) <= {"5", "3", "1"}
    assert report["standby"] == [own, own]
    # Every rank sees them all, in the ranks' order, and takes the one at its rank. So does the standby that follows it.
    assert report["running"] == [[",".join(own)] * 2] * 2
    for sought in report["sought"]:
        assert sought
        assert sought == {rank: f"This worker needs CUDA device {rank}" for rank in sought}
    assert report["left"] == []
