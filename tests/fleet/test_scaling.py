"""Autoscaling and rolling updates, under load."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.checkpoints import copy_tokenizer, save_gpt2
from tests.support.faults import FAULT_INJECTION, slow_steps
from tests.support.fleet import Traffic, deploy, model_status, ready_replicas
from tests.support.server import GPT2, start_server, wait_for
from tests.support.streams import Reader, sdk

pytestmark = pytest.mark.slow

SHORT = {"prompt": "The capital of France is", "max_tokens": 12, "temperature": 0}
HAPROXYS_OWN_LIMIT_S = 120


@pytest.mark.exhaustive
def test_a_model_scales_from_zero_to_two_and_back_with_no_failed_request(tiny_smol):
    scaling = {"min_replicas": 0, "max_replicas": 2, "upscale_delay_s": 2, "downscale_delay_s": 4}
    model = tiny_smol | {"max_num_seqs": 4, "autoscaling_config": scaling}
    with (
        start_server([model], env=FAULT_INJECTION, ingress_autoscaling_config={"max_replicas": 2}) as server,
        slow_steps(server),  # so that one stream leaves a replica mostly idle, on any machine
    ):
        assert server.http.get("/v1/models").json()["data"][0]["id"] == "smol"
        time.sleep(2)
        assert (model_status(server)["state"], server.replicas()) == ("scaled_to_zero", [])
        assert 'rayllm:model_ready{model_name="smol"} 1' in server.http.get("/metrics").text

        def has(count):
            assert server.healthy()
            return len(ready_replicas(server)) == len(server.replicas()) == count

        with Traffic(server, SHORT) as light:
            wait_for(lambda: has(1) and len(light.readers) > 5, 120, "the first replica")
            with Traffic(server, SHORT, clients=8) as heavy:
                wait_for(lambda: has(2), 120, "a second")
                wait_for(lambda: all(each["num_requests_running"] for each in server.replicas()), what="both at work")
            wait_for(lambda: has(1), 60, "the second to go")
        wait_for(lambda: has(0) and model_status(server)["state"] == "scaled_to_zero", 60, "the last to go")
        again = "".join(Reader(sdk(server), SHORT).outcome()[0, "text"])
        assert light.texts() == heavy.texts() == {again}
        assert not model_status(server)["recoveries"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("outlast_s", [0, HAPROXYS_OWN_LIMIT_S])
def test_updates_lose_no_stream_however_long_and_reload_only_the_model_that_changed(tiny_smol, tmp_path, outlast_s):
    def update(*models):
        ingress = server.status()["ingress"]["id"]
        deploy(server, list(models))
        wait_for(lambda: server.healthy() and server.status()["ingress"]["id"] != ingress, 120, "a new ingress")

    endless = {"prompt": "Once upon a time", "seed": 1, "max_tokens": 3000, "extra_body": {"ignore_eos": True}}
    model = tiny_smol | {"max_model_len": 4096}
    tiny_gpt2 = copy_tokenizer(save_gpt2(tmp_path, torch.bfloat16, vocab_size=50257), GPT2)
    with start_server([model], env=FAULT_INJECTION) as server:
        first = ready_replicas(server).keys()
        with slow_steps(server), Traffic(server, SHORT, clients=2) as traffic:
            long = Reader(sdk(server), endless)
            other = {"model": str(tiny_gpt2), "served_model_name": "other", "max_model_len": 256}
            update(model, other)
            reloaded_at = time.monotonic()
            assert server.healthy()
            kept = wait_for(lambda: ready_replicas(server, "other"), 120).keys()
            assert ready_replicas(server).keys() == first

            edited = model | {"max_num_seqs": 32}
            update(edited, other)
            wait_for(lambda: ready_replicas(server).keys() - first, 120, "the edited model")
            assert ready_replicas(server, "other").keys() == kept
            assert first <= {each["id"] for each in server.replicas() if each["state"] in ("ready", "draining")}

            # Another checkpoint under the same name. Neither's token ids may ever reach the other.
            with Traffic(server, SHORT | {"model": "other"}, clients=2) as swapped:
                update(edited, other | {"model": model["model"]})
                wait_for(lambda: kept.isdisjoint(each["id"] for each in server.replicas()), 120, "the old to go")
                wait_for(lambda count=len(swapped.readers): len(swapped.readers) > count + 2)  # noqa: B008
            before = "".join(swapped.readers[0].outcome()[0, "text"])

            # A model is removed. Its requests are answered or refused, and none is left waiting.
            statuses = []
            with ThreadPoolExecutor() as pool:
                updating = pool.submit(update, edited)
                while statuses[-1:] != [404]:
                    assert len(statuses) < 2000
                    statuses.append(server.http.post("/v1/completions", json=SHORT | {"model": "other"}).status_code)
                    time.sleep(0.1)
                updating.result()
            assert set(statuses) <= {200, 503, 404}
            time.sleep(max(0, reloaded_at + outlast_s + 5 - time.monotonic()))
        (text,) = traffic.texts()
        assert swapped.texts() == {before, text} != {text}
        assert long.outcome()["usage"] == [(4, 3000)]
        assert long.times[-1] > reloaded_at + outlast_s
        start = Reader(sdk(server), endless | {"max_tokens": 100}).outcome()[0, "text"]
        assert long.outcome()[0, "text"][: len(start)] == start
        assert not model_status(server)["recoveries"]
