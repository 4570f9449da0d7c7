"""Outputs with several tokens, as speculation makes them, from the token link to the client."""

import asyncio
import gc
import json
import weakref
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayllm.config import ModelConfig, ServiceConfig
from rayllm.errors import Reason
from rayllm.frontend.assemble import Assembler
from rayllm.frontend.generate import Generation, ServedModel
from rayllm.frontend.resume import Interrupted, ResumingBackend
from rayllm.protocol.codec import MessageDecoder, encode
from rayllm.protocol.request import Event, Limits, Note, Output, TokenLogprobs
from rayllm.serve.ingress.balancer import Balancer
from rayllm.serve.ingress.http.app import create_app
from rayllm.serve.ingress.http.write_batcher import MAX_DELAY_S
from rayllm.serve.ingress.token_receiver import Attempt, TokenReceiver
from rayllm.serve.token_stream import Outputs
from rayllm.telemetry.event_buffer import EventBuffer
from tests.support.scripted import SMOL, FixedMonitor, load_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Ingress:
    """The real parts of one, with the test as its client and as the model's replica."""

    def __init__(self):
        self.events = EventBuffer()
        self.receiver = TokenReceiver(Balancer(), lambda link: Interrupted("replica"))
        self.receiver.address = None
        self.link = SimpleNamespace(peer="r", send=lambda message: None, transport=SimpleNamespace(is_closing=bool))
        config = ModelConfig(SMOL)
        models = {config.name: ServedModel(config, load_tokenizer(), ResumingBackend(self, 5))}
        self.app = create_app(ServiceConfig((config,)), models, FixedMonitor(), self.events)

    async def limits(self):
        return Limits(2048, 49152)

    async def open(self, request):
        self.requests.append(request)
        handle = SimpleNamespace(generate=SimpleNamespace(remote=lambda *args, order: asyncio.sleep(0, True)))
        attempt = Attempt(self.receiver, request, handle, "", ())
        self.receiver.attempts[attempt.id], self.id = attempt, attempt.id
        self.deliver(Output("", 0, note=Note(Event.ADMITTED)), Output("", 0, note=Note(Event.STARTED)))
        return attempt

    async def post(self, path, **body):
        self.requests, self.sent, self.reading = [], [], asyncio.Event()
        self.reading.set()
        self.events.batch(complete=True)  # which takes the metrics so far

        async def send(message):
            await self.reading.wait()
            self.sent.append(message.get("body", b""))

        prompt = {"messages": [{"role": "user", "content": "Hi"}]} if path == CHAT else {"prompt": "Hi"}
        received = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": json.dumps(prompt | body).encode()})
        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        self.posting = asyncio.create_task(self.app(scope, received.get, send))
        await turns()

    def deliver(self, *outputs):
        message = encode(Outputs.of([output._replace(request_id=self.id) for output in outputs]))
        self.receiver._received(self.link, *MessageDecoder(Outputs).feed(message))

    async def step(self, text, reason=None):
        self.deliver(Output("", 0, tuple(load_tokenizer().encode(text)), reason=reason))
        await turns()
        await asyncio.sleep(MAX_DELAY_S)

    def documents(self):
        parts = (part.removeprefix(b"data: ") for part in b"".join(self.sent).split(b"\n\n"))
        return [json.loads(part) for part in parts if part.startswith(b"{")]

    def text(self):
        return "".join(map(text_of, (choice for each in self.documents() for choice in each.get("choices", ()))))


shared_ingress = cache(Ingress)  # building the application takes longer than a request


async def turns():
    for _ in range(10):
        await asyncio.sleep(0)


def text_of(choice):
    message = choice.get("delta") or choice.get("message") or {}
    return choice.get("text") or (message.get("reasoning") or "").upper() + (message.get("content") or "")


async def reply_to(path, body, tokens, cuts, per_message):
    """All that the client and the metrics learn, with the tokens cut into outputs there."""
    ingress = shared_ingress()
    await ingress.post(path, **body)
    scores = [TokenLogprobs(-place / 8, 1, (token,), (-place / 8,)) for place, token in enumerate(tokens)]
    scores = tuple(scores) if body.get("logprobs") else ()
    spans = pairwise(sorted({0, *cuts, len(tokens)}))
    outputs = [Output("", 0, tokens[start:end], scores[start:end]) for start, end in spans]
    outputs[-1] = outputs[-1]._replace(reason=Reason.LENGTH)
    for first in range(0, len(outputs), per_message):
        ingress.deliver(*outputs[first : first + per_message])
        await turns()
    await ingress.posting
    choices = [choice for each in ingress.documents() for choice in each["choices"]]
    metrics, logprobs = ingress.events.metrics, {}
    for choice in choices:
        for key, values in (choice["logprobs"] or {}).items():
            logprobs.setdefault(key, []).extend(values or ())
    return {
        "text": ingress.text(),
        "ids": [token for choice in choices for token in choice["token_ids"] or ()],
        "logprobs": logprobs,
        "end": (choices[-1]["finish_reason"], choices[-1]["stop_reason"]),
        "usage": ingress.documents()[-1]["usage"],
        "counted": metrics.counters["generation_tokens", SMOL],
        "gaps": sum(metrics.histogram("inter_token_latency_seconds", SMOL).counts),
    }


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    start=st.sampled_from(["", "<think>hm, stop</think>"]),
    words=st.lists(st.sampled_from([" stop", "ping", " 😀", "語", "\n", '"', "<|im_start|>"]), min_size=1, max_size=12),
    options=st.fixed_dictionaries(
        {
            "stop": st.lists(st.sampled_from(["top", "g 😀", "\n\n", "opp", "語"]), max_size=2),
            "stream": st.sampled_from([True, True, False]),
            "min_tokens": st.sampled_from([0, 3]),
            **dict.fromkeys(("include_stop_str_in_output", "return_token_ids"), st.booleans()),
        },
        optional={"logprobs": st.just(1)},
    ),
    data=st.data(),
)
def test_a_reply_and_its_metrics_are_the_same_however_many_tokens_an_output_has(path, start, words, options, data):
    tokens, body = tuple(load_tokenizer().encode(start + "".join(words))), options
    body |= {"stream_options": {"include_usage": True}} if body["stream"] else {}
    singly = asyncio.run(reply_to(path, body, tokens, range(len(tokens)), per_message=1))
    cuts, per_message = data.draw(st.lists(st.integers(0, len(tokens)))), data.draw(st.integers(1, 3))
    assert asyncio.run(reply_to(path, body, tokens, cuts, per_message)) == singly
    assert singly["counted"] == singly["gaps"] + 1 == singly["usage"]["completion_tokens"]


def test_a_stop_string_within_a_run_ends_the_reply_and_its_counts_there():
    tokens = tuple(load_tokenizer().encode("one two three four five six"))
    body = {"stop": "ree", "logprobs": 1, "return_token_ids": True}
    reply = asyncio.run(reply_to(COMPLETIONS, body, tokens, [1, 5], per_message=1))
    assert (reply["text"], reply["ids"], reply["end"]) == ("one two th", list(tokens[:3]), ("stop", "ree"))
    assert reply["logprobs"]["token_logprobs"] == [0, -1 / 8, -2 / 8]
    assert (reply["usage"]["completion_tokens"], reply["counted"], reply["gaps"]) == (3, 3, 2)


def with_a_stream(test):
    async def run(monkeypatch):
        ingress = Ingress()
        await ingress.post(CHAT, stream=True)
        await ingress.step("Hello")
        await test(ingress, monkeypatch)

    return lambda monkeypatch: asyncio.run(run(monkeypatch))


@with_a_stream
async def test_a_run_is_sent_without_waking_the_reader(ingress, monkeypatch):
    monkeypatch.setattr(Assembler, "feed", None)
    await ingress.step(" one two three")
    assert ingress.text() == "Hello one two three"
    gaps = ingress.events.metrics.histogram("inter_token_latency_seconds", SMOL)
    assert (gaps.counts[0], sum(gaps.counts)) == (2, 3)
    assert gaps.sum >= MAX_DELAY_S / 2


@with_a_stream
async def test_a_client_that_pauses_gets_every_token_in_order(ingress, monkeypatch):
    ingress.reading.clear()
    for text in (" one", " two three", " four"):
        await ingress.step(text)
    assert ingress.text() == "Hello"
    ingress.reading.set()
    await ingress.step(" five")
    await ingress.step(" six", Reason.LENGTH)
    await ingress.posting
    assert ingress.text() == "Hello one two three four five six"


@with_a_stream
async def test_another_replica_goes_on_after_the_tokens_that_were_relayed(ingress, monkeypatch):
    await ingress.step(" one two")
    ingress.receiver.attempts[ingress.id].fail(Interrupted("replica"))
    await turns()
    await ingress.step(" three")
    await ingress.step(" four")
    assert ingress.requests[1].choices[0].output == tuple(load_tokenizer().encode("Hello one two"))
    assert ingress.text() == "Hello one two three four"


@with_a_stream
async def test_a_fault_in_the_relay_fails_the_request_and_not_the_link(ingress, monkeypatch):
    monkeypatch.setattr(Assembler, "extend", None)
    await ingress.step(" one")
    await ingress.posting
    assert "internal error" in ingress.documents()[-1]["error"]["message"]


@with_a_stream
async def test_a_finished_request_is_freed_without_the_garbage_collector(ingress, monkeypatch):
    request_id = ingress.requests[0].id
    generation = next(
        weakref.ref(each) for each in gc.get_objects() if type(each) is Generation and each.request.id == request_id
    )
    gc.disable()
    try:
        await ingress.step(" one", Reason.LENGTH)
        await ingress.posting
        assert generation() is None
    finally:
        gc.enable()
