"""Teams, admin routes, handles and the page, on two ingresses and two replicas of two ranks. The last test stops it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.api import CHAT, COMPLETIONS, RESPONSES, error_of
from tests.support.faults import FAULT_INJECTION, slow_steps
from tests.support.fleet import deploy, ready_replicas
from tests.support.marks import cases
from tests.support.metrics import ending_of, idle_scrape, record_of, scrape
from tests.support.observers import browser_page
from tests.support.server import ROOT, start_server, wait_for
from tests.support.streams import Reader, sdk

pytestmark = pytest.mark.slow

KEYS = """
sk-admin name=oncall admin=true
sk-quiet name=quiet
sk-requests name=requests requests_per_minute=40
sk-tokens name=tokens tokens_per_minute=1000
sk-places name=places max_concurrent_requests=3
sk-plain
"""
LONG_NAME = "an-organisation/a-model-with-a-very-long-name-70B-Instruct-FP8-dynamic-2026"
STORY = {"prompt": "Once upon a time", "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_smol):
    (path := tmp_path_factory.mktemp("teams") / "keys").write_text(KEYS)
    asleep = {"served_model_name": LONG_NAME, "autoscaling_config": {"min_replicas": 0, "max_replicas": 1}}
    models = [tiny_smol | {"num_replicas": 2, "tensor_parallel_size": 2}, tiny_smol | asleep]
    settings = {"num_ingress_replicas": 2, "api_keys_file": str(path)}
    with start_server(models, FAULT_INJECTION, {"authorization": "Bearer sk-admin"}, **settings) as running:
        running.keys, running.models, running.settings = path, models, settings
        wait_for(lambda: len(ingresses(running)) == 2 == len(ready_replicas(running)), 120, "all its parts")
        yield running


def ingresses(service):
    return {service.status()["ingress"]["pid"] for _ in range(8)}


def bearer(name):
    return {"authorization": f"Bearer sk-{name}"}


def ask(service, name, **fields):
    body = {"model": "smol", "prompt": "Once upon a time", "max_tokens": 16, "ignore_eos": True} | fields
    return service.http.post(COMPLETIONS, json=body, headers=bearer(name))


def stories(service, count=64):
    client = sdk(service)
    return [Reader(client, STORY | {"seed": seed}) for seed in range(count)]


def under_way(readers):
    wait_for(lambda: all(len(each.times) > 1 or each.error for each in readers), 120, "first tokens")
    return readers


def kill_worker(service):
    busiest = max(ready_replicas(service).values(), key=lambda each: each["num_requests_running"])
    os.kill(busiest["workers"][-1]["pid"], signal.SIGKILL)


@pytest.fixture(scope="module")
def expected(service):
    return [each.outcome() for each in stories(service)]


def test_floods_are_held_to_their_limits_across_ingresses(service):
    def flood(name, count):
        with ThreadPoolExecutor(32) as pool:
            replies = list(pool.map(lambda _: ask(service, name), range(count)))
        assert {each.json()["error"]["code"] for each in replies if each.is_error} == {"rate_limit_exceeded"}
        return [each.json()["usage"]["total_tokens"] for each in replies if each.is_success]

    assert len(flood("requests", 128)) == 40
    assert 900 <= sum(flood("tokens", 128)) <= 1000
    with slow_steps(service):
        assert len(flood("places", 32)) == 3
    assert all(ask(service, "places").is_success for _ in range(8))
    found = idle_scrape(service)
    assert found("key_requests_total", key_name="requests", reason="rate_limited") == 88
    assert found("key_generation_tokens_total", key_name="requests") == 40 * 16


def test_only_an_admin_sees_every_record_and_cancels(service):
    made = ask(service, "quiet").json()["id"]
    record = record_of(service, made)
    assert (record["key_name"], len(record["replicas"])) == ("quiet", 1)
    assert record["replicas"][0] in ready_replicas(service)
    assert service.http.get(f"/v1/requests/{made}", headers=bearer("plain")).status_code == 404
    assert list(service.http.get("/activity", headers=bearer("quiet")).json()["usage"]["smol"]) == ["quiet"]
    for path in f"/admin/requests/{made}/cancel", "/admin/replicas/a/drain", "/reset_prefix_cache":
        assert error_of(service.http.post(path, headers=bearer("quiet")), 403)["code"] == "admin_key_required"
    for path in "/admin/requests/absent/cancel", "/admin/replicas/absent/restart":
        error_of(service.http.post(path), 404)

    with slow_steps(service), ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(ask, service, "quiet", max_tokens=240, stream=each) for each in (True, False) * 2]
        body = {"model": "smol", "input": "Hi", "background": True}
        background = service.http.post(RESPONSES, json=body, headers=bearer("quiet")).json()["id"]

        def all_open():
            found = service.http.get("/activity").json()["open_requests"]
            return [each["phase"] for each in found] == ["decoding"] * 5 and found

        for each in wait_for(all_open):
            assert service.http.post(f"/admin/requests/{each['id']}/cancel").json()["reason"] == "cancelled"
        assert [each.result().status_code for each in waiting] == [200, 499] * 2
        assert all("An admin of the server cancelled" in each.result().text for each in waiting)
    assert service.http.get(f"{RESPONSES}/{background}", headers=bearer("quiet")).json()["status"] == "cancelled"
    service.wait_idle()


def test_a_reset_forgets_the_cached_prefixes(service):
    def cached():
        return ask(service, "quiet", prompt=[*range(100, 200)]).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached(), cached()] == [0, 96]
    service.http.post("/reset_prefix_cache").raise_for_status()
    assert [cached(), cached()] == [0, 96]


def test_a_replica_is_drained_under_64_streams_and_none_is_lost(service, expected):
    first, second = ready_replicas(service)
    with slow_steps(service):
        readers = under_way(stories(service))
        service.http.post(f"/admin/replicas/{first}/drain").raise_for_status()
        assert error_of(service.http.post(f"/admin/replicas/{second}/drain"), 409)["code"] == "last_replica"
    assert [each.outcome() for each in readers] == expected
    idle_scrape(service)
    assert {tuple(each["replicas"]) for each in service.http.get("/activity").json()["requests"]} == {
        (second,),
        (first, second),
    }
    assert {record_of(service, ask(service, "quiet").json()["id"])["replicas"][0] for _ in range(4)} == {second}
    service.http.post(f"/admin/replicas/{first}/resume").raise_for_status()
    assert list(ready_replicas(service)) == [first, second]


def test_a_handle_is_admitted_recorded_and_resumed_as_http_is(service, expected):
    command = [sys.executable, "tests/teams/driver.py", service.ray_address()]
    resumed = scrape(service)("requests_resumed_total")
    options = {"cwd": ROOT, "env": service.environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as driver, slow_steps(service):
        assert [driver.stdout.readline() for _ in range(32)] == ["STREAMING\n"] * 32
        kill_worker(service)
        wait_for(lambda: len(ready_replicas(service)) < 2)
        wait_for(lambda: len(ready_replicas(service)) == 2, 120)
        streamed, whole, text, left, refusals = json.loads(driver.stdout.read().partition("SAW ")[2])
    assert streamed == [["".join(each[0, "text"]), 48] for each in expected]
    assert scrape(service)("requests_resumed_total") > resumed
    assert text
    assert [record_of(service, whole)[name] for name in ("route", "key_name", "output_tokens")] == [CHAT, "quiet", 48]
    assert ending_of(service, left)["reason"] == "client_disconnected"
    assert refusals == [["invalid_request"] * 2 + ["top_p"], ["invalid_request", "invalid_api_key", None]]


def test_keys_change_without_a_restart_and_usage_adds_up_through_the_death_of_an_ingress(service):
    def statuses(name):
        return {service.http.get("/v1/models", headers=bearer(name)).status_code for _ in range(8)}

    service.keys.write_text(KEYS.replace("sk-plain", "sk-new name=quiet"))
    wait_for(lambda: (statuses("new"), statuses("plain")) == ({200}, {401}))
    service.keys.write_text("sk-admin oops")
    assert "line 1" in wait_for(lambda: service.status()["api_key"]["file_problem"])
    with slow_steps(service):
        readers, before = under_way(stories(service)), ingresses(service)
        scrape(service)
        os.kill(min(before), signal.SIGKILL)
    for reader in readers:
        reader.join(60)
    wait_for(lambda: len(found := ingresses(service)) == 2 and min(before) not in found, 120, "a new ingress")
    assert statuses("new") == {200}, "it started while the file was broken"
    service.keys.write_text(KEYS)

    found = idle_scrape(service)
    assert found("key_requests_total", key_name="oncall", reason="ingress_lost") > 0
    shares = {"requests": "requests_ended", "cached_tokens": "prefix_cache_hits"}
    for share, total in (shares | {name: name for name in ("prompt_tokens", "generation_tokens")}).items():
        assert found(f"key_{share}_total") == found(f"{total}_total") > 0
    assert "Key: quiet." in service.log()
    assert "sk-" not in found.text + service.log() + service.http.get("/activity").text + json.dumps(service.status())


@pytest.mark.exhaustive
def test_a_replica_restarts_under_64_streams_and_none_is_lost(service, expected):
    first, _ = ready_replicas(service)
    with slow_steps(service):
        readers = under_way(stories(service))
        service.http.post(f"/admin/replicas/{first}/restart").raise_for_status()
    assert [each.outcome() for each in readers] == expected
    wait_for(lambda: len(found := ready_replicas(service)) == 2 and first not in found, 180, "its successor")


def test_changing_limits_and_timeouts_reloads_nothing(service):
    def workers():
        return [each["workers"] for each in ready_replicas(service).values()]

    before, old = workers(), ingresses(service)
    changes = {"max_queued_tokens": 100, "request_timeout_s": 500, "step_timeout_s": 9, "recovery_timeout_s": 300}
    models = [service.models[0] | changes, service.models[1]]
    deploy(service, models, **service.settings, shutdown_timeout_s=20)
    wait_for(lambda: old.isdisjoint(ingresses(service)), 120, "the new ingresses")
    with slow_steps(service), ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda first: ask(service, "quiet", prompt=[first] * 200, max_tokens=1), range(32)))
    assert any("`max_queued_tokens`" in each.text for each in replies)
    assert workers() == before


@pytest.mark.parametrize("width", cases([390], [1400]))
def test_the_pages_chat_loses_nothing(service, width):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with browser_page(viewport={"width": width, "height": 800}) as page:
        problems, fields, sent = [], {}, []
        page.on("pageerror", lambda error: problems.append(error))

        def dictate(route):
            sent.append([each["content"] for each in route.request.post_data_json["messages"]])
            route.continue_(post_data=route.request.post_data_json | fields)

        page.route(f"**{CHAT}", dictate)
        unlock(page, service, "sk-quiet")
        box, send, note = (
            page.get_by_label("Message"),
            page.locator("#send"),
            page.locator(".turn.assistant small").last,
        )
        tabs = page.locator("#models button")

        said = "# Title\n- **bold** `<i>`\n\n```\na < b\n```\n[x](javascript:alert(1))"
        fields = {"structured_outputs": {"choice": [said]}}
        box.fill("one")
        with slow_steps(service):
            send.dblclick()
            tabs.last.press("Enter")
            expect(tabs.last).to_have_attribute("aria-pressed", "true")
            expect(tabs.last).to_be_focused()
            expect(page.locator(".turn")).to_have_count(0)
            tabs.first.click()
        expect(note).to_contain_text("· stop")
        expect(page.locator(".content :is(h3, strong, code, a, i)")).to_have_text(["Title", "bold", "<i>", "a < b"])

        fields = {"top_p": 7}
        box.fill("two")
        box.press("Enter")
        expect(page.locator(".turn.unsent")).to_contain_text("two")
        fields = {"max_tokens": 120, "ignore_eos": True}
        with slow_steps(service):
            page.get_by_role("button", name="Send again").click()
            expect(page.locator(".content").last).not_to_be_empty()
            if width < 500:
                wait_for(lambda: any(each["num_requests_running"] for each in service.replicas()))
                kill_worker(service)
                expect(note).to_contain_text("Paused: a replica is recovering")
                expect(note).to_be_in_viewport()
            box.fill("a draft")
            send.dblclick()
        expect(note).to_have_text("Stopped.")
        expect(box).to_have_value("a draft")
        assert sent == [["one"], *[["one", said, "two"]] * 2]

        box.fill("word " * 3000)
        box.press("Enter")
        expect(note).to_contain_text("Press Clear")
        page.get_by_role("button", name="Clear").click()
        expect(box).to_have_value("word " * 3000)

        expect(page.locator("#requests td.id").first).to_have_text(re.compile(r"chatcmpl-[0-9a-f]{32}"))
        expect(page.locator("#usage tbody tr")).to_have_count(1)
        page.get_by_role("button", name="Key: quiet").click()
        page.get_by_label("API key").fill("sk-admin")
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Key: oncall")).to_be_visible()
        expect(page.locator("#replicas tbody tr")).to_contain_text(["rank 1: pid"] * 2)
        assert width < 500 or page.locator("#replicas").evaluate("each => each.scrollWidth <= each.clientWidth")
        assert problems == []
    wait_for(lambda: len(ready_replicas(service)) == 2, 120)


def unlock(page, service, key):
    page.goto(service.url)
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()
    page.locator("#board").wait_for()


def test_the_page_says_that_the_server_is_stopping_and_then_that_it_is_gone(service):
    from playwright.sync_api import expect

    with browser_page(viewport={"width": 1400, "height": 800}) as desktop:
        (phone := desktop.context.new_page()).set_viewport_size({"width": 390, "height": 800})
        for page in desktop, phone:
            unlock(page, service, "sk-admin")
        said = set()
        with slow_steps(service):
            under_way([reader := Reader(sdk(service), STORY | {"max_tokens": 60})])
            service.process.send_signal(signal.SIGTERM)
            while service.process.poll() is None:
                said.update(text for page in (desktop, phone) for text in page.locator(".notice").all_inner_texts())
                try:
                    reply = service.http.get("/status")
                    said.update([reply.json()["models"][0]["state"]] if reply.is_success else ())
                except httpx.TransportError:
                    pass
                time.sleep(0.05)
        assert reader.outcome()["usage"] == [(4, 60)]
        assert "stopping" in said
        assert not any("recovering" in each or "Serving goes on" in each for each in said), said
        for name, page in ("desktop", desktop), ("phone", phone):
            expect(page.locator(".notice")).to_have_text([re.compile("The server (has stopped|does not answer)")])
            header = page.locator("header").bounding_box()
            assert header["height"] < 120
            assert page.locator(".notice").bounding_box()["y"] >= header["y"] + header["height"]
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            expect(page.locator(".column")).to_have_css("opacity", "0.45")
            page.get_by_label("Message").fill("Anyone?")
            page.locator("#send").click()
            expect(page.locator(".turn.assistant small")).to_have_text("The server does not answer.")
            expect(page.locator(".notice")).to_be_in_viewport()
            page.screenshot(path=service.keys.with_name(f"{name}.png"))
