"""When a process that serves requests runs Python's garbage collector.

A full collection visits every open request, which takes as long as ten GPU steps if 10,000 wait. Python would run one
whenever a quarter as many objects again have become old, though reference counting frees nearly all of those.
"""

import asyncio
import gc
import sys
from collections.abc import Callable

from rayllm.serve.lifecycle import repeat

CHECK_EVERY_S = 1.0
BLOCKS_PER_REQUEST = 1024  # of Python's allocator: more than an open request with a short prompt holds

# The new objects after which the young ones are collected.
YOUNG_IN_DRIVER = 2000  # few, because the collection holds up a step
YOUNG_IN_INGRESS = 16_000  # more than a step's tokens or a report on all requests make, so those are never visited

_NEVER = (1 << 31) - 1
_WORTH_COLLECTING = 1 << 15  # blocks of growth


class GarbagePolicy:
    """For the whole process. Young objects are collected as usual, and all objects only by `check`."""

    def __init__(self, open_requests: Callable[[], int], young: int) -> None:
        self._open_requests = open_requests
        self._live_blocks = sys.getallocatedblocks()
        gc.set_threshold(young, 0, _NEVER)

    def check(self) -> None:
        """Collects when that holds up no request, or when memory has grown by more than the open requests explain."""
        gc.collect(1)  # a prompt counts as one object however long it is, so long ones must not pile up
        requests, growth = self._open_requests(), sys.getallocatedblocks() - self._live_blocks
        if growth > (self._live_blocks + BLOCKS_PER_REQUEST * requests if requests else _WORTH_COLLECTING):
            gc.collect()
            self._live_blocks = sys.getallocatedblocks()


def keep_collecting(open_requests: Callable[[], int], young: int) -> asyncio.Task[None]:
    policy = GarbagePolicy(open_requests, young)

    async def check() -> None:
        policy.check()

    return repeat(check, CHECK_EVERY_S)
