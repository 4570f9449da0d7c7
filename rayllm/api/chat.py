"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from rayllm.api.body import Int, Items, unsupported
from rayllm.api.choices import ChoicesReply, ChoicesRequest
from rayllm.api.dialect import Json, logprob_entries
from rayllm.api.options import (
    Messages,
    TemplateOptions,
    Tools,
    checked_tools,
    effort_variables,
    openai_tool_choice,
    without_old_media,
)
from rayllm.errors import Reason, RequestError
from rayllm.frontend.assemble import Delta
from rayllm.frontend.generate import Generation, Job
from rayllm.frontend.images import ImageParts
from rayllm.text.parsers import CallArguments, CallStart, Content, Reasoning

_TEXTS = (Content, Reasoning)
_UNSET = dict.fromkeys(("refusal", "audio", "reasoning", "reasoning_content"))


class ChatRequest(ChoicesRequest, TemplateOptions):
    id_prefix: ClassVar = "chatcmpl-"
    refused: ClassVar = {
        **ChoicesRequest.refused,
        **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
        **dict.fromkeys(("echo", "add_special_tokens"), (0,)),
        "modalities": (["text"],),
    }

    messages: Messages
    logprobs: Annotated[bool, Field(strict=False)] | None = None  # programs written for vLLM send 0 and 1
    top_logprobs: Int | None = Field(default=None, description="0 to 20.")
    tools: Tools = Field(default=[])
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    functions: Items[Json] = Field(default=[], description="The older form of `tools`.")
    function_call: Literal["none", "auto"] | Json = Field(
        default="auto", description="The older form of `tool_choice`."
    )
    reasoning_effort: str | None = Field(default=None, description="Given to the chat template.")
    documents: Items[Json] | None = Field(default=None, description="Given to the chat template.")
    include_reasoning: bool = Field(default=True, description="If false, the reply leaves the reasoning out.")
    mm_processor_kwargs: Json = Field(default={}, description="Refused with images: it is the server's setting.")
    return_prompt_text: bool = Field(default=False, description="Adds `prompt_text`: the prompt as the model got it.")

    def referencing(self, images: ImageParts) -> Self:
        messages = images.referenced(self.messages, "messages")
        if images.sources and self.mm_processor_kwargs:
            raise unsupported("mm_processor_kwargs", "Set it on the server.")
        return self.model_copy(update={"messages": messages})

    def job(self) -> Job:
        tools, parallel = checked_tools(self.tools), self.parallel_tool_calls
        choice = self.function_call if self.tool_choice == "auto" else self.tool_choice
        if self.functions and self.tools:
            raise RequestError("Give `tools` or its older form, `functions`, not both.", param="functions")
        if self.functions:
            tools, parallel = [{"type": "function", "function": function} for function in self.functions], False
        if self.top_logprobs and self.logprobs is False:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
        variables = effort_variables(self.reasoning_effort) | ({"documents": self.documents} if self.documents else {})
        return Job(
            [self.chat(without_old_media(self.messages), [] if choice == "none" else tools, **variables)],
            self.params(self.output_format(), max_tokens=self.output_limit, logprobs=logprobs),
            openai_tool_choice(choice, parallel),
            cache_salt=self.cache_salt,
            field_names=self.field_names() | {"logprobs": "top_logprobs"},
        )

    def reply(self, generation: Generation) -> "ChatReply":
        return ChatReply(generation, self)


class ChatReply(ChoicesReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, request: ChatRequest) -> None:
        super().__init__(generation, request, request.return_prompt_text)
        self._request = request
        self._calls_key = "function_call" if request.functions else "tool_calls"
        self._scored = generation.request.sampling.logprobs is not None
        self._calling: set[int] = set()  # the choices that have called a tool

    def chunk(self, delta: Delta, first: bool) -> Json | None:
        if not (first or delta.events or delta.reason or self._scored or self._token_ids):
            return None
        # The role waits for the first token, so that a client's time to its first chunk is a true one.
        message = self._message(delta, {"role": "assistant", "content": ""} if first else {})
        chunk = {"choices": [self._choice(delta, "delta", message)]}
        return chunk | self.prompt_extras(delta) if first else chunk

    def sole_text(self, delta: Delta) -> Content | Reasoning | None:
        return found if len(delta.events) == 1 and isinstance(found := delta.events[0], _TEXTS) else None

    def whole(self, choices: Sequence[Delta]) -> Json:
        rendered = []
        for delta in choices:
            message = self._message(delta, {"role": "assistant", "content": "", "annotations": []} | _UNSET)
            if not message["content"] and delta.events:
                message["content"] = None
            for call in message.get("tool_calls", ()):
                del call["index"]
            rendered.append(self._choice(delta, "message", message))
        return self.envelope(rendered) | self.prompt_extras(choices[0])

    def prompt_extras(self, delta: Delta) -> Json:
        tokenizer = self.generation.model.tokenizer
        text = tokenizer.decode(self.prompt(delta)) if self._request.return_prompt_text else None
        return super().prompt_extras(delta) | {"prompt_text": text}

    def _message(self, delta: Delta, message: Json) -> Json:
        calls: list[Json] = []
        for found in delta.events:
            match found:
                case Content():
                    message["content"] = message.get("content", "") + found.text
                case Reasoning() if self._request.include_reasoning:  # clients know it by either name
                    message["reasoning"] = message["reasoning_content"] = found.text
                case CallStart():
                    self._calling.add(delta.choice)
                    call = {"index": found.index, "id": self.generation.new_call_id(), "type": "function"}
                    calls.append(call | {"function": {"name": found.name, "arguments": ""}})
                case CallArguments() if calls:
                    calls[-1]["function"]["arguments"] += found.text
                case CallArguments():
                    calls.append({"index": found.index, "function": {"arguments": found.text}})
        if calls:
            message[self._calls_key] = calls if self._calls_key == "tool_calls" else calls[0]["function"]
        return message

    def _choice(self, delta: Delta, key: str, message: Json) -> Json:
        choice = {"index": delta.choice, key: message, "logprobs": None, "finish_reason": None}
        if self._scored:
            entries = logprob_entries(self.choice_logprobs(delta), self._spells_ids)
            choice["logprobs"] = {"content": entries, "refusal": None}
        if delta.reason is not None:
            called = delta.reason is Reason.STOP and delta.choice in self._calling
            choice["finish_reason"] = self._calls_key if called else delta.reason.value
        return choice | self.choice_extras(delta)
