"""The routes that need a model: from a body, through the pipeline, to a reply."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import monotonic
from typing import TypeVar

from rayllm.api.body import parse_body
from rayllm.api.dialect import EngineRequest, GenerationRequest, ModelRequest, Query, Reply, encode
from rayllm.errors import Reason, RequestError
from rayllm.frontend.assemble import Delta
from rayllm.frontend.generate import Generation, ServedModel
from rayllm.frontend.images import ImageParts
from rayllm.protocol.request import Limits, Request, Usage
from rayllm.serve.ingress.adapters import AdapterRegistry
from rayllm.serve.ingress.http.exchange import Exchange
from rayllm.serve.ingress.http.fetch import fetch
from rayllm.serve.ingress.http.write_batcher import WriteBatcher
from rayllm.serve.teams.keys import Team
from rayllm.serve.teams.quotas import Quotas
from rayllm.telemetry.entry import Phase
from rayllm.text.images import ChatImage, ChatImages

MAX_UNSTREAMED_LOGPROBS = 1 << 21  # output tokens times (1 + alternatives), all held until the reply is whole

# Work is sized in bytes of JSON, read or written. Small work is over sooner than a thread could take it up.
_SMALL_BYTES = 4 << 10
_LARGE_BYTES = 1 << 20
_MAX_READING_IMAGES = 256  # requests. No engine has heard of them yet, so none would refuse them
_MAX_NAME_CHARS = 256  # more than an adapter's may have
_RUN_DELTAS = 256  # a delta for each token is bulky, so an unstreamed reply joins them in runs

T = TypeVar("T")
R = TypeVar("R", bound=ModelRequest)
Keep = Callable[[Reply], Awaitable[None]]


def may_use(team: Team, model: ServedModel) -> bool:
    return team.may_use((model.name, *model.config.names))


def _allowed(model: ServedModel, team: Team) -> ServedModel:
    if not may_use(team, model):
        problem = f"The API key {team.name!r} may not use {model.name!r}. It may use: {', '.join(team.models)}."
        raise RequestError(problem, param="model", code="model_not_allowed")
    return model


class ModelRoutes:
    def __init__(
        self, models: Mapping[str, ServedModel], adapters: AdapterRegistry, max_body_bytes: int, quotas: Quotas
    ) -> None:
        self._quotas = quotas
        self.models, self.adapters, self._max_body_bytes = models, adapters, max_body_bytes
        self.by_any_name = {alias: model for name, model in models.items() for alias in (name, *model.config.names[1:])}
        # Large work has one thread to itself, which bounds its memory and keeps ordinary work from waiting behind it.
        self._ordinary = ThreadPoolExecutor(4, "rayllm-text")
        self._large = ThreadPoolExecutor(1, "rayllm-large-text")
        self._decoding = ThreadPoolExecutor(2, "rayllm-images")  # a small file may hold many pixels
        self._reading_images = 0
        self._batcher = WriteBatcher()

    def find(self, name: str, team: Team) -> ServedModel:
        if name in self.by_any_name:
            return _allowed(self.by_any_name[name], team)
        if not name and len(own := [each for each in self.models.values() if may_use(team, each)]) == 1:
            return own[0]
        adapters = {each: self.models[base] for each, (base, _) in self.adapters.configured.items()}
        names = (
            each for each, model in (self.by_any_name | adapters).items() if team.may_use((each, *model.config.names))
        )
        served = f"This server has: {', '.join(names)}."
        if not name:
            raise RequestError(f"`model` is required. {served}", param="model")
        raise RequestError(f"The model {name[:200]!r} does not exist. {served}", param="model", code="model_not_found")

    async def resolve(self, name: str, team: Team) -> ServedModel:
        """As `find`, but the name may be an adapter's."""
        found = self.adapters.configured.get(name)
        if name and not found and name not in self.by_any_name and self.adapters.open_models:
            found = await asyncio.to_thread(self.adapters.find, name[:_MAX_NAME_CHARS])
        return _allowed(replace(self.models[found[0]], adapter=found[1]), team) if found else self.find(name, team)

    async def answer(self, schema: type[Query], exchange: Exchange) -> None:
        query, size = await self.read(schema, exchange)
        limits = await self._limits(model := await self.resolve(query.model, exchange.team), exchange)
        query, images = await self._read_images(query, size, model)
        await exchange.respond(await self.run(size, lambda: encode(query.answer(model, limits, images))))

    async def generate(self, schema: type[GenerationRequest], exchange: Exchange) -> Reason:
        return await self.complete(*await self.read(schema, exchange), exchange)

    async def complete(
        self, request: GenerationRequest, size: int, exchange: Exchange, keep: Keep | None = None
    ) -> Reason:
        """`keep` is given the finished reply before the client has its end."""
        reply = await self.admit(request, size, exchange, client_waits=not request.stream)
        try:
            exchange.record.admit()
            return await (self._stream if request.stream else self._collect)(reply.generation, reply, exchange, keep)
        finally:
            reply.generation.close()

    async def admit(self, request: GenerationRequest, size: int, exchange: Exchange, client_waits: bool) -> Reply:
        """The caller must close the reply's generation. A client that waits hears nothing until the last token."""
        record = exchange.record
        if request.stream:
            exchange.error_event = request.error_event
            exchange.expect_stream()
        model, limits, left_s = await self.await_model(request, exchange, client_waits)
        try:
            async with asyncio.timeout(left_s()):
                shown, images = await self._read_images(request, size, model)
        except TimeoutError:
            raise RequestError("The deadline passed while its images were read.", Reason.DEADLINE_EXCEEDED) from None
        reply = await self.run(
            size, lambda: request.reply(Generation.prepare(record.id, shown.job().with_images(images), model, limits))
        )
        await self.submit(reply.generation.request, reply.usage, exchange)
        await reply.generation.open(exchange.team.tenant, request.priority, left_s(), exchange.team.weight)
        return reply

    async def submit(self, request: Request, usage: Usage, exchange: Exchange) -> None:
        """The last step before an engine hears of it. Raises RequestError if its key is at a limit."""
        exchange.record.submit(request, usage)
        await self._quotas.take(exchange.team, exchange.record, request, usage.prompt_tokens, exchange.reply_headers)

    async def await_model(
        self, request: EngineRequest, exchange: Exchange, client_waits: bool
    ) -> tuple[ServedModel, Limits, Callable[[], float | None]]:
        """The function tells the time that is left until the request's deadline."""
        record = exchange.record
        record.take_client_id(request.request_id)
        model = await self.resolve(request.model, exchange.team)
        record.model = model.config.name
        self._quotas.check(exchange.team, exchange.reply_headers)
        timeout_s = request.timeout or model.config.request_timeout_s or math.inf
        if client_waits:
            timeout_s = min(timeout_s, exchange.read_timeout_s)

        def left_s() -> float | None:
            return record.started_s + timeout_s - monotonic() if timeout_s < math.inf else None

        try:
            async with asyncio.timeout(left_s()):
                return model, await self._limits(model, exchange), left_s
        except TimeoutError:
            raise RequestError("The deadline passed while the model was loading.", Reason.DEADLINE_EXCEEDED) from None

    async def _read_images(self, request: R, size: int, model: ServedModel) -> tuple[R, ChatImages]:
        if (reader := model.tokenizer.images) is None:
            return request, {}
        parts, images, loop = ImageParts(model.config), dict[str, ChatImage](), asyncio.get_running_loop()
        request, room = await self.run(size, request.referencing, parts), self._max_body_bytes - size
        if parts.sources and self._reading_images >= _MAX_READING_IMAGES:
            problem = (
                f"The server is too busy for this request: {self._reading_images} wait for their images to be read."
            )
            raise RequestError(problem, Reason.OVERLOADED, retry_after_s=1)
        self._reading_images += 1
        try:
            for reference, source in parts.sources.items():
                if source.is_inline:
                    data = await self.run(len(source.url), source.inline_data)
                else:
                    room -= len(data := await fetch(source, model.config, min(room, model.config.max_image_bytes)))
                images[reference] = await loop.run_in_executor(self._decoding, reader.read, data, source.param)
        finally:
            self._reading_images -= 1
        return request, images

    async def _stream(self, generation: Generation, reply: Reply, exchange: Exchange, keep: Keep | None) -> Reason:
        exchange.error_event = reply.fail
        await exchange.start_stream()
        if data := reply.begin():
            await exchange.write(data)
        exchange.keep_alive = reply.keep_alive
        assembler, record, bulky = generation.assembler, exchange.record, reply.bulky

        def relay(choice: int, tokens: list[int]) -> bool:
            if exchange.sending or (delta := assembler.extend(choice, tokens)) is None:
                return False
            record.observe_tokens(choice, len(tokens))
            exchange.write_soon(reply.update((delta,)), self._batcher)
            return True

        reason = Reason.STOP
        while True:
            deltas = await generation.read(record.observe)
            data = await self.run(reply.size(deltas), reply.update, deltas) if bulky else reply.update(deltas)
            for delta in deltas:
                if delta.reason is Reason.LENGTH:
                    reason = Reason.LENGTH
            if assembler.done:
                if keep:
                    generation.close()
                    await keep(reply)
                await exchange.end(data + reply.end())
                return reason
            if data:
                await exchange.write(data)
                if not bulky:  # only now, because the first token must never wait for a batch
                    generation.relay(relay)

    async def _collect(self, generation: Generation, reply: Reply, exchange: Exchange, keep: Keep | None) -> Reason:
        runs: list[list[Delta]] = [[] for _ in generation.request.choices]
        recent: list[list[Delta]] = [[] for _ in runs]
        alternatives = generation.request.sampling.logprobs
        while not generation.assembler.done:
            deltas = await generation.read(exchange.record.observe)
            for delta in deltas:
                (run := recent[delta.choice]).append(delta)
                if len(run) == _RUN_DELTAS or delta.reason is not None:
                    runs[delta.choice].append(Delta.join(run))
                    run.clear()
            if (
                alternatives is not None
                and reply.usage.completion_tokens * (1 + alternatives) > MAX_UNSTREAMED_LOGPROBS
            ):
                problem = f"An unstreamed reply holds at most {MAX_UNSTREAMED_LOGPROBS} logprobs. Set `stream`."
                raise RequestError(problem, param="stream")
        generation.close()
        exchange.record.enter(Phase.REPLYING)
        size = sum(map(reply.size, runs))
        body = await self.run(size, lambda: encode(reply.whole(list(map(Delta.join, runs)))))
        if keep:
            await keep(reply)
        await exchange.respond(body)
        return Reason.LENGTH if any(choice[-1].reason is Reason.LENGTH for choice in runs) else Reason.STOP

    async def read(self, schema: type[R], exchange: Exchange) -> tuple[R, int]:
        body = await exchange.read_body()
        exchange.record.enter(Phase.PREPARING)
        return await self.run(len(body), parse_body, schema, body, exchange.charset), len(body)

    async def _limits(self, model: ServedModel, exchange: Exchange) -> Limits:
        record = exchange.record
        record.model = model.config.name
        record.enter(Phase.LOADING)
        limits = await model.backend.limits()
        record.enter(Phase.PREPARING)
        return limits

    async def run(self, size: int, work: Callable[..., T], *args: object) -> T:
        if size <= _SMALL_BYTES:
            return work(*args)
        pool = self._ordinary if size <= _LARGE_BYTES else self._large
        return await asyncio.get_running_loop().run_in_executor(pool, work, *args)
