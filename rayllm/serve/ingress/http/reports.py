"""The routes that say what the service has, how it is doing, and what became of a request."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Protocol

from starlette.datastructures import QueryParams

from rayllm.api.dialect import Json, encode
from rayllm.api.errors import openai_error
from rayllm.config import ServiceConfig
from rayllm.errors import Reason, RequestError
from rayllm.frontend.generate import ServedModel
from rayllm.serve.ingress.http.access import Access
from rayllm.serve.ingress.http.exchange import Exchange
from rayllm.serve.ingress.http.generating import ModelRoutes, may_use
from rayllm.serve.ingress.http.route import Route
from rayllm.telemetry import metrics
from rayllm.telemetry.entry import Entry
from rayllm.telemetry.history import Activity
from rayllm.telemetry.request_store import ModelHealth, Totals

_DOWN = RequestError(
    "The ledger is restarting, and will have lost its records. Serving goes on.",
    Reason.ENGINE_UNAVAILABLE,
    code="ledger_unavailable",
)


class Monitor(Protocol):
    """`figures`, `find` and `activity` give None for the collector's answer while it is down.

    A tenant of None stands for all.
    """

    async def problem(self, model: str | None) -> str | None:
        """Why this model, or with None every model, cannot take requests. None is healthy."""

    def max_model_len(self, model: str) -> int | None:
        """None until the model has loaded. Asking neither waits for that nor causes it."""

    async def status(self) -> dict[str, Any]: ...

    async def figures(self) -> tuple[Totals | None, Mapping[str, ModelHealth]]: ...

    async def find(self, request_id: str, tenant: str | None) -> Sequence[Entry] | None: ...

    async def activity(self, tenant: str | None, since: float) -> Activity | None: ...


def report_routes(config: ServiceConfig, work: ModelRoutes, monitor: Monitor, access: Access) -> list[Route]:
    created = int(time.time())

    def card(name: str, model: ServedModel) -> Json:
        context = monitor.max_model_len(model.config.name) or model.config.max_model_len
        openai = {"id": name, "object": "model", "created": created, "owned_by": "rayllm"}
        created_at = datetime.fromtimestamp(created, UTC).isoformat()
        anthropic = {"type": "model", "display_name": name, "created_at": created_at, "max_input_tokens": context}
        root, parent = (model.adapter.path, model.config.name) if model.adapter else (model.config.model, None)
        return openai | anthropic | {"root": root, "parent": parent, "max_model_len": context}

    async def models(exchange: Exchange) -> None:
        if name := exchange.scope["path_params"].get("model"):
            await exchange.respond(encode(card(name, await work.resolve(name, exchange.team))))
        else:
            served = dict(work.by_any_name)
            for base, adapter in await asyncio.to_thread(work.adapters.all):
                served[adapter.name] = replace(work.models[base], adapter=adapter)
            cards = [card(name, model) for name, model in served.items() if may_use(exchange.team, model)]
            ids = [each["id"] for each in cards] or [None]
            page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}  # Anthropic's keys
            await exchange.respond(encode({"object": "list", "data": cards} | page))

    async def health(exchange: Exchange) -> None:
        name = QueryParams(exchange.scope["query_string"]).get("model") or None
        if name is not None and name not in work.by_any_name:  # no key is needed here, so do not list the others
            raise RequestError("No model has that name.", param="model", code="model_not_found")
        if (problem := await monitor.problem(name and work.by_any_name[name].config.name)) is None:
            await exchange.respond(encode({"status": "ok"}))
        else:
            error = openai_error(RequestError(problem, Reason.ENGINE_UNAVAILABLE))
            await exchange.respond(encode({"status": "unavailable"} | error), 503)

    async def status(exchange: Exchange) -> None:
        tokenizers = {name: model.tokenizer for name, model in work.models.items() if may_use(exchange.team, model)}
        pooling = [name for name, each in tokenizers.items() if each.pooling]
        chat_models = [name for name, each in tokenizers.items() if each.chat_template() and not each.pooling]
        team, found = exchange.team, await monitor.status()
        found["models"] = [each for each in found["models"] if each["name"] in tokenizers]
        problem = access.keyring.problem if access.keyring else None
        found["api_key"] = {"name": team.name or None, "admin": team.admin, "file_problem": problem}
        await exchange.respond(encode(found | {"chat_models": chat_models, "pooling_models": pooling}))

    async def scrape(exchange: Exchange) -> None:
        text = metrics.exposition(metrics.families(config.metrics_prefix, *await monitor.figures()))
        await exchange.respond(text, content_type=metrics.CONTENT_TYPE)

    async def request(exchange: Exchange) -> None:
        found = await monitor.find(exchange.scope["path_params"]["id"][:200], _readable(exchange))
        if found is None:
            await exchange.respond(encode(openai_error(_DOWN)), 503)
        elif found:
            await exchange.respond(encode(found[0].document()))
        else:  # an answer and not a refusal, so that looking leaves no record of its own
            problem = (
                f"No request with that id is among the last {config.max_request_records} that the ledger keeps, "
                "or it was made with another API key."
            )
            unknown = RequestError(problem, param="id", code="request_not_found")
            await exchange.respond(encode(openai_error(unknown)), 404)

    async def activity(exchange: Exchange) -> None:
        since = -math.inf
        with suppress(ValueError):
            since = float(QueryParams(exchange.scope["query_string"]).get("since", ""))
        if (answer := await monitor.activity(_readable(exchange), since)) is None:
            await exchange.respond(encode(openai_error(_DOWN)), 503)
        else:
            own = [name for name, model in work.models.items() if may_use(exchange.team, model)]
            samples = {name: [sample._asdict() for sample in answer.samples.get(name, ())] for name in own}
            ended, still_open = ([each.document() for each in entries] for entries in (answer.ended, answer.open))
            found = {"samples": samples, "requests": ended, "open_requests": still_open, "usage": answer.usage}
            await exchange.respond(encode(found))

    return [
        Route("/v1/models", "The models served", models),
        Route("/v1/models/{model:path}", "One model", models, parameters=("model",)),
        Route("/health", "200 if requests can be taken, else 503", health, parameters=("model",), public=True),
        Route("/status", "Models, replicas and workers", status),
        Route(
            "/metrics",
            "The whole service's metrics, for Prometheus",
            scrape,
            public=config.public_metrics,
            media_type="text/plain",
        ),
        Route("/v1/requests/{id:path}", "What became of a request", request, parameters=("id",)),
        Route(
            "/activity", "The last minutes' figures, and this key's latest requests", activity, parameters=("since",)
        ),
    ]


def _readable(exchange: Exchange) -> str | None:
    return None if exchange.team.admin else exchange.team.tenant
