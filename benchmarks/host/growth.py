"""CPU time and peak memory at ten times the size, over those at the size. Work that is linear gives 10.

python -m benchmarks.host.growth [CASE ...]
"""

import asyncio
import gc
import json
import logging
import random
import sys
import tracemalloc
from functools import partial
from time import process_time

from benchmarks.host.driver import Driver
from rayllm.config import ModelConfig, ServiceConfig
from rayllm.errors import Reason
from rayllm.frontend.generate import ServedModel
from rayllm.frontend.resume import ResumingBackend
from rayllm.serve.garbage import YOUNG_IN_INGRESS, GarbagePolicy
from rayllm.serve.ingress.http.app import create_app
from rayllm.telemetry.event_buffer import EventBuffer
from rayllm.telemetry.request_store import RequestStore
from tests.support.scripted import SMOL, FixedMonitor, ScriptedBackend, load_tokenizer

_WORDS = ("the", "river", "naïve", "日本", "stops", "<", "over,", "here.\n")


def engine(requests, length=64, output=16, rows=256, pool_tokens=1 << 17, shared=0, **options):
    driver = Driver(rows, pool_tokens)
    for _ in range(requests):
        driver.submit(length, output, shared, **options)
    while driver.scheduler.requests:
        driver.step()
    assert driver.events[Reason.LENGTH] == requests


def chat(prompt_words=10, output_words=10, requests=1, stream=True):
    """Through the whole ingress but its socket: tokenizing, resume records, stop strings, parsers and rendering."""
    rng, backend, events = random.Random(0), ScriptedBackend(load_tokenizer(), 1 << 20), EventBuffer()
    GarbagePolicy(lambda: events.open_requests, YOUNG_IN_INGRESS)
    backend.says(" ".join(rng.choices(_WORDS, k=output_words)))
    config = ModelConfig(SMOL)
    models = {config.name: ServedModel(config, backend.tokenizer, ResumingBackend(backend, 60))}
    app = create_app(ServiceConfig((config,)), models, FixedMonitor(), events)
    messages = [{"role": "user", "content": " ".join(rng.choices(_WORDS, k=prompt_words))}]
    body = {"messages": messages, "max_tokens": 1 << 19, "stop": ["stops <x"], "stream": stream}
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}

    async def post():
        received = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        await app(dict(scope), received.get, lambda message: asyncio.sleep(0))

    async def post_all():
        await asyncio.gather(*(post() for _ in range(requests)))

    asyncio.run(post_all())
    assert {entry.reason for entry in events.batch(complete=True).ended} == {Reason.STOP}


def recording(requests):
    """Ten flushes with all of them open, and then their ends."""
    events, store = EventBuffer(), RequestStore(["m"], requests, 0.0)
    GarbagePolicy(lambda: store.in_flight, YOUNG_IN_INGRESS)
    records = [events.begin(f"req_{number}", "/") for number in range(requests)]
    for _ in range(10):
        store.take("ingress", events.batch(complete=True))
        assert store.totals().in_flight == requests
    for tenth in range(10):
        for record in records[tenth::10]:
            record.finish(Reason.STOP)
        store.take("ingress", events.batch(complete=False))


# name: (the size, the work at a size)
CASES = {
    "driver: streams": (256, lambda size: engine(size, output=128, rows=size, pool_tokens=256 * size)),
    "driver: prompt": (10_000, lambda size: engine(16, size, rows=16, pool_tokens=20 * size, shared=size // 2)),
    "driver: queue": (1000, engine),
    "driver: queue, deadlines": (1000, partial(engine, timeout_s=600)),
    "driver: pool": (1 << 17, lambda size: engine(size // 512, 1024, 2, rows=64, pool_tokens=size)),
    "ingress: streams": (128, lambda size: chat(output_words=30, requests=size)),
    "ingress: prompt": (10_000, lambda size: chat(prompt_words=size)),
    "ingress: output": (2000, lambda size: chat(output_words=size)),
    "ingress: output, whole": (2000, lambda size: chat(output_words=size, stream=False)),
    "request store: requests": (1000, recording),
}


def cpu_s(work, size, times=1):
    gc.collect()
    began = process_time()
    for _ in range(times):
        work(size)
    return (process_time() - began) / times


def peak_bytes(work, size):
    """Of what Python allocates."""
    gc.collect()
    tracemalloc.start()
    work(size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    logging.disable(logging.WARNING)
    load_tokenizer()
    gc.freeze()  # as Serve does once a replica has started
    print(f"{'':28}{'size':>10}{'ms':>10}{'MB':>10}{'time':>10}{'memory':>10}")
    for name in sys.argv[1:] or CASES:
        size, work = CASES[name]
        # The two sizes take turns, and run for equally long, so that a busy machine slows both alike.
        rounds = [(cpu_s(work, size, times=10), cpu_s(work, 10 * size)) for _ in range(2)]
        small_s, large_s = map(min, zip(*rounds, strict=True))
        small_bytes, large_bytes = peak_bytes(work, size), peak_bytes(work, 10 * size)
        figures = (1e3 * small_s, small_bytes / 1e6, large_s / small_s, large_bytes / small_bytes)
        print(f"{name:28}{size:10}" + "".join(f"{figure:10.1f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
