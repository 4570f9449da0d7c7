"""The HTTP application over a back end that says what a test wants, for what a small model cannot be made to say."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from functools import cache
from itertools import dropwhile

import uvicorn

from rayllm.config import ModelConfig, ServiceConfig
from rayllm.errors import Reason
from rayllm.frontend.generate import ServedModel
from rayllm.protocol.request import Event, Limits, Note, Output, TokenLogprobs
from rayllm.text.tokenizer import Tokenizer
from tests.support.local_store import LocalService

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


@cache
def load_tokenizer(model=SMOL, chat_template=None, **settings):
    return Tokenizer(ModelConfig(model, chat_template=chat_template, **settings))


class ScriptedBackend:
    """Every choice follows `script`: a text is said a token at a time, a number is a pause, an error is raised."""

    def __init__(self, tokenizer, max_model_len=2048):
        self.tokenizer = tokenizer
        self._limits = Limits(max_model_len, tokenizer.size)
        self.says("Hello there.")

    def says(self, *script, refusal=None, admission_s=0):
        self.script, self.refusal, self.admission_s = script, refusal, admission_s
        self.requests, self.streams = [], []

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].choices[0].prompt)

    async def limits(self):
        return self._limits

    async def open(self, request):
        self.requests.append(request)
        await asyncio.sleep(self.admission_s)
        if self.refusal:
            raise self.refusal
        self.streams.append(ScriptedStream(request, self.tokenizer, self.script))
        return self.streams[-1]


class ScriptedStream:
    def __init__(self, request, tokenizer, script):
        self.closed = False
        self.dropped = []
        self._request = request
        self._made = 0
        self._relay = None
        self._notes = [Output(request.id, 0, note=Note(event)) for event in (Event.ADMITTED, Event.STARTED)]
        steps = [tokenizer.encode(step, False) if isinstance(step, str) else [step] for step in script]
        self._steps = iter([*(one for step in steps for one in step), tokenizer.end_ids[0]])
        while self._made < len(request.choices[0].output):
            self._made += isinstance(next(self._steps), int)

    def relay(self, relay):
        self._relay = relay

    async def read(self):
        while not (outputs := await self._next()):
            pass
        return outputs

    async def _next(self):
        if self._notes:
            notes, self._notes = self._notes, []
            return notes
        await asyncio.sleep(0)
        if isinstance(step := next(self._steps), float):
            await asyncio.sleep(step)
            return []
        if isinstance(step, Exception):
            raise step
        self._made += 1
        outputs = [self._output(choice, step) for choice in self._request.choices if choice.index not in self.dropped]
        return list(dropwhile(self._relayed, outputs))

    def drop(self, choice):
        self.dropped.append(choice)

    def close(self):
        self.closed, self._relay = True, None

    def _relayed(self, output):
        return self._relay and not any(output[3:]) and self._relay(output.choice, list(output.tokens))

    def _output(self, choice, token):
        sampling = self._request.sampling
        reason = Reason.STOP if token in sampling.stop_token_ids else None
        reason = reason or (Reason.LENGTH if self._made >= choice.max_tokens else None)
        scored = self._made == 1 and sampling.prompt_logprobs is not None
        return Output(
            self._request.id,
            choice.index,
            (token,),
            () if sampling.logprobs is None else (_scores(sampling.logprobs),),
            reason,
            prompt_logprobs=(_scores(sampling.prompt_logprobs),) * (len(choice.prompt) - 1) if scored else (),
        )


def _scores(count):
    return TokenLogprobs(-0.5, 1, tuple(range(100, 100 + count)), tuple(-1.0 - rank for rank in range(count)))


class FixedMonitor:
    def __init__(self):
        self.problems = {}

    async def problem(self, model):
        return self.problems.get(model)

    def max_model_len(self, model):
        return None

    async def status(self):
        return {"models": []}

    async def figures(self):
        return None, {}


def scripted_app(backends, monitor=None, **settings):
    configs = {name: ModelConfig(SMOL, served_model_name=name) for name in backends}
    models = {name: ServedModel(configs[name], backend.tokenizer, backend) for name, backend in backends.items()}
    return LocalService(ServiceConfig(tuple(configs.values()), **settings), models, monitor or FixedMonitor())


@contextmanager
def listening(app):
    """Serves `app` on a free loopback port, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, lifespan="off", log_config=None, ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
