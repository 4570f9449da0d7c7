"""Pulling the blocks that waiting sequences want from another replica."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from rayllm.core.kv.transfers import Import, Imports
from rayllm.engine.transfer.loop_access import LoopAccess
from rayllm.protocol.channel import Channel
from rayllm.protocol.transfer import OFFER_S, SILENT_S, KVRead, KVReadDone, Next, Offer, Pull

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Reading:
    job: Import
    ranks: int  # that have yet to report
    done: Future[str] = field(default_factory=Future)  # with any problem
    problem: str = ""
    abandoned: bool = False


class Receiver:
    """Its public methods are for the engine's thread."""

    def __init__(self, loop: LoopAccess, send: Callable[[KVRead], None]) -> None:
        self._loop, self._send = loop, send
        self._readings: dict[int, _Reading] = {}
        self._numbers = count()

    def start_pulls(self, kv_format: str) -> None:
        imports = self._loop.scheduler.batcher.imports
        while imports.begun:
            job = imports.begun.pop(0)
            pull = Pull(job.request, job.held_blocks, job.source.computes, kv_format)
            threading.Thread(target=self._run, args=(imports, job, pull), name="rayllm-kv-pull", daemon=True).start()

    def reported(self, report: KVReadDone) -> None:
        if (reading := self._readings.get(report.number)) is None:
            return
        reading.ranks, reading.problem = reading.ranks - 1, reading.problem or report.problem
        if not reading.ranks:
            del self._readings[report.number]
            reading.done.set_result(reading.problem)
            if reading.abandoned:
                self._loop.scheduler.batcher.imports.settle(reading.job, arrived=False)

    def reset(self) -> None:
        """The epoch is over, and with it every hold on a block."""
        while self._readings:
            self._readings.popitem()[1].done.set_result("the engine restarted")

    def _run(self, imports: Imports, job: Import, pull: Pull) -> None:
        failed = True
        try:
            self._pull(imports, job, pull)
            failed = False
        except OSError as error:
            if not job.sequence.ended:
                logger.warning(
                    "A transfer of KV blocks failed, so the rest is recomputed: %s", str(error) or "no answer"
                )
        finally:
            self._loop.command(partial(self._end, imports, job, failed))

    def _pull(self, imports: Imports, job: Import, pull: Pull) -> None:
        channel: Channel[Offer, Pull | Next] = Channel.connect(job.source.address, Offer)
        with closing(channel):
            channel.socket.settimeout(SILENT_S)
            channel.send(pull)
            offer = channel.receive()
            while not (offer.last or job.sequence.ended):
                reading = self._loop.call(partial(self._read, imports, job, offer))
                if reading and (problem := reading.result(OFFER_S)):
                    raise ConnectionError(problem)
                channel.send(Next())
                offer = channel.receive()
                if reading:
                    self._loop.command(partial(imports.settle, job, arrived=True))

    def _read(self, imports: Imports, job: Import, offer: Offer) -> Future[str] | None:
        scheduler = self._loop.scheduler
        if imports is not scheduler.batcher.imports:
            raise ConnectionError("the engine restarted")
        if not offer.keys:
            return None
        if (order := imports.read(job, offer, scheduler.epoch, next(self._numbers))) is None:
            raise ConnectionError("there is no room for them")
        self._readings[order.number] = reading = _Reading(job, len(offer.workers))
        self._send(order)
        return reading.done

    def _end(self, imports: Imports, job: Import, failed: bool) -> None:
        """Blocks that a worker may still be writing stay held until it has reported."""
        if reading := next((each for each in self._readings.values() if each.job is job), None):
            reading.abandoned = True
        else:
            imports.settle(job, arrived=False)
        imports.end(job, failed)
