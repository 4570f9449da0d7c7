"""One stream of SmolLM2-1.7B with and without speculation, on rayllm and on llama.cpp, through HTTP.

    python -m benchmarks.speculation [--llama-server PATH --gguf PATH --draft-gguf PATH] [--runs N]

One rayllm server has the model with each proposer and with none, and they take turns at each prompt. It exits with 1 if
speculation changes one of its texts, a speed-up is below its floor, or llama.cpp is faster.
"""

import argparse
import json
import statistics
import sys
import time
import tomllib
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.servers import OFF, add_peer_options, llama_cpp
from benchmarks.workloads import print_table
from tests.support.server import SMOL, start_server

MODEL, MAX_TOKENS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 150
PROMPTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
OURS = {"none": OFF, "ngram": None, "draft_model": {"model": SMOL}}
FLOORS = {("edit", "ngram"): 2.0, ("quote", "ngram"): 2.0, ("chat", "ngram"): 0.97, ("chat", "draft_model"): 1.3}


class Reply(NamedTuple):
    text: str
    tokens: int
    decode_s: float
    total_s: float


def ask(url, model, prompt):
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": MAX_TOKENS}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    began, text, first_at = time.perf_counter(), "", None
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=300, trust_env=False) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                first_at = first_at or (time.perf_counter() if text else None)
    ended = time.perf_counter()
    return Reply(text, chunk["usage"]["completion_tokens"], ended - first_at, ended - began)


def ask_rayllm():
    """The replies, by the kind of request and the proposer."""
    models = [{"model": MODEL, "served_model_name": name, "speculative_config": each} for name, each in OURS.items()]
    replies = defaultdict(list)
    with start_server([each | {"max_model_len": 2048, "max_num_seqs": 4} for each in models]) as server:
        for name in OURS:
            ask(server.url, name, "Say hello.")
        for kind, prompts in PROMPTS.items():
            for prompt, name in product(prompts, OURS):
                if name == "none" or (kind, name) in FLOORS:
                    replies[kind, name].append(ask(server.url, name, prompt))
    return replies


def ask_peer(options):
    """Likewise, by its flags too. Its lookup is not asked to chat."""
    replies = {}
    for name, kinds in ("ngram", ("edit", "quote")), ("draft_model", ("chat",)):
        for flags in peer_flags(options.draft_gguf)[name]:
            with llama_cpp(options.llama_server, options.gguf, "-np", "1", "-c", "2048", *flags) as url:
                ask(url, "", "Say hello.")
                replies |= {(kind, name, *flags): [ask(url, "", prompt) for prompt in PROMPTS[kind]] for kind in kinds}
    return replies


def rate(runs, whole=False):
    """The median of the runs' tokens a second: after the first token, or over the `whole` request."""
    return statistics.median(
        sum(each.tokens - (not whole) for each in run) / sum(each.total_s if whole else each.decode_s for each in run)
        for run in runs
    )


def peer_flags(draft_gguf):
    """Its defaults, and other settings that were faster on some of these prompts. Its best is compared."""
    lookup, draft = ["--spec-type", "ngram-simple"], ["--spec-type", "draft-simple", "-md", draft_gguf]
    return {
        "ngram": [lookup, [*lookup, "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "8"]],
        "draft_model": [draft, [*draft, "--spec-draft-n-max", "8", "--spec-draft-p-min", "0.6"]],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_peer_options(parser)
    parser.add_argument("--draft-gguf", help="SmolLM2-135M-Instruct as an F16 GGUF file")
    parser.add_argument("--runs", type=int, default=1, help="each with new servers; a figure is their median")
    options = parser.parse_args()
    runs = [(ask_rayllm(), ask_peer(options) if options.llama_server else {}) for _ in range(options.runs)]
    rows, failed = [], False
    for (kind, name), floor in FLOORS.items():
        own, plain = ([ours[kind, each] for ours, _ in runs] for each in (name, "none"))
        same = all([each.text for each in run] == [each.text for each in plain[0]] for run in own)
        speedups = [rate(own, whole) / rate(plain, whole) for whole in (False, True)]
        rows.append(
            [
                kind,
                name,
                f"{rate(plain):.1f}",
                f"{rate(own):.1f}",
                *(f"{each:.2f}" for each in speedups),
                "yes" if same else "NO",
            ]
        )
        best = max(
            (rate([theirs[key] for _, theirs in runs]) for key in runs[0][1] if key[:2] == (kind, name)), default=0
        )
        rows[-1] += [f"{best:.1f}", f"{rate(own) / best:.2f}"] if best else ["", ""]
        failed |= not same or speedups[0] < floor or rate(own) < best
    headings = ["Requests", "Drafts", "Tokens/s: without", "With", "Speed-up", "With the prompt's time", "Same text"]
    print_table([*headings, "llama.cpp", "Ratio"], rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
