"""What the serving stack spends on a streamed token, and adds to the first, with a fake worker in place of the model.

python -m benchmarks.host.stack [--seconds S] [STREAMS:SLOWDOWN ...]
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import statistics
import time
from collections import Counter
from pathlib import Path

from benchmarks.host.fake_worker import SLOWDOWN_FILE, step_s
from benchmarks.host.processes import Meter
from rayllm.core.cost import Work
from tests.support.server import ROOT, SMOL, start_server

ROLES = ("HAProxy", "ingress", "replica", "supervisor", "ledger", "Ray")
PROMPT_WORDS, OUTPUT_TOKENS = 220, 512  # about 256 tokens in the template
_WORDS = "the of and to in is that it for on was with as by at from this be or an".split()  # noqa: SIM905
_END = b"\r\n0\r\n\r\n"  # of a chunked body
_CHUNK_SIZE = re.compile(rb"\r\n[0-9a-fA-F]+\r\n")  # HAProxy may cut a long write within an event


class Client(asyncio.Protocol):
    """It reads next to nothing of a reply, because it shares the cores with the server."""

    def __init__(self, counts):
        self._counts = counts
        self.served = asyncio.Event()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self._counts["chunks"] += data.count(b'"delta"')
        if self._first_at is None and b'"delta"' in data:
            self._first_at = time.perf_counter()
            self.served.set()
        self._tail = self._tail[-1024:] + data
        if self._tail.endswith(_END):
            self._ended.set_result(None)

    async def chat(self, output):
        """The seconds to the first token, and the prompt's length."""
        message = {"role": "user", "content": " ".join(random.choices(_WORDS, k=PROMPT_WORDS))}
        options = {"max_tokens": output, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"messages": [message], **options}).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
        self._first_at, self._tail, self._ended = None, b"", asyncio.get_running_loop().create_future()
        began = time.perf_counter()
        self.transport.write(head + body)
        await asyncio.wait_for(self._ended, 300)
        usage = json.loads(_CHUNK_SIZE.sub(b"", self._tail).split(b"data: ")[-2].partition(b"\n")[0])["usage"]
        assert usage["completion_tokens"] == output, usage
        return self._first_at - began, usage


async def connect(server, counts):
    port = int(server.url.rpartition(":")[2])
    _, client = await asyncio.get_running_loop().create_connection(lambda: Client(counts), "127.0.0.1", port)
    return client


async def first_token(server, requests=200):
    """On an otherwise idle server: each request's wait beyond the worker's own step, and one's CPU time by role."""
    client, added_s, meter = await connect(server, Counter()), [], Meter(server)
    for _ in range(requests):
        waited_s, usage = await client.chat(2)
        computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        added_s.append(waited_s - step_s(Work(1, computed, 0, 0)))
        await asyncio.sleep(0.02)
    client.transport.close()
    _, spent_s = meter.read()
    return added_s, {name: 1e3 * spent_s[name] / requests for name in ROLES}


async def short_requests(server, connections, seconds):
    """A closed loop of replies with two tokens: the requests a second, and one's CPU time by role."""
    counts, meter, until = Counter(), Meter(server), time.monotonic() + seconds

    async def converse():
        client = await connect(server, counts)
        with contextlib.closing(client.transport):
            while time.monotonic() < until:
                await client.chat(2)
                counts["requests"] += 1

    await asyncio.gather(*(converse() for _ in range(connections)))
    elapsed_s, spent_s = meter.read()
    return counts["requests"] / elapsed_s, {name: 1e3 * spent_s[name] / counts["requests"] for name in ROLES}


async def streaming(server, streams, seconds):
    """A closed loop, while /metrics is scraped every second."""
    counts = Counter()
    clients = [await connect(server, counts) for _ in range(streams)]

    async def converse(place, client):
        with contextlib.closing(client.transport):
            await client.chat(1 + place * OUTPUT_TOKENS // streams)  # so that the requests do not all end together
            while True:
                await client.chat(OUTPUT_TOKENS)

    async def progress():
        for _ in range(10):  # a scrape leaves the counters out when the ledger is slow to answer
            for line in (await asyncio.to_thread(server.http.get, "/metrics")).text.splitlines():
                if line.startswith("rayllm:generation_tokens_total"):
                    return Counter(tokens=float(line.split()[-1]), chunks=counts["chunks"])
        raise TimeoutError("/metrics has no counters. The machine may be too busy.")

    meter = Meter(server)
    async with asyncio.TaskGroup() as group:
        talks = [group.create_task(converse(*each)) for each in enumerate(clients)]
        await asyncio.gather(*(client.served.wait() for client in clients))  # until then, it is mostly prefill
        await asyncio.sleep(2)
        before = await progress()
        meter.restart()
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            await asyncio.sleep(1)
            made = await progress() - before
        elapsed_s, spent_s = meter.read()
        memory = meter.memory_bytes()
        for talk in talks:
            talk.cancel()
    each_us = {name: 1e6 * spent_s[name] / made["tokens"] for name in ROLES}
    return {
        "tokens/s": made["tokens"] / elapsed_s,
        "tokens/chunk": made["tokens"] / made["chunks"],
        "µs/token": sum(each_us.values()),
        **each_us,
        "MB": (memory["ingress"] + memory["replica"]) / 1e6,
    }


def listed(figures):
    return ", ".join(f"{name} {value:.{2 if value < 10 else 0}f}" for name, value in figures.items())


def fake_server(max_num_seqs):
    path = os.pathsep.join(map(str, (Path(__file__).parent / "site", ROOT)))
    model = {"model": SMOL, "max_num_seqs": max_num_seqs, "max_queued_requests": 4 * max_num_seqs}
    return start_server([model], env={"PYTHONPATH": path})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "loads", nargs="*", default=["128:1", "128:3", "1280:3", "1280:10"], help="a slowdown of 1 is an H100"
    )
    parser.add_argument("--seconds", type=int, default=15, help="of each load")
    options = parser.parse_args()
    loads = [tuple(map(int, load.split(":"))) for load in options.loads]
    with fake_server(max(streams for streams, _ in loads)) as server:
        added_s, request_ms = asyncio.run(first_token(server))
        cuts = statistics.quantiles(added_s, n=100)
        print(f"Added to the first token: {1e3 * cuts[49]:.1f} ms at the median, {1e3 * cuts[98]:.1f} ms at 99%")
        print(f"CPU for such a request, ms: {listed(request_ms)}", flush=True)
        connections = 3 * max(streams for streams, _ in loads) // 2
        rate, request_ms = asyncio.run(short_requests(server, connections, options.seconds))
        print(f"{connections} connections: {rate:.0f} such requests/s, each with ms: {listed(request_ms)}", flush=True)
        for streams, slowdown in loads:
            (server.home / SLOWDOWN_FILE).write_text(str(slowdown))
            figures = asyncio.run(streaming(server, streams, options.seconds))
            print(f"{streams} streams, slowdown {slowdown}: {listed(figures)}", flush=True)
            server.wait_idle(60)


if __name__ == "__main__":
    main()
