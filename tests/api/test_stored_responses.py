"""Stored and background responses as clients use them. Their faults are in test_background_faults.py."""

from contextlib import closing, contextmanager

import openai
import pytest

from rayllm.errors import Reason, RequestError
from rayllm.serve.responses import service
from tests.support.api import HELLO, RESPONSES, WEATHER, Api, check_spec, error_of
from tests.support.background import EVERYTHING, FLAT_WEATHER, ended, events_after
from tests.support.metrics import ending_of
from tests.support.scripted import listening, scripted_app
from tests.support.server import wait_for

FOREVER = ("One two", 600.0)


@pytest.fixture(autouse=True)
def no_wait_for_unknown_ids(monkeypatch):
    monkeypatch.setattr(service, "RESTORE_S", 0)


@contextmanager
def serving(backend, key=None, **settings):
    with listening(scripted_app({"m": backend}, **settings)) as url, closing(Api(url, "m", key)) as api:
        yield api


def test_the_sdk_polls_streams_again_chains_cancels_and_deletes(api, server):
    responses = api.openai.responses
    fields = {"model": "smol", "input": "Say hello.", "max_output_tokens": 5, "temperature": 0}
    plain = responses.create(**fields)
    assert responses.retrieve(plain.id) == plain

    with responses.create(background=True, stream=True, **fields) as stream:
        first = next(stream)
    made = first.response.id
    rest = list(responses.retrieve(made, stream=True, starting_after=0))
    assert [event.sequence_number for event in (first, *rest)] == list(range(1 + len(rest)))
    assert responses.retrieve(made) == rest[-1].response
    assert (rest[-1].response.output_text, rest[-1].response.usage.output_tokens) == (plain.output_text, 5)
    assert ending_of(server, made)["output_tokens"] == 5

    whole = [*HELLO, {"role": "assistant", "content": plain.output_text}, *HELLO]
    chained, sent = responses.create(previous_response_id=made, **fields), responses.create(**fields | {"input": whole})
    assert (chained.output_text, chained.usage.input_tokens) == (sent.output_text, sent.usage.input_tokens)

    endless = api.reply(RESPONSES, background=True, max_output_tokens=1900, ignore_eos=True)["id"]
    assert responses.cancel(endless).status == "cancelled"
    assert ending_of(server, endless)["reason"] == "cancelled"
    responses.delete(made)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(made)


def test_a_background_response_can_be_streamed_again_from_every_event(scripted, backend):
    backend.says(EVERYTHING)
    events = scripted.events(RESPONSES, background=True, tools=[FLAT_WEATHER], max_output_tokens=200)
    made = events[0]["response"]["id"]
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert (kinds[:3], kinds[-1]) == (["created", "queued", "in_progress"], "completed")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for after in (0, 5, len(events) - 2, len(events) - 1, len(events) + 7):
        assert events_after(scripted, made, after) == events[after + 1 :]
    with scripted.openai.responses.stream(response_id=made, starting_after=4) as stream:
        assert next(iter(stream)).sequence_number == 5
        assert [item.type for item in stream.get_final_response().output].count("function_call") == 2
    assert ended(scripted, made) == events[-1]["response"]
    for event in {event["type"]: event for event in events}.values():
        check_spec("ResponseStreamEvent", event)


def test_a_hang_up_and_the_sdks_timeout_leave_it_running(scripted, backend, endings):
    backend.says("One", 0.3, " two")
    with scripted.stream(RESPONSES, background=True) as stream:
        made = stream.headers["x-request-id"]
    assert scripted.openai.with_options(timeout=9).responses.create(input="Hi", background=True).status == "queued"
    assert backend.requests[-1].timeout_s is None
    assert ended(scripted, made)["output"][0]["content"][0]["text"] == "One two"
    (line,) = wait_for(lambda: endings(made))
    assert " stop: " in line


def test_cancelling_stops_the_engine_keeps_the_text_and_can_be_repeated(scripted, backend, endings):
    backend.says(*FOREVER)
    made = scripted.reply(RESPONSES, background=True)["id"]
    wait_for(lambda: scripted.openai.responses.retrieve(made).status == "in_progress")
    assert scripted.refusal(RESPONSES, previous_response_id=made)["param"] == "previous_response_id"
    cancelled = scripted.openai.responses.cancel(made)
    assert (cancelled.status, cancelled.output_text, backend.streams[0].closed) == ("cancelled", "One two", True)
    assert scripted.openai.responses.cancel(made) == cancelled
    last = events_after(scripted, made)[-1]
    assert last["response"]["status"] == "cancelled"
    assert " cancelled: it was cancelled" in wait_for(lambda: endings(made))[0]
    check_spec("ResponseStreamEvent", last)


def test_deleting_a_running_response_stops_it_and_ends_its_streams(scripted, backend):
    backend.says(*FOREVER)
    with scripted.openai.responses.create(input="Hi", background=True, stream=True) as stream:
        made = next(stream).response.id
        assert scripted.http.delete(f"{RESPONSES}/{made}").json() == {"id": made, "object": "response", "deleted": True}
        with pytest.raises(openai.APIError, match="names no response"):
            list(stream)
    wait_for(lambda: backend.streams[0].closed)
    error_of(scripted.http.get(f"{RESPONSES}/{made}"), 404)


def test_a_refusal_comes_before_the_200_and_a_later_failure_is_stored(scripted, backend):
    backend.says(refusal=RequestError("Busy.", Reason.OVERLOADED))
    for stream in (False, True):
        refused = scripted.post(RESPONSES, background=True, stream=stream)
        assert error_of(refused, 429)["code"] == "overloaded"
        error_of(scripted.http.get(f"{RESPONSES}/{refused.headers['x-request-id']}"), 404)
    backend.says("One", RequestError("Too late.", Reason.DEADLINE_EXCEEDED))
    failed = ended(scripted, scripted.reply(RESPONSES, background=True)["id"])
    assert (failed["status"], failed["error"]["message"]) == ("failed", "Too late.")
    assert [event["type"] for event in events_after(scripted, failed["id"])[-2:]] == ["error", "response.failed"]


@pytest.mark.parametrize("how", [{}, {"stream": True}, {"stream": True, "background": True}], ids=str)
def test_a_chain_gives_the_prompt_of_the_whole_conversation_without_its_instructions(scripted, backend, how):
    backend.says(EVERYTHING)
    tools = {"tools": [FLAT_WEATHER], "max_output_tokens": 200}
    first = scripted.post(RESPONSES, instructions="Be brief.", **tools, **how).headers["x-request-id"]
    output = scripted.http.get(f"{RESPONSES}/{first}").json()["output"]
    results = [{"type": "function_call_output", "call_id": item["call_id"], "output": "Sun"} for item in output[-2:]]
    second = scripted.reply(RESPONSES, previous_response_id=first, input=results, **tools)
    scripted.http.delete(f"{RESPONSES}/{first}")
    scripted.reply(RESPONSES, previous_response_id=second["id"], **tools)
    chained = backend.prompt
    scripted.reply(RESPONSES, input=[*HELLO, *output, *results, *second["output"], *HELLO], **tools)
    assert chained == backend.prompt
    assert ("Rome" in chained, "Be brief" in chained, second["previous_response_id"]) == (True, False, first)


def test_input_items_are_listed_in_pages(scripted, backend):
    given = [
        {"role": "user", "content": "Hi", "id": "mine", "unheard_of": "x"},
        {"type": "reasoning", "content": [{"text": "Hm"}], "id": "mine"},
        {"role": "assistant", "content": "Well"},
        {"type": "function_call", "call_id": "c", "name": WEATHER["function"]["name"], "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "Sun"},
    ]
    made = scripted.reply(RESPONSES, input=given)["id"]
    items = list(scripted.openai.responses.input_items.list(made, order="asc", limit=2))
    assert [item.type for item in items] == [each.get("type", "message") for each in given]
    assert (items[0].id, items[0].content[0].text, len({item.id for item in items})) == ("mine", "Hi", 5)
    page = scripted.http.get(f"{RESPONSES}/{made}/input_items")
    assert [item["id"] for item in page.json()["data"]] == [item.id for item in reversed(items)]
    assert "unheard_of" not in page.text
    check_spec("ResponseItemList", page.json())


def test_another_key_is_told_what_it_would_be_of_an_unknown_id(monkeypatch, backend):
    monkeypatch.setenv("RAYLLM_API_KEYS", "first,second")

    def answers(api, made):
        calls = [("GET", ""), ("GET", "?stream=true"), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")]
        replies = [api.http.request(method, f"{RESPONSES}/{made}{rest}") for method, rest in calls]
        return [error_of(reply, 404) for reply in (*replies, api.post(RESPONSES, previous_response_id=made))]

    with serving(backend, "first") as owner, closing(Api(owner.url, "m", "second")) as other:
        done = owner.reply(RESPONSES)["id"]
        backend.says(*FOREVER)
        running = owner.reply(RESPONSES, background=True)["id"]
        assert answers(other, done) == answers(other, running) == answers(owner, "resp_unknown")
        assert owner.openai.responses.retrieve(done).status == "completed"
        assert not backend.streams[0].closed


def test_bad_input_is_refused_by_name(scripted, backend):
    made = f"{RESPONSES}/{scripted.reply(RESPONSES)['id']}"
    unstored = scripted.reply(RESPONSES, store=False)["id"]
    for reply, status, param in (
        (scripted.post(RESPONSES, background=True, store=False), 400, "store"),
        (scripted.post(RESPONSES, background="yes"), 400, "background"),
        (scripted.post(RESPONSES, previous_response_id=7), 400, "previous_response_id"),
        (scripted.post(RESPONSES, previous_response_id=unstored), 404, "previous_response_id"),
        (scripted.post(RESPONSES, previous_response_id=made[-37:], input=[{"role": "x"}]), 400, "input[0].role"),
        (scripted.http.get(f"{made}?stream=true"), 400, "stream"),
        (scripted.http.get(f"{made}?stream=maybe"), 400, "stream"),
        (scripted.http.get(f"{made}?starting_after=1.5"), 400, "starting_after"),
        (scripted.http.get(f"{made}?starting_after={'9' * 5000}"), 400, "starting_after"),
        (scripted.http.get(f"{made}/input_items?limit=101"), 400, "limit"),
        (scripted.http.get(f"{made}/input_items?order=up"), 400, "order"),
        (scripted.http.get(f"{made}/input_items?after=x"), 400, "after"),
        (scripted.http.post(f"{made}/cancel"), 400, "id"),
        (scripted.http.post(f"{made}/cancel", headers={"origin": "null", "content-type": "text/plain"}), 403, None),
        (scripted.http.put(made), 405, None),
    ):
        assert error_of(reply, status)["param"] == param, reply.request


def test_a_server_can_store_nothing(backend):
    with serving(backend, response_store_bytes=0) as api:
        made = api.reply(RESPONSES)
        assert not made["store"]
        assert "response_store_bytes" in error_of(api.http.get(f"{RESPONSES}/{made['id']}"), 404)["message"]
        for name, value in (("background", True), ("previous_response_id", made["id"])):
            assert api.refusal(RESPONSES, **{name: value})["param"] == name


def test_a_full_store_refuses_at_the_door_and_fails_what_outgrows_it(backend):
    with serving(backend, response_store_bytes=40_000) as api:
        backend.says("word " * 300, 600.0)
        failed = ended(api, api.reply(RESPONSES, background=True, max_output_tokens=999, top_logprobs=0)["id"])
        assert (failed["status"], failed["error"]["code"]) == ("failed", "rate_limit_exceeded")
        backend.says(600.0)
        assert api.refusal(RESPONSES, 413, background=True, metadata={"a": "b" * 9000})["param"] == "input"
        replies = [api.post(RESPONSES, background=True) for _ in range(8)]
        assert {reply.status_code for reply in replies} == {200, 429}
        assert [stream.closed for stream in backend.streams[1:]] == [reply.status_code == 429 for reply in replies]
