"""Offering blocks of this engine's prefix cache to other replicas, and first computing them if asked to."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from time import monotonic

from rayllm.core.kv.transfers import Export
from rayllm.core.sequence import Sequence
from rayllm.engine.transfer.loop_access import LoopAccess
from rayllm.protocol.channel import Address, Channel, Listener
from rayllm.protocol.request import Request
from rayllm.protocol.transfer import OFFER_S, SILENT_S, Next, Offer, Pull

_NEWS_S = 1.0  # after which an empty offer says that this side is alive


class Source:
    def __init__(
        self,
        loop: LoopAccess,
        host: str,
        add: Callable[[Request], None],
        ready: Callable[[], tuple[str, tuple[Address, ...]]],
    ) -> None:
        """`ready` gives the KV format and the workers' addresses, or raises OSError. It and `add` run in the loop."""
        self._loop, self._add, self._ready = loop, add, ready
        self._stepped = threading.Condition()
        self._open: set[socket.socket] = set()
        self._expected, self._active_at = 0, 0.0
        self._listener = Listener(host, self._serve, "rayllm-kv-offer")
        self.address = self._listener.address

    @property
    def busy(self) -> bool:
        """Whether another replica is pulling, or is expected to."""
        return bool(self._open) or (self._expected > 0 and monotonic() - self._active_at < SILENT_S)

    def expect(self, pulls: int) -> None:
        self._expected, self._active_at = pulls, monotonic()

    def stepped(self) -> None:
        if self._open:
            with self._stepped:
                self._stepped.notify_all()

    def close(self) -> None:
        self._listener.close()

    def _serve(self, connection: socket.socket) -> None:
        channel: Channel[Pull | Next, Offer] = Channel(connection, Pull | Next, self.address.secret)
        with closing(channel), suppress(OSError):
            connection.settimeout(SILENT_S)
            if not isinstance(pull := channel.receive(), Pull):
                return
            connection.settimeout(OFFER_S + SILENT_S)
            self._open.add(connection)
            request, exports = replace(pull.request, id=secrets.token_hex(8)), list[Export]()
            try:
                self._loop.call(lambda: exports.append(self._begin(pull, request)))
                self._offer(channel, exports[0])
            finally:
                self._loop.command(partial(self._end, request.id, exports))
                self._expected, self._active_at = self._expected - 1, monotonic()
                self._open.remove(connection)

    def _offer(self, channel: Channel[Pull | Next, Offer], export: Export) -> None:
        while True:
            channel.send(offer := self._loop.call(partial(self._next_offer, export)))
            if offer.last:
                return
            channel.receive()
            if not offer.keys:
                with self._stepped:
                    self._stepped.wait_for(lambda: export.has_news, _NEWS_S)

    def _begin(self, pull: Pull, request: Request) -> Export:
        scheduler, (choice,), computing = self._loop.scheduler, request.choices, None
        if self._ready()[0] != pull.kv_format:
            raise ConnectionError("the KV formats differ")
        if pull.compute:
            shorter = replace(choice, prompt=choice.prompt[:-1])
            self._add(replace(request, choices=(shorter,), timeout_s=None, resumed=True, keeps_tail=True))
            computing = scheduler.requests.get(request.id, {}).get(choice.index)
        return Export(scheduler.batcher.kv, Sequence(request, choice, None, 0, 0.0), pull.held_blocks, computing)

    def _next_offer(self, export: Export) -> Offer:
        _, workers = self._ready()
        if export.kv is not self._loop.scheduler.batcher.kv:
            raise ConnectionError("the engine restarted")
        return replace(export.offer(self._loop.scheduler.first_pending_step), workers=workers)

    def _end(self, request_id: str, exports: list[Export]) -> None:
        self._loop.scheduler.abort(request_id)
        for export in exports:
            export.release()
