"""A worker's side of the step channel. The same loop runs in a thread, a subprocess or a Ray actor.

Torch is imported inside the functions, because OpenMP must be configured before it loads.
"""

import logging
import os
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, NoReturn, TypeVar

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError, EngineError, TransientError
from rayllm.keeper.crashes import damage_of
from rayllm.keeper.link import KeeperLink
from rayllm.kernels.cpu import environment
from rayllm.models.families.registry import read_architecture
from rayllm.protocol.channel import Address, Channel
from rayllm.protocol.startup import Stage
from rayllm.protocol.step import (
    Check,
    Failed,
    Hello,
    Load,
    Masks,
    ModelRunnerOutput,
    Prefetch,
    Rendezvous,
    SchedulerOutput,
    ToDriver,
    ToWorker,
)
from rayllm.protocol.transfer import KVRead
from rayllm.telemetry.activity import allow_stack_dumps, format_stack
from rayllm.worker.async_output import AsyncOutputThread
from rayllm.worker.stages import Stages

if TYPE_CHECKING:
    from rayllm.parallel.peers import Peers
    from rayllm.worker.worker import Worker

M = TypeVar("M")
_Driver = Channel[ToWorker, ToDriver]

logger = logging.getLogger(__name__)


class _LateError(Exception):
    """Carries an error from the output thread, which has closed the channel for reading."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


def preload(config: ModelConfig) -> None:
    """Do what start-up can without weights or a GPU, for a worker that will run in a thread of this process."""
    environment.configure()
    import torch

    from rayllm.kernels import select
    from rayllm.worker import worker  # noqa: F401

    declared = read_architecture(config).dtype or "float32"
    dtype = select.DTYPES[declared if config.dtype == "auto" else config.dtype]
    select.precompile(config, torch.device("cuda" if select.wants_gpu(config) else "cpu"), dtype)


def run_worker(address: Address, rank: int, host: str = "127.0.0.1", device_index: int = 0) -> None:
    """Serve the driver at `address` until it hangs up or a step fails. `host` is this worker's own address."""
    if threading.current_thread() is threading.main_thread():  # otherwise the process, and its signals, are another's
        allow_stack_dumps()
    try:
        channel: _Driver = Channel.connect(address, ToWorker)
    except OSError as error:
        logger.error("Rank %d cannot reach its driver at %s:%d: %s", rank, address.host, address.port, error)
        return
    keepers: list[KeeperLink] = []  # this rank's, once the driver has named one

    def record(error: Exception) -> None:
        for keeper in keepers:  # even if the driver has hung up, as it does at another rank's failure
            keeper.record(error)

    # Failed must go before the group is left, or the driver may hear the other ranks' errors first.
    with closing(channel), ExitStack() as held:
        try:
            worker = _start(channel, held, keepers, rank, host, device_index)
        except Exception as error:
            record(error)
            if not _hung_up(channel):
                _report_failed_start(channel, error)
            return
        try:
            if worker:
                _serve(channel, worker, rank)
        except _LateError as error:
            record(error.cause)
            if not isinstance(error.cause, OSError):  # which is a send to a driver that has gone
                _report_failure(channel, rank, error.cause)
        except Exception as error:
            record(error)
            if not _hung_up(channel):
                _report_failure(channel, rank, error)


def _start(
    channel: _Driver, held: ExitStack, keepers: list[KeeperLink], rank: int, host: str, device_index: int
) -> "Worker | None":
    """None if the driver wanted only a check."""
    channel.send(Hello(rank, os.getpid()))
    stages = Stages(channel.send)
    with stages.watched():
        stages.enter(Stage.IMPORT)
        environment.configure()
        from rayllm.worker import check
        from rayllm.worker.rank import Rank
        from rayllm.worker.worker import Worker

        with stages.waiting():
            order = channel.receive()
        if not isinstance(order, Load | Check):
            raise EngineError(f"Expected Load from the driver, but got {type(order).__name__}.")
        if not order.nvls:
            os.environ["NCCL_NVLS_ENABLE"] = "0"  # NCCL reads it once, when the group is joined
        peers = _find_peers(channel, stages, rank, order.config.world_size, host)
        if isinstance(order, Check):
            channel.send(check.describe_cuda())
            own = held.enter_context(closing(Rank(order.config, peers, device_index, stages)))
            channel.send(check.check_rank(order.config, own, channel.send))
            with suppress(OSError):
                channel.receive()  # until the driver hangs up, which would take an earlier exit for a death
            return None
        worker = held.enter_context(Worker(order.config, peers, device_index, stages, order.transfers))
        if order.keepers:
            keepers.append(KeeperLink(order.keepers[rank]))
        ready = worker.load(order.calibrate, next(iter(keepers), None), order.standby)
    channel.send(ready)
    return worker


def _find_peers(channel: _Driver, stages: Stages, rank: int, size: int, host: str) -> "Peers":
    from rayllm.parallel.peers import Peers

    if size == 1:
        return Peers(host=host)
    stages.enter(Stage.RENDEZVOUS)
    if rank == 0:
        peers, port = Peers.lead(size, host)
        channel.send(Rendezvous(host, port))
        return peers
    with stages.waiting():
        leader = _expect(channel.receive(), Rendezvous)
    return Peers.follow(rank, size, host, (leader.host, leader.port))


def _serve(channel: _Driver, worker: "Worker", rank: int) -> None:
    def receive() -> ToWorker:
        while isinstance(message := channel.receive(), Prefetch | KVRead):
            if isinstance(message, KVRead):
                worker.read_kv(message, channel.send)
            else:
                worker.prefetch(message, channel.send if rank == 0 else lambda news: None)
        return message

    def launch() -> Callable[[], ModelRunnerOutput]:
        return worker.launch(_expect(receive(), SchedulerOutput), lambda: _expect(receive(), Masks).bits)

    if worker.answers and worker.runs_ahead:
        _run_ahead(channel, launch)
    while True:
        wait = launch()
        if worker.answers:
            channel.send(wait())


def _run_ahead(channel: _Driver, launch: Callable[[], Callable[[], ModelRunnerOutput]]) -> NoReturn:
    errors: list[Exception] = []

    def fail(error: Exception) -> None:
        """A device's errors surface where its results are awaited. The worker's thread must be woken to report one."""
        errors.append(error)
        with suppress(OSError):
            channel.socket.shutdown(socket.SHUT_RD)

    try:
        with closing(AsyncOutputThread(channel.send, fail)) as outputs:
            while not errors:
                outputs.post(launch())
    except Exception:
        if not errors:
            raise
    raise _LateError(errors[0])


def _expect(message: ToWorker, kind: type[M]) -> M:
    if not isinstance(message, kind):
        raise EngineError(f"Expected {kind.__name__} from the driver, but got {type(message).__name__}.")
    return message


def _hung_up(channel: _Driver) -> bool:
    """When the driver has gone, an error from a collective only means that another rank noticed first."""
    try:
        while channel.socket.recv(1 << 16, socket.MSG_DONTWAIT):
            pass  # steps that will never be run
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _report_failed_start(channel: _Driver, error: Exception) -> None:
    """Only the driver logs it, so that there is one message however many ranks fail."""
    if isinstance(error, ConfigError):
        failed = Failed(str(error), bad_config=not isinstance(error, TransientError))
    else:
        stack = format_stack(reversed(list(traceback.walk_tb(error.__traceback__))))
        failed = Failed(f"{type(error).__name__}: {str(error).strip()}", False, stack, damage_of(error))
    with suppress(OSError):
        channel.send(failed)


def _report_failure(channel: _Driver, rank: int, error: Exception) -> None:
    logger.error("Rank %d failed", rank, exc_info=error)
    with suppress(OSError):
        channel.send(Failed(f"{type(error).__name__}: {error}", bad_config=False, damage=damage_of(error)))
