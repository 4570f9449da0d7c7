"""A route, and what happens to every request before its handler runs."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from rayllm.api.dialect import ModelRequest
from rayllm.api.errors import anthropic_error
from rayllm.config import ServiceConfig
from rayllm.errors import Reason, RequestError
from rayllm.serve.ingress.http.access import Access
from rayllm.serve.ingress.http.exchange import Exchange
from rayllm.telemetry.event_buffer import EventBuffer
from rayllm.telemetry.record import new_id


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    summary: str
    handler: Callable[[Exchange], Awaitable[Reason | None]]  # None stands for STOP
    body: type[ModelRequest] | None = None
    parameters: tuple[str, ...] = ()  # in the path or the query
    public: bool = False  # needs no API key
    media_type: str = "application/json"  # of a successful reply
    verb: str = "GET"  # if it has no body
    admin: bool = False  # needs an admin key

    @property
    def method(self) -> str:
        return "POST" if self.body else self.verb


class Endpoint:
    """One path's routes as an ASGI application. With none, it answers for the paths that do not exist."""

    def __init__(self, routes: Sequence[Route], config: ServiceConfig, access: Access, events: EventBuffer) -> None:
        route = routes[0] if routes else None
        self._routes = {each.method: each for each in routes}
        if "GET" in self._routes:
            self._routes["HEAD"] = self._routes["GET"]
        self._public = bool(routes) and all(each.public for each in routes)
        self._config = config
        self._access = access
        self._events = events
        self._name = route.path.replace(":path", "") if route else "(unknown route)"
        self._routine = route is not None and route.body is None
        self._id_prefix = ((route and route.body) or ModelRequest).id_prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        record = self._events.begin(new_id(self._id_prefix), self._name, self._routine)
        exchange = Exchange(scope, receive, send, self._config, record)
        if self._events.trace:
            record.trace_context = {name: exchange.headers.get(name, "") for name in ("traceparent", "tracestate")}
        if self._name.startswith("/v1/messages"):
            exchange.error_body = anthropic_error
        await exchange.run(self._handle)

    async def _handle(self, exchange: Exchange) -> Reason | None:
        method = exchange.scope["method"]
        if not self._public:
            exchange.team = self._access.check_key(exchange.headers)
            exchange.record.tenant = exchange.team.tenant
        if not self._routes:
            problem = f"There is no route {exchange.scope['path'][:200]!r}. /openapi.json lists those that exist."
            raise RequestError(problem, code="unknown_url")
        if (route := self._routes.get(method)) is None:
            exchange.error_headers = [(b"allow", ", ".join(self._routes).encode())]
            taken = " or ".join(each for each in self._routes if each != "HEAD")
            raise RequestError(f"{self._name} takes {taken}, not {method}.", code="method_not_allowed")
        if route.admin:
            self._access.check_admin(exchange.team)
        if route.method != "GET":
            self._access.check_origin(exchange.headers)
        return await route.handler(exchange)
