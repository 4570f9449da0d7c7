"""What OpenAI's chat completions and completions have in common: both answer with a list of choices."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from rayllm.api.body import Int, Schema
from rayllm.api.dialect import Json, Reply, encode, event, finite, release, token_size
from rayllm.api.options import Constraint, SamplingOptions, json_format
from rayllm.errors import RequestError
from rayllm.frontend.assemble import Delta, ScoredToken
from rayllm.frontend.generate import Generation
from rayllm.text.parsers import Content, Reasoning

_PLACEHOLDER = "\0text\0"
_SCHEMA_KEYWORDS = frozenset(("type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"))
# vLLM's replies have these keys even when nothing was asked, and programs index them without looking.
_UNSET = dict.fromkeys(("service_tier", "kv_transfer_params", "ec_transfer_params", "metrics"))


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Constraint):
    constraining: ClassVar[tuple[str, ...]] = ("schema",)
    harmless: ClassVar = ("name", "description")
    where: ClassVar = "response_format.json_schema"

    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = Field(default=None, description="Refuse a schema unless all of it can be enforced.")


class ResponseFormat(NamedSchema):
    """The schema belongs in `json_schema.schema`. Other servers take it as `schema`, or as `json_schema` itself."""

    constraining: ClassVar[tuple[str, ...]] = ("json_schema", "schema")
    where: ClassVar = "response_format"

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _wrap_bare_schema(cls, data: Any) -> Any:
        match data:
            case {"json_schema": dict(bare)} if not bare.get("schema") and not _SCHEMA_KEYWORDS.isdisjoint(bare):
                schema = {key: value for key, value in bare.items() if key not in ("name", "strict", "schema")}
                return data | {"json_schema": {"schema": schema, "strict": bare.get("strict")}}
        return data


class ChoicesRequest(SamplingOptions):
    n: Int = Field(default=1, description="1 to 128.")
    max_tokens: Int | None = None
    max_completion_tokens: Int | None = Field(default=None, description="Wins over `max_tokens`.")
    response_format: ResponseFormat = ResponseFormat()
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Int | None = Field(default=None, description="Score the prompt, with 0 to 20 alternatives.")
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = Field(default=False, description="Logprobs spell a token as `token_id:N`.")

    @property
    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def output_format(self) -> Json | None:
        outer, inner = self.response_format, self.response_format.json_schema
        if outer.type == "json_schema" and inner is None and outer.schema_ is None:
            raise RequestError("`response_format.json_schema` is required.", param="response_format.json_schema")
        named = outer if inner is None or inner.schema_ is None else inner
        return json_format(outer.type, named.schema_, outer.strict or (inner.strict if inner else None))

    def field_names(self) -> dict[str, str]:
        names = {"structured_outputs": "response_format"} if self.output_format() else {}
        return names if self.max_completion_tokens is None else names | {"max_tokens": "max_completion_tokens"}


class ChoicesReply(Reply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, request: ChoicesRequest, quotes_prompt: bool) -> None:
        super().__init__(generation)
        self._include_usage = request.stream_options.include_usage
        self._running_usage = self._include_usage and request.stream_options.continuous_usage_stats
        self._token_ids = request.return_token_ids
        self._spells_ids = request.return_tokens_as_token_ids
        self._prompt_logprobs = request.prompt_logprobs
        self._quotes_prompt = quotes_prompt or request.return_token_ids or request.prompt_logprobs is not None
        self._begun: set[int] = set()
        self._only_text = not (self._running_usage or self._token_ids) and generation.request.sampling.logprobs is None
        self._frames: dict[tuple[int, type], list[bytes]] = {}  # by choice and kind of text: an event, cut at its text
        self._chunk: Json = {"id": self.id, "object": self.chunk_object, "created": self.created, "model": self.model}
        self._chunk |= {"choices": [], "usage": None} if self._include_usage else {"choices": []}

    @property
    def bulky(self) -> bool:
        return self._quotes_prompt or super().bulky

    def size(self, deltas: Sequence[Delta]) -> int:
        beginning = {delta.choice for delta in deltas} - self._begun if self._quotes_prompt else ()
        request = self.generation.request
        quoted = sum(len(request.choices[choice].prompt) for choice in beginning)
        return super().size(deltas) + quoted * token_size(request.sampling.prompt_logprobs)

    @abstractmethod
    def chunk(self, delta: Delta, first: bool) -> Json | None:
        """The keys that a chunk has beside the usual ones, `choices` among them. None if there is nothing to say."""

    def update(self, deltas: Sequence[Delta]) -> bytes:
        # Each choice has its own event, because clients read only `choices[0]` of one.
        return self._event(deltas[0]) if len(deltas) == 1 else b"".join(map(self._event, deltas))

    @abstractmethod
    def sole_text(self, delta: Delta) -> Content | Reasoning | None:
        """The text that the delta's chunk would carry, if that is one piece."""

    def _event(self, delta: Delta) -> bytes:
        """Most events differ from their choice's last one only in their text, so the rest is rendered once."""
        if (
            not self._only_text
            or delta.reason
            or delta.choice not in self._begun
            or not (found := self.sole_text(delta))
        ):
            return self._render(delta)
        if (frame := self._frames.get(key := (delta.choice, type(found)))) is None:
            sample = Delta(delta.choice, _PLACEHOLDER, [], [], [type(found)(_PLACEHOLDER)])
            frame = self._frames[key] = self._render(sample).split(encode(_PLACEHOLDER))
        return encode(found.text).join(frame)

    def _render(self, delta: Delta) -> bytes:
        first = delta.choice not in self._begun
        self._begun.add(delta.choice)
        if (chunk := self.chunk(delta, first)) is None:
            return b""
        if self._running_usage:
            chunk["usage"] = self._usage()
        return event(self._chunk | chunk)

    def end(self) -> bytes:
        usage = event(self._chunk | {"usage": self._usage()}) if self._include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def envelope(self, choices: list[Json]) -> Json:
        whole = {"object": self.whole_object, "choices": [choice | {"routed_experts": None} for choice in choices]}
        return self._chunk | whole | {"usage": self._usage(), "system_fingerprint": f"rayllm-{release()}"} | _UNSET

    def choice_logprobs(self, delta: Delta) -> list[ScoredToken]:
        """With token ids, there is one for each id."""
        return delta.logprobs if self._token_ids else self.text_logprobs(delta)

    def choice_extras(self, delta: Delta) -> Json:
        """vLLM's additions to a choice."""
        return {"stop_reason": delta.stop_reason, "token_ids": delta.tokens if self._token_ids else None}

    def prompt_extras(self, delta: Delta) -> Json:
        """vLLM's additions about the prompt, from a choice's first delta."""
        extras: Json = {"prompt_token_ids": self.prompt(delta) if self._token_ids else None, "prompt_logprobs": None}
        if (count := self._prompt_logprobs) is not None:
            extras["prompt_logprobs"] = [None] + [
                {
                    str(one.token): {"logprob": finite(one.logprob), "rank": one.rank, "decoded_token": one.text}
                    for one in (scored, *scored.top[:count])
                }
                for scored in self.prompt_scores(delta)
            ]
        return extras

    def prompt(self, delta: Delta) -> tuple[int, ...]:
        return self.generation.request.choices[delta.choice].prompt

    def prompt_scores(self, delta: Delta) -> list[ScoredToken]:
        """One for each prompt token after the first."""
        scored = zip(self.prompt(delta)[1:], delta.prompt_logprobs, strict=True)
        return [self.generation.assembler.describe(token, scores) for token, scores in scored]

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
