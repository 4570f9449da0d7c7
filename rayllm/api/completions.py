"""OpenAI's /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, SkipValidation

from rayllm.api.body import Int
from rayllm.api.choices import ChoicesReply, ChoicesRequest
from rayllm.api.dialect import Json, finite, id_spelling
from rayllm.errors import RequestError
from rayllm.frontend.assemble import Delta, ScoredToken
from rayllm.frontend.generate import Generation, Job
from rayllm.frontend.prepare import Prompt
from rayllm.frontend.sampling import MAX_LOGPROBS, whole_number
from rayllm.text.detokenizer import Detokenizer
from rayllm.text.parsers import Content

_DEFAULT_MAX_TOKENS = 16
_MAX_BEST_OF = 20


def _as_count(logprobs: object) -> object:
    """Programs send chat's true and false here too."""
    return (int(logprobs) or None) if isinstance(logprobs, bool) else logprobs


class CompletionRequest(ChoicesRequest):
    id_prefix: ClassVar = "cmpl-"
    refused: ClassVar = {**ChoicesRequest.refused, "suffix": ()}

    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]  # `prepare` checks each
    echo: bool = False
    logprobs: Annotated[Int | None, BeforeValidator(_as_count)] = Field(default=None, description="0 to 20.")
    best_of: Int = Field(default=1, description="Generate this many, up to 20, and return the `n` most likely.")
    add_special_tokens: bool = True

    @property
    def ranks(self) -> bool:
        return self.best_of > max(self.n, 1)

    def job(self) -> Job:
        limit = self.output_limit
        n, logprobs, prompt_logprobs = self.n, self.logprobs, self.prompt_logprobs
        if self.echo and logprobs is not None:
            asked = whole_number("prompt_logprobs", prompt_logprobs or 0, 0, MAX_LOGPROBS)
            prompt_logprobs = max(logprobs, asked)
        if self.best_of not in (0, 1, n):
            n = whole_number("best_of", self.best_of, whole_number("n", n, 1, _MAX_BEST_OF), _MAX_BEST_OF)
            logprobs = logprobs or 0
            if self.stream:
                raise RequestError("With `best_of` above `n`, a reply cannot be streamed.", param="best_of")
        params = self.params(
            self.output_format(),
            n=n,
            max_tokens=max(_DEFAULT_MAX_TOKENS, self.min_tokens) if limit is None else limit,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        return Job(
            self._prompts(),
            params,
            cache_salt=self.cache_salt,
            add_special_tokens=self.add_special_tokens,
            fit_max_tokens=limit is None,
            field_names=self.field_names(),
        )

    def reply(self, generation: Generation) -> "CompletionReply":
        return CompletionReply(generation, self)

    def _prompts(self) -> Sequence[Prompt]:
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            return prompt
        if isinstance(prompt, str | list):
            return [prompt]  # type: ignore[list-item]
        raise RequestError("`prompt` must be a string, a list of token ids, or a list of either.", param="prompt")


class CompletionReply(ChoicesReply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, request: CompletionRequest) -> None:
        super().__init__(generation, request, request.echo)
        self._request = request
        self._tokenizer = generation.model.tokenizer
        self._cursors: dict[int, tuple[Detokenizer, int]] = {}  # choice -> where its text has got to

    def chunk(self, delta: Delta, first: bool) -> Json | None:
        if first or delta.text or delta.reason or delta.logprobs or self._token_ids:
            return {"choices": [self._choice(delta, first)]}
        return None

    def sole_text(self, delta: Delta) -> Content | None:
        return Content(delta.text) if delta.text else None

    def whole(self, choices: Sequence[Delta]) -> Json:
        if self._request.ranks:
            draws = self._request.best_of
            groups = (choices[start : start + draws] for start in range(0, len(choices), draws))
            choices = [delta for group in groups for delta in sorted(group, key=_surprise)[: self._request.n]]
        return self.envelope([self._choice(delta, True) | {"index": place} for place, delta in enumerate(choices)])

    def _choice(self, delta: Delta, first: bool) -> Json:
        echo = self._prompt_text(delta) if first and self._request.echo else ""
        choice = {
            "index": delta.choice,
            "text": echo + delta.text,
            "logprobs": None if self._request.logprobs is None else self._logprobs(delta, first, echo),
            "finish_reason": delta.reason and delta.reason.value,
        } | self.choice_extras(delta)
        return choice | (self.prompt_extras(delta) if first else {"prompt_token_ids": None})

    def _prompt_text(self, delta: Delta) -> str:
        job = self.generation.job
        sent = job.prompts[delta.choice // job.params.n]
        if isinstance(sent, str) and job.params.truncate_prompt_tokens is None:
            return sent
        return self._tokenizer.decode(self.prompt(delta))

    def _logprobs(self, delta: Delta, first: bool, echo: str) -> Json:
        tokens: list[str] = []
        offsets: list[int] = []
        scores: list[ScoredToken | None] = []
        if first:
            hidden = self._tokenizer.special_ids if self._request.skip_special_tokens else ()
            self._cursors[delta.choice] = Detokenizer(self._tokenizer.token_bytes, hidden), len(echo)
            if self._request.echo:
                tokens = [self._spelling(token, self._tokenizer.token_bytes[token]) for token in self.prompt(delta)]
                offsets = self._prompt_offsets(self.prompt(delta), echo)
                scores = [None, *self.prompt_scores(delta)]
        detokenizer, offset = self._cursors[delta.choice]
        generated = self.choice_logprobs(delta)
        for logprob in generated:
            tokens.append(self._spelling(logprob.token, logprob.data))
            offsets.append(offset)
            offset += len(detokenizer.push(logprob.token))
        self._cursors[delta.choice] = detokenizer, offset
        scores += generated
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [scored and finite(scored.logprob) for scored in scores],
            "top_logprobs": [scored and self._alternatives(scored) for scored in scores],
        }

    def _alternatives(self, scored: ScoredToken) -> dict[str, float]:
        """The most likely tokens, and the one that stands there if it is not among them."""
        alternatives: dict[str, float] = {}
        for one in (*scored.top[: self._request.logprobs], scored):
            alternatives.setdefault(self._spelling(one.token, one.data), finite(one.logprob))
        return alternatives

    def _prompt_offsets(self, prompt: Sequence[int], text: str) -> list[int]:
        detokenizer = Detokenizer(self._tokenizer.token_bytes)
        offsets, offset = [], 0
        for token in prompt:
            offsets.append(offset)
            piece = detokenizer.push(token)
            if not text.startswith(piece, offset):  # the tokenizer has added a start token, or a space
                piece = "" if token in self._tokenizer.special_ids else piece.removeprefix(" ")
            offset = min(offset + len(piece), len(text))
        return offsets

    def _spelling(self, token: int, data: bytes) -> str:
        """A token as text. Part of a character is spelt as OpenAI does, so that such tokens stay distinct as keys."""
        try:
            return id_spelling(token) if self._spells_ids else data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _surprise(delta: Delta) -> float:
    return -finite(delta.mean_logprob)
