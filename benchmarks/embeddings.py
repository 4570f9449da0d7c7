"""Texts of mixed length through HTTP, beside sentence-transformers in this process. It needs that library.

    python -m benchmarks.embeddings [--runs N]

It exits with 1 if rayllm is the slower, or its results differ.
"""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.workloads import print_table
from tests.support.encoders import E5, MINILM, RERANKER
from tests.support.server import start_server
from tests.support.streams import sdk

COUNT, QUERY = 256, "What happens to a request when a worker crashes?"


def texts():
    """Runs of 3 to 120 words from the docs."""
    words, rng = (Path(__file__).parents[1] / "docs/recovery.md").read_text().split(), random.Random(0)
    starts = (rng.randrange(len(words) - 120) for _ in range(COUNT))
    return [" ".join(words[start : start + round(3 * 40 ** rng.random())]) for start in starts]


def compare(model, inputs, runs):
    """The two take turns. Returns each one's texts a second, and their largest difference."""
    peer = (CrossEncoder if model == RERANKER else SentenceTransformer)(model, device="cpu")
    with start_server([{"model": model}]) as server:

        def ours():
            fit = {"truncate_prompt_tokens": -1}
            if model != RERANKER:
                return [
                    each.embedding
                    for each in sdk(server).embeddings.create(model=model, input=inputs, extra_body=fit).data
                ]
            reply = server.http.post("/v1/score", json={"queries": QUERY, "documents": inputs} | fit)
            return [each["score"] for each in reply.json()["data"]]

        def theirs():
            return peer.predict([(QUERY, each) for each in inputs]) if model == RERANKER else peer.encode(inputs)

        error, seconds = np.abs(np.array(ours()) - theirs()).max(), {ours: [], theirs: []}
        for work in [ours, theirs] * runs:
            began = time.perf_counter()
            work()
            seconds[work].append(time.perf_counter() - began)
    return *(COUNT / statistics.median(each) for each in seconds.values()), error


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    runs = parser.parse_args().runs
    found = {model: compare(model, texts(), runs) for model in (MINILM, E5, RERANKER)}
    rows = [[model, f"{a:.0f}", f"{b:.0f}", f"{a / b:.2f}", f"{error:.0e}"] for model, (a, b, error) in found.items()]
    print_table(["Model", "Texts/s: rayllm", "sentence-transformers", "Ratio", "Largest difference"], rows)
    return int(any(ours < theirs or error > 1e-3 for ours, theirs, error in found.values()))


if __name__ == "__main__":
    sys.exit(main())
