import sys

import pytest

from tests.support.metrics import idle_scrape
from tests.support.server import Server, free_port, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]  # test_service.py calls by handle too


def test_the_composed_example_streams_a_story():
    port = free_port()
    command = [sys.executable, "-m", "rayllm", "serve", "examples/composed.yaml", "--port", str(port), "--no-dashboard"]
    with Server(command, port) as server:
        server.wait_ready()
        reply = wait_for(lambda: (found := server.http.get("/story?topic=whales")).is_success and found, 60)
        title, _, story = reply.text.rpartition("\n\n")
        assert title.startswith("# ")
        assert len(title + story) > 60
        assert idle_scrape(server)("request_success_total") == 2
        assert server.http.get("/story", params={"topic": "long " * 9000}).status_code == 400
