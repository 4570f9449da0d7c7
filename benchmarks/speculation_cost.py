"""What speculation costs where it cannot help: on random text, and with a draft model as large as the model.

    python -m benchmarks.speculation_cost [--runs N]

One server has SmolLM2-135M with each proposer and with none, and they take turns. It exits with 1 above 3%.
"""

import argparse
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.servers import OFF
from benchmarks.workloads import print_table
from rayllm.bench.workloads import TOKEN_IDS
from tests.support.server import SMOL, start_server

PROPOSERS = {"none": OFF, "ngram": None, "draft_model": {"model": SMOL}}


def seconds(server, name, prompts):
    def ask(prompt):
        body = {"model": name, "prompt": prompt, "max_tokens": 32, "temperature": 2, "seed": 0, "ignore_eos": True}
        server.http.post("/v1/completions", json=body, timeout=300).raise_for_status()

    began = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(ask, prompts))
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=9, help="each figure is the median of this many turns' ratios")
    runs, rng, ratios = parser.parse_args().runs, random.Random(0), {}
    models = [
        {"model": SMOL, "served_model_name": name, "speculative_config": each} for name, each in PROPOSERS.items()
    ]
    with start_server(models) as server:
        for streams in 1, 16:
            turns = []
            for _ in range(1 + runs * (3 if streams == 1 else 1)):
                prompts = [rng.choices(TOKEN_IDS, k=8) for _ in range(streams)]
                turns.append({name: seconds(server, name, prompts) for name in rng.sample(list(PROPOSERS), 3)})
            ratios[streams] = [
                statistics.median(each[name] / each["none"] for each in turns[1:]) for name in list(PROPOSERS)[1:]
            ]
    rows = [[str(streams), *(f"{each:.3f}" for each in own)] for streams, own in ratios.items()]
    print_table(["Streams", "Time beside none: ngram", "draft_model"], rows)
    return int(max(map(max, ratios.values())) > 1.03)


if __name__ == "__main__":
    sys.exit(main())
