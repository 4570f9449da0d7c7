"""The items of a response's `input`: checked, as a chat's messages, and as `input_items` lists them."""

import hashlib
from typing import Any, Literal

from pydantic import Field

from rayllm.api.body import Items, Schema, unsupported, validate
from rayllm.api.dialect import Json, encode
from rayllm.api.media import newest_user_turn, with_placeholders
from rayllm.api.options import Text
from rayllm.api.responses_tools import TOOL_SEARCH, checked_tools, function_name, function_names
from rayllm.errors import RequestError
from rayllm.frontend.images import is_image
from rayllm.text.chat import MAX_MESSAGES, MAX_TOOLS, content_text

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
    "additional_tools": "at",
    "configuration_update": "cu",
}
# What hosted tools did in a conversation that began on another server. The answers that followed say what they found.
_HOSTED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)
_CIPHERTEXT = "gAAAA"  # how OpenAI's begins
_UNREADABLE = "[Another server encrypted this part of the conversation, so it was left out.]"


class ReasoningOptions(Schema):
    effort: str | None = Field(default=None, description="Given to the chat template.")
    context: Literal["auto", "current_turn", "all_turns"] = Field(
        default="auto", description="With `current_turn`, earlier turns' reasoning is not given to the template."
    )
    mode: Literal["standard"] = "standard"


class _MessageItem(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text = None
    status: str = "completed"


class _CallItem(Schema):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""


class _CustomCallItem(Schema):
    call_id: str
    name: str
    namespace: str | None = None
    input: str = ""


class _BuiltInCallItem(Schema):
    call_id: str = ""
    arguments: Any = Field(default={})  # of a tool search
    action: Json = Field(default={})  # of a local shell


class _OutputItem(Schema):
    call_id: str = ""
    output: Text = None


class _ToolsItem(Schema):
    call_id: str = ""
    tools: Items[Json] = Field(max_length=MAX_TOOLS)


class _ReasoningText(Schema):
    text: str


class _ReasoningItem(Schema):
    content: Items[_ReasoningText] = Field(default=[])


class _ConfigurationItem(Schema):
    reasoning: ReasoningOptions


def checked_items(given: str | list[Json], keep_images: bool = False) -> list[Json]:
    """With only their ids and what a model is shown, as text unless images are kept. They are valid input again."""
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    if len(given) > MAX_MESSAGES:
        problem = f"`input` may have at most {MAX_MESSAGES} items, with those of earlier responses."
        raise RequestError(problem, param="input")
    newest = newest_user_turn(given)
    return [
        _checked(item, f"input[{place}]", place == newest, keep_images)
        | ({"id": item["id"]} if type(item.get("id")) is str else {})
        for place, item in enumerate(given)
        if item.get("type") not in _HOSTED_ITEMS
    ]


def added_tools(items: list[Json]) -> list[Json]:
    return [tool for item in items for tool in item.get("tools", ())]


def latest_effort(items: list[Json], effort: str | None) -> str | None:
    changes = (item["reasoning"].get("effort") for item in reversed(items) if "reasoning" in item)
    return next(filter(None, changes), effort)


def without_old_reasoning(items: list[Json]) -> list[Json]:
    newest = newest_user_turn(items) or 0
    return [item for place, item in enumerate(items) if item["type"] != "reasoning" or place > newest]


def chat_messages(instructions: str | None, items: list[Json]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def turn() -> Json:
        """Reasoning, text and calls are items of their own here, but one message to a chat template."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    def call(item: Json, arguments: str | Json) -> None:
        function = {"name": function_name(item.get("name", TOOL_SEARCH), item.get("namespace")), "arguments": arguments}
        turn().setdefault("tool_calls", []).append({"id": item["call_id"], "function": function})

    for item in items:
        match item["type"]:
            case "message" if item["role"] == "assistant" and "content" not in turn():
                turn()["content"] = item["content"]
            case "message":
                messages.append({"role": item["role"], "content": item["content"]})
            case "function_call":
                call(item, item["arguments"])
            case "custom_tool_call":
                call(item, {"input": item["input"]})
            case "tool_search_call":
                call(item, encode(item["arguments"]).decode())
            case "function_call_output" | "custom_tool_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            case "tool_search_output":
                found = f"These tools were found: {', '.join(function_names(item['tools'])) or 'none'}."
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": found})
            case "reasoning" if item["content"]:
                turn()["reasoning_content"] = "".join(thought["text"] for thought in item["content"])
    return messages


def item_page(response_id: str, items: list[Json], order: str, after: str | None, limit: int) -> Json:
    by_id: dict[str, Json] = {}
    for place, item in enumerate(items):
        usable = item.get("id") and item["id"] not in by_id
        by_id[item["id"] if usable else item_id(item["type"], f"{response_id} input {place}")] = item
    ids = list(by_id if order == "asc" else reversed(by_id))
    if after is not None and after not in by_id:
        raise RequestError("`after` must be the id of one of this response's input items.", param="after")
    rest = ids if after is None else ids[ids.index(after) + 1 :]
    shown = rest[:limit]
    return {
        "object": "list",
        "data": [{"status": "completed"} | _listed(by_id[each]) | {"id": each} for each in shown],
        "first_id": shown[0] if shown else "",
        "last_id": shown[-1] if shown else "",
        "has_more": len(rest) > limit,
    }


def item_id(kind: str, source: str) -> str:
    """Not random, so that every ingress gives an item the same id."""
    return f"{_ID_PREFIXES[kind]}_{hashlib.sha256(source.encode()).hexdigest()[:32]}"


def _checked(item: Json, param: str, newest_turn: bool, keep_images: bool) -> Json:
    def shown(content: Any, where: str, takes_placeholders: bool = True) -> str | list[Json]:
        if keep_images and isinstance(content, list) and any(map(is_image, content)):
            return [
                each if is_image(each) else {"type": "input_text", "text": shown([each], where, takes_placeholders)}
                for each in content
            ]
        return _text(with_placeholders(content) if takes_placeholders else content, where)

    match kind := item.get("type") or "message":
        case "message":
            message = validate(_MessageItem, item, param)
            text = shown(message.content, f"{param}.content", takes_placeholders=not newest_turn)
            unfinished = message.role == "assistant" and message.status != "completed"
            status = {"status": "incomplete"} if unfinished else {}
            return {"type": kind, "role": message.role, "content": text} | status
        case "agent_message":  # from another of Codex's agents. Its text says which
            text = shown(item.get("content"), f"{param}.content")
            return {"type": "message", "role": "user", "content": text}
        case "compaction" | "compaction_summary" | "context_compaction":
            return {"type": "message", "role": "developer", "content": _UNREADABLE}
        case "function_call" | "custom_tool_call":
            schema: type[Schema] = _CallItem if kind == "function_call" else _CustomCallItem
            return {"type": kind} | validate(schema, item, param).model_dump(exclude_none=True)
        case "local_shell_call":
            shell = validate(_BuiltInCallItem, item, param)
            action = encode(shell.action).decode()
            return {"type": "function_call", "call_id": shell.call_id, "name": "local_shell", "arguments": action}
        case "function_call_output" | "custom_tool_call_output":
            result = validate(_OutputItem, item, param)
            text = shown(result.output, f"{param}.output")
            return {"type": kind, "call_id": result.call_id, "output": text}
        case "tool_search_call":
            search = validate(_BuiltInCallItem, item, param)
            return {"type": kind, "execution": "client", "call_id": search.call_id, "arguments": search.arguments}
        case "tool_search_output" | "additional_tools":
            added = validate(_ToolsItem, item, param)
            about = {"execution": "client", "call_id": added.call_id}
            about = about if kind == "tool_search_output" else {"role": "developer"}
            return {"type": kind, "tools": checked_tools(added.tools, f"{param}.tools")} | about
        case "reasoning":
            thoughts = validate(_ReasoningItem, item, param).content
            return {"type": kind, "content": [{"type": "reasoning_text", "text": each.text} for each in thoughts]}
        case "configuration_update":
            return {"type": kind} | validate(_ConfigurationItem, item, param).model_dump(exclude_unset=True)
    remedy = "Send messages, reasoning, and the calls and outputs of function, custom and tool_search tools."
    raise unsupported(f"{param}.type", remedy)


def _text(content: Any, param: str) -> str:
    return content_text(list(map(_readable, content)) if isinstance(content, list) else content, param)


def _readable(part: Any) -> Any:
    """Codex marks the messages between its agents as encrypted, though only OpenAI's servers encrypt them."""
    match part:
        case {"type": "encrypted_content", "encrypted_content": str(text)}:
            return _UNREADABLE if text.startswith(_CIPHERTEXT) else text
    return part


def _listed(item: Json) -> Json:
    if item["type"] == "reasoning":
        return item | {"summary": []}
    if item["type"] != "message" or isinstance(item["content"], list):
        return item
    if item["role"] == "assistant":
        return item | {"content": [{"type": "output_text", "text": item["content"], "annotations": [], "logprobs": []}]}
    return item | {"content": [{"type": "input_text", "text": item["content"]}]}
