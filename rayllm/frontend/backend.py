"""What the front end needs from whatever makes tokens."""

from collections.abc import Callable
from typing import Protocol

from rayllm.protocol.request import Limits, Output, Request

Relay = Callable[[int, list[int]], bool]  # given a choice and its next tokens, it says whether it took them


class TokenStream(Protocol):
    async def read(self) -> list[Output]:
        """Wait for an output, then return all that has arrived, in order. Cancelling the wait loses nothing.

        Every choice ends with an output whose reason is STOP or LENGTH. Any other end raises RequestError.
        Outputs with a note say what the request is going through, and can be ignored.
        """

    def relay(self, relay: Relay) -> None:
        """While a read waits, an output that has only tokens may be offered to `relay`, which saves waking the reader.

        No read returns those that it takes. If it raises, so does the read.
        """

    def drop(self, choice: int) -> None:
        """Stop one choice, because its text has ended. No later read mentions it."""

    def close(self) -> None:
        """Free whatever still runs. The reader must call this, however it ends; a second call does nothing."""


class Backend(Protocol):
    async def limits(self) -> Limits:
        """Return at once if the model has ever loaded, else wait for that. Raises RequestError if it cannot."""

    async def open(self, request: Request) -> TokenStream:
        """Return once an engine has admitted the request, which can take long during a recovery.

        Raises RequestError if it is refused. Cancelling the wait frees the request.
        """
