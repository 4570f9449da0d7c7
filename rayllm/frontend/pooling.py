"""Texts in, a checked Request out; and the engine's outputs in, embeddings or scores out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rayllm.errors import Reason, RequestError
from rayllm.frontend.prepare import MAX_REQUEST_TOKENS, hashed_salt, in_entry
from rayllm.frontend.sampling import token_ids, whole_number
from rayllm.pooling import Pooling
from rayllm.protocol.request import Choice, Limits, Output, Request, Sampling, Usage
from rayllm.text.tokenizer import Tokenizer

MAX_INPUTS = 2048  # as OpenAI has it
_MAX_PAIRED_CHARS = 32 << 20
_BATCH = 64  # texts that are tokenized at once

Vector = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class PoolingJob:
    """With `queries`, each input is scored against its own. Otherwise it is embedded."""

    inputs: Sequence[str | Sequence[int]]
    queries: Sequence[str] | None = None
    param: str = "input"  # the client's name for the inputs
    dimensions: int | None = None
    activation: bool | None = None  # None: as the model was trained
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"  # that loses tokens
    add_special_tokens: bool = True
    cache_salt: str = ""

    @property
    def size(self) -> int:
        """Characters to tokenize. A query counts for each of its inputs."""
        return sum(map(len, (*self.inputs, *(self.queries or ()))))


class Pooled:
    """One request on its way through a model that embeds or scores. An embedding model scores by cosine."""

    def __init__(self, request_id: str, job: PoolingJob, tokenizer: Tokenizer, limits: Limits) -> None:
        """Tokenizes, so it can block for long."""
        self._job, self._tokenizer, self._limits, self._pooling = job, tokenizer, limits, _check(job, tokenizer)
        self._queries = list(dict.fromkeys(job.queries or ())) if self._pooling.task == "embed" else []
        if self._pooling.task == "score":
            prompts = self._prompts(list(zip(job.queries or (), job.inputs, strict=True)))
        else:
            prompts = self._prompts([(each,) for each in (*job.inputs, *self._queries)])
        choices = tuple(Choice(index, prompt, max_tokens=0) for index, prompt in enumerate(prompts))
        self.request = Request(request_id, choices, Sampling(seed=0), cache_salt=hashed_salt(job.cache_salt))
        self.usage = Usage(sum(map(len, prompts)))
        self._vectors: dict[int, bytes] = {}

    @property
    def done(self) -> bool:
        return len(self._vectors) == len(self.request.choices)

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self._vectors.values()))

    def feed(self, outputs: Iterable[Output]) -> None:
        """Raises RequestError at an output that is a failure."""
        for output in outputs:
            if output.reason is Reason.LENGTH:
                self._vectors[output.choice] = output.pooled
                self.usage.cached_tokens += output.cached_tokens
            elif output.reason:
                raise RequestError(output.message, output.reason)

    def embeddings(self) -> Vector:
        vectors = self._stacked()[:, : self._job.dimensions]
        return _normalized(vectors) if self._activates else vectors

    def scores(self) -> Vector:
        vectors, count = self._stacked(), len(self._job.inputs)
        if self._pooling.task == "score":
            return np.exp(-np.logaddexp(0, -vectors[:, 0])) if self._activates else vectors[:, 0]
        vectors, places = _normalized(vectors), {query: count + place for place, query in enumerate(self._queries)}
        return np.asarray((vectors[:count] * vectors[[places[each] for each in self._job.queries or ()]]).sum(axis=1))

    @property
    def _activates(self) -> bool:
        return self._pooling.activation if self._job.activation is None else self._job.activation

    def _stacked(self) -> Vector:
        return np.stack([np.frombuffer(self._vectors[index], "<f4") for index in range(len(self._vectors))])

    def _prompts(self, inputs: Sequence[tuple[Any, ...]]) -> list[tuple[int, ...]]:
        job, context, prompts = self._job, self._limits.max_model_len, list[tuple[int, ...]]()
        for start in range(0, len(inputs), _BATCH):
            batch = inputs[start : start + _BATCH]
            texts = [
                self._as_trained(text, place)
                for each in batch
                for place, text in enumerate(each)
                if isinstance(text, str)
            ]
            encodings = iter(self._tokenizer.encodings(texts, False, context, keep_end=job.truncation_side == "left"))
            for each in batch:
                try:
                    prompt = (
                        self._prompt([next(encodings) for _ in each])
                        if isinstance(each[0], str)
                        else self._given(each[0])
                    )
                    self._check_length(len(prompt))
                except RequestError as error:
                    is_entry = len(job.inputs) > max(1, len(prompts))
                    raise (in_entry(error, job.param, len(prompts)) if is_entry else error) from None
                prompts.append(prompt)
            if sum(map(len, prompts)) > max(MAX_REQUEST_TOKENS, context):
                raise RequestError(
                    f"The inputs come to more than {MAX_REQUEST_TOKENS} tokens. Split the request.", param=job.param
                )
        return prompts

    def _as_trained(self, text: str, place: int) -> str:
        text = (self._pooling.prompt if place == 0 else "") + text
        return text.lower() if self._pooling.lower_case else text

    def _prompt(self, encodings: list[Any]) -> tuple[int, ...]:
        """An encoder reads a token's type from how far its id is beyond the vocabulary."""
        job = self._job
        if keep := self._kept_tokens:
            room = max(keep - job.add_special_tokens * self._tokenizer.count_special(len(encodings) > 1), 0)
            for encoding, length in zip(encodings, _shares(list(map(len, encodings)), room), strict=True):
                # Joining a pair would pair all the pieces that the last cut left. So that cut is of one token.
                encoding.truncate(length + 1, direction=job.truncation_side)
                encoding.truncate(length, direction=job.truncation_side)
        ids, types = self._tokenizer.joined(encodings, job.add_special_tokens)
        if not (self._pooling.token_types and any(types)):
            return tuple(ids)
        return tuple(token + kind * self._limits.vocab_size for token, kind in zip(ids, types, strict=True))

    def _given(self, given: Sequence[int]) -> tuple[int, ...]:
        try:
            ids = token_ids(self._job.param, given, min(self._limits.vocab_size, self._tokenizer.size))
        except RequestError as error:
            advice = "They must be this model's. With LangChain, set `check_embedding_ctx_length=False` to send text."
            raise RequestError(f"{error.message} {advice}", param=error.param) from None
        keep = self._kept_tokens or len(ids)
        return ids[-keep:] if self._job.truncation_side == "left" else ids[:keep]

    @property
    def _kept_tokens(self) -> int | None:
        keep = self._job.truncate_prompt_tokens
        return self._limits.max_model_len if keep == -1 else keep

    def _check_length(self, tokens: int) -> None:
        param, context = self._job.param, self._limits.max_model_len
        if not tokens:
            raise RequestError(f"`{param}` is empty.", param=param)
        if tokens > context:
            problem = (
                f"This model's maximum context length is {context} tokens. However, an input has at least {tokens}. "
                "Shorten it, or set `truncate_prompt_tokens` to -1."
            )
            raise RequestError(problem, param=param, code="context_length_exceeded")


def _check(job: PoolingJob, tokenizer: Tokenizer) -> Pooling:
    if (pooling := tokenizer.pooling) is None:
        raise RequestError("This model generates text. It cannot embed or score.", param="model")
    if pooling.task == "score" and job.queries is None:
        raise RequestError(
            "This model scores pairs of texts, and cannot embed. Use /v1/rerank or /v1/score.", param="model"
        )
    if not 0 < len(job.inputs) <= MAX_INPUTS:
        raise RequestError(
            f"`{job.param}` needs 1 to {MAX_INPUTS} entries, but has {len(job.inputs)}.", param=job.param
        )
    if job.queries and job.size > _MAX_PAIRED_CHARS:
        raise RequestError(
            f"The pairs come to more than {_MAX_PAIRED_CHARS} characters. Split the request.", param=job.param
        )
    if (keep := job.truncate_prompt_tokens) is not None and whole_number("truncate_prompt_tokens", keep, -1) == 0:
        problem = "`truncate_prompt_tokens` must be at least 1, or -1 to keep as many tokens as fit."
        raise RequestError(problem, param="truncate_prompt_tokens")
    if job.dimensions is not None:
        whole_number("dimensions", job.dimensions, 1, pooling.size)
        if pooling.dimensions and job.dimensions not in pooling.dimensions:
            raise RequestError(f"`dimensions` must be one of {list(pooling.dimensions)}.", param="dimensions")
    return pooling


def _shares(lengths: list[int], room: int) -> list[int]:
    """The longer text of a pair loses tokens first, as in transformers."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _normalized(vectors: Vector) -> Vector:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))
