"""The workloads of `rayllm bench`, on rayllm and on llama.cpp in turn, with the ratios as Markdown tables.

    python -m benchmarks.workloads [--llama-server PATH] [--gguf PATH] [--gguf-q8 PATH] [--runs N] [WORKLOAD ...]

With --gguf it compares 16-bit weights, and with --gguf-q8 `quantization: int8` and Q8_0. Each run is logged to stderr.
It exits with 1 if a workload neither leads llama.cpp by 1.5 times nor reaches 85% of the machine's limit.
"""

import argparse
import asyncio
import statistics
import sys
from collections import defaultdict
from typing import NamedTuple

from benchmarks.machine_limit import Machine, limit
from benchmarks.servers import add_peer_options, servers
from rayllm.bench.client import Target
from rayllm.bench.discovery import discover
from rayllm.bench.loops import Run
from rayllm.bench.report import figure
from rayllm.bench.summary import summarise
from rayllm.bench.workloads import WORKLOADS
from tests.support.server import SMOL

LEAD, SHARE_OF_LIMIT = 1.5, 0.85


class Figures(NamedTuple):
    tokens_per_s: float
    first_token_s: float
    worst_pause_s: float


def measure(target, name, number):
    """Both servers get the same prompts, and neither has seen them."""
    run = summarise(asyncio.run(Run(target, WORKLOADS[name], f"{name} {number}").go()))
    if run.failed or run.total_output_tokens != run.load.num_prompts * run.load.output_len:
        raise SystemExit(f"{name} made {run.total_output_tokens} tokens, which is not all: {run.failures}")
    pause_ms = run.latency_ms.get("itl", {}).get("max", float("nan"))
    return Figures(run.output_throughput, run.latency_ms["ttft"]["p50"] / 1000, pause_ms / 1000)


def take_runs(options, gguf, quantization):
    """Each workload's runs, by server. The workloads take turns, so a slow spell spoils at most one run of each."""
    runs = defaultdict(lambda: defaultdict(list))
    for server, url in servers(options.llama_server, gguf, quantization):
        target = asyncio.run(discover(Target(url, extra_body={"temperature": 0})))
        for number in range(options.runs):
            for name in options.workloads:
                runs[name][server].append(found := measure(target, name, number))
                print(f"{server}, {name}: {figure(found.tokens_per_s)} tokens/s", file=sys.stderr, flush=True)
    return runs


def print_table(headings, rows):
    lines = headings, ["---"] * len(headings), *rows
    print("".join(f"| {' | '.join(line)} |\n" for line in lines), flush=True)


def compare(options, gguf, quantization):
    """Prints the medians, and returns whether a workload missed both targets."""
    missed, speeds, latencies, machine = False, [], [], Machine.measure()
    for name, by_server in take_runs(options, gguf, quantization).items():
        medians = [Figures(*map(statistics.median, zip(*runs, strict=True))) for runs in by_server.values()]
        speeds.append([name])
        for median, runs in zip(medians, by_server.values(), strict=True):
            spread = f" ({figure(min(runs).tokens_per_s)} to {figure(max(runs).tokens_per_s)})" * (len(runs) > 1)
            speeds[-1].append(figure(median.tokens_per_s) + spread)
        ours, most = medians[0].tokens_per_s, limit(machine, SMOL, WORKLOADS[name], int8=bool(quantization))
        if options.llama_server:
            speeds[-1].append(f"{ours / medians[1].tokens_per_s:.2f}")
            missed |= ours < min(LEAD * medians[1].tokens_per_s, SHARE_OF_LIMIT * most)
        speeds[-1] += [figure(most), f"{ours / most:.0%}"]
        waits = [median.first_token_s for median in medians] + [median.worst_pause_s for median in medians]
        latencies.append([name, *(f"{wait:.2f}" for wait in waits)])
    peer = ["llama.cpp"] if options.llama_server else []
    print(f"{quantization or '16-bit'} weights, {f'median of {options.runs}' if options.runs > 1 else 'one run'}:\n")
    print(f"The machine: {machine}\n")
    print_table(["Workload", "Output tokens/s: rayllm", *peer, *["Ratio"] * len(peer), "Limit", "Of the limit"], speeds)
    print_table(["Workload", "Median first token, s: rayllm", *peer, "Worst pause, s: rayllm", *peer], latencies)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    add_peer_options(parser)
    parser.add_argument("--gguf-q8", help="the same model as a Q8_0 GGUF file")
    options = parser.parse_args()
    if options.runs < 1 or not set(options.workloads) <= set(WORKLOADS):
        parser.error(f"--runs must be at least 1, and each workload one of {', '.join(WORKLOADS)}")
    if len(set(options.workloads)) < len(options.workloads):
        parser.error("a workload is named twice, and its second run would come from the prefix cache")
    missed = compare(options, options.gguf, None) if options.gguf or not options.gguf_q8 else False
    if options.gguf_q8:
        missed |= compare(options, options.gguf_q8, "int8")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
