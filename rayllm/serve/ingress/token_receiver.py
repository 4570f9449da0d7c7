"""An ingress's end of the token links: one attempt at a request, from its handle call to its last token."""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.handle import DeploymentHandle

from rayllm.errors import Reason, RequestError
from rayllm.frontend.backend import Relay
from rayllm.frontend.resume import Interrupted
from rayllm.protocol.channel import Address, listen
from rayllm.protocol.request import Event, Output, Request
from rayllm.serve.ingress.balancer import Balancer
from rayllm.serve.token_stream import Cached, Cancel, Greeting, Outputs, Ping, ToIngress, TokenLink, ToReplica

logger = logging.getLogger(__name__)

IngressLink = TokenLink[ToIngress, ToReplica]


class Attempt:
    """A TokenStream from one replica. It raises Interrupted when the request has to go elsewhere."""

    def __init__(
        self,
        receiver: "TokenReceiver",
        request: Request,
        replicas: DeploymentHandle[Any],
        checkpoint: str,
        order: tuple[str, ...],
    ) -> None:
        self.id = secrets.token_hex(8)  # not the request's, so that an earlier attempt's tokens are never taken
        self.link: IngressLink | None = None  # set once a replica has admitted it
        self.error: Exception | None = None
        self.order = order  # of the replicas to try
        self.refused_by: str | None = None
        self._receiver = receiver
        self._unfinished = {choice.index for choice in request.choices}
        self._dropped: set[int] = set()
        self._outputs: list[Output] = []
        self._relay: Relay | None = None
        self._waiter: asyncio.Future[None] | None = None
        # In the HTTP request's context all its attempts would share an id, by which Serve's router tells calls apart.
        self._response: Any = contextvars.Context().run(
            replicas.generate.remote, replace(request, id=self.id), receiver.address, checkpoint, order=order
        )
        self._call = asyncio.create_task(self._await_call())

    async def admission(self) -> IngressLink:
        while self.link is None:
            await self._wait()
        return self.link

    async def read(self) -> list[Output]:
        while not self._outputs:
            await self._wait()
        outputs, self._outputs = self._outputs, []
        return outputs

    def relay(self, relay: Relay) -> None:
        self._relay = relay

    def drop(self, choice: int) -> None:
        self._dropped.add(choice)
        self._outputs = [output for output in self._outputs if output.choice != choice]
        if self.link and choice in self._unfinished:
            self._unfinished.remove(choice)
            self.link.send(Cancel(self.id, choice))

    def close(self) -> None:
        if self._receiver.attempts.pop(self.id, None) is None:
            return
        self._relay = None  # it refers back to this
        if isinstance(self.error, Interrupted):
            self.error.recovered()  # no reader took it over
        if self.link and self._unfinished:
            self.link.send(Cancel(self.id))
        if not self._call.done() and (self.link is None or self.link.transport.is_closing()):
            self._response.cancel()
            self._call.cancel()

    def push_tokens(self, choice: int, tokens: list[int], link: IngressLink) -> None:
        """A reader that still waits has had all the earlier outputs, so the relay keeps their order."""
        try:
            if self._relay and self._waiter and not self._waiter.done() and self._relay(choice, tokens):
                return
        except Exception as error:  # it must end only this request, and not the link
            self.fail(error)
        self.push(Output(self.id, choice, tuple(tokens)), link)

    def push(self, output: Output, link: IngressLink) -> None:
        if output.note and output.note.event is Event.ADMITTED:
            self.link, output = link, output._replace(note=replace(output.note, replica=link.peer))
        if output.note and output.note.event is Event.HANDED_OVER:
            self.fail(Interrupted(kv_source=output.note.kv_source))
        if self.error is not None or output.choice in self._dropped:
            return
        if output.reason is not None:
            if output.reason not in (Reason.STOP, Reason.LENGTH):
                retry_after_s = output.note.retry_after_s if output.note else None
                self.refused_by = link.peer
                self.fail(RequestError(output.message, output.reason, retry_after_s=retry_after_s))
                return
            self._unfinished.discard(output.choice)
        self._outputs.append(output)
        self._wake()

    @property
    def running(self) -> bool:
        return self.error is None and bool(self._unfinished)

    def fail(self, error: Exception) -> None:
        """The reader gets it after the outputs that have already arrived."""
        if self.running:
            self.error = error
            self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _wait(self) -> asyncio.Future[None]:
        if error := self.error:
            if isinstance(error, Interrupted):
                self.error = Interrupted()  # from here on, its `recovered` is the reader's to call
            raise error
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    async def _await_call(self) -> None:
        try:
            outcome = await self._response
        except Exception as error:
            if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                logger.error("A replica raised on a request: %s", error)
                self.fail(RequestError("The model's replica failed on this request.", Reason.REQUEST_FAILED))
            elif self.link is None:  # otherwise the link decides: tokens may still be on their way
                self.fail(Interrupted())
            return
        if isinstance(outcome, RequestError):
            self.fail(outcome)
        elif not outcome:
            self.fail(Interrupted())


class TokenReceiver:
    """Listens for one model's replicas."""

    address: Address

    def __init__(self, balancer: Balancer, interruption: Callable[[IngressLink], Interrupted]) -> None:
        self.attempts: dict[str, Attempt] = {}
        self.links: set[IngressLink] = set()
        self._balancer = balancer
        self._interruption = interruption

    async def listen(self, host: str) -> None:
        listener, self.address = listen(host)
        self._server = await asyncio.get_running_loop().create_server(
            lambda: IngressLink(ToIngress, self._received, self._lost, self.address.secret), sock=listener
        )

    def _received(self, link: IngressLink, message: ToIngress) -> None:
        match message:
            case Outputs():
                self._dispatch(link, message)
            case Ping(load):
                self._balancer.reported(link.peer, load)
            case Cached(prefix):
                self._balancer.admitted(link.peer, prefix)
            case Greeting(replica):
                link.peer = replica
                self.links.add(link)

    def _dispatch(self, link: IngressLink, outputs: Outputs) -> None:
        for plain, output in outputs.runs():
            for request_id, choice, tokens in plain:
                if attempt := self.attempts.get(request_id):
                    attempt.push_tokens(choice, tokens, link)
            if output is None:
                return
            if attempt := self.attempts.get(output.request_id):
                attempt.push(output, link)
            elif output.note and output.note.event is Event.ADMITTED:
                link.send(Cancel(output.request_id))  # its client has left, and Serve missed the cancellation

    def _lost(self, link: IngressLink) -> None:
        if link not in self.links:
            return  # not a replica: for example, a port scan
        self.links.remove(link)
        for attempt in self.attempts.values():
            if attempt.running and attempt.link is link:
                attempt.fail(self._interruption(link))
            elif attempt.link is None:
                attempt.fail(Interrupted())  # its admission may have been lost with the link
