"""Prompts and settings in, a checked Request out. Nothing after this point checks again."""

import hashlib
from collections.abc import Sequence

from rayllm.errors import RequestError
from rayllm.frontend.params import SamplingParams
from rayllm.frontend.sampling import resolve_sampling, token_ids, whole_number
from rayllm.frontend.structured import output_grammar
from rayllm.protocol.request import Choice, Grammar, Image, Limits, Request, Sampling
from rayllm.text.chat import Chat
from rayllm.text.images import placed
from rayllm.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Chat

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_REQUEST_TOKENS = 1 << 21  # prompt tokens over all choices; one prompt may always fill the context
MAX_GRAMMAR_BYTES = 1 << 20


def prepare(
    request_id: str,
    prompts: Sequence[Prompt],
    params: SamplingParams,
    tokenizer: Tokenizer,
    limits: Limits,
    *,
    grammar: Grammar | None = None,
    cache_salt: str = "",
    add_special_tokens: bool = True,
    fit_max_tokens: bool = False,
) -> Request:
    """Choice `p * n + d` is draw `d` of prompt `p`. Raises RequestError, which names the field at fault.

    `grammar` takes the place of `params.structured_outputs`. A `max_tokens` that the context has no room for
    is refused, or with `fit_max_tokens` lowered. Tokenizing can take long: do not call this on an event loop.
    """
    if tokenizer.pooling:
        routes = "/v1/embeddings" if tokenizer.pooling.task == "embed" else "/v1/rerank or /v1/score"
        raise RequestError(
            f"This model {tokenizer.pooling.task}s texts, and cannot generate. Use {routes}.", param="model"
        )
    chat = prompts[0] if prompts and isinstance(prompts[0], Chat) else None
    if chat and chat.images and params.truncate_prompt_tokens is not None:
        problem = "`truncate_prompt_tokens` could cut an image in two. Leave it out of a request with images."
        raise RequestError(problem, param="truncate_prompt_tokens")
    grammar = _check_grammar(grammar or output_grammar(params.structured_outputs))
    vocab_size = min(limits.vocab_size, tokenizer.size)
    sampling = resolve_sampling(params, tokenizer, vocab_size, constrained=grammar is not None)
    n = whole_number("n", params.n, 1, MAX_N)
    if not 0 < len(prompts) * n <= MAX_CHOICES:
        problem = f"A request needs 1 to {MAX_CHOICES} choices (prompts times `n`), but this has {len(prompts) * n}."
        raise RequestError(problem, param="prompt")
    wanted = None if params.max_tokens is None else whole_number("max_tokens", params.max_tokens, 0)
    if (most := tokenizer.max_new_tokens) and (sampling.min_tokens > most or (wanted or 0) > most):
        wanted = most
    if wanted is not None and sampling.min_tokens > wanted:
        raise RequestError(f"`min_tokens` must be at most `max_tokens`, which is {wanted}.", param="min_tokens")
    context = limits.max_model_len
    reserved = max(sampling.min_tokens, 1) if wanted is None or (wanted and fit_max_tokens) else wanted
    keep = _kept_tokens(params.truncate_prompt_tokens, context, reserved)
    if params.truncation_side not in (None, "left", "right"):
        raise RequestError("`truncation_side` must be left or right.", param="truncation_side")
    keep_end = bool(keep) and params.truncation_side != "right"
    default = tokenizer.generation_config.get("max_new_tokens")
    if wanted is None:
        wanted = max(default, reserved) if isinstance(default, int) and default > 0 else context

    choices: list[Choice] = []
    total_tokens = 0
    for place, prompt in enumerate(prompts):
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        try:
            encoded = _encode(prompt, param, tokenizer, add_special_tokens, context, keep, keep_end)
            ids = token_ids(param, encoded, vocab_size)
            if keep:
                ids = ids[-keep:] if keep_end else ids[:keep]
            if not ids:
                raise RequestError(f"`{param}` is empty, so there is nothing to generate from.", param=param)
            if len(ids) + reserved > context:
                raise _too_long(param, len(ids), reserved, context)
        except RequestError as error:
            raise (in_entry(error, param, place) if len(prompts) > 1 else error) from None
        total_tokens += len(ids) * n
        _check_size(total_tokens, sampling, context, param)
        first = len(choices)
        choices += (Choice(first + draw, ids, min(wanted, context - len(ids)), draw) for draw in range(n))
    if grammar is not None and chat:
        grammar = tokenizer.chat_format(chat).after_reasoning(grammar, tokenizer.ending(choices[0].prompt))
    images = _images(chat, choices[0].prompt, tokenizer) if chat and chat.images else ()
    return Request(request_id, tuple(choices), sampling, grammar, hashed_salt(cache_salt), images=images)


def hashed_salt(cache_salt: str) -> str:
    """So that the engine gets a short salt whatever was sent."""
    return cache_salt and hashlib.sha256(cache_salt.encode(errors="surrogatepass")).hexdigest()


def in_entry(error: RequestError, name: str, index: int) -> RequestError:
    """Says which of many prompts is at fault. That comes last, because clients know errors by how they begin."""
    return RequestError(f"{error.message} This concerns {name}[{index}].", error.reason, error.param, error.code)


def _encode(
    prompt: Prompt,
    param: str,
    tokenizer: Tokenizer,
    add_special_tokens: bool,
    context: int,
    keep: int | None,
    keep_end: bool,
) -> Sequence[int]:
    try:
        if isinstance(prompt, Chat):
            return tokenizer.encode_chat(prompt, keep or context, keep_end, truncates=bool(keep))
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt, add_special_tokens, keep or context, keep_end)
            return ids if ids or tokenizer.start_id is None else [tokenizer.start_id]
    except RequestError as error:
        raise RequestError(error.message, param=error.param or param) from None
    return prompt


def _images(chat: Chat, prompt: Sequence[int], tokenizer: Tokenizer) -> tuple[Image, ...]:
    text, sent = tokenizer.render(chat), "".join(str(message.get("content")) for message in chat.messages)
    if any(reference in sent and reference not in text for reference in chat.images):
        raise RequestError("The model's chat template leaves out a message that has an image.", param="messages")
    return placed(text, prompt, chat.images)


def _kept_tokens(truncate: int | None, context: int, reserved: int) -> int | None:
    if truncate is None:
        return None
    if whole_number("truncate_prompt_tokens", truncate, -1) == 0:
        problem = "`truncate_prompt_tokens` must be at least 1, or -1 to keep as many tokens as fit."
        raise RequestError(problem, param="truncate_prompt_tokens")
    return max(context - reserved, 1) if truncate == -1 else min(int(truncate), context + 1)


def _too_long(param: str, prompt_tokens: int, output_tokens: int, context: int) -> RequestError:
    # Gateways know this error by its first sentence; LangChain and Anthropic's clients by "prompt is too long".
    # Claude Code reads from the two figures after those words how much it must drop.
    start = f"This model's maximum context length is {context} tokens."
    if prompt_tokens >= context:
        rest = (
            f"However, the prompt is too long: {prompt_tokens} tokens > {context - 1} maximum. "
            f"Counting may stop early, so it has at least {prompt_tokens} input tokens. Shorten the {param}."
        )
    elif output_tokens > context:
        rest = f"However, you requested more output tokens than that. Ask for at most {context - prompt_tokens}."
    else:
        rest = (
            f"However, you requested {prompt_tokens + output_tokens} tokens ({prompt_tokens} in the {param}, "
            f"{output_tokens} in the completion). The prompt is too long for that: shorten it, or ask for fewer tokens."
        )
    return RequestError(f"{start} {rest}", param=param, code="context_length_exceeded")


def _check_size(total_tokens: int, sampling: Sampling, context: int, param: str) -> None:
    most = max(MAX_REQUEST_TOKENS, context)
    if sampling.prompt_logprobs is not None:
        most = max(MAX_REQUEST_TOKENS // (1 + sampling.prompt_logprobs), context)
    if total_tokens > most:
        problem = f"The prompts, each counted `n` times, come to more than {most} tokens. Split the request."
        raise RequestError(problem, param=param)


def _check_grammar(grammar: Grammar | None) -> Grammar | None:
    if grammar is not None:
        try:
            size = len(grammar.text.encode())
        except UnicodeEncodeError:
            raise RequestError("The schema or grammar is not valid Unicode.", param="structured_outputs") from None
        if size > MAX_GRAMMAR_BYTES:
            problem = f"A schema or grammar may have at most {MAX_GRAMMAR_BYTES} bytes, but this has {size}."
            raise RequestError(problem, param="structured_outputs")
    return grammar
