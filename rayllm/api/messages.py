"""Requests to Anthropic's /v1/messages and /v1/messages/count_tokens."""

import re
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rayllm.api.body import Int, Items, Schema
from rayllm.api.dialect import Json, Query, named_event
from rayllm.api.errors import THREAD_NOT_FOUND, anthropic_error
from rayllm.api.messages_input import Effort, ToolEntry, Turn, chat_messages, function_tools
from rayllm.api.messages_reply import MessagesReply
from rayllm.api.options import SamplingOptions, TemplateOptions, Text
from rayllm.api.screening import Refused, Screened
from rayllm.api.tokenize import counted_tokens
from rayllm.errors import RequestError
from rayllm.frontend.generate import Generation, Job, ServedModel, ToolChoice
from rayllm.frontend.images import ImageParts
from rayllm.protocol.request import Limits
from rayllm.text.chat import MAX_MESSAGES, MAX_TOOLS, Chat, content_text
from rayllm.text.images import ChatImages

# Claude Code opens its system prompt with a line for Anthropic's servers. It varies, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_REFUSED: Refused = {
    **dict.fromkeys(("mcp_servers", "container", "compaction", "chat_template"), ()),
    "resumption": ({"type": "disabled"},),
}


class AnthropicToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: str = Field(description="Sets the chat template's `enable_thinking`, to false if it is `disabled`.")


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Effort):
    format: OutputFormat | None = None


class Conversation(TemplateOptions):
    messages: Items[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Text = None
    tools: Items[ToolEntry] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="before")
    @classmethod
    def _no_thread_is_kept(cls, data: Any) -> Any:
        """The SDK's tool runner opens a thread unasked. Told that the thread is gone, it sends the whole history."""
        match data:
            case {"thread": None | {"type": "create"}}:
                pass
            case {"thread": _}:
                problem = "This server keeps no threads. Send the whole conversation, without `thread`."
                raise RequestError(problem, param="thread", code=THREAD_NOT_FOUND)
        return data

    def referencing(self, images: ImageParts) -> Self:
        turns = [
            turn.model_copy(update={"content": images.referenced(turn.content, f"messages[{place}].content")})
            for place, turn in enumerate(self.messages)
        ]
        return self.model_copy(update={"messages": turns})

    def conversation(self) -> Chat:
        system = _BILLING_LINE.sub("", content_text(self.system, "system"))
        messages = [{"role": "system", "content": system}] if system else []
        messages += chat_messages(self.messages)
        choice = self.tool_choice
        tools = [] if choice.type == "none" else function_tools(self.tools, self.messages, choice.name)
        variables: Json = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        for config in (self.output_config, *(turn.output_config for turn in self.messages)):
            variables |= {"reasoning_effort": config.effort} if config.effort else {}
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
            return self.chat(messages, tools, **variables)
        # A last turn of the assistant's is the beginning of its reply.
        if not messages[-1]["content"]:
            return self.chat(messages[:-1], tools, **variables)
        return replace(self.chat(messages, tools, **variables), continue_final_message=True)


class CountTokensRequest(Conversation, Query, Screened):
    refused: ClassVar = _REFUSED

    def answer(self, model: ServedModel, limits: Limits, images: ChatImages) -> Json:
        return {"input_tokens": len(counted_tokens(replace(self.conversation(), images=images), model))}


class MessagesRequest(Conversation, SamplingOptions):
    id_prefix: ClassVar = "msg_"
    refused: ClassVar = {**SamplingOptions.refused, **_REFUSED}

    max_tokens: Int = Field(description="Lowered to what the context has room for.")
    stop_sequences: Items[str] | None = None
    output_format: OutputFormat | None = Field(default=None, description="The older form of `output_config.format`.")
    server_timeout_minutes: Int | None = Field(default=None, gt=0, le=60, description="`timeout`, in minutes.")

    @model_validator(mode="before")
    @classmethod
    def _timeout_in_seconds(cls, data: Any) -> Any:
        match data:
            case {"server_timeout_minutes": int(minutes)} if 0 < minutes <= 60 and data.get("timeout") is None:
                return data | {"timeout": 60.0 * minutes}
        return data

    def job(self) -> Job:
        choice, shape = self.tool_choice, self.output_config.format or self.output_format
        named = choice.type == "tool"
        return Job(
            [self.conversation()],
            self.params({"json": shape.schema_} if shape else None, stop=self.stop_sequences or self.stop),
            ToolChoice(
                required=choice.type in ("any", "tool"),
                only=[choice.name] if named else None,
                parallel=not (named or choice.disable_parallel_tool_use),
            ),
            cache_salt=self.cache_salt,
            fit_max_tokens=True,  # the field is required, so clients send a large number whatever the model
            field_names={"stop": "stop_sequences"} | ({"structured_outputs": "output_config.format"} if shape else {}),
        )

    def reply(self, generation: Generation) -> MessagesReply:
        return MessagesReply(generation)

    @staticmethod
    def error_event(error: RequestError) -> bytes:
        return named_event(anthropic_error(error))
