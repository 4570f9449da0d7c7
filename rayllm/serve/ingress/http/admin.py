"""The routes that only an admin key may use."""

import logging
from functools import partial
from typing import Protocol

from starlette.datastructures import QueryParams

from rayllm.api.dialect import encode
from rayllm.protocol.health import Command
from rayllm.serve.ingress.http.exchange import Exchange
from rayllm.serve.ingress.http.generating import ModelRoutes
from rayllm.serve.ingress.http.route import Route
from rayllm.telemetry.entry import Entry

logger = logging.getLogger(__name__)

_REPLICA_COMMANDS: dict[Command, str] = {
    "drain": "Move a replica's requests to the others, and give it no more",
    "resume": "Give a drained replica requests again",
    "restart": "Move a replica's requests, and replace its processes",
}


class Control(Protocol):
    """Each call returns once the thing is done, or raises RequestError."""

    async def command(self, replica: str, command: Command) -> None: ...

    async def reset_prefix_cache(self, model: str) -> None: ...

    async def cancel(self, request_id: str) -> Entry: ...


def admin_routes(work: ModelRoutes, control: Control) -> list[Route]:
    async def command(name: Command, exchange: Exchange) -> None:
        await control.command(replica := exchange.scope["path_params"]["id"][:200], name)
        _log(exchange, f"{name} replica {replica}")
        await exchange.respond(encode({"replica": replica, "done": name}))

    async def cancel(exchange: Exchange) -> None:
        entry = await control.cancel(exchange.scope["path_params"]["id"][:200])
        _log(exchange, f"cancel {entry.id}")
        await exchange.respond(encode(entry.document()))

    async def reset_prefix_cache(exchange: Exchange) -> None:
        named = QueryParams(exchange.scope["query_string"]).get("model")
        models = [work.find(named, exchange.team).config.name] if named else list(work.models)
        for model in models:
            await control.reset_prefix_cache(model)
            _log(exchange, f"reset the prefix cache of {model}")
        await exchange.respond(encode({"success": True, "models": models}))

    route = partial(Route, verb="POST", admin=True, parameters=("id",))
    return [
        *(
            route(f"/admin/replicas/{{id}}/{name}", summary, partial(command, name))
            for name, summary in _REPLICA_COMMANDS.items()
        ),
        route("/admin/requests/{id:path}/cancel", "End a request of any key", cancel),
        route("/reset_prefix_cache", "Forget the cached prefixes", reset_prefix_cache, parameters=("model",)),
    ]


def _log(exchange: Exchange, action: str) -> None:
    logger.info("Done for the admin key %s: %s.", exchange.team.name, action)
