"""The Ray Data stage: each actor has an engine, which the rows of several blocks share."""

import asyncio
import json
import math
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.pooling import read_pooling
from rayllm.serve.batch.service import BatchService, checked
from rayllm.vllm_flags.translation import translate

_BATCH_ROWS = 32  # few, because a batch holds its place until its longest row has ended
_BATCHES_HELD = 4  # of the engine's, so that it stays full while those last rows run
_INPUTS = ("prompt", "messages", "sampling_params")
_GENERATED = {
    "generated_text": pa.string(),
    "reasoning": pa.string(),
    "tool_calls": pa.string(),
    "finish_reason": pa.string(),
    "num_input_tokens": pa.int64(),
    "num_generated_tokens": pa.int64(),
    "error": pa.string(),
}
_EMBEDDED = {"embedding": pa.list_(pa.float32()), "num_input_tokens": pa.int64(), "error": pa.string()}
_SCORED = {"score": pa.float32(), "num_input_tokens": pa.int64(), "error": pa.string()}
_COLUMNS = {"generate": _GENERATED, "embed": _EMBEDDED, "score": _SCORED}


def infer(
    dataset: Dataset,
    model: str,
    *,
    sampling_params: Mapping[str, Any] | None = None,
    concurrency: int = 1,
    **settings: object,
) -> Dataset:
    """Adds a model's answer to each row, on `concurrency` engines. `settings` are those that `rayllm.LLM` takes.

    A row has a `prompt` or `messages`, or for a reranker a `query` and a `document`. `sampling_params`, here and as a
    column, has fields of the HTTP API. A row that cannot be answered gets an `error`.
    """
    translation = translate({"model": model, **settings})
    if translation.environment:
        raise ConfigError(f"`infer` takes {', '.join(translation.environment)} only from the environment.")
    config = checked(ModelConfig.parse(translation.settings))
    if problem := _unsuitable(common := dict(sampling_params or {})):
        raise ConfigError(problem)
    if not ray.is_initialized():
        ray.init()
    on_gpus = config.device == "cuda" or (config.device == "auto" and "GPU" in ray.cluster_resources())
    calls = max(2, math.ceil(_BATCHES_HELD * config.max_num_seqs / _BATCH_ROWS))
    return dataset.map_batches(
        _Engine,
        fn_constructor_args=(config, common),
        batch_size=_BATCH_ROWS,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(
            size=concurrency, max_concurrent_calls_per_actor=calls, max_tasks_in_flight_per_actor=calls
        ),
        num_gpus=config.world_size if on_gpus else 0,
        label_selector=dict(config.label_selector) or None,
    )


class _Engine:
    def __init__(self, config: ModelConfig, common: dict[str, Any]) -> None:
        self._task = pooling.task if (pooling := read_pooling(config)) else "generate"
        self._common = common
        self._service = BatchService(config)

    async def __call__(self, batch: pa.Table) -> pa.Table:
        used = [name for name in (*_INPUTS, "query", "document") if name in batch.column_names]
        rows = batch.select(used).to_pylist() if used else [{}] * len(batch)
        results = await asyncio.gather(*map(self._answer, rows))
        for name, kind in _COLUMNS[self._task].items():
            batch = batch.drop_columns(name) if name in batch.column_names else batch
            batch = batch.append_column(name, pa.array([each.get(name) for each in results], kind))
        return batch

    async def _answer(self, row: dict[str, Any]) -> dict[str, Any]:
        try:
            path, body = self._request(row)
            data = json.dumps(body).encode()
        except (TypeError, ValueError) as error:
            return {"error": str(error)}
        answer = await self._service.post(path, data)
        return _result(answer.body) if answer.status == 200 else {"error": answer.body["error"]["message"]}

    def _request(self, row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if not isinstance(own := row.get("sampling_params") or {}, dict):
            raise TypeError("`sampling_params` must be a dict.")
        fields = self._common | _present(own)
        if problem := _unsuitable(fields):
            raise ValueError(problem)
        prompt, messages = row.get("prompt"), row.get("messages")
        if self._task == "score":
            return "/v1/rerank", fields | {"query": row.get("query"), "documents": [row.get("document")]}
        if (prompt is None) == (messages is None) or (messages and self._task == "embed"):
            raise ValueError("A row needs a `prompt` or, for a model that generates, `messages`, and not both.")
        if messages is not None:
            return "/v1/chat/completions", fields | {"messages": _present(messages)}
        if isinstance(prompt, list) and not all(isinstance(each, int) for each in prompt):
            raise TypeError("A row's `prompt` must be one text, or token ids.")
        if self._task == "embed":
            return "/v1/embeddings", fields | {"input": prompt}
        return "/v1/completions", fields | {"prompt": prompt}


def _unsuitable(fields: Mapping[str, Any]) -> str | None:
    for name, usual in ("n", 1), ("stream", False), ("logprobs", False), ("encoding_format", "float"):
        if fields.get(name) not in (None, usual):
            return f"`{name}` has no column to go in. Remove it, or use `rayllm run-batch`."
    return None


def _present(value: Any) -> Any:
    """Arrow gives every dict in a column the keys that any of them has."""
    if isinstance(value, dict):
        return {key: _present(each) for key, each in value.items() if each is not None}
    return list(map(_present, value)) if isinstance(value, list) else value


def _result(reply: dict[str, Any]) -> dict[str, Any]:
    usage = reply["usage"]
    result = {"num_input_tokens": usage.get("prompt_tokens", usage["total_tokens"])}
    if "results" in reply:
        return result | {"score": reply["results"][0]["relevance_score"]}
    if "data" in reply:
        return result | {"embedding": reply["data"][0]["embedding"]}
    (choice,) = reply["choices"]
    message = choice.get("message") or {"content": choice["text"]}
    return result | {
        "generated_text": message["content"] or "",
        "reasoning": message.get("reasoning"),
        "tool_calls": json.dumps(calls) if (calls := message.get("tool_calls")) else None,
        "finish_reason": choice["finish_reason"],
        "num_generated_tokens": usage["completion_tokens"],
    }
