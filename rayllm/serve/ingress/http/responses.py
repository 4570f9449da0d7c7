"""The routes under /v1/responses, which add the response store to the pipeline."""

import re
from functools import partial

from pydantic_core import from_json
from starlette.datastructures import QueryParams

from rayllm.api.body import unsupported
from rayllm.api.dialect import Reply, encode
from rayllm.api.responses import CodexRequest, ResponsesRequest
from rayllm.api.responses_input import item_page
from rayllm.api.responses_reply import CONTEXT_LENGTH_EXCEEDED, ResponsesReply, error_event
from rayllm.config import ServiceConfig
from rayllm.errors import Reason, RequestError
from rayllm.serve.ingress.http.exchange import Exchange
from rayllm.serve.ingress.http.generating import ModelRoutes
from rayllm.serve.ingress.http.route import Route
from rayllm.serve.responses.background import BackgroundRunner, origin_of
from rayllm.serve.responses.messages import Cursor, StoredResponse
from rayllm.telemetry.entry import Phase
from rayllm.telemetry.event_buffer import EventBuffer

_OFF = "This server stores no responses, because its `response_store_bytes` is 0."
_MAX_ID_CHARS = 100


class ResponseRoutes:
    """Without a `runner`, nothing is stored."""

    def __init__(self, config: ServiceConfig, work: ModelRoutes, runner: BackgroundRunner | None) -> None:
        self._config = config
        self._work = work
        self._optional_runner = runner

    def routes(self) -> list[Route]:
        one = "/v1/responses/{id}"
        return [
            Route("/v1/responses", "OpenAI's responses", self._create, ResponsesRequest),
            Route(
                one, "A stored response, or its events", self._retrieve, parameters=("id", "stream", "starting_after")
            ),
            Route(one, "Delete a stored response", self._delete, parameters=("id",), verb="DELETE"),
            Route(f"{one}/cancel", "Cancel a background response", self._cancel, parameters=("id",), verb="POST"),
            Route(
                f"{one}/input_items",
                "A stored response's input",
                self._input_items,
                parameters=("id", "order", "after", "limit"),
            ),
        ]

    @property
    def _runner(self) -> BackgroundRunner:
        if self._optional_runner is None:
            raise RequestError(_OFF, param="id", code="response_not_found")
        return self._optional_runner

    async def _create(self, exchange: Exchange) -> Reason | None:
        codex = "originator" in exchange.headers  # its value varies with Codex's front end
        request, size = await self._work.read(CodexRequest if codex else ResponsesRequest, exchange)
        exchange.keep_alive = lambda: request.keep_alive
        try:
            return await self._respond(request, size, exchange)
        except RequestError as error:
            if exchange.error_event == request.error_event:  # it streams, and has no reply that could fail
                exchange.error_event = partial(request.refusal_events, exchange.record.id)
                # Gateways act on an overflow's 400, but only recent versions of Codex do.
                if codex and error.code == CONTEXT_LENGTH_EXCEEDED:
                    await exchange.start_stream()
            raise

    async def _respond(self, request: ResponsesRequest, size: int, exchange: Exchange) -> Reason | None:
        if self._optional_runner is None:
            if request.background or request.previous_response_id:
                raise unsupported("background" if request.background else "previous_response_id", _OFF)
            request = request.model_copy(update={"store": False})
        if request.background and not request.store:
            raise RequestError(
                "A `background` response is read from the store, so `store` must be true.", param="store"
            )
        if request.previous_response_id:
            request, size = await self._with_history(request, size, exchange)
        if request.background:
            await self._start(request, size, exchange)
            return None
        keep = partial(self._keep, request, size, _tenant(exchange)) if request.store else None
        return await self._work.complete(request, size, exchange, keep)

    async def _with_history(
        self, request: ResponsesRequest, size: int, exchange: Exchange
    ) -> tuple[ResponsesRequest, int]:
        param, most = "previous_response_id", self._config.max_body_bytes
        response_id = (request.previous_response_id or "")[:_MAX_ID_CHARS]
        previous = await self._runner.store.get(_tenant(exchange), response_id, with_input=True)
        if previous is None:
            raise self._not_found(param, "previous_response_not_found")
        if previous.running:
            raise RequestError(
                f"`{param}` names a response that has not ended. Wait for it, or cancel it.", param=param
            )
        if size + len(previous.input) > most:
            problem = f"With the conversation that `{param}` names, the request is over the limit of {most} bytes."
            raise RequestError(problem, param=param, code="request_too_large")
        size += len(previous.input) + len(previous.response)
        return await self._work.run(size, request.after, previous.input, previous.response), size

    async def _keep(self, request: ResponsesRequest, size: int, tenant: str, reply: Reply) -> None:
        assert isinstance(reply, ResponsesReply)
        stored = await self._work.run(
            size + reply.output_size,
            lambda: StoredResponse(encode(reply.response()), request.stored_input(reply.generation.model)),
        )
        await self._runner.store.put(tenant, reply.id, stored)

    async def _start(self, request: ResponsesRequest, size: int, exchange: Exchange) -> None:
        record, tenant = exchange.record, _tenant(exchange)
        reply = await self._work.admit(request, size, exchange, client_waits=False)
        assert isinstance(reply, ResponsesReply)
        try:
            queued = await self._runner.submit(reply, await self._work.run(size, origin_of, request, reply), record)
        except BaseException:
            reply.generation.close()
            raise
        # The record now follows the response. The connection gets one that nothing counts.
        exchange.record = EventBuffer().begin(record.id, f"{record.route} (its connection)", routine=True)
        if request.stream:
            await self._follow(exchange, Cursor(tenant, record.id, 0))
        else:
            await exchange.respond(queued)

    async def _retrieve(self, exchange: Exchange) -> None:
        query = QueryParams(exchange.scope["query_string"])
        streamed = _choice(query, "stream", "false", "true") == "true"
        after = _number(query, "starting_after", default=-1, least=-1, most=10**9)
        found = self._found(await self._runner.store.get(*_named(exchange)))
        if not streamed:
            await exchange.respond(found.response)
            return
        if not found.background:
            raise RequestError("`stream` needs a response that was made with `background`.", param="stream")
        await exchange.read_body()  # from then on, a client that leaves or stalls is noticed
        exchange.expect_stream()
        await self._follow(exchange, Cursor(*_named(exchange), after + 1))

    async def _follow(self, exchange: Exchange, cursor: Cursor) -> None:
        # An error here is the connection's and not the response's, so it takes no sequence number of its own.
        exchange.error_event = lambda error: error_event(max(cursor.first - 1, 0), error)
        exchange.record.enter(Phase.REPLYING)
        await exchange.start_stream()
        while True:
            if (page := await self._runner.store.read(cursor)) is None:
                raise self._not_found()
            cursor = cursor._replace(first=cursor.first + len(page.events))
            if page.last:
                await exchange.end(b"".join(page.events))
                return
            await exchange.write(b"".join(page.events))

    async def _cancel(self, exchange: Exchange) -> None:
        found = self._found(await self._runner.store.cancel(*_named(exchange)))
        if not found.background:
            raise RequestError("Only a response that was made with `background` can be cancelled.", param="id")
        if found.running:
            problem = "The response will be cancelled, but the ingress that runs it has not answered yet. Try again."
            raise RequestError(problem, Reason.ENGINE_UNAVAILABLE, retry_after_s=1)
        await exchange.respond(found.response)

    async def _delete(self, exchange: Exchange) -> None:
        tenant, response_id = _named(exchange)
        if not await self._runner.store.delete(tenant, response_id):
            raise self._not_found()
        await exchange.respond(encode({"id": response_id, "object": "response", "deleted": True}))

    async def _input_items(self, exchange: Exchange) -> None:
        query = QueryParams(exchange.scope["query_string"])
        order, limit = _choice(query, "order", "desc", "asc"), _number(query, "limit", default=20, least=1, most=100)
        tenant, response_id = _named(exchange)
        items = self._found(await self._runner.store.get(tenant, response_id, with_input=True)).input
        page = await self._work.run(
            len(items), lambda: encode(item_page(response_id, from_json(items), order, query.get("after"), limit))
        )
        await exchange.respond(page)

    def _found(self, stored: StoredResponse | None) -> StoredResponse:
        if stored is None:
            raise self._not_found()
        return stored

    def _not_found(self, param: str = "id", code: str = "response_not_found") -> RequestError:
        problem = (
            f"`{param}` names no response that is stored for this API key. One is kept for "
            f"{self._config.response_ttl_s:g} s, unless it is deleted, the store fills or the ledger restarts."
        )
        return RequestError(problem, param=param, code=code)


def _tenant(exchange: Exchange) -> str:
    return exchange.record.tenant or ""


def _named(exchange: Exchange) -> tuple[str, str]:
    return _tenant(exchange), exchange.scope["path_params"]["id"][:_MAX_ID_CHARS]


def _choice(query: QueryParams, name: str, default: str, other: str) -> str:
    if (value := query.get(name, default).lower()) not in (default, other):
        raise RequestError(f"`{name}` must be {default} or {other}.", param=name)
    return value


def _number(query: QueryParams, name: str, default: int, least: int, most: int) -> int:
    text = query.get(name, str(default))
    if not re.fullmatch(r"-?[0-9]{1,10}", text) or not least <= int(text) <= most:
        raise RequestError(f"`{name}` must be a whole number from {least} to {most}.", param=name)
    return int(text)
