"""The routes of models that embed and score."""

from contextlib import closing
from dataclasses import replace
from functools import partial

from rayllm.api.dialect import encode
from rayllm.api.pooling import EmbeddingRequest, PoolingRequest, RerankRequest, ScoreRequest
from rayllm.frontend.generate import as_submitted
from rayllm.frontend.pooling import MAX_INPUTS, Pooled
from rayllm.serve.ingress.http.exchange import Exchange
from rayllm.serve.ingress.http.generating import ModelRoutes
from rayllm.serve.ingress.http.route import Route
from rayllm.telemetry.entry import Phase

_ROUTES: dict[str, tuple[str, type[PoolingRequest]]] = {
    "/v1/embeddings": ("OpenAI's embeddings", EmbeddingRequest),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), ("Documents in order of relevance", RerankRequest)),
    **dict.fromkeys(("/v1/score", "/score"), ("A score for each pair of texts", ScoreRequest)),
}
_JSON_BYTES = 5  # for each byte of a vector


def pooling_routes(work: ModelRoutes) -> list[Route]:
    return [Route(path, summary, partial(_pool, work, body), body) for path, (summary, body) in _ROUTES.items()]


async def _pool(work: ModelRoutes, schema: type[PoolingRequest], exchange: Exchange) -> None:
    (request, size), record = await work.read(schema, exchange), exchange.record
    model, limits, left_s = await work.await_model(request, exchange, client_waits=True)
    job = await work.run(size, request.job)
    size = size if len(job.inputs) > MAX_INPUTS else max(size, job.size)
    pooled = await work.run(size, Pooled, record.id, job, model.tokenizer, limits)
    team, own = exchange.team, replace(pooled.request, adapter=model.adapter)
    submitted = as_submitted(own, team.tenant, request.priority, left_s(), team.weight)
    await work.submit(submitted, pooled.usage, exchange)
    with closing(await model.backend.open(submitted)) as stream:
        record.admit()
        while not pooled.done:
            pooled.feed(outputs := await stream.read())
            record.observe(outputs)
    record.enter(Phase.REPLYING)
    await exchange.respond(
        await work.run(size + _JSON_BYTES * pooled.size_bytes, lambda: encode(request.reply(pooled, model.name)))
    )
