"""Holding a server's processes to chosen cores."""

import contextlib
import os

import psutil

from tests.support.faults import FAULT_INJECTION


def one_core_workers():
    """The environment in which each worker computes on one thread, at the priority of other processes."""
    return FAULT_INJECTION | {"WORKERS_HAVE_ONE_CORE": "1", "RAY_worker_niceness": "0"}


def pin(processes, cores):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            for thread in process.threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)
