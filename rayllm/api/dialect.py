"""What a dialect provides: a request that becomes a job, and a reply that turns deltas into its own format."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar, Self

from pydantic import Field
from pydantic_core import to_json

from rayllm.api.body import Int, Schema
from rayllm.api.errors import openai_error
from rayllm.errors import RequestError
from rayllm.frontend.assemble import Delta, ScoredToken
from rayllm.frontend.generate import Generation, Job, ServedModel
from rayllm.frontend.images import ImageParts
from rayllm.protocol.request import Limits
from rayllm.text.images import ChatImages

Json = dict[str, Any]

KEEP_ALIVE = b": keep-alive\n\n"

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot say
_TOKEN_BYTES, _LOGPROB_BYTES = 8, 64  # roughly, in a reply


class ModelRequest(Schema):
    id_prefix: ClassVar[str] = "req_"

    model: str = Field(default="", description="May be left out when only one model is served.")

    def referencing(self, images: ImageParts) -> Self:
        """The same request, with a reference for each image of its conversation."""
        return self


class Query(ModelRequest, ABC):
    """A request that the tokenizer answers alone."""

    @abstractmethod
    def answer(self, model: ServedModel, limits: Limits, images: ChatImages) -> Json:
        """Can block for long."""


class EngineRequest(ModelRequest):
    """A request that an engine must admit."""

    request_id: str = Field(default="", description="The client's own id, unless `X-Request-Id` gives one.")
    priority: Int = Field(default=0, description="Lower starts first, among the requests of one API key.")
    timeout: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="Seconds within which the whole reply must be complete."
    )


class GenerationRequest(EngineRequest, ABC):
    stream: bool = False

    @abstractmethod
    def job(self) -> Job: ...

    @abstractmethod
    def reply(self, generation: Generation) -> "Reply": ...

    @staticmethod
    def error_event(error: RequestError) -> bytes:
        """How a stream ends in failure, if it has no Reply yet."""
        return event(openai_error(error))


class Reply(ABC):
    """A stream is `begin`, any number of `update`, and `end` or `fail`. An unstreamed reply is `whole`."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.id = generation.request.id
        self.model = (generation.request.adapter or generation.model.config).name
        self.created = int(time.time())
        self.usage = generation.assembler.usage

    @property
    def bulky(self) -> bool:
        """Whether a chunk can hold much more than its text."""
        return self.generation.request.sampling.logprobs is not None

    def size(self, deltas: Sequence[Delta]) -> int:
        """Roughly the bytes that these deltas will take, to tell whether rendering them would hold up other work."""
        return sum(len(delta.tokens) for delta in deltas) * token_size(self.generation.request.sampling.logprobs)

    def begin(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        """Fills a silence, at any time after `begin`."""
        return KEEP_ALIVE

    @abstractmethod
    def update(self, deltas: Sequence[Delta]) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes: ...

    def fail(self, error: RequestError) -> bytes:
        return event(openai_error(error))

    @abstractmethod
    def whole(self, choices: Sequence[Delta]) -> Json:
        """`choices` has one delta for each choice, in order: all that its stream would have carried."""

    def text_logprobs(self, delta: Delta) -> list[ScoredToken]:
        """A delta's logprobs without that of a stop token which the text leaves out, so that their bytes spell it."""
        return delta.logprobs[:-1] if delta.silent_stop else delta.logprobs


@cache
def release() -> str:
    try:
        return version("rayllm")
    except PackageNotFoundError:  # run from a checkout
        return "unknown"


def encode(document: object) -> bytes:
    # ASCII, because some clients split a stream's lines at U+0085 and U+2028 too.
    return to_json(document, ensure_ascii=True, inf_nan_mode="null")


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True, inf_nan_mode="null")


def named_event(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), event(data))


def split_events(data: bytes) -> list[bytes]:
    return [each + b"\n\n" for each in data.split(b"\n\n")[:-1]]


def token_size(alternatives: int | None) -> int:
    return _TOKEN_BYTES if alternatives is None else _LOGPROB_BYTES * (1 + alternatives)


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def id_spelling(token: int) -> str:
    """For vLLM's `return_tokens_as_token_ids`."""
    return f"token_id:{token}"


def logprob_entries(logprobs: Sequence[ScoredToken], as_ids: bool = False) -> list[Json]:
    """As chat completions and responses give them."""

    def entry(logprob: ScoredToken) -> Json:
        token = id_spelling(logprob.token) if as_ids else logprob.text
        return {"token": token, "logprob": finite(logprob.logprob), "bytes": list(logprob.data)}

    return [entry(logprob) | {"top_logprobs": list(map(entry, logprob.top))} for logprob in logprobs]
