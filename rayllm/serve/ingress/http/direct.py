"""Calling the HTTP application without a socket, for a Serve handle or a batch job. All else is as over HTTP."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import NamedTuple

from starlette.types import ASGIApp, Message

_PIECES_HELD = 64  # beyond which the application waits for its reader


class Piece(NamedTuple):
    status: int
    headers: dict[str, str]  # on the first piece
    data: bytes


async def post(app: ASGIApp, path: str, body: bytes, headers: Mapping[str, str]) -> AsyncGenerator[Piece, None]:
    """Each piece has all that was written since the last. Closing the generator is a hang-up."""
    sent: asyncio.Queue[Message] = asyncio.Queue(_PIECES_HELD)
    unread, closed = [{"type": "http.request", "body": body}], asyncio.Event()

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await closed.wait()
        return {"type": "http.disconnect"}

    async def run() -> None:
        try:
            await app(scope, receive, sent.put)
        finally:
            if not closed.is_set():
                await sent.put({"type": "end"})

    fields = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": fields}
    running, status, ended = asyncio.create_task(run()), 500, False
    try:
        while not ended:
            messages = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
            status, ended = messages[0].get("status", status), messages[-1]["type"] == "end"
            first = {name.decode(): value.decode() for name, value in messages[0].get("headers", ())}
            yield Piece(status, first, b"".join(message.get("body", b"") for message in messages))
        await running
    finally:
        closed.set()
        running.cancel()


async def post_whole(app: ASGIApp, path: str, body: bytes, headers: Mapping[str, str]) -> Piece:
    async with aclosing(post(app, path, body, headers)) as reply:
        pieces = [piece async for piece in reply]
    return pieces[0]._replace(data=b"".join(piece.data for piece in pieces))
