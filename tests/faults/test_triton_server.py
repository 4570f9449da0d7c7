"""A whole server on the Triton kernels at two ranks: on GPUs if there are two, else in Triton's interpreter.

The tiny model is a Gemma 3, so its two cache groups are used, and its prompts outgrow the window.
"""

import os
import re
import signal

import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

pytest.importorskip("triton")

from tests.support.checkpoints import load_oracle, oracle_logprobs, save_family
from tests.support.server import SMOL, start_server, wait_for
from tests.support.streams import Reader, sdk

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

ON_GPUS = torch.cuda.device_count() >= 2
PROMPT = "It was a bright cold day in April, and"


def save_tiny(folder):
    vocab = {"<|endoftext|>": 256} | {byte: id_ for id_, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    sizes = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    save_family("Gemma3Text", folder, eos_token_id=256, **sizes)
    transformers.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["tiny", pytest.param(SMOL, marks=pytest.mark.exhaustive)])
def served(request, tmp_path_factory):
    model = save_tiny(tmp_path_factory.mktemp("gemma")) if request.param == "tiny" else request.param
    settings = {"model": model, "served_model_name": "smol", "kernels": "triton", "tensor_parallel_size": 2}
    settings |= {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 24}
    settings |= {"device": "cuda" if ON_GPUS else "cpu", "step_timeout_s": 600}
    with start_server([settings], env={"TRITON_INTERPRET": str(int(not ON_GPUS))}, wait=False) as server:
        server.wait_ready(timeout_s=1500)
        yield server, model


@pytest.mark.timeout(3000)
def test_it_gives_transformers_tokens_and_holds_a_grammar_across_a_killed_worker(served):
    server, model = served
    tokenizer, client = transformers.AutoTokenizer.from_pretrained(model), sdk(server).with_options(timeout=1500)
    prompt, pattern = tokenizer.encode(PROMPT), "[0-9]{3}-[a-f]{2}"
    greedy = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    held = {"prompt": "Code:", "seed": 1, "max_tokens": 8, "extra_body": {"structured_outputs": {"regex": pattern}}}
    readers = [Reader(client, greedy), Reader(client, held)]
    wait_for(lambda: all(reader.times for reader in readers), 900, "first tokens")
    os.kill(server.replicas()[0]["workers"][1]["pid"], signal.SIGKILL)
    plain, constrained = (reader.outcome(timeout_s=1500) for reader in readers)

    oracle, tokens, logprobs = load_oracle(model), list(prompt), []
    for _ in range(8):
        logprob, token = oracle_logprobs(oracle, tokens)[-1].max(0)
        tokens.append(int(token))
        logprobs.append(float(logprob))
    assert "".join(plain[0, "text"]) == tokenizer.decode(tokens[len(prompt) :])
    assert plain[0, "logprobs"] == pytest.approx(logprobs, abs=1e-3)
    assert re.fullmatch(pattern, "".join(constrained[0, "text"]))
    (recovery,) = wait_for(lambda: server.status()["models"][0]["recoveries"], what="the recovery to be listed")
    assert (recovery["scope"], recovery["rank"], recovery["resumed"]) == ("workers", 1, 2)
