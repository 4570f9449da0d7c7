"""A conversation, and the shape in which chat templates expect it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rayllm.errors import RequestError
from rayllm.text.images import ChatImages

MAX_MESSAGES = 16_384
MAX_TOOLS = 1024
MAX_TOOL_NAME_CHARS = 256

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # type -> its key


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages and tools in OpenAI's format, and how to render them."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # wins over add_generation_prompt
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None  # in place of the model's. A template is a program, so no client may send one
    images: ChatImages = field(default_factory=dict)


def template_messages(messages: Sequence[Mapping[str, Any]], knows_developer: bool) -> list[dict[str, Any]]:
    """Check the messages. Each content becomes one string, and keys that no template reads are dropped."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise RequestError(f"`messages` must be a list of 1 to {MAX_MESSAGES} messages.", param="messages")
    return [_message(message, f"messages[{place}]", knows_developer) for place, message in enumerate(messages)]


def tool_names(tools: Sequence[Any]) -> list[str]:
    """Check the tools, and give their names."""
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise RequestError(f"`tools` must be a list of at most {MAX_TOOLS} tools.", param="tools")
    names: list[str] = []
    for place, tool in enumerate(tools):
        param = f"tools[{place}]"
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type") not in (None, "function"):
            raise RequestError(f"`{param}` must be a function: no other type of tool is supported.", param=param)
        name = function.get("name")
        if not isinstance(name, str) or not 0 < len(name) <= MAX_TOOL_NAME_CHARS or name in names:
            raise RequestError(f"`{param}` needs its own name, of 1 to {MAX_TOOL_NAME_CHARS} characters.", param=param)
        if not isinstance(function.get("parameters"), Mapping | None):
            raise RequestError(f"The parameters of `{param}` must be a JSON schema, as an object.", param=param)
        names.append(name)
    return names


def content_text(content: object, param: str) -> str:
    """A message's content, whether it came as a string, as a list of text parts, or not at all."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"`{param}` must be a string or a list of text parts.", param=param)
    return "\n".join(part_text(part, f"{param}[{place}]") for place, part in enumerate(content))


def part_text(part: object, param: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and isinstance(kind := part.get("type", "text"), str):
        if kind not in _TEXT_PARTS:
            problem = f"`{param}` is of type {kind[:40]!r}, but this model takes only text: no image, audio or file."
            raise RequestError(problem, param=param)
        if isinstance(text := part.get(_TEXT_PARTS[kind]), str):
            return text
    raise RequestError(f'`{param}` must be a text part, such as {{"type": "text", "text": "Hello"}}.', param=param)


def _message(message: object, param: str, knows_developer: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"`{param}` must be an object with a `role` and a `content`.", param=param)
    role = message.get("role")
    if role not in _ROLES:
        raise RequestError(f"`{param}.role` must be one of {', '.join(_ROLES)}.", param=f"{param}.role")
    if role == "developer" and not knows_developer:
        role = "system"
    result = {
        "role": "tool" if role == "function" else role,
        "content": content_text(message.get("content"), f"{param}.content"),
    }
    for key in ("name", "tool_call_id", "reasoning", "reasoning_content"):
        if (value := message.get(key)) is not None:
            if not isinstance(value, str):
                raise RequestError(f"`{param}.{key}` must be a string.", param=f"{param}.{key}")
            result["reasoning_content" if key == "reasoning" else key] = value
    calls = message.get("tool_calls") or ([{"function": old}] if (old := message.get("function_call")) else None)
    if calls:  # templates ask whether the key is there, so an empty list must not be
        if not isinstance(calls, list | tuple):
            raise RequestError(f"`{param}.tool_calls` must be a list.", param=f"{param}.tool_calls")
        result["tool_calls"] = [_tool_call(call, f"{param}.tool_calls[{place}]") for place, call in enumerate(calls)]
    return result


def _tool_call(call: Any, param: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"`{param}` must have a `function` with a `name`.", param=param)
    if not isinstance(arguments := function.get("arguments") or {}, str | Mapping):
        raise RequestError(f"`{param}.function.arguments` must be a string of JSON.", param=param)
    return {
        "id": str(call.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
