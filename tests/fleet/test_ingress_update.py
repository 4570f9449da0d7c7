"""Requests that arrive while an update replaces the ingress, and HAProxy is reloaded."""

import contextlib
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from tests.support.faults import FAULT_INJECTION, slow_steps
from tests.support.fleet import deploy
from tests.support.metrics import ending_of
from tests.support.server import start_server, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

# Longer than the second for which Serve keeps a stopping ingress open, as a reload can be on a busy node.
RELOAD_DELAY_S = 2
LATE_RELOADS = {"RAY_SERVE_HAPROXY_BROADCAST_COALESCE_S": str(RELOAD_DELAY_S)}
IDLE_CONNECTIONS = 200


def send(connection, client_id, max_tokens=2):
    body = {"model": "smol", "prompt": "Hello", "max_tokens": max_tokens, "ignore_eos": True}
    headers = {"content-type": "application/json", "x-request-id": client_id}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)


def ask(connection):
    send(connection, "mine")
    reply = connection.getresponse()
    reply.read()
    return reply.status, reply.headers["x-request-id"]


def ingress_behind(connection):
    connection.request("GET", "/status")
    return json.load(connection.getresponse())["ingress"]["id"]


def test_no_request_fails_on_a_new_connection_or_on_one_from_before_the_reload(tiny_smol):
    def connect():
        return contextlib.closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60))

    def current_ingress():
        with connect() as connection:
            return ingress_behind(connection)

    def keep_asking():
        answers = []
        while len(answers) < 5000 and not done.wait(0.05):
            with connect() as connection:
                answers.append(ask(connection))
        return answers

    with start_server([tiny_smol], env=FAULT_INJECTION | LATE_RELOADS) as server, contextlib.ExitStack() as stack:
        time.sleep(2 * RELOAD_DELAY_S + 1)  # until start-up's last reload, HAProxy knows only Serve's fallback proxy
        leaving, probe, *idle = (stack.enter_context(connect()) for _ in range(IDLE_CONNECTIONS + 2))
        answers = Counter(map(ask, [leaving, probe, *idle]))
        pool, done = stack.enter_context(ThreadPoolExecutor(IDLE_CONNECTIONS)), threading.Event()
        stack.callback(done.set)
        clients = [pool.submit(keep_asking) for _ in range(4)]
        old = current_ingress()
        updating = pool.submit(deploy, server, [tiny_smol], client_timeout_s=100)
        deadline = time.monotonic() + 120
        while current_ingress() == old:  # more often than `wait_for` looks, so that the old ingress is still open
            assert time.monotonic() < deadline
            time.sleep(0.05)
        time.sleep(0.3)  # for the old HAProxy to take its signal
        assert ingress_behind(probe) != old
        late = []
        for connection in idle:  # spread over the time in which the old ingress closes
            late.append(pool.submit(ask, connection))
            time.sleep(0.01)
        answers.update(each.result() for each in late)
        done.set()
        updating.result()
        answers.update(answer for client in clients for answer in client.result())
        assert answers.keys() == {(200, "mine")}, answers

        server.wait_idle()
        with slow_steps(server):
            send(leaving, "leaving", max_tokens=2000)
            wait_for(lambda: server.replicas()[0]["num_requests_running"], what="the request to run")
            leaving.close()
            assert ending_of(server, "leaving")["reason"] == "client_disconnected"
