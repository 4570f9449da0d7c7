"""Requests to OpenAI's /v1/responses."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field
from pydantic_core import from_json

from rayllm.api.body import Int, Items, Schema
from rayllm.api.dialect import KEEP_ALIVE, Json, encode, named_event
from rayllm.api.options import SamplingOptions, TemplateOptions, effort_variables, json_format
from rayllm.api.responses_input import (
    ReasoningOptions,
    added_tools,
    chat_messages,
    checked_items,
    latest_effort,
    without_old_reasoning,
)
from rayllm.api.responses_reply import ResponsesReply, error_event, refusal_events
from rayllm.api.responses_tools import Toolset, checked_tools
from rayllm.errors import RequestError
from rayllm.frontend.generate import Generation, Job, ServedModel
from rayllm.frontend.images import ImageParts
from rayllm.text.chat import MAX_TOOLS, Chat


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class ResponsesRequest(SamplingOptions, TemplateOptions):
    id_prefix: ClassVar = "resp_"
    keep_alive: ClassVar = KEEP_ALIVE
    refused: ClassVar = {
        **SamplingOptions.refused,
        **dict.fromkeys(("conversation", "prompt", "moderation", "context_management"), ()),
        **dict.fromkeys(("previous_input_messages", "previous_response", "enable_response_messages"), ()),  # vLLM's
    }

    input: str | Items[Json]
    instructions: str | None = None
    max_output_tokens: Int | None = None
    tools: Items[Json] = Field(
        default=[], max_length=MAX_TOOLS, description="Function, custom and namespace tools. Hosted ones are left out."
    )
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include_reasoning: bool = Field(default=True, description="Give the model's reasoning back, as an item.")
    truncation: Literal["auto", "disabled"] = Field(
        default="disabled", description="With `auto`, an input that does not fit loses its oldest turns."
    )
    include: Items[str] = Field(default=[])
    top_logprobs: Int | None = Field(default=None, description="0 to 20.")
    metadata: Json = Field(default={}, description="Comes back in the reply.")
    store: bool = Field(default=True, description="Keep the response and its input in the server's memory.")
    background: bool = Field(default=False, description="Generate whether or not a client is connected.")
    previous_response_id: str | None = Field(default=None, description="A stored response to go on from.")

    def referencing(self, images: ImageParts) -> Self:
        return self.model_copy(update={"input": images.referenced(self.input, "input")})

    def job(self) -> Job:
        items = checked_items(self.input)
        toolset = self._toolset(items)
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        params = self.params(
            json_format(self.text.format.type, self.text.format.schema_, self.text.format.strict),
            max_tokens=self.max_output_tokens,
            logprobs=(self.top_logprobs or 0) if scored else None,
        )
        names = {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
        return Job(
            [self._conversation(items, [] if self.tool_choice == "none" else toolset.functions())],
            params,
            toolset.choice(self.tool_choice, self.parallel_tool_calls),
            cache_salt=self.cache_salt,
            fit_max_tokens=True,
            truncate_chat=self.truncation == "auto" and self.truncate_prompt_tokens is None,
            field_names=names if self.text.format.type == "text" else names | {"structured_outputs": "text.format"},
        )

    def reply(self, generation: Generation) -> ResponsesReply:
        toolset = self._toolset(checked_items(self.input, keep_images=True))
        return ResponsesReply(generation, self._echoed(), toolset, self.include_reasoning, self.keep_alive)

    def refusal_events(self, response_id: str, error: RequestError) -> bytes:
        """How a stream ends that was started before its request was refused."""
        settings = {"id": response_id, "model": self.model, "temperature": self.temperature, "top_p": self.top_p}
        return refusal_events(self._echoed() | settings, error)

    @staticmethod
    def error_event(error: RequestError) -> bytes:
        return error_event(0, error)

    def after(self, earlier_input: bytes, earlier_response: bytes) -> Self:
        """With a stored response's input and output before its own input. Their instructions are not items."""
        items = [
            *from_json(earlier_input),
            *from_json(earlier_response)["output"],
            *checked_items(self.input, keep_images=True),
        ]
        return self.model_copy(update={"input": items})

    def stored_input(self, model: ServedModel) -> bytes:
        return encode(checked_items(self.input, keep_images=model.tokenizer.images is not None))

    def settings(self) -> bytes:
        """A body that gives the same reply to the same tokens. Its input has only tools, and the salt is a secret."""
        given = self.model_dump(by_alias=True, exclude_unset=True, exclude={"input", "cache_salt"})
        tools = [item for item in checked_items(self.input, keep_images=True) if "tools" in item]
        return encode(given | {"input": tools})

    def _toolset(self, items: list[Json]) -> Toolset:
        return Toolset(checked_tools(self.tools, "tools"), added_tools(items))

    def _conversation(self, items: list[Json], tools: list[Json]) -> Chat:
        shown = without_old_reasoning(items) if self.reasoning.context == "current_turn" else items
        variables = effort_variables(latest_effort(items, self.reasoning.effort))
        chat = self.chat(chat_messages(self.instructions, shown), tools, **variables)
        # As in vLLM, a last message of the assistant's that is not complete is the beginning of its reply.
        begun = items and items[-1].get("status") == "incomplete" and items[-1]["content"]
        return replace(chat, continue_final_message=True) if begun and not self.add_generation_prompt else chat

    def _echoed(self) -> Json:
        text_format = self.text.format.model_dump(by_alias=True, exclude_none=True)
        if self.text.format.type != "json_schema":
            text_format = {"type": self.text.format.type}
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "tools": checked_tools(self.tools, "tools"),
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": text_format},
            "truncation": self.truncation,
            "metadata": self.metadata,
            "store": self.store,
            "background": self.background,
            "previous_response_id": self.previous_response_id or None,
        }


class CodexRequest(ResponsesRequest):
    """Codex's idle timer ignores comments. Other clients still get those, since SDKs expect a type for each event."""

    keep_alive: ClassVar = named_event({"type": "keepalive"})  # it has no number, so it can come between any two events
