"""A worker's side of moving KV blocks. Threads do it beside the steps, on streams of their own.

The drivers hold the blocks at both ends meanwhile, so no step changes what is sent, or uses what is received.
"""

import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from time import monotonic

import torch

from rayllm.kernels.transfer import DeviceEvent
from rayllm.parallel.group import prefer_loopback
from rayllm.parallel.link import Link
from rayllm.parallel.peers import Peers
from rayllm.protocol.channel import Address, Channel, Listener
from rayllm.protocol.transfer import OFFER_S, SILENT_S, KVRead, KVReadDone, Next, Read, Sending
from rayllm.worker.connectors.blocks import DeviceBlocks
from rayllm.worker.connectors.remote import CollectiveConnector, SocketConnector, finish

_THREADS = 2  # that receive, and as many that send
_STAGED_BYTES = 8 << 20
PASSAGE_BYTES = 2 * _THREADS * 2 * _STAGED_BYTES  # the most of the device's memory that transfers take
_IDLE_KEPT = 8  # connections


@dataclass(frozen=True, slots=True)
class _Connection:
    channel: Channel[Sending, Read | Next]
    connector: SocketConnector | CollectiveConnector

    def close(self) -> None:
        self.connector.close()
        self.channel.close()


class Transfers:
    def __init__(self, blocks: DeviceBlocks, peers: Peers) -> None:
        self._blocks, self._rank, self._host = DeviceBlocks(blocks.pages, _STAGED_BYTES), peers.rank, peers.host
        self._gpu = str(torch.cuda.get_device_properties(blocks.device).uuid) if blocks.device.type == "cuda" else ""
        self._readers = ThreadPoolExecutor(_THREADS, "rayllm-kv-read")
        self._senders = threading.Semaphore(_THREADS)
        self._idle: list[tuple[tuple[Address, bool], _Connection]] = []
        self._lock = threading.Lock()  # over the idle connections, and over each write to the cache
        self._epoch = 0
        self._failed_at: dict[Address, float] = {}
        self._reading, self._sending = (torch.cuda.Stream(blocks.device) if self._gpu else None for _ in range(2))
        self._listener = Listener(peers.host, self._serve, "rayllm-kv-send")
        self.address = self._listener.address

    def enter(self, epoch: int) -> None:
        """Once this returns, no read of an earlier epoch writes a block."""
        if epoch != self._epoch:
            with self._lock:
                self._epoch = epoch

    def read(self, order: KVRead, report: Callable[[KVReadDone], None]) -> None:
        """Returns at once. It writes only after all that has been queued on the device."""
        queued, ordered_at, source = DeviceEvent(self._blocks.device), monotonic(), order.workers[self._rank]

        def run() -> None:
            problem = ""
            try:
                if self._failed_at.get(source, 0.0) > ordered_at:  # or each read in the queue would wait out a timeout
                    raise ConnectionError("an earlier read from that worker has failed")
                with self._beside_steps(self._reading):
                    queued.seconds_since(queued)
                    self._read(order)
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
                if self._failed_at.get(source, 0.0) <= ordered_at:
                    self._failed_at = {source: monotonic()}
            with suppress(OSError):  # the worker's own thread will find that the driver has gone
                report(KVReadDone(order.epoch, order.number, problem))

        self._readers.submit(run)

    def close(self) -> None:
        self.enter(-1)
        self._listener.close()
        self._readers.shutdown(wait=False, cancel_futures=True)
        while self._idle:
            self._idle.pop()[1].close()

    def _read(self, order: KVRead) -> None:
        source, request = order.workers[self._rank], Read(order.theirs, order.collective, self._gpu)
        with ExitStack() as on_failure:
            if connection := self._take_idle((source, order.collective)):
                on_failure.callback(connection.close)
                connection.channel.send(request)
            else:
                connection = self._connect(source, request, on_failure)
            for index in self._blocks.passes(order.ours):
                staged = self._blocks.stage(index, connection.connector)
                with self._lock:
                    if order.epoch != self._epoch:
                        raise ConnectionError("the engine restarted")
                    self._blocks.write(index, staged)
                    finish(self._blocks.device)
            on_failure.pop_all()
        with self._lock:
            self._idle.append(((source, order.collective), connection))
            if len(self._idle) > _IDLE_KEPT:
                self._idle.pop(0)[1].close()

    def _take_idle(self, key: tuple[Address, bool]) -> _Connection | None:
        with self._lock:
            place = next((place for place, (each, _) in enumerate(self._idle) if each == key), None)
            return None if place is None else self._idle.pop(place)[1]

    def _connect(self, source: Address, request: Read, on_failure: ExitStack) -> _Connection:
        channel: Channel[Sending, Read | Next] = on_failure.enter_context(closing(Channel.connect(source, Sending)))
        channel.socket.settimeout(SILENT_S)
        channel.send(request)
        port = channel.receive().store_port
        channel.send(Next())  # no block is sent before this, or the channel could take it for a message
        if not port:
            return _Connection(channel, SocketConnector(channel.socket))
        connector = self._collective(Peers.follow(1, 2, self._host, (source.host, port)))
        return _Connection(channel, on_failure.enter_context(closing(connector)))

    def _serve(self, connection: socket.socket) -> None:
        channel: Channel[Read | Next, Sending] = Channel(connection, Read | Next, self.address.secret)
        with (
            closing(channel),
            suppress(OSError, RuntimeError),
            self._beside_steps(self._sending),
        ):  # the receiver reports a failure
            connection.settimeout(SILENT_S)
            if not isinstance(request := channel.receive(), Read):
                return
            # NCCL refuses two ranks on one GPU.
            grouped = request.collective and not (self._gpu and request.gpu == self._gpu)
            peers, port = Peers.lead(2, self._host) if grouped else (None, 0)
            channel.send(Sending(port))
            channel.receive()
            with closing(self._collective(peers) if peers else SocketConnector(connection)) as connector:
                while isinstance(request, Read) and all(0 <= block < self._blocks.count for block in request.blocks):
                    connection.settimeout(OFFER_S)
                    with self._senders:
                        self._blocks.save(request.blocks, connector)
                    connection.settimeout(None)
                    request = channel.receive()

    def _collective(self, peers: Peers) -> CollectiveConnector:
        prefer_loopback(peers)
        return CollectiveConnector(Link(peers, nccl=bool(self._gpu), timeout_s=OFFER_S / 2, survives=True))

    @contextmanager
    def _beside_steps(self, stream: torch.cuda.Stream | None) -> Iterator[None]:
        if stream:
            torch.cuda.set_device(self._blocks.device)
        with torch.inference_mode(), torch.cuda.stream(stream) if stream else nullcontext():
            yield
