"""Adapters through the proxy, with two ingresses and two replicas."""

import os
import signal
import time

import pytest

from tests.support.adapters import save_adapter
from tests.support.faults import FAULT_INJECTION, slow_steps
from tests.support.fleet import ready_replicas
from tests.support.marks import cases
from tests.support.metrics import idle_scrape
from tests.support.server import start_server, wait_for
from tests.support.streams import Reader, sdk

pytestmark = pytest.mark.slow

NAMES = [f"tuned-{number}" for number in range(8)]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def allowed(tiny_smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed")
    for seed, name in enumerate([*NAMES, "spare"]):
        save_adapter(tiny_smol["model"], folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def served(tiny_smol, allowed):
    """Half of the adapters are in the config, and half are loaded at run time."""
    lora = {"enable_lora": True, "max_loras": 4, "allowed_lora_path": str(allowed)}
    lora["lora_modules"] = [f"{name}={allowed / name}" for name in NAMES[:4]]
    with start_server([tiny_smol | lora | {"num_replicas": 2}], FAULT_INJECTION, num_ingress_replicas=2) as server:
        for name in NAMES[4:]:
            assert "Success" in server.http.post(LOAD, json={"lora_name": name, "lora_path": name}).text
        wait_for(lambda: len(ready_replicas(server)) == 2, 120)
        yield server


def complete(server, model):
    body = {"model": model, "prompt": "The history of Rome begins with a tale. " * 5, "temperature": 0}
    return server.http.post("/v1/completions", json=body, headers={"connection": "close"})


def text(server, model):
    reply = complete(server, model).raise_for_status().json()
    assert reply["model"] == model
    return reply["choices"][0]["text"]


def test_every_adapter_is_listed_has_its_own_text_and_stays_on_one_replica(served):
    cards = {each["id"]: each["parent"] for each in served.http.get("/v1/models").json()["data"]}
    assert cards == {"smol": None} | dict.fromkeys(NAMES, "smol")
    assert served.http.get(f"/v1/models/{NAMES[7]}").json()["parent"] == "smol"
    assert len({text(served, name) for name in cards}) == len(cards)
    held = lambda: [key for each in ready_replicas(served).values() for key in each["adapters"]]  # noqa: E731
    wait_for(lambda: len(held()) == len(NAMES))
    time.sleep(1)  # for both ingresses to hear of them
    for name in NAMES * 4:  # a short prompt, which no cached prefix attracts
        served.http.post("/v1/completions", json={"model": name, "prompt": "Hi", "max_tokens": 1}).raise_for_status()
    assert len(held()) == len(NAMES)


def test_loading_replacing_and_unloading_hold_at_once_on_every_ingress(served):
    def load(path, **more):
        return served.http.post(LOAD, json={"lora_name": "team/new", "lora_path": path} | more)

    assert complete(served, "team/new").status_code == 404
    assert load(NAMES[0]).is_success
    assert {text(served, "team/new") for _ in range(6)} == {text(served, NAMES[0])}
    assert "already been loaded" in load("spare").text
    assert load(NAMES[1], load_inplace=True).is_success
    assert {text(served, "team/new") for _ in range(6)} == {text(served, NAMES[1])}
    assert [served.http.post(UNLOAD, json={"lora_name": "team/new"}).status_code for _ in range(2)] == [200, 404]
    assert {complete(served, "team/new").status_code for _ in range(6)} == {404}


def test_only_a_whole_adapter_within_the_allowed_folder_loads(served, allowed, tiny_smol, tmp_path):
    save_adapter(tiny_smol["model"], tmp_path)
    (allowed / "link").symlink_to(tmp_path)
    (allowed / "empty").mkdir()
    within = "within the model's `allowed_lora_path`"
    refused = [("a", path, within) for path in (str(tmp_path), f"../{tmp_path.name}", "link", "absent", "a\0b")]
    refused += [("a", "empty", "Cannot read"), ("smol", "spare", "config has"), ("a\nb", "spare", "printable")]
    for name, path, words in refused:
        reply = served.http.post(LOAD, json={"lora_name": name, "lora_path": path})
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), reply.text
    assert served.http.post(UNLOAD, json={"lora_name": NAMES[0]}).status_code == 400


@pytest.mark.parametrize("victim", cases(["worker"], ["replica"]))
def test_64_streams_over_8_adapters_survive(served, victim):
    def start():
        client, fields = (
            sdk(served),
            {"prompt": "Once upon a time", "max_tokens": 32, "extra_body": {"ignore_eos": True}},
        )
        return [Reader(client, fields | {"model": NAMES[seed % 8], "seed": seed}) for seed in range(64)]

    expected, resumed = [each.outcome() for each in start()], idle_scrape(served)("requests_resumed_total")
    with slow_steps(served):
        readers = start()
        wait_for(lambda: sum(len(each.times) > 2 for each in readers) >= 16, 120, "first tokens")
        busiest = max(ready_replicas(served).values(), key=lambda each: each["num_requests_running"])
        os.kill(busiest["pid"] if victim == "replica" else busiest["workers"][0]["pid"], signal.SIGKILL)
    assert [each.outcome() for each in readers] == expected
    wait_for(lambda: len(ready_replicas(served)) == 2, 180, "two replicas")
    assert idle_scrape(served)("requests_resumed_total") > resumed
    if victim == "replica":

        def both_serve():  # Serve routes to a new replica a moment after its engine is ready
            with slow_steps(served):
                assert [each.outcome() for each in start()] == expected
            return all(each["adapters"] for each in ready_replicas(served).values())

        wait_for(both_serve, 120, "the new one's adapters")
