"""Sending all streams' new tokens together, and less often while that takes much of the event loop's time."""

import asyncio
from collections.abc import Callable
from time import monotonic, thread_time

MAX_DELAY_S = 0.04
_REST = 8  # after a batch, as a multiple of the CPU time that it took


class WriteBatcher:
    """A write costs more than all else that is done for a token, and HAProxy wakes less often for writes in a row."""

    def __init__(self) -> None:
        self._sends: list[Callable[[], None]] = []
        self._rested_at = 0.0

    def add(self, send: Callable[[], None]) -> None:
        """`send` must not raise."""
        if not self._sends:
            asyncio.get_running_loop().call_later(max(self._rested_at - monotonic(), 0), self._send_all)
        self._sends.append(send)

    def _send_all(self) -> None:
        began, sends, self._sends = thread_time(), self._sends, []
        for send in sends:
            send()
        self._rested_at = monotonic() + min(_REST * (thread_time() - began), MAX_DELAY_S)
