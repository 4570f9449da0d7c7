"""When the processes that serve requests collect garbage."""

import gc
import sys

import pytest

from rayllm.serve.garbage import BLOCKS_PER_REQUEST, YOUNG_IN_DRIVER, GarbagePolicy


@pytest.fixture
def full_collections():
    """Has one entry for each since the test began. The process gets its own policy back afterwards."""
    seen, thresholds = [], gc.get_threshold()

    def note(phase, info):
        if phase == "stop" and info["generation"] == 2:
            seen.append(info["collected"])

    gc.collect()
    gc.callbacks.append(note)
    yield seen
    gc.callbacks.remove(note)
    gc.set_threshold(*thresholds)


def request(objects=200):
    """A reference cycle, which only the garbage collector can free."""
    parts = [[] for _ in range(objects)]
    parts.append(parts)
    return parts


def test_open_requests_cause_no_full_collection_however_many_there_are(full_collections):
    waiting = []
    policy = GarbagePolicy(waiting.__len__, YOUNG_IN_DRIVER)
    for _ in range(50):
        waiting += [request() for _ in range(200)]
        policy.check()
    assert full_collections == []


def test_old_garbage_is_freed_once_no_request_is_open(full_collections):
    waiting = []
    policy = GarbagePolicy(waiting.__len__, YOUNG_IN_DRIVER)
    waiting += [request() for _ in range(500)]
    waiting.clear()
    policy.check()
    policy.check()
    assert len(full_collections) == 1
    assert full_collections[0] > 400 * 200


def test_a_trickle_of_garbage_is_freed_too(full_collections):
    policy = GarbagePolicy(lambda: 0, YOUNG_IN_DRIVER)
    for _ in range(200):
        open_request = request(500)
        policy.check()
        del open_request
    assert 1 <= len(full_collections) <= 4


def test_memory_stays_bounded_in_a_process_that_is_never_idle(full_collections):
    waiting, most = [], 0
    policy, bound = (
        GarbagePolicy(waiting.__len__, YOUNG_IN_DRIVER),
        2 * sys.getallocatedblocks() + 2 * 500 * BLOCKS_PER_REQUEST,
    )
    for _ in range(3 * bound // (500 * 200)):
        waiting[:] = [request() for _ in range(500)]  # these grow old before they end
        most = max(most, sys.getallocatedblocks())
        policy.check()
    assert most < bound
    assert 2 <= len(full_collections) <= 12
