"""Reads adapters and encodes images in threads of their own, so that steps go on meanwhile."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from time import monotonic
from typing import Generic, TypeVar

from rayllm.errors import ConfigError
from rayllm.protocol.step import Prefetched

T = TypeVar("T")

logger = logging.getLogger(__name__)

_POLL_S = 0.2


class Unavailable(Exception):
    """Its message is fit for the client of the request that needed it."""


class Prefetcher(Generic[T]):
    """Holds each result until the driver drops it."""

    def __init__(self, noun: str, waiting: Callable[[], None]) -> None:
        """`waiting` is called now and then while a step has to wait."""
        self._noun, self._waiting = noun, waiting
        self._thread = ThreadPoolExecutor(1, "rayllm-prefetch")
        self._results: dict[str, Future[T]] = {}

    def start(self, key: str, make: Callable[[], T], report: Callable[[Prefetched], None]) -> None:
        def timed() -> T:
            began = monotonic()
            try:
                return make()
            finally:
                with suppress(OSError):  # the worker's own thread will find that the driver has gone
                    report(Prefetched(key, monotonic() - began))

        self._results[key] = self._thread.submit(timed)

    @property
    def keys(self) -> list[str]:
        return list(self._results)

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            if result := self._results.pop(key, None):
                result.cancel()

    def get(self, key: str) -> T:
        """The driver seldom schedules a sequence before this is ready: after a crash, or in a trial."""
        result = self._results[key]
        while not wait([result], _POLL_S).done:
            self._waiting()
        if isinstance(error := result.exception(), ConfigError):
            raise Unavailable(str(error).rstrip("."))
        if error:
            logger.error("Cannot prepare %s", self._noun, exc_info=error)
            raise Unavailable(f"{self._noun} could not be prepared ({type(error).__name__})")
        return result.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._results.clear()
