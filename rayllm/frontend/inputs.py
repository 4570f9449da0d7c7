"""What the offline API takes as prompts, in the shapes that vLLM's users know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NotRequired, TypedDict, cast

from rayllm.errors import RequestError
from rayllm.frontend.prepare import Prompt


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # only comes back in the result
    cache_salt: NotRequired[str]


@dataclass(frozen=True, slots=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int  # unused: an adapter is known by its files
    lora_path: str


PromptInput = str | Sequence[int] | TextPrompt | TokensPrompt


def as_list(prompts: PromptInput | Sequence[PromptInput]) -> Sequence[PromptInput]:
    single = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
    return cast(Sequence[PromptInput], [prompts] if single else prompts)


def read_prompt(given: Prompt | Mapping[str, Any]) -> tuple[Prompt, str | None, str]:
    """The prompt, its text if that was given, and its cache salt."""
    if not isinstance(given, Mapping):
        return given, given if isinstance(given, str) else None, ""
    for key, value in given.items():
        if (
            key not in TokensPrompt.__annotations__
            and value is not None
            and not (isinstance(value, dict) and not value)
        ):
            raise RequestError(f"`{key}` is not supported: a prompt is a text, or token ids.", param=str(key))
    text, ids, salt = given.get("prompt"), given.get("prompt_token_ids"), given.get("cache_salt") or ""
    if (text is None and ids is None) or not isinstance(text, str | None) or not isinstance(salt, str):
        raise RequestError("A prompt's dict needs a `prompt` that is a string, or `prompt_token_ids`.", param="prompt")
    return cast(Prompt, text if ids is None else ids), text, salt
