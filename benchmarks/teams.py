"""One team floods a server with two ingresses, and another's time to first token is measured before and meanwhile.

    python -m benchmarks.teams

It exits with 1 if the flood's busiest minute is not within 10% of its limit, or the other team waits twice as long.
"""

import asyncio
import random
import statistics
import sys
import time
from bisect import bisect_left
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from rayllm.bench.workloads import TOKEN_IDS
from tests.support.server import SMOL, start_server

LIMIT, FLOOD_PER_S, FLOOD_S, QUIET_S = 60, 20, 66, 15
KEYS = f"quiet name=quiet\nflood name=flood requests_per_minute={LIMIT} max_concurrent_requests=2"


async def send(client, key, rng, prompt, output):
    """When it was sent and its time to first token, or None if it was refused."""
    body = {"prompt": rng.choices(TOKEN_IDS, k=prompt), "max_tokens": output, "ignore_eos": True, "stream": True}
    began, first_s = time.monotonic(), None
    async with client.stream("POST", "/v1/completions", json=body, headers={"x-api-key": key}) as reply:
        assert reply.status_code in (200, 429)
        async for _ in reply.aiter_raw():
            first_s = first_s or time.monotonic() - began
    return (began, first_s) if reply.is_success else None


async def paced(client, key, seconds, per_s, *lengths):
    rng, began, tasks = random.Random(f"{key}{seconds}"), time.monotonic(), []
    for number in range(round(seconds * per_s)):
        await asyncio.sleep(began + number / per_s - time.monotonic())
        tasks.append(asyncio.create_task(send(client, key, rng, *lengths)))
    return list(filter(None, await asyncio.gather(*tasks)))


async def measure(url):
    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as client:
        await paced(client, "quiet", 3, 1, 64, 4)
        quiet = await paced(client, "quiet", QUIET_S, 1, 64, 4)
        both = paced(client, "quiet", FLOOD_S, 1, 64, 4), paced(client, "flood", FLOOD_S, FLOOD_PER_S, 32, 16)
        return quiet, *await asyncio.gather(*both)


def main():
    with TemporaryDirectory() as folder:
        (keys := Path(folder) / "keys").write_text(KEYS)
        settings = {"num_ingress_replicas": 2, "api_keys_file": str(keys)}
        with start_server([{"model": SMOL, "max_model_len": 512}], **settings) as server:
            quiet, beside, flood = asyncio.run(measure(server.url))
    times = [began for began, _ in flood]
    busiest = max(bisect_left(times, at + 60) - place for place, at in enumerate(times))
    contended = [each for each in beside if any(0 <= each[0] - at < 1 for at in times)]
    medians = [statistics.median(first_s for _, first_s in each) for each in (quiet, beside, contended)]
    print(
        f"The flood sent {60 * FLOOD_PER_S} requests a minute, and got {busiest} in its busiest. Its limit is {LIMIT}."
    )
    for name, median_s in zip(("Quiet", "During the flood", "While the flood's requests ran"), medians, strict=True):
        print(f"{name}: a median of {1000 * median_s:.0f} ms to the first token, or {median_s / medians[0]:.2f} times.")
    return int(abs(busiest / LIMIT - 1) > 0.1 or max(medians) > 2 * medians[0])


if __name__ == "__main__":
    sys.exit(main())
