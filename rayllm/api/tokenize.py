"""vLLM's /tokenize and /detokenize."""

from dataclasses import replace
from typing import ClassVar, Self

from pydantic import Field, SkipValidation

from rayllm.api.body import unsupported
from rayllm.api.dialect import Json, Query
from rayllm.api.options import Messages, TemplateOptions, Tools, without_old_media
from rayllm.api.screening import Screened
from rayllm.errors import RequestError
from rayllm.frontend.generate import ServedModel
from rayllm.frontend.images import ImageParts
from rayllm.frontend.sampling import token_ids
from rayllm.protocol.request import Limits
from rayllm.text.chat import Chat
from rayllm.text.images import ChatImages

MAX_TOKENS = 1 << 21  # the tokenizer needs some hundreds of bytes for each


def counted_tokens(prompt: str | Chat, model: ServedModel, add_special_tokens: bool = True) -> list[int]:
    """The ids of a prompt that need not fit the model's context."""
    if isinstance(prompt, Chat):
        param, ids = "messages", model.tokenizer.encode_chat(prompt, MAX_TOKENS)
    else:
        param, ids = "prompt", model.tokenizer.encode(prompt, add_special_tokens, MAX_TOKENS)
    if len(ids) > MAX_TOKENS:
        problem = f"`{param}` has more than {MAX_TOKENS} tokens. Send it in parts."
        raise RequestError(problem, param=param, code="request_too_large")
    return ids


class TokenizeRequest(Query, TemplateOptions, Screened):
    """Give `prompt` or `messages`."""

    refused: ClassVar = {"chat_template": ()}

    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools = Field(default=[])
    add_special_tokens: bool = Field(default=True, description="For `prompt`. A chat template writes its own.")
    return_token_strs: bool = False

    def referencing(self, images: ImageParts) -> Self:
        return self.model_copy(update={"messages": images.referenced(self.messages, "messages")})

    def answer(self, model: ServedModel, limits: Limits, images: ChatImages) -> Json:
        if self.messages is not None and self.prompt is None:
            if self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
                raise unsupported("add_special_tokens", "With `messages`, the chat template writes them.")
            ids = counted_tokens(replace(self.chat(without_old_media(self.messages), self.tools), images=images), model)
        elif self.prompt is not None and self.messages is None:
            ids = counted_tokens(self.prompt, model, self.add_special_tokens)
        else:
            raise RequestError("Give either `prompt` or `messages`.", param="prompt")
        pieces = model.tokenizer.pieces(ids) if self.return_token_strs else None
        return {"count": len(ids), "max_model_len": limits.max_model_len, "tokens": ids, "token_strs": pieces}


class DetokenizeRequest(Query):
    tokens: SkipValidation[list[int]]

    def answer(self, model: ServedModel, limits: Limits, images: ChatImages) -> Json:
        return {"prompt": model.tokenizer.decode(token_ids("tokens", self.tokens, model.tokenizer.size))}
