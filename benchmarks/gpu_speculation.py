"""Speculation's gain and cost on random weights: `python -m benchmarks.gpu_speculation {ngram,draft_model,eagle3}`.

Random models agree by chance alone, so the sampling settings decide the acceptance rate, which is printed beside each
time. A draft model draws with the model's own noise, so the hotter the sampling, the more often they agree. A lookup is
right when a bias makes the text repeat.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_engine import describe
from benchmarks.gpu_limits import DEVICE, DTYPE, ON_GPU
from rayllm.protocol.request import Sampling
from tests.support.local import start_engine, stream

STREAMS, PROMPT, OUTPUT = ((1, 16, 192), 128, 256) if ON_GPU else ((1,), 4, 12)
SAMPLINGS = {
    "ngram": [Sampling(0, temperature=2), Sampling(0, logit_bias=((7, 100.0),))],
    "draft_model": [Sampling(0, temperature=0), Sampling(0, temperature=2), Sampling(0, temperature=100)],
}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}


def drafter(method, shape, folder):
    if method == "ngram":
        return {"method": method}
    head = {"num_hidden_layers": 1, "draft_vocab_size": min(32_000, shape["vocab_size"])}
    head["eagle_aux_hidden_state_layer_ids"] = [0, shape["num_hidden_layers"] // 2, shape["num_hidden_layers"] - 1]
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(shape | (head if method == "eagle3" else LLAMA_1B if ON_GPU else {}))
    )
    return {"method": method, "model": str(folder)}


def measure(folder, speculation, samplings, vocab_size):
    """Yields the seconds for each of a stream's tokens, and the draft tokens that were verified and accepted."""
    settings = {"device": DEVICE.type, "kernels": "triton", "dtype": str(DTYPE).removeprefix("torch.")}
    settings |= {"max_model_len": 2048} if ON_GPU else {"max_num_seqs": 2, "max_model_len": 128, "step_timeout_s": 120}

    def counts():
        stats = engine.status().speculation
        return (stats.draft_tokens, sum(stats.accepted_by_position)) if stats else (0, 0)

    with start_engine(folder, load_format="dummy", speculative_config=speculation, **settings) as engine:
        for sampling in samplings:
            for streams in STREAMS:
                prompts = [random.choices(range(vocab_size), k=PROMPT) for _ in range(streams)]
                before, began = counts(), time.perf_counter()
                for _ in stream(engine, prompts, OUTPUT, sampling):
                    pass
                yield (
                    (time.perf_counter() - began) / OUTPUT,
                    *(new - old for new, old in zip(counts(), before, strict=True)),
                )
        if engine.status().restarts:
            sys.exit("The engine restarted.")


def main(method):
    shape, samplings = describe("8b"), SAMPLINGS.get(method, SAMPLINGS["draft_model"])
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("config.json").write_text(json.dumps(shape))
        plain = list(measure(folder, None, samplings, shape["vocab_size"]))
        drafting = list(measure(folder, drafter(method, shape, folder / "draft"), samplings, shape["vocab_size"]))
    print("Streams  ms a token  with drafts  speed-up  draft tokens  accepted")
    for streams, (plain_s, _, _), (own_s, drafted, accepted) in zip(
        STREAMS * len(samplings), plain, drafting, strict=True
    ):
        times = f"{plain_s * 1e3:11.2f} {own_s * 1e3:12.2f} {plain_s / own_s:9.2f}"
        print(f"{streams:7} {times} {drafted:13} {accepted / (drafted or 1):9.0%}")
    print("The aim: no speed-up below 0.97.")


if __name__ == "__main__":
    main(sys.argv[1])
