"""A model replica's end of the token links: which ingress waits for which request."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from rayllm.protocol.channel import Address
from rayllm.protocol.handshake import CONNECT_TIMEOUT_S
from rayllm.protocol.request import Event, Output, Request
from rayllm.serve.token_stream import Cached, Greeting, Outputs, Ping, ToIngress, TokenLink, ToReplica

ReplicaLink = TokenLink[ToReplica, ToIngress]


@dataclass(slots=True)
class Delivery:
    request: Request
    link: ReplicaLink
    open_choices: set[int]
    done: asyncio.Future[bool]  # True if it ran to its end or was cancelled; False if it must go elsewhere


class TokenSender:
    def __init__(self, replica: str, abort: Callable[[str, int | None], None]) -> None:
        self.deliveries: dict[str, Delivery] = {}
        self._replica = replica
        self._abort = abort
        self._links: dict[Address, asyncio.Task[ReplicaLink]] = {}

    async def connect(self, ingress: Address) -> ReplicaLink:
        """Raises OSError if the ingress cannot be reached."""
        if ingress not in self._links:
            self._links[ingress] = asyncio.create_task(self._dial(ingress))
        return await asyncio.shield(self._links[ingress])

    def open(self, request: Request, link: ReplicaLink) -> Delivery:
        choices = {choice.index for choice in request.choices}
        delivery = Delivery(request, link, choices, asyncio.get_running_loop().create_future())
        self.deliveries[request.id] = delivery
        return delivery

    def close(self, request_id: str, finished: bool) -> None:
        if delivery := self.deliveries.pop(request_id, None):
            if delivery.open_choices:
                self._abort(request_id, None)
            if not delivery.done.done():
                delivery.done.set_result(finished)

    def send(self, outputs: list[Output]) -> None:
        batches: dict[ReplicaLink, list[Output]] = defaultdict(list)
        for output in outputs:
            if delivery := self.deliveries.get(output.request_id):
                batches[delivery.link].append(output)
                if output.note is not None and output.note.event in (Event.REFUSED, Event.HANDED_OVER):
                    self.close(output.request_id, finished=True)
                elif output.reason is not None:
                    self._end_choice(delivery, output.choice)
        for link, batch in batches.items():
            link.send(Outputs.of(batch))

    def ping(self, load: int) -> None:
        """It also lets an ingress tell a long step from a replica that has frozen, or whose node is gone."""
        self._broadcast(Ping(load))

    def _broadcast(self, message: ToIngress, but: ReplicaLink | None = None) -> None:
        for dialing in self._links.values():
            if dialing.done() and dialing.result() is not but:
                dialing.result().send(message)

    async def _dial(self, ingress: Address) -> ReplicaLink:
        def lost(link: ReplicaLink) -> None:
            self._links.pop(ingress, None)
            for request_id in [key for key, delivery in self.deliveries.items() if delivery.link is link]:
                self.close(request_id, finished=False)

        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                _, link = await asyncio.get_running_loop().create_connection(
                    lambda: ReplicaLink(ToReplica, self._received, lost), ingress.host, ingress.port
                )
        except OSError:
            self._links.pop(ingress, None)
            raise
        link.transport.write(ingress.secret)
        link.send(Greeting(self._replica))
        return link

    def _received(self, link: ReplicaLink, message: ToReplica) -> None:
        if isinstance(message, Cached):
            self._broadcast(message, but=link)
        elif message.choice is None:
            self.close(message.request_id, finished=True)
        elif delivery := self.deliveries.get(message.request_id):
            self._abort(message.request_id, message.choice)
            self._end_choice(delivery, message.choice)

    def _end_choice(self, delivery: Delivery, choice: int) -> None:
        delivery.open_choices.discard(choice)
        if not delivery.open_choices:
            self.close(delivery.request.id, finished=True)
