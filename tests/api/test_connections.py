"""HAProxy's limits on the shared server."""

import contextlib
import resource
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest

SERVES_OWN_LIMIT = 4096


def test_a_client_is_answered_though_more_are_connected_than_serve_would_take(server):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < 3 * SERVES_OWN_LIMIT:
        pytest.skip("the limit on open files is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    url = urlsplit(server.url)
    with contextlib.ExitStack() as stack:
        for _ in range(SERVES_OWN_LIMIT + 200):
            last = stack.enter_context(socket.create_connection((url.hostname, url.port), timeout=20))
        last.sendall(b"GET /health HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n")
        assert last.recv(100).startswith(b"HTTP/1.1 200")


def haproxy_config(server):
    commands = [each.cmdline() for each in server.processes() if each.name() == "haproxy"]
    (config,) = {command[command.index("-f") + 1] for command in commands}
    return Path(config).read_text()


def test_haproxy_outlasts_the_drain_of_an_ingress(server):
    assert "hard-stop-after 630s" in haproxy_config(server)


def test_haproxy_reserves_no_pipes_which_its_limit_on_connections_would_not_allow_for(server):
    assert "option splice" not in haproxy_config(server)
