"""Streams' time between tokens while prompts of 2,000 tokens arrive: split prefill, beside two ordinary replicas.

    python -m benchmarks.split_prefill [--prompts N]

Each replica's worker has one core. Ray, the ingress and the client share the first, which the prefill replica has.
It exits with 1 if the split's 99th percentile is over 1.5 times its quiet value, or the texts differ.
"""

import argparse
import random
import sys
import time
from itertools import pairwise

import numpy as np
import psutil

from benchmarks.servers import OFF
from benchmarks.workloads import print_table
from rayllm.bench.workloads import TOKEN_IDS
from tests.support.cores import one_core_workers, pin
from tests.support.server import SMOL, start_server, wait_for
from tests.support.streams import Reader, sdk

STREAMS, PROMPT, QUIET_S = 4, 2000, 20
MODEL = {"model": SMOL, "speculative_config": OFF, "max_model_len": 4096}
LAYOUTS = {"split": {"prefill_config": {}}, "ordinary": {"num_replicas": 2}}


class Stream(Reader):
    stopped = False

    def _take(self, chunk):
        if self.stopped:
            sys.exit()  # of this thread, which closes the connection
        super()._take(chunk)


def measure(server, name, prompts):
    """The gaps while it is quiet and while prompts arrive, the prompts' times to their first token, and their texts."""
    client, greedy = sdk(server), {"model": name, "temperature": 0, "extra_body": {"ignore_eos": True}}

    def gaps_during(work):
        streams = [
            Stream(client, greedy | {"prompt": f"Story {number}:", "max_tokens": 4000}) for number in range(STREAMS)
        ]
        wait_for(lambda: all(len(each.times) > 8 for each in streams), 60, "the streams")
        began, result, ended = time.monotonic(), work(), time.monotonic()
        for stream in streams:
            stream.stopped = True
        server.wait_idle()
        return [b - a for each in streams for a, b in pairwise(each.times) if began < a and b < ended], result

    def ask(prompt):
        began, reader = time.monotonic(), Reader(client, greedy | {"prompt": prompt, "max_tokens": 8, "logprobs": 0})
        return reader.outcome()[0, "text"], reader.times[0] - began

    ask(prompts[0][:600:-1])
    busy, answers = gaps_during(lambda: list(map(ask, prompts)))
    # As long as the other, since a stream's steps lengthen with its context.
    quiet, _ = gaps_during(lambda: time.sleep(max(QUIET_S, sum(seconds for _, seconds in answers))))
    return quiet, busy, *zip(*answers, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=int, default=3, help="which arrive one after another")
    rng, cores, found = random.Random(0), psutil.Process().cpu_affinity()[:2], {}
    prompts = [rng.choices(TOKEN_IDS, k=PROMPT) for _ in range(parser.parse_args().prompts)]
    models = [MODEL | own | {"served_model_name": name} for name, own in LAYOUTS.items()]
    with start_server(models, one_core_workers()) as server:
        pin([psutil.Process(), *server.processes()], cores[:1])
        for model in server.status()["models"]:
            last = min(model["replicas"], key=lambda each: each["role"])
            pin([psutil.Process(last["workers"][0]["pid"])], cores[1:])
            found[model["name"]] = measure(server, model["name"], prompts)
    rows, ratios = [], {}
    for name, (quiet, busy, _, firsts) in found.items():
        (median, calm), (middle, loaded) = (1000 * np.percentile(each, [50, 99]) for each in (quiet, busy))
        ratios[name] = loaded / calm
        rows.append(
            [
                name,
                f"{median:.0f}, {calm:.0f}",
                f"{middle:.0f}, {loaded:.0f}",
                f"{loaded / calm:.2f}",
                f"{np.mean(firsts):.1f}",
            ]
        )
    print_table(["Layout", "Quiet: p50, p99 (ms)", "With prompts", "Ratio of p99", "First token (s)"], rows)
    print("The texts are", "the same." if (same := found["split"][2] == found["ordinary"][2]) else "NOT the same.")
    return int(ratios["split"] > 1.5 or not same)


if __name__ == "__main__":
    sys.exit(main())
