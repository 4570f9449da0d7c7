"""The routes, as one ASGI application."""

from collections.abc import Awaitable, Mapping
from functools import partial
from typing import Any

from starlette import routing
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayllm.api.chat import ChatRequest
from rayllm.api.completions import CompletionRequest
from rayllm.api.dialect import GenerationRequest, Query, encode
from rayllm.api.messages import CountTokensRequest, MessagesRequest
from rayllm.api.tokenize import DetokenizeRequest, TokenizeRequest
from rayllm.config import ServiceConfig
from rayllm.frontend.generate import ServedModel
from rayllm.serve.ingress.adapters import AdapterRegistry
from rayllm.serve.ingress.http.access import Access
from rayllm.serve.ingress.http.adapters import adapter_routes
from rayllm.serve.ingress.http.admin import Control, admin_routes
from rayllm.serve.ingress.http.assets import page_routes
from rayllm.serve.ingress.http.generating import ModelRoutes
from rayllm.serve.ingress.http.openapi import describe
from rayllm.serve.ingress.http.pooling import pooling_routes
from rayllm.serve.ingress.http.reports import Monitor, report_routes
from rayllm.serve.ingress.http.responses import ResponseRoutes
from rayllm.serve.ingress.http.route import Endpoint, Route
from rayllm.serve.responses.background import BackgroundRunner
from rayllm.serve.teams.keyring import Keyring
from rayllm.serve.teams.quotas import RATE_LIMIT_HEADERS, Quotas
from rayllm.telemetry.event_buffer import EventBuffer


def create_app(
    config: ServiceConfig,
    models: Mapping[str, ServedModel],
    monitor: Monitor,
    events: EventBuffer,
    responses: BackgroundRunner | None = None,
    application: str = "",
    keyring: Keyring | None = None,
    quotas: Quotas | None = None,
    control: Control | None = None,
) -> ASGIApp:
    """`models` is keyed by served name. Needs no lifespan events. Raises ConfigError if the API keys are unusable."""
    access = Access(keyring or Keyring(config), config.allowed_origins)
    work = ModelRoutes(models, AdapterRegistry(application, config.models), config.max_body_bytes, quotas or Quotas())
    routes = [
        *_model_routes(config, work, responses),
        *adapter_routes(work, access),
        *report_routes(config, work, monitor, access),
        *(admin_routes(work, control) if control else ()),
        Route("/openapi.json", "This description", lambda exchange: exchange.respond(description)),
    ]
    description: bytes = encode(describe(routes))
    app = _router(routes + page_routes(), config, access, events)
    if access.origins:
        app = CORSMiddleware(
            app,
            allow_origins=access.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after", "x-should-retry", *RATE_LIMIT_HEADERS],
        )
    return _with_final_headers(app)


def create_batch_app(config: ServiceConfig, models: Mapping[str, ServedModel]) -> ASGIApp:
    """Only the routes that use a model, for a job in this process. It needs no key, and stores nothing."""
    work = ModelRoutes(models, AdapterRegistry("", config.models), config.max_body_bytes, Quotas())
    return _router(_model_routes(config, work, None), config, Access(), EventBuffer())


def _model_routes(config: ServiceConfig, work: ModelRoutes, responses: BackgroundRunner | None) -> list[Route]:
    def post(path: str, summary: str, body: type[GenerationRequest | Query]) -> Route:
        handler = partial(work.answer, body) if issubclass(body, Query) else partial(work.generate, body)
        return Route(path, summary, handler, body)

    return [
        post("/v1/chat/completions", "OpenAI's chat completions", ChatRequest),
        post("/v1/completions", "OpenAI's completions", CompletionRequest),
        *ResponseRoutes(config, work, responses).routes(),
        post("/v1/messages", "Anthropic's messages", MessagesRequest),
        post("/v1/messages/count_tokens", "The length of a prompt in Anthropic's format", CountTokensRequest),
        post("/tokenize", "A prompt's or a chat's token ids", TokenizeRequest),
        post("/detokenize", "The text of token ids", DetokenizeRequest),
        *pooling_routes(work),
    ]


def _router(routes: list[Route], config: ServiceConfig, access: Access, events: EventBuffer) -> ASGIApp:
    by_path: dict[str, list[Route]] = {}
    for route in routes:
        by_path.setdefault(route.path, []).append(route)
    return routing.Router(
        [routing.Route(path, Endpoint(each, config, access, events)) for path, each in by_path.items()],
        redirect_slashes=False,
        default=Endpoint((), config, access, events),
    )


class _FinalHeaders(dict[str, Any]):
    """A response's start that keeps its headers as they are.

    Serve would add an `x-request-id` of its own, and clients would join the two into an id that names nothing.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        self.setdefault(key, value)


def _with_final_headers(app: ASGIApp) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        def send_final(message: Message) -> Awaitable[None]:
            return send(_FinalHeaders(message) if message["type"] == "http.response.start" else message)

        await app(scope, receive, send_final)

    return wrapped
