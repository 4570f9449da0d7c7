"""Running a coroutine at once, with a task only if it has to wait. Python 3.12 calls this an eager task."""

import asyncio
from collections.abc import Awaitable, Generator
from typing import Any


def start_eagerly(awaitable: Awaitable[None]) -> asyncio.Future[None] | None:
    """None if it has finished. Until it first waits, it runs in no task, so it must not set a timeout."""
    steps = awaitable.__await__()
    for awaited in steps:
        return asyncio.ensure_future(_Started(steps, awaited))
    return None


class _Started:
    def __init__(self, steps: Generator[Any, Any, None], awaited: object) -> None:
        self._steps, self._awaited = steps, awaited

    def __await__(self) -> Generator[Any, Any, None]:
        try:
            yield self._awaited
            yield from self._steps
        finally:
            self._steps.close()
