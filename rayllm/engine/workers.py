"""The driver's end of the step channel: one group of workers, from their launch to their end."""

import selectors
import socket
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from time import monotonic

from rayllm.config import ModelConfig
from rayllm.engine.executor import Executor
from rayllm.engine.recovery.start_watchdog import StartWatchdog
from rayllm.errors import EngineError
from rayllm.protocol.channel import Address, Channel, listen
from rayllm.protocol.codec import encode
from rayllm.protocol.health import WorkerInfo
from rayllm.protocol.keeper import Damage
from rayllm.protocol.startup import Checked, Finding, Progress
from rayllm.protocol.step import (
    Check,
    Failed,
    Hello,
    Load,
    ModelRunnerOutput,
    Prefetched,
    Ready,
    Rendezvous,
    ToDriver,
    ToWorker,
)
from rayllm.protocol.transfer import KVReadDone

_CHECK_PROCESSES_S = 0.25

News = Progress | Finding | Checked | Ready | Prefetched | KVReadDone


class WorkerFault(EngineError):
    """The group cannot go on. `rank` is None where no one worker can be named."""

    def __init__(self, cause: str, rank: int | None, bad_config: bool = False, stacks: str = "") -> None:
        super().__init__(cause)
        self.rank = rank
        self.bad_config = bad_config
        self.stacks = stacks  # for the log
        self.failed_in: Progress | None = None  # how far the rank had got, if the group was starting


class WorkerHang(WorkerFault):
    """The workers are alive, but do not answer."""


@dataclass(slots=True, eq=False)
class _Peer:
    channel: Channel[ToDriver, ToWorker]
    node: str
    info: WorkerInfo | None = None
    ready: bool = False
    unsent: bytearray = field(default_factory=bytearray)


class WorkerGroup:
    """It is launched as it is made, and loads once it has its `order`.

    No call blocks on a worker, so a hung one cannot hold the engine loop, and large messages cannot deadlock.
    """

    def __init__(self, config: ModelConfig, executor: Executor, host: str) -> None:
        self._config = config
        self._selector = selectors.DefaultSelector()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        listener, address = listen(host)
        self._selector.register(listener, selectors.EVENT_READ)
        self._listener: socket.socket | None = listener
        self._secret = address.secret
        self._check_processes_at = monotonic() + _CHECK_PROCESSES_S
        self._results: deque[ModelRunnerOutput] = deque()  # read but not yet yielded, since the caller may raise
        self._peers: list[_Peer] = []
        self.order: Load | Check | None = None
        self.ready: Ready | None = None
        self.kv_addresses: dict[int, Address] = {}  # by rank
        self.damage: set[Damage] = set()  # what its ranks' errors may have done to memory
        self.workers: tuple[WorkerInfo, ...] = ()
        self.processes = executor.launch(address)
        ranks, timeout_s = config.world_size, config.progress_timeout_s
        self._starting: StartWatchdog | None = StartWatchdog(ranks, timeout_s, self.processes.observe, monotonic())

    def start(self, order: Load | Check) -> None:
        assert self._starting is not None
        self.order = order
        for rank in range(self._config.world_size):  # the wait for an order was no hang
            self._starting.heard(rank, replace(self._starting.progress(rank), waiting=False), monotonic())
        if self._listener is None:
            self.send(order)

    def close(self) -> bool:
        """True if all its processes have exited."""
        self._stop_listening()
        while self._peers:
            self._drop(self._peers[-1])
        self.workers = ()
        self._selector.close()
        self._wakeup_reader.close()
        self._wakeup_writer.close()
        return self.processes.stop()

    def wake(self) -> None:
        """Cut `wait` or `poll` short. The only method that other threads may call."""
        try:
            self._wakeup_writer.send(b"!")
        except OSError:
            return  # a wake-up is pending, or the socket is closed

    def send(self, message: ToWorker) -> None:
        data = encode(message)
        for peer in self._peers:
            self._write(peer, data)

    def wait(self) -> None:
        """Until `poll` has something to do."""
        if not self._results:
            self._selector.select()

    def poll(self, timeout_s: float) -> Iterator[News | ModelRunnerOutput]:
        """Wait for messages, and raise WorkerFault after the last one.

        During a start, Progress is that of the slowest rank. Ready or Checked comes once, when every rank has sent it.
        """
        events = self._selector.select(0 if self._results else timeout_s)
        deaths, failures = [], []
        for key, mask in events:
            peer = key.data
            if key.fileobj is self._wakeup_reader:
                self._wakeup_reader.recv(4096)
            elif key.fileobj is self._listener:
                self._accept()
            elif peer in self._peers:
                if mask & selectors.EVENT_WRITE:
                    self._write(peer, b"")
                if mask & selectors.EVENT_READ:
                    try:
                        yield from self._read(peer)
                    except WorkerFault as fault:
                        failures.append(fault)
                    except OSError:
                        self._drop(peer)
                        if peer.info:
                            deaths.append(self._fault(f"the worker process {peer.info.pid} died", peer.info.rank))
        while self._results:
            yield self._results.popleft()
        if deaths or failures:
            # One rank's death, or its bad configuration, makes the others' collectives fail: that is the cause.
            raise [*(each for each in failures if each.bad_config), *deaths, *failures][0]
        if self._listener and monotonic() >= self._check_processes_at:
            self._check_processes_at = monotonic() + _CHECK_PROCESSES_S
            for silent in [each for each in self._peers if each.channel.handshake.pending]:
                if monotonic() > silent.channel.handshake.deadline:
                    self._drop(silent)
            if dead := self.processes.dead():
                raise self._fault(f"a worker did not start: {dead[1]}", dead[0])
        if self.order and self._starting and (hang := self._starting.check(monotonic())):
            hung = WorkerHang(hang.cause, hang.rank, stacks=hang.stacks)
            hung.failed_in = hang.progress
            raise hung

    def _fault(self, cause: str, rank: int, bad_config: bool = False, stack: str = "") -> WorkerFault:
        if self._starting is None:
            return WorkerFault(cause, rank, bad_config)
        progress = self._starting.progress(rank)
        if not bad_config:  # whose message stands by itself
            cause = f"rank {rank} failed while {progress.describe()}: {cause}"
        fault = WorkerFault(cause, rank, bad_config, stack and f"Stack of rank {rank}:\n{stack}")
        fault.failed_in = progress
        return fault

    def _accept(self) -> None:
        assert self._listener is not None
        connection, address = self._listener.accept()
        connection.setblocking(False)
        peer = _Peer(Channel(connection, ToDriver, self._secret), address[0])
        self._peers.append(peer)
        self._selector.register(connection, selectors.EVENT_READ, peer)

    def _read(self, peer: _Peer) -> Iterator[News]:
        for message in peer.channel.read():
            match message:
                case ModelRunnerOutput():
                    self._results.append(message)
                case Progress() if self._starting and peer.info:
                    self._starting.heard(peer.info.rank, message, monotonic())
                    yield self._starting.progress()
                case Progress() | Finding() | Prefetched() | KVReadDone():
                    yield message
                case Hello(rank, pid):
                    self._register(peer, WorkerInfo(rank, pid, peer.node))
                case Rendezvous():
                    for other in self._peers:
                        if other is not peer:
                            self._write(other, encode(message))
                case Ready() | Checked() if self._starting and peer.info:
                    peer.ready = True
                    if isinstance(message, Ready) and message.kv_address:
                        self.kv_addresses[peer.info.rank] = message.kv_address
                    self._starting.ready(peer.info.rank, monotonic())
                    if all(other.ready for other in self._peers):
                        self._starting = None
                        self.ready = message if isinstance(message, Ready) else None
                        yield message
                case Failed(cause, bad_config, stack, damage) if peer.info:
                    self.damage.add(damage)
                    raise self._fault(cause, peer.info.rank, bad_config, stack)

    def _register(self, peer: _Peer, info: WorkerInfo) -> None:
        peer.info = info
        self.workers = tuple(sorted((*self.workers, info), key=lambda worker: worker.rank))
        if len(self.workers) == self._config.world_size:
            self._stop_listening()
            for unknown in [other for other in self._peers if other.info is None]:
                self._drop(unknown)
            if self.order:
                self.send(self.order)

    def _write(self, peer: _Peer, data: bytes) -> None:
        was_behind = bool(peer.unsent)
        peer.unsent += data
        try:
            del peer.unsent[: peer.channel.socket.send(peer.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            peer.unsent.clear()  # the next read reports its death, after any message that it sent first
        if was_behind != bool(peer.unsent):
            wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if peer.unsent else 0)
            self._selector.modify(peer.channel.socket, wanted, peer)

    def _drop(self, peer: _Peer) -> None:
        self._peers.remove(peer)
        self._selector.unregister(peer.channel.socket)
        peer.channel.close()

    def _stop_listening(self) -> None:
        if self._listener:
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None
