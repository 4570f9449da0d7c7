"""vLLM's routes for loading and unloading adapters."""

import asyncio

from rayllm.api.adapters import LoadAdapterRequest, UnloadAdapterRequest
from rayllm.errors import RequestError
from rayllm.serve.ingress.http.access import Access
from rayllm.serve.ingress.http.exchange import Exchange
from rayllm.serve.ingress.http.generating import ModelRoutes
from rayllm.serve.ingress.http.route import Route

_TEXT = "text/plain; charset=utf-8"


def adapter_routes(work: ModelRoutes, access: Access) -> list[Route]:
    registry, one_at_a_time = work.adapters, asyncio.Lock()  # a load reads and hashes all of an adapter

    def check_open(exchange: Exchange) -> None:
        """Once there are teams with an admin, one of them must not replace another's adapter."""
        if access.keyring and access.keyring.has_admin:
            access.check_admin(exchange.team)
        if not registry.open_models:
            problem = "Adapters cannot be loaded or unloaded, because no model has an `allowed_lora_path`."
            raise RequestError(problem, code="unknown_url")

    async def load(exchange: Exchange) -> None:
        check_open(exchange)
        request, _ = await work.read(LoadAdapterRequest, exchange)
        only = next(iter(registry.open_models)) if len(registry.open_models) == 1 else ""
        if (model := registry.open_models.get(work.find(request.model or only, exchange.team).config.name)) is None:
            raise RequestError("That model has no `allowed_lora_path`.", param="model")
        async with one_at_a_time:
            replaced = await asyncio.to_thread(registry.find, request.lora_name)
            if replaced:
                await work.resolve(request.lora_name, exchange.team)
            await asyncio.to_thread(registry.load, model, request.lora_name, request.lora_path, request.load_inplace)
        await _succeed(exchange, request.lora_name, "added")

    async def unload(exchange: Exchange) -> None:
        check_open(exchange)
        request, _ = await work.read(UnloadAdapterRequest, exchange)
        if exchange.team.models:
            await work.resolve(request.lora_name, exchange.team)
        await asyncio.to_thread(registry.unload, request.lora_name)
        await _succeed(exchange, request.lora_name, "removed")

    return [
        Route("/v1/load_lora_adapter", "Load a LoRA adapter", load, LoadAdapterRequest, media_type="text/plain"),
        Route("/v1/unload_lora_adapter", "Unload one", unload, UnloadAdapterRequest, media_type="text/plain"),
    ]


async def _succeed(exchange: Exchange, name: str, done: str) -> None:
    text = f"Success: LoRA adapter '{name}' {done} successfully."  # scripts written for vLLM look for this
    await exchange.respond(text.encode(), content_type=_TEXT.encode())
