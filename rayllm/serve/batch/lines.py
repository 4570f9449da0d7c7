"""OpenAI's batch format: one request to a line in, and one result to a line out."""

import json
from typing import Any

from rayllm.api.body import Schema, parse_body
from rayllm.api.dialect import Json, encode
from rayllm.api.errors import openai_error, status_of
from rayllm.errors import RequestError
from rayllm.serve.batch.service import Answer, BatchService


class _Identified(Schema):
    custom_id: str


class _Line(_Identified):
    method: str = "POST"
    url: str
    body: dict[str, Any]


async def answer_line(service: BatchService, line_id: str, number: int, line: bytes) -> tuple[bytes, bool]:
    """The output's line, and whether it is an error. `number` is its place in the input file."""
    custom_id = None
    try:
        custom_id = parse_body(_Identified, line).custom_id
        answer = await service.post(*_request(parse_body(_Line, line)))
    except RequestError as refusal:
        worded = RequestError(refusal.message.replace("The body", "It"), refusal.reason, refusal.param, refusal.code)
        answer = Answer(status_of(refusal), line_id, openai_error(worded))
    error: Json | None = None
    if answer.status != 200:
        details = answer.body["error"]
        error = {"code": details["code"], "message": f"Line {number}: {details['message']}", "line": number}
    response = {"status_code": answer.status, "request_id": answer.request_id, "body": answer.body}
    return encode({"id": line_id, "custom_id": custom_id, "response": response, "error": error}) + b"\n", bool(error)


def _request(line: _Line) -> tuple[str, bytes]:
    if line.method.upper() != "POST":
        raise RequestError("`method` must be POST.", param="method")
    if line.body.get("stream"):
        raise RequestError("A batch's request cannot `stream`. Remove that field.", param="stream")
    return line.url, json.dumps(line.body).encode()
