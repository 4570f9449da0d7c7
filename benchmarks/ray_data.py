"""A Ray Data job beside `rayllm.LLM`, on the same prompts and settings.

    python -m benchmarks.ray_data [--rows N] [--runs N]

They take turns, and Ray runs only for the job. Neither is timed while it loads: the job's time is that beyond a job of
one token. It exits with 1 below 85%.
"""

import argparse
import os
import random
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from rayllm import LLM, SamplingParams
from rayllm.bench.workloads import TOKEN_IDS
from tests.support.server import SMOL, loopback_environment

SETTINGS = {"max_num_seqs": 32, "max_model_len": 512}
GREEDY = {"temperature": 0, "ignore_eos": True}


def offline_s(rows):
    with LLM(SMOL, **SETTINGS) as llm:
        params, began = [SamplingParams(**GREEDY, **row["sampling_params"]) for row in rows], time.perf_counter()
        llm.generate([row["prompt"] for row in rows], params, use_tqdm=False)
        return time.perf_counter() - began


def job_s(rows):
    import ray

    from rayllm.data import infer

    stage, began = infer(ray.data.from_items(rows), SMOL, sampling_params=GREEDY, **SETTINGS), time.perf_counter()
    assert not any(row["error"] for row in stage.take_all())
    return time.perf_counter() - began


def running_s(rows):
    import ray

    with ray.init(address="local", include_dashboard=False, log_to_driver=False):
        least = [{"prompt": [1], "sampling_params": {"max_tokens": 1}}]
        _, start_s, whole_s = job_s(least), job_s(least), job_s(rows)
    return whole_s - start_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=192)
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    options, rng = parser.parse_args(), random.Random(0)
    rows = [
        {"prompt": rng.choices(TOKEN_IDS, k=32), "sampling_params": {"max_tokens": rng.randint(8, 72)}}
        for _ in range(options.rows)
    ]
    with TemporaryDirectory(prefix="rl", dir="/tmp") as home:
        os.environ.update(loopback_environment(Path(home)))
        pairs = [(offline_s(rows), running_s(rows)) for _ in range(options.runs)]
    tokens = sum(row["sampling_params"]["max_tokens"] for row in rows)
    plain, staged = (tokens / statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"LLM: {plain:.0f} tokens/s. Ray Data: {staged:.0f}, which is {staged / plain:.0%}.")
    print("Each run:", ", ".join(f"{first / second:.0%}" for first, second in pairs))
    return int(staged < 0.85 * plain)


if __name__ == "__main__":
    sys.exit(main())
