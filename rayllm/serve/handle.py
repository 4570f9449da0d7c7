"""Calling a served model from another deployment, or from a driver on the same cluster."""

import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from rayllm.errors import Reason, RequestError
from rayllm.serve.control.serve_status import INGRESS
from rayllm.serve.ingress.http.direct import Piece

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_REASONS = {reason.value: reason for reason in Reason} | {"rate_limit_exceeded": Reason.RATE_LIMITED}


@dataclass(frozen=True, slots=True)
class Reply:
    """A whole answer, or a stream's next part. `body` has all of it in OpenAI's format, with any further choices."""

    id: str  # by which /v1/requests finds its record
    text: str
    finish_reason: str | None
    prompt_tokens: int | None  # a stream has the two counts in its last part
    completion_tokens: int | None
    body: dict[str, Any]


class ModelHandle:
    """`fields` are those of the HTTP API, and a refusal or a failure is a RequestError.

    Calls go through the application's ingress, so they are admitted, limited, recorded and resumed as any others are.
    """

    def __init__(self, model: str = "", *, application: str = "rayllm", api_key: str | None = None) -> None:
        self._model, self._application = model, application
        self._headers = {"x-api-key": api_key} if api_key else {}
        self._ingress: DeploymentHandle[Any] | None = None

    async def chat(self, messages: Messages, **fields: object) -> Reply:
        return _reply(await self._whole(_CHAT, {**fields, "messages": messages}))

    async def complete(self, prompt: Prompt, **fields: object) -> Reply:
        return _reply(await self._whole(_COMPLETIONS, {**fields, "prompt": prompt}))

    def stream_chat(self, messages: Messages, **fields: object) -> AsyncGenerator[Reply, None]:
        """Closing the generator ends the request."""
        return self._stream(_CHAT, {**fields, "messages": messages})

    def stream_complete(self, prompt: Prompt, **fields: object) -> AsyncGenerator[Reply, None]:
        return self._stream(_COMPLETIONS, {**fields, "prompt": prompt})

    async def embed(self, texts: Sequence[str], **fields: object) -> list[list[float]]:
        reply = await self._whole("/v1/embeddings", {**fields, "input": texts, "encoding_format": "float"})
        return [each["embedding"] for each in reply["data"]]

    async def score(self, query: str, documents: Sequence[str], **fields: object) -> list[float]:
        reply = await self._whole("/v1/score", {**fields, "queries": query, "documents": documents})
        return [each["score"] for each in reply["data"]]

    async def _whole(self, path: str, body: dict[str, object]) -> Any:
        if body.get("stream"):
            raise RequestError("To stream, call `stream_chat` or `stream_complete`.", param="stream")
        async with aclosing(self._post(path, body)) as parts:
            return json.loads(b"".join([part async for part in parts]))

    async def _stream(self, path: str, body: dict[str, object]) -> AsyncGenerator[Reply, None]:
        rest = b""
        async with aclosing(
            self._post(path, {"stream_options": {"include_usage": True}, **body, "stream": True})
        ) as parts:
            async for part in parts:
                *events, rest = (rest + part).split(b"\n\n")
                for chunk in (
                    json.loads(each.removeprefix(b"data:")) for each in events if each.startswith(b"data: {")
                ):
                    if "error" in chunk:
                        raise _error(chunk, {})
                    yield _reply(chunk)

    async def _post(self, path: str, body: dict[str, object]) -> AsyncGenerator[bytes, None]:
        if self._ingress is None:  # only now, since applications of one config start side by side
            self._ingress = serve.get_deployment_handle(INGRESS, self._application).options(stream=True)
        response: Any = self._ingress.post.remote(
            path, json.dumps({"model": self._model} | body).encode(), self._headers
        )
        failed: list[Piece] = []
        try:
            async for piece in response:
                if piece.status == 200:
                    yield piece.data
                else:
                    failed.append(piece)
        except RayActorError:
            raise RequestError("The ingress that had the request died. Send it again.", Reason.INGRESS_LOST) from None
        except BaseException:
            response.cancel()
            raise
        if failed:
            raise _error(json.loads(b"".join(piece.data for piece in failed)), failed[0].headers)


def _reply(body: dict[str, Any]) -> Reply:
    choice: dict[str, Any] = next((each for each in body["choices"] if each["index"] == 0), {})
    text = choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
    counts = ((body.get("usage") or {}).get(name) for name in ("prompt_tokens", "completion_tokens"))
    return Reply(body["id"], text, choice.get("finish_reason"), next(counts), next(counts), body)


def _error(body: dict[str, Any], headers: Mapping[str, str]) -> RequestError:
    error, wait_s = body["error"], headers.get("retry-after")
    usual = Reason.ENGINE_UNAVAILABLE if error["type"] == "server_error" else Reason.INVALID_REQUEST
    reason = _REASONS.get(error["code"], usual)
    return RequestError(error["message"], reason, error["param"], error["code"], float(wait_s) if wait_s else None)
