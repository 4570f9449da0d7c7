"""What the offline API returns, in the shapes that vLLM's users know."""

from dataclasses import dataclass, field

from rayllm.frontend import assemble
from rayllm.protocol.request import Request


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself, and the likeliest ones, by id
    finish_reason: str | None = None  # "stop", "length", or why the request failed
    stop_reason: str | int | None = None
    cumulative_logprob: float | None = None  # of `token_ids`, if logprobs were asked for

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt: str | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # the first token has none
    num_cached_tokens: int = 0
    error: str | None = None  # set if this request failed; the others of its batch are not affected
    request_id: str = ""  # counts an LLM's prompts from "0"

    @property
    def finished(self) -> bool:
        return all(output.finished() for output in self.outputs)


def empty_result(request: Request, prompt: str | None) -> RequestOutput:
    scored = request.sampling.logprobs is not None
    return RequestOutput(
        list(request.choices[0].prompt),
        [CompletionOutput(choice.index, logprobs=[] if scored else None) for choice in request.choices],
        prompt,
        None if request.sampling.prompt_logprobs is None else [None],
        request_id=request.id,
    )


def collect(result: RequestOutput, delta: assemble.Delta, assembler: assemble.Assembler) -> None:
    output = result.outputs[delta.choice]
    output.text += delta.text
    output.token_ids += delta.tokens
    output.finish_reason, output.stop_reason = delta.reason and delta.reason.value, delta.stop_reason
    if output.logprobs is not None:
        output.logprobs += map(_by_id, delta.logprobs)
        output.cumulative_logprob = sum((each.logprob for each in delta.logprobs), output.cumulative_logprob or 0.0)
    if result.prompt_logprobs is not None and delta.prompt_logprobs and delta.choice == 0:
        result.prompt_logprobs += map(
            _by_id, map(assembler.describe, result.prompt_token_ids[1:], delta.prompt_logprobs)
        )
    result.num_cached_tokens = assembler.usage.cached_tokens


def _by_id(entry: assemble.ScoredToken) -> dict[int, Logprob]:
    return {each.token: Logprob(each.logprob, each.rank, each.text) for each in (entry, *entry.top)}


@dataclass(frozen=True, slots=True)
class PoolingOutput:
    embedding: list[float] | None = None
    score: float | None = None


@dataclass(frozen=True, slots=True)
class PoolingRequestOutput:
    outputs: PoolingOutput
