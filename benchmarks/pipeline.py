"""16 streams on two stages with a core each, beside one stage on one core.

    python -m benchmarks.pipeline [--runs N]

One server has both, and they take turns. All of it is held to one core, and then to two. It exits with 1 below 1.6.
"""

import argparse
import random
import statistics
import sys

import psutil

from benchmarks.adapters import tokens_per_s
from benchmarks.servers import OFF
from tests.support.cores import one_core_workers, pin
from tests.support.server import SMOL, start_server


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--partition", help="the layers of each stage, in place of the default")
    options, rng, cores = parser.parse_args(), random.Random(0), psutil.Process().cpu_affinity()[:2]
    one = {"model": SMOL, "served_model_name": "one", "speculative_config": OFF, "max_model_len": 512}
    two = one | {"served_model_name": "two", "pipeline_parallel_size": 2, "pp_layer_partition": options.partition}
    with start_server([one, two], one_core_workers()) as server:

        def speed(name, own):
            pin(server.processes(), own)
            (replica,) = next(each for each in server.status()["models"] if each["name"] == name)["replicas"]
            for worker, core in zip(replica["workers"], own, strict=True):
                pin([psutil.Process(worker["pid"])], [core])
            return tokens_per_s(server, [name], rng)

        pairs = [(speed("one", cores[:1]), speed("two", cores)) for _ in range(options.runs)]
    alone, staged = map(statistics.median, zip(*pairs, strict=True))
    print(f"One stage: {alone:.0f} tokens/s. Two: {staged:.0f}, which is {staged / alone:.2f} times.")
    print("Each run:", ", ".join(f"{second / first:.2f}" for first, second in pairs))
    return int(staged < 1.6 * alone)


if __name__ == "__main__":
    sys.exit(main())
