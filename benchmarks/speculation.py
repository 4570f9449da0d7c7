"""One stream of SmolLM2-1.7B with and without speculation, on rayllm and on llama.cpp, through HTTP.

    python -m benchmarks.speculation [--llama-server PATH --gguf PATH --draft-gguf PATH] [--runs N]

It exits with 1 if speculation changes one of rayllm's texts, or a speed-up is below its floor.
"""

import argparse
import json
import statistics
import sys
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.servers import OFF, add_peer_options, llama_cpp, rayllm
from benchmarks.workloads import print_table
from tests.support.server import SMOL

MODEL, MAX_TOKENS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 200
PROMPTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
OURS = {"none": OFF, "ngram": None, "draft model": {"model": SMOL}}
FLOORS = {("edit", "ngram"): 2.0, ("quote", "ngram"): 2.0, ("chat", "draft model"): 1.3}
FLOORS |= {("chat", "ngram"): 0.97}


class Reply(NamedTuple):
    text: str
    tokens: int
    decode_s: float
    total_s: float


def ask(url, prompt):
    body = {"model": "smol", "messages": [{"role": "user", "content": prompt}], "max_tokens": MAX_TOKENS}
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


def ask_all(label, server, kinds):
    with server as url:
        ask(url, "Say hello.")
        replies = {kind: [ask(url, prompt) for prompt in PROMPTS[kind]] for kind in kinds}
    print(label, {kind: f"{rate([own]):.1f}" for kind, own in replies.items()}, file=sys.stderr, flush=True)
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
        "none": [[]],
        "ngram": [lookup, [*lookup, "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "8"]],
        "draft model": [draft, [*draft, "--spec-draft-n-max", "8", "--spec-draft-p-min", "0.6"]],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_peer_options(parser)
    parser.add_argument("--draft-gguf", help="SmolLM2-135M-Instruct as an F16 GGUF file")
    parser.add_argument("--runs", type=int, default=1, help="each with new servers; a figure is their median")
    options = parser.parse_args()
    ours, theirs = {name: [] for name in OURS}, {}
    for _ in range(options.runs):
        for name, speculation in OURS.items():
            ours[name].append(ask_all(f"rayllm, {name}", rayllm(MODEL, speculative_config=speculation), PROMPTS))
            for flags in peer_flags(options.draft_gguf)[name] if options.llama_server else ():
                peer = llama_cpp(options.llama_server, options.gguf, "-np", "1", "-c", "4096", *flags)
                replies = ask_all(f"llama.cpp {' '.join(flags)}", peer, PROMPTS)
                theirs.setdefault(name, {}).setdefault(tuple(flags), []).append(replies)

    rows, failed = [], False
    for kind in PROMPTS:
        plain = [run[kind] for run in ours["none"]]
        for name, runs in ours.items():
            own = [run[kind] for run in runs]
            same = all([each.text for each in run] == [each.text for each in plain[0]] for run in own)
            speedups = [rate(own, whole) / rate(plain, whole) for whole in (False, True)]
            rows.append(
                [kind, name, f"{rate(own):.1f}", *(f"{each:.2f}" for each in speedups), "yes" if same else "NO"]
            )
            if theirs:
                best = max(rate([run[kind] for run in each]) for each in theirs[name].values())
                rows[-1] += [f"{best:.1f}", f"{rate(own) / best:.2f}"]
            failed |= not same or speedups[0] < FLOORS.get((kind, name), 0)
    headings = ["Requests", "Drafts", "Tokens/s", "Speed-up", "With the prompt's time", "Same text"]
    print_table(headings + ["llama.cpp", "Ratio"] * bool(theirs), rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
