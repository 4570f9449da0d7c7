"""What a transfer's thread may use of its engine."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from rayllm.core.scheduler import Scheduler
from rayllm.protocol.transfer import SILENT_S

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class LoopAccess:
    scheduler: Scheduler
    command: Callable[[Callable[[], None]], None]

    def call(self, work: Callable[[], T]) -> T:
        """Runs `work` in the engine's thread. Raises OSError if that does, or is not turning."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except OSError as error:
                result.set_exception(error)

        self.command(run)
        return result.result(SILENT_S)
