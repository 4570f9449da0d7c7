"""OpenAI's /v1/embeddings, Jina's and Cohere's /v1/rerank, and vLLM's /v1/score."""

import base64
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from rayllm.api.body import Int, Items, Schema
from rayllm.api.dialect import EngineRequest, Json
from rayllm.api.screening import Screened
from rayllm.errors import RequestError
from rayllm.frontend.pooling import Pooled, PoolingJob


class PoolingRequest(EngineRequest, Screened, ABC):
    refused: ClassVar = dict.fromkeys(
        (
            "messages",
            "instruction",
            "chat_template_kwargs",
            "max_tokens_per_query",
            "max_tokens_per_doc",
            "rank_fields",
        ),
        (0,),
    )

    truncate_prompt_tokens: Int | None = Field(default=None, description="Keep this many; -1 is as many as fit.")
    truncation_side: Literal["left", "right"] = Field(default="right", description="The side that loses tokens.")
    use_activation: bool | None = Field(default=None, description="Normalize an embedding, or give a score's sigmoid.")
    cache_salt: str = ""

    @abstractmethod
    def job(self) -> PoolingJob: ...

    @abstractmethod
    def results(self, pooled: Pooled) -> Json: ...

    def reply(self, pooled: Pooled, model: str) -> Json:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), pooled.usage.prompt_tokens)
        return {"id": pooled.request.id, "created": int(time.time()), "model": model, "usage": usage} | self.results(
            pooled
        )

    def _options(self) -> dict[str, Any]:
        names = "truncate_prompt_tokens", "truncation_side", "cache_salt"
        return {name: getattr(self, name) for name in names} | {"activation": self.use_activation}


class EmbeddingRequest(PoolingRequest):
    id_prefix: ClassVar = "embd-"
    refused: ClassVar = {**PoolingRequest.refused, "embed_dtype": ("float32",), "endianness": ("native", "little")}

    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Int | None = Field(default=None, description="Keep only the first so many.")
    add_special_tokens: bool = True
    normalize: bool | None = Field(default=None, description="The older name of `use_activation`.")

    def job(self) -> PoolingJob:
        given: Any = self.input
        inputs = [given] if not isinstance(given, list) or (given and not isinstance(given[0], str | list)) else given
        if not all(isinstance(each, str | list) for each in inputs):
            raise RequestError("`input` must be a text, token ids, or a list of either.", param="input")
        options: dict[str, Any] = self._options() | ({} if self.normalize is None else {"activation": self.normalize})
        return PoolingJob(inputs, dimensions=self.dimensions, add_special_tokens=self.add_special_tokens, **options)

    def results(self, pooled: Pooled) -> Json:
        vectors = pooled.embeddings().astype("<f4")
        found = (
            vectors.tolist()
            if self.encoding_format == "float"
            else [base64.b64encode(each.tobytes()).decode() for each in vectors]
        )
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(found)],
        }


class Document(Schema):
    text: str


class RerankRequest(PoolingRequest):
    id_prefix: ClassVar = "rerank-"

    query: str
    documents: Items[str | Document]
    top_n: Int = Field(default=0, ge=0, description="0 gives all.")
    return_documents: bool = True

    def job(self) -> PoolingJob:
        return PoolingJob(self._texts(), [self.query] * len(self.documents), "documents", **self._options())

    def results(self, pooled: Pooled) -> Json:
        texts, best = self._texts(), sorted(enumerate(pooled.scores().tolist()), key=lambda pair: -pair[1])
        return {
            "results": [
                {"index": at, "relevance_score": score}
                | ({"document": {"text": texts[at]}} if self.return_documents else {})
                for at, score in best[: self.top_n or None]
            ]
        }

    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


class ScoreRequest(PoolingRequest):
    """One query for all the documents, or one for each. vLLM has had several names for the two."""

    id_prefix: ClassVar = "score-"

    queries: str | Items[str] | None = None
    documents: str | Items[str] | None = None
    text_1: str | Items[str] | None = None
    text_2: str | Items[str] | None = None
    data_1: str | Items[str] | None = None
    data_2: str | Items[str] | None = None
    items: str | Items[str] | None = None

    def job(self) -> PoolingJob:
        (first, queries), (second, documents) = (
            self._one("queries", "text_1", "data_1"),
            self._one("documents", "text_2", "data_2", "items"),
        )
        if len(queries) not in (1, len(documents)):
            raise RequestError(f"`{first}` must be one text, or one for each of `{second}`.", param=first)
        return PoolingJob(
            documents, queries * len(documents) if len(queries) == 1 else queries, second, **self._options()
        )

    def results(self, pooled: Pooled) -> Json:
        scores = enumerate(pooled.scores().tolist())
        return {"object": "list", "data": [{"object": "score", "index": at, "score": score} for at, score in scores]}

    def _one(self, *names: str) -> tuple[str, list[str]]:
        if len(given := [name for name in names if getattr(self, name) is not None]) != 1:
            raise RequestError(f"Give exactly one of `{'`, `'.join(names)}`.", param=names[0])
        texts = getattr(self, given[0])
        return given[0], [texts] if isinstance(texts, str) else texts
