"""A real cluster of two nodes."""

import os
import shutil
import signal
import time

import psutil
import pytest

from tests.support.faults import slow_steps
from tests.support.fleet import deploy, model_status, ready_replicas, settled
from tests.support.nodes import HEAD, OTHER, Network, Node
from tests.support.server import wait_for
from tests.support.streams import REQUESTS, Streams

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="network namespaces need root and iproute2"),
]

KEY = "a-key-for-the-tests"
QUICK_HEALTH_CHECKS = {"RAY_health_check_period_ms": "500"}  # Ray gives up a node after five in a row have failed


@pytest.fixture(scope="module")
def model(tiny_smol):
    return tiny_smol | {"step_timeout_s": 4}


@pytest.fixture
def network(model):
    with Network() as joined:
        yield joined


def start(head, model):
    deploy(head, [model], {"RAYLLM_API_KEYS": KEY}, host="0.0.0.0")
    head.url = head.http.base_url = f"http://{HEAD}:8000"
    head.wait_ready()
    assert head.http.get("/status").status_code == 401  # the key is in the application's environment alone
    head.http.headers["authorization"] = f"Bearer {KEY}"


@pytest.mark.exhaustive
def test_a_replica_has_a_rank_on_each_node_and_survives_the_loss_of_the_far_rank_and_of_its_node(network, model):
    with Node(network, HEAD, QUICK_HEALTH_CHECKS) as head:
        with Node(network, OTHER) as other:
            start(head, model | {"tensor_parallel_size": 2, "nnodes": 2})
            (replica,) = head.replicas()
            assert {worker["node"] for worker in replica["workers"]} == {HEAD, OTHER}
            expected = Streams(head).outcomes()

            with slow_steps(head):
                streams, far = Streams(head).under_way(), psutil.Process(replica["workers"][1]["pid"])
                far.send_signal(signal.SIGSTOP)
            assert streams.outcomes() == expected
            assert not far.is_running() or far.status() == psutil.STATUS_ZOMBIE
            assert [each["id"] for each in head.replicas()] == [replica["id"]]

            with slow_steps(head):
                streams = Streams(head).under_way()
                other.kill()
        wait_for(
            lambda: replica["id"] not in [each["id"] for each in head.replicas()], 120, "the replica to be given up"
        )
        with Node(network, OTHER):
            assert streams.outcomes() == expected


def test_with_a_replica_on_each_node_neither_a_cut_link_nor_a_dead_node_loses_a_stream(network, model):
    def on_both():
        wait_for(lambda: {each["node"] for each in ready_replicas(head).values()} == {HEAD, OTHER}, 120, "both")
        wait_for(lambda: settled(head), 60, "Serve to route to both")
        return wait_for(spread, 60, "both to be busy")

    def spread():
        """Open streams, if both replicas got some. One that was lost is passed over for a few seconds more."""
        head.wait_idle()
        streams = Streams(head).under_way()
        while any(reader.is_alive() for reader in streams.readers):
            if all(each["num_requests_running"] for each in head.replicas()):
                return streams
            time.sleep(0.05)
        assert streams.outcomes() == expected
        return None

    def resumed():
        return sum(each["resumed"] for each in model_status(head)["recoveries"])

    with Node(network, HEAD) as head, Node(network, OTHER) as other:
        start(head, model | {"num_replicas": 2})
        expected = Streams(head).outcomes()

        with slow_steps(head, other):
            streams = on_both()
            network.link("down")
        assert streams.outcomes() == expected
        network.link("up")
        print(f"longest pause after the cut: {streams.longest_pause_s:.1f} s")
        after_cut = wait_for(resumed)

        with slow_steps(head, other):
            streams = on_both()
            other.kill()
        assert streams.outcomes() == expected
        print(f"longest pause after the kill: {streams.longest_pause_s:.1f} s")
        wait_for(lambda: resumed() > after_cut)
        assert Streams(head).outcomes() == expected


@pytest.mark.exhaustive
def test_a_pipeline_has_a_stage_on_each_node_and_any_one_rank_can_die(network, model):
    with Node(network, HEAD) as head, Node(network, OTHER) as other:
        start(head, model | {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "nnodes": 2})
        nodes = [worker["node"] for worker in head.replicas()[0]["workers"]]
        assert nodes in ([HEAD, HEAD, OTHER, OTHER], [OTHER, OTHER, HEAD, HEAD])
        expected = Streams(head, REQUESTS * 8).outcomes()
        for rank in range(4):
            with slow_steps(head, other):
                streams = Streams(head, REQUESTS * 8).under_way()
                os.kill(head.replicas()[0]["workers"][rank]["pid"], signal.SIGKILL)
            assert streams.outcomes() == expected
            assert head.restarts() == rank + 1
        head.wait_idle()
