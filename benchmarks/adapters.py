"""16 streams over 8 adapters of rank 16 on every linear layer, beside the base model without `enable_lora`.

    python -m benchmarks.adapters [--runs N]

One server has both, and they take turns. It exits with 1 below 80% of the base model's speed.
"""

import argparse
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

from benchmarks.servers import OFF
from rayllm.bench.workloads import TOKEN_IDS
from tests.support.adapters import save_adapter
from tests.support.server import SMOL, start_server

STREAMS, ADAPTERS, PROMPT, OUTPUT = 16, 8, 256, 128


def tokens_per_s(server, names, rng):
    def ask(name, prompt):
        body = {"model": name, "prompt": prompt, "max_tokens": OUTPUT, "temperature": 0, "ignore_eos": True}
        server.http.post("/v1/completions", json=body | {"stream": True}, timeout=300).raise_for_status()

    prompts, began = [rng.choices(TOKEN_IDS, k=PROMPT) for _ in range(STREAMS)], time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(ask, names * STREAMS, prompts))
    return STREAMS * OUTPUT / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    runs, names, rng = parser.parse_args().runs, [str(seed) for seed in range(ADAPTERS)], random.Random(0)
    with TemporaryDirectory() as folder:
        for name in names:
            save_adapter(SMOL, f"{folder}/{name}", int(name), spread=0.01, r=16)
        base = {"model": SMOL, "served_model_name": "base", "speculative_config": OFF}
        lora = {"served_model_name": "tuned", "enable_lora": True, "lora_modules": [f"{n}={folder}/{n}" for n in names]}
        with start_server([base, base | lora]) as server:
            for name in "base", *names:  # so that all is loaded
                server.http.post("/v1/completions", json={"model": name, "prompt": "Hi"}, timeout=300)
            pairs = [[tokens_per_s(server, each, rng) for each in (["base"], names)] for _ in range(runs)]
    plain, adapted = map(statistics.median, zip(*pairs, strict=True))
    print(f"The base model: {plain:.0f} tokens/s. With adapters: {adapted:.0f}, which is {adapted / plain:.0%}.")
    return int(adapted < 0.8 * plain)


if __name__ == "__main__":
    sys.exit(main())
