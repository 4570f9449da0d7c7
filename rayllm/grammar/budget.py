"""Bounding the time that one request's masks take from the engine's loop.

llguidance limits its own effort, but counts parser items, and an item's cost grows with ambiguity: a grammar of a few
hundred rules can spend a minute on one mask, in a state that no trial reached. Native code cannot be interrupted,
so such grammars are masked on another thread, which can be left behind.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from rayllm.errors import RequestError

TOO_SLOW = (
    "The grammar is too costly: finding its next tokens takes too long. "
    "Make it less ambiguous, and match runs of characters with terminals, not rules."
)
_MASKS_TO_REFILL = 40
_DRAFTS_SHARE = 1 / 8

MaskJob = Callable[[], bytes]


class Budget:
    """A reserve of CPU time, shared by a request's sequences. Each mask earns a little back. Once spent, it stays so.

    With `on_runaway`, masks run on another thread; it is told of a thread that was left behind, still working.
    """

    def __init__(self, reserve_s: float, on_runaway: Callable[[threading.Thread], None] | None = None) -> None:
        self._reserve_s = self._left_s = reserve_s
        self._on_runaway = on_runaway

    def for_drafts(self) -> "Budget | None":
        """A draft must never cost a request its own reserve. None if a mask could run away."""
        return None if self._on_runaway else Budget(self._reserve_s * _DRAFTS_SHARE)

    def check(self) -> None:
        if self._left_s < 0:
            raise RequestError(TOO_SLOW)

    def spend(self, job: MaskJob) -> bytes:
        self.check()
        if self._on_runaway is None:
            mask, spent_s = _timed(job)
        else:
            thread = _MaskThread.acquire()
            if (result := thread.attempt(job, self._reserve_s)) is None:
                self._left_s = -1.0
                self._on_runaway(thread)
                raise RequestError(TOO_SLOW)
            mask, spent_s = result
        self._left_s = min(self._left_s + self._reserve_s / _MASKS_TO_REFILL, self._reserve_s) - spent_s
        self.check()
        return mask


class _MaskThread(threading.Thread):
    _idle: "SimpleQueue[_MaskThread]" = SimpleQueue()

    def __init__(self) -> None:
        super().__init__(target=self._serve, name="rayllm-grammar", daemon=True)
        self._jobs: SimpleQueue[MaskJob | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[bytes, float] | BaseException] = SimpleQueue()

    @classmethod
    def acquire(cls) -> "_MaskThread":
        with suppress(Empty):
            return cls._idle.get_nowait()
        thread = cls()
        thread.start()
        return thread

    def attempt(self, job: MaskJob, limit_s: float) -> tuple[bytes, float] | None:
        """The mask and its CPU time, or None if this thread had to be left behind."""
        self._jobs.put(job)
        started_s = time.process_time()
        while time.process_time() - started_s < limit_s:  # a process that was starved or paused is not at fault
            with suppress(Empty):
                result = self._results.get(timeout=limit_s / 4)
                break
        else:
            self._retire()
            return None
        self._idle.put(self)
        if isinstance(result, BaseException):
            raise result
        return result

    def _retire(self) -> None:
        if sys.platform == "linux" and self.native_id is not None:  # where a thread has a priority of its own
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self.native_id, 19)
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                self._results.put(_timed(job))
            except BaseException as error:  # a panic in native code is no Exception
                self._results.put(error)


def _timed(job: MaskJob) -> tuple[bytes, float]:
    started_s = time.thread_time()
    return job(), time.thread_time() - started_s
