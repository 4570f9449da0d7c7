"""A killed worker under 64 streams through the proxy, for models that do not run on the decoder's keys and values."""

import os
import random
import signal
from functools import partial

import pytest

from tests.support.architectures.hybrids import save_hybrid
from tests.support.checkpoints import copy_tokenizer
from tests.support.model_types import save_small
from tests.support.server import start_server, wait_for
from tests.support.streams import Reader, sdk

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

STREAMS = 64
SIZES = {"vocab_size": 49152, "max_position_embeddings": 1024}
MODELS = {
    "gated delta layers": partial(save_hybrid, "Qwen3_5Text", **SIZES),
    "Mamba layers": partial(save_hybrid, "NemotronH", **SIZES),
    "the transformers back end": partial(save_small, "olmo2", **SIZES),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_stream_goes_on_with_the_same_text(name, tmp_path):
    folder, rng = copy_tokenizer(MODELS[name](tmp_path)), random.Random(0)
    settings = {"model": str(folder), "served_model_name": "smol", "max_num_seqs": STREAMS, "max_model_len": 512}
    prompts = [rng.choices(range(1000, 2000), k=rng.randrange(20, 300)) for _ in range(STREAMS)]

    def start(salt):
        fields = {"max_tokens": 100, "seed": 1, "extra_body": {"ignore_eos": True, "cache_salt": salt}}
        return [Reader(client, {"prompt": prompt, **fields}) for prompt in prompts]

    def texts(readers):
        return ["".join(reader.outcome(timeout_s=200)[0, "text"]) for reader in readers]

    with start_server([settings]) as server:
        client, (worker,) = sdk(server), server.replicas()[0]["workers"]
        readers = start("killed")
        wait_for(lambda: all(reader.times for reader in readers), 120, "first tokens")
        os.kill(worker["pid"], signal.SIGKILL)
        assert texts(readers) == texts(start("undisturbed"))
        (recovery,) = wait_for(lambda: server.status()["models"][0]["recoveries"], what="the recovery to be listed")
        assert recovery["resumed"] > STREAMS // 2
