"""Each proposer under 64 streams through the proxy, and across a killed worker, beside the model without drafts."""

import os
import random
import signal

import pytest

from tests.support.checkpoints import copy_tokenizer, save_llama
from tests.support.drafters import save_eagle_3, save_mtp
from tests.support.faults import FAULT_INJECTION, slow_steps
from tests.support.metrics import scrape
from tests.support.server import start_server, wait_for
from tests.support.speculation import OFF
from tests.support.streams import Reader, sdk

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]  # every other fault test has the default lookup on

STREAMS, METHODS = 64, ("ngram", "draft_model", "eagle3", "mtp")
SIZES = {"vocab_size": 49152, "max_position_embeddings": 1024}
WORDS = {"260": 60, "284": 60, "282": 60}  # " the", " and" and " of"
KINDS = [
    {"temperature": 0, "frequency_penalty": 0.3},
    {"temperature": 2, "logprobs": 2},
    {"temperature": 2, "stop": [" of of of of"], "top_p": 0.9},
    {"temperature": 2, "extra_body": {"structured_outputs": {"regex": "( the( and| of){1,3}){40}"}}},
]


@pytest.fixture
def served(tmp_path, method):
    """The model has recurrent layers too."""
    folder, layers = tmp_path, ["linear_attention", "full_attention"] * 2
    configs = {"plain": OFF, "ngram": None}
    configs["mtp"] = save_mtp("Qwen3_5Text", folder, num_hidden_layers=4, layer_types=layers, **SIZES).settings
    configs["eagle3"] = save_eagle_3(folder, folder / "head").settings
    configs["draft_model"] = {"model": str(save_llama(folder / "draft", **SIZES))}
    shared = {"model": str(copy_tokenizer(folder)), "max_num_seqs": STREAMS, "max_model_len": 256}
    models = [shared | {"served_model_name": name, "speculative_config": configs[name]} for name in ("plain", method)]
    with start_server(models, env=FAULT_INJECTION | {"DRAFTS_ARE_FREE": "1"}) as server:
        yield server, [reader.outcome() for reader in start(server, "plain")]


def start(server, name):
    rng, client = random.Random(0), sdk(server)
    fields = {"model": name, "max_tokens": 100, "logit_bias": WORDS}
    prompts = [rng.choices(range(1000, 2000), k=rng.randrange(5, 60)) for _ in range(STREAMS)]
    return [Reader(client, fields | KINDS[i % 4] | {"prompt": each, "seed": i}) for i, each in enumerate(prompts)]


@pytest.mark.parametrize("method", METHODS)
def test_every_stream_has_the_text_usage_and_logprobs_of_plain_decoding(served, method):
    server, expected = served

    def model():
        return next(each for each in server.status()["models"] if each["name"] == method)

    def counts():
        found, names = scrape(server), ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
        return [found(f"spec_decode_num_{name}_total", model_name=method) for name in names]

    with slow_steps(server):
        readers = start(server, method)
        wait_for(lambda: sum(bool(reader.times) for reader in readers) > STREAMS // 2, 120, "first tokens")
        os.kill(model()["replicas"][0]["workers"][0]["pid"], signal.SIGKILL)
    for found, wanted in zip((reader.outcome() for reader in readers), expected, strict=True):
        assert found.pop((0, "logprobs")) == pytest.approx(wanted[0, "logprobs"], abs=1e-4)
        assert found == {key: value for key, value in wanted.items() if key != (0, "logprobs")}
    (recovery,) = wait_for(lambda: model()["recoveries"], what="the recovery to be listed")
    assert recovery["resumed"] > STREAMS // 2
    wait_for(lambda: counts()[2] > 100, what="accepted drafts")
    drafts, draft_tokens, accepted, by_position = counts()
    assert drafts <= draft_tokens > accepted == by_position
    assert model()["replicas"][0]["speculation"]["method"] == method
