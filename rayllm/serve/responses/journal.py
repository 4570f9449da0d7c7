"""An ingress's own copy of a background response that it runs, from which a new store can be filled again."""

import asyncio

from rayllm.errors import Reason, RequestError
from rayllm.serve.responses.messages import Origin, Update
from rayllm.serve.responses.store import size_of
from rayllm.telemetry.record import CANCELLED_BY_ADMIN, Record


class Journal:
    def __init__(
        self, record: Record, origin: Origin, events: list[bytes], steps: list[bytes], response: bytes
    ) -> None:
        loop = asyncio.get_running_loop()
        self.id = record.id
        self.record = record
        record.cancel = lambda: self.interrupt(RequestError(CANCELLED_BY_ADMIN, Reason.CANCELLED))
        self.origin = origin
        self.events = events
        self.steps = steps
        self.response = response
        self.size = size_of([origin.input, origin.submission, response, *events, *steps])
        self.ending_bytes = len(response)
        self.reason: Reason | None = None
        self.leaving = False
        self.admission: asyncio.Future[RequestError | None] = loop.create_future()  # a store's first answer
        self.interruption: asyncio.Future[RequestError] = loop.create_future()  # why it must stop, if it must
        self.settled = asyncio.Event()  # the store has its end, or has taken it back
        self._stored: tuple[int, int, bytes] | None = None  # the events, steps and response that the store has

    def add(self, step: bytes, events: list[bytes]) -> None:
        self.steps.append(step)
        self.events += events
        self.size += size_of([step, *events])

    def interrupt(self, error: RequestError) -> None:
        if not self.interruption.done():
            self.interruption.set_result(error)

    def update(self) -> Update:
        events, steps, response = self._stored or (0, 0, b"")
        return Update(
            self.record.entry()._replace(reason=self.reason),
            None if self._stored else self.origin,
            self.admission.done(),
            events,
            self.events[events:],
            steps,
            self.steps[steps:],
            None if self.response is response else self.response,
            self.ending_bytes,
            self.leaving,
        )

    def acknowledge(self, update: Update, refusal: RequestError | None = None) -> None:
        if not self.admission.done():
            self.admission.set_result(refusal)
        response = update.response or (self._stored[2] if self._stored else b"")
        self._stored = update.first_event + len(update.events), update.first_step + len(update.steps), response
        if update.entry.reason or update.leaving:
            self.settled.set()

    def rewind(self) -> None:
        """The store is a new one, which has nothing."""
        self._stored = None
