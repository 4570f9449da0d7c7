"""Each level of recovery, on real Ray, under eight open streams. The tests share a server, and the last stops it.

CI runs them on a tiny model. `make test-all` adds SmolLM2, on one rank and on two.
"""

import os
import signal
import time

import openai
import pytest

from rayllm.serve.control.supervisor import WATCH_S
from tests.support.fault_injection.sitecustomize import BREAKS_GRAMMAR, BREAKS_TEXT, KILLS_WORKER, MAKES_NAN
from tests.support.faults import SMOL_MODEL, fault_target
from tests.support.server import wait_for
from tests.support.streams import REQUESTS, TOOL_REQUEST, Reader, Streams, sdk

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "Hi", "max_tokens": 2000, "n": 4, "timeout": None, "extra_body": {"ignore_eos": True}}
ON_SMOL = [pytest.param(size, id=f"smol-tp{size}", marks=pytest.mark.exhaustive) for size in (1, 2)]


@pytest.fixture(scope="module", params=["tiny-tp1", *ON_SMOL])
def target(request, tiny_smol):
    model = tiny_smol if request.param == "tiny-tp1" else SMOL_MODEL | {"tensor_parallel_size": request.param}
    with fault_target(model, shutdown_timeout_s=15) as running:
        yield running


def only(target, recoveries):
    """The fault's one recovery, which must also be the subject of one log entry."""
    (recovery,) = wait_for(recoveries, 30, "the recovery to be listed")
    entry = f"Pause: {recovery['pause_s']:.2f} s, then {recovery['recompute_s']:.2f} s of recomputing."
    wait_for(lambda: entry in target.server.log(), 10, "its log entry")
    assert target.server.log().count(entry) == 1
    return recovery


def test_a_requests_own_fault_ends_it_alone(target, note_pause):
    culprits = []

    def send_culprits():
        requests = [
            {"prompt": [MAKES_NAN, *range(100, 140)]},
            {"prompt": [BREAKS_GRAMMAR], "extra_body": {"structured_outputs": {"regex": "[a-z]{100}"}}},
            {"prompt": "Hi", "logit_bias": {str(BREAKS_TEXT): 100}},
        ]
        culprits.extend(Reader(sdk(target.server), request) for request in requests)
        for culprit in culprits:
            culprit.join()

    pause_s, recoveries = target.survive(send_culprits)
    for culprit in culprits:
        assert culprit.error.code == "request_failed"
    assert not recoveries()
    note_pause(pause_s)


@pytest.mark.parametrize("fault", ["raise", "spin"])
def test_a_loop_that_raises_or_stalls_restarts_and_keeps_its_workers(target, note_pause, fault):
    workers = target.busiest()["workers"]
    pause_s, recoveries = target.survive(lambda: target.inject(fault))
    recovery = only(target, recoveries)
    assert (recovery["scope"], recovery["resumed"]) == ("loop", 8)
    assert target.busiest()["workers"] == workers
    note_pause(pause_s, recovery)


def test_a_stall_while_new_workers_warm_up_is_not_taken_for_loading(target):
    def kill_then_stall():
        target.signal_worker(signal.SIGKILL)
        wait_for(lambda: target.model()["state"] == "recovering")
        target.inject("spin")

    pause_s, _ = target.survive(kill_then_stall)
    assert not (target.server.home / "spin").exists()
    assert pause_s < 90  # what a turn may spend in launching workers


def test_a_stall_that_the_loop_cannot_leave_brings_a_new_replica(target, note_pause):
    pause_s, recoveries = target.survive(lambda: target.inject("block"))
    recovery = only(target, recoveries)
    assert (recovery["scope"], recovery["resumed"]) == ("replica", 8)
    assert "stalled" in recovery["cause"]
    note_pause(pause_s, recovery)


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "hung")], ids=["kill", "stop"]
)
def test_a_worker_that_dies_or_hangs_is_replaced_with_its_whole_group(target, note_pause, number, cause):
    before = target.busiest()
    pause_s, recoveries = target.survive(lambda: target.signal_worker(number))
    after, recovery = target.busiest(), only(target, recoveries)
    assert (recovery["scope"], recovery["rank"], recovery["resumed"]) == ("workers", len(before["workers"]) - 1, 8)
    assert cause in recovery["cause"]
    assert (after["pid"], after["restarts"]) == (before["pid"], before["restarts"] + 1)
    assert not {each["pid"] for each in before["workers"]} & {each["pid"] for each in after["workers"]}
    note_pause(pause_s, recovery)


def test_streams_wait_with_keep_alives_for_a_dead_replicas_successor(target, note_pause):
    lines, tool_call = [], Reader(sdk(target.server), TOOL_REQUEST).outcome()

    def kill_and_ask_again():
        interrupted = Reader(sdk(target.server), TOOL_REQUEST)
        wait_for(lambda: interrupted.times, what="the tool call to begin")
        target.signal_replica(signal.SIGKILL)
        body = {"model": "smol", "prompt": "Hi", "max_tokens": 2, "stream": True}
        with target.server.http.stream("POST", "/v1/completions", json=body) as response:
            assert target.server.healthy()
            lines.extend(filter(None, response.iter_lines()))
        assert interrupted.outcome() == tool_call

    pause_s, recoveries = target.survive(kill_and_ask_again)
    assert lines[0].startswith(":")
    assert lines[-1] == "data: [DONE]"
    recovery = only(target, recoveries)
    assert recovery["scope"] == "replica"
    assert recovery["resumed"] >= 8
    note_pause(pause_s, recovery)


def test_a_replica_that_is_killed_while_it_loads_leaves_no_worker_and_loses_no_request(target):
    def kill_it_and_its_successor():
        target.signal_replica(signal.SIGKILL)
        loading = wait_for(lambda: [each for each in target.model()["replicas"] if each["state"] == "loading"], 120)
        wait_for(lambda: target.process_counts()[1], what="its workers to start")
        os.kill(loading[0]["pid"], signal.SIGKILL)

    _, recoveries = target.survive(kill_it_and_its_successor)
    wait_for(lambda: sum(each["resumed"] for each in recoveries()) == 8, what="the record of the loss")
    time.sleep(2 * WATCH_S)  # or the ingress would report it again, to the next test's new supervisor


def test_serving_goes_on_without_the_supervisor_and_it_comes_back(target, note_pause):
    before = target.model()
    pause_s, recoveries = target.survive(target.signal_supervisor)
    after = target.model()
    assert after["supervisor"]["pid"] != before["supervisor"]["pid"]
    for old, new in zip(before["replicas"], after["replicas"], strict=True):
        assert new == old | {"speculation": new["speculation"]}, "only its counts of drafts have moved"
    assert not recoveries()
    note_pause(pause_s)


def test_a_worker_that_dies_while_the_supervisor_is_down_waits_for_its_order(target, note_pause):
    supervisor, worker = target.model()["supervisor"]["pid"], target.busiest()["workers"][0]["pid"]

    def kill_both():
        os.kill(supervisor, signal.SIGSTOP)
        os.kill(worker, signal.SIGKILL)
        time.sleep(4)
        assert target.process_counts()[1] == 0, "workers were started without an order"
        assert target.model()["supervisor"]["state"] == "down"
        assert target.server.healthy()
        os.kill(supervisor, signal.SIGKILL)

    pause_s, recoveries = target.survive(kill_both)
    assert only(target, recoveries)["resumed"] == 8
    note_pause(pause_s)


def test_poison_is_stopped_and_then_refused_while_63_others_finish(target, note_pause):
    target.settle()
    poison = {"model": "smol", "prompt": [KILLS_WORKER, 1, 2]}
    restarts = target.server.restarts()
    client = sdk(target.server).with_options(max_retries=2)
    with target.pacing():
        streams = Streams(target.server, REQUESTS[:7] * 9).under_way()
        for _ in range(2):
            with pytest.raises(openai.UnprocessableEntityError) as refusal:
                client.completions.create(**poison)
            assert refusal.value.code == "poison_request"
    assert "identical request" in refusal.value.message
    assert streams.outcomes() == target.expected[:7] * 9
    target.settle()
    assert 4 <= target.server.restarts() - restarts <= 10  # log2(64) + 4
    note_pause(streams.longest_pause_s)


def test_restarts_that_keep_failing_end_in_clear_errors_and_a_new_replica(target):
    target.settle()
    server, before = target.server, target.busiest()
    target.inject("broken")
    try:
        with target.pacing():
            streams = Streams(server).under_way()
            target.signal_worker(signal.SIGKILL)
        for reader in streams.readers:
            reader.join(300)
            assert reader.error.code == "engine_unavailable"
            assert "fallen off the bus" in reader.error.message
        health = server.http.get("/health")
        assert health.status_code == 503
        assert "3 restarts in a row have failed" in health.text
        assert "fallen off the bus" in health.text
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
    finally:
        (server.home / "broken").unlink()
    target.survive(lambda: None)
    assert server.healthy()
    assert target.busiest()["id"] != before["id"]
    wait_for(
        lambda: any(
            each["replica"] == before["id"] and each["scope"] == "replica" for each in target.model()["recoveries"]
        ),
        what="the record of the loss",
    )


def test_on_sigterm_streams_finish_or_are_told_why_not_and_no_process_is_left(target):
    def recoveries():
        return {each["id"] for each in target.model()["recoveries"]}

    target.settle()
    server, known = target.server, recoveries()
    before = target.busiest()["pid"], server.status()["ingress"]["pid"]
    for pid in before:  # a replica on its own finishes its streams, exits, and is replaced
        with target.pacing():
            streams = Streams(server).under_way()
            os.kill(pid, signal.SIGTERM)
            assert streams.outcomes() == target.expected
        wait_for(lambda pid=pid: pid not in [each.pid for each in server.processes()], what="it to exit")
        wait_for(server.healthy, 120)
        target.settle()
    assert recoveries() == known

    with target.pacing():
        endless = [Reader(sdk(server), ENDLESS | {"stream": stream}) for stream in (True, False)]
        streams = Streams(server).under_way()
        assert server.stop(signal.SIGTERM) == 0
    assert not server.processes()
    assert streams.outcomes() == target.expected
    for reader in endless:
        reader.join(10)
        assert reader.error.code == "shutdown"
