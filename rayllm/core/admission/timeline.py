"""The admitted sequences as jobs, in the order in which they will start, and the time when each will finish."""

from bisect import bisect_left
from typing import Any

import numpy as np

from rayllm.core.admission.throughput import Jobs, extrapolate
from rayllm.core.batcher import Batcher
from rayllm.core.columns import Columns
from rayllm.core.cost import Rates
from rayllm.core.policy import OVERTAKING_SHARE, SHORT_PROMPT, may_overtake, may_overtake_streams
from rayllm.core.simulator import Job, Simulator

# The longest queue that is simulated, unless four batches are more. Of a longer one, only a quarter as many are.
MAX_SIMULATED = 1024


class Timeline:
    """`admitted` has the running sequences and then the queue, and `finish_s` has them in the same order."""

    def __init__(self, admitted: Columns, batcher: Batcher, rates: Rates, free_in_s: float) -> None:
        capacity, running = batcher.capacity, len(batcher.running)
        prefill = _prefills(admitted, batcher)
        order = _prefill_order(prefill, admitted, batcher)
        output = np.maximum(admitted.expected_len - admitted.length, 0)
        # A spare step lets the batcher pace it. A long prefill has two more, as it shares its last steps with others.
        decodes = output + (prefill == 0) + 2 * (prefill > capacity.max_num_batched_tokens)
        blocks = _blocks(admitted.size + output, batcher)
        jobs = Jobs(admitted.length[order], prefill[order], decodes[order], blocks[order])

        most = max(MAX_SIMULATED, 4 * capacity.max_num_seqs)
        simulated = len(order) if len(order) <= running + most or not capacity.max_num_seqs else running + most // 4
        fields = (column[:simulated].astype(int).tolist() for column in jobs)
        head = list(map(Job, *fields, (order[:simulated] < running).tolist()))
        free_blocks = batcher.kv.free - batcher.reserved - capacity.pool.state_blocks
        simulator = Simulator(capacity, rates, len(batcher.rows), free_blocks)
        if simulated == len(order):
            simulator.run(head, free_in_s)
            times = _times(head)
        else:
            now_s, times = simulator.start(head, free_in_s), _times(head)
            steps_left = np.array(simulator.steps_left(head))
            started = np.flatnonzero(steps_left)
            rest = Jobs(*(np.append(column[started], column[simulated:]) for column in jobs))
            rest.prefill[: len(started)], rest.decodes[: len(started)] = 0, steps_left[started]
            later = extrapolate(rest, len(started), capacity, free_blocks + int(blocks[:running].sum()), rates)
            later[:3] += now_s
            times[2, started] = later[2, : len(started)]
            times = np.hstack([times, later[:, len(started) :]])

        self.longest_prefill = int(prefill.max(initial=0))
        self.finish_s = np.empty(len(order))
        self.finish_s[order] = times[2]
        self.last: dict[int, tuple[Job, int]] = {}  # by the tenant's number: its last job, and that one's priority
        places = np.full(len(batcher.waiting.tenant_numbers), -1)
        np.maximum.at(places, admitted.tenant[order].astype(int), np.arange(len(order)))
        for tenant, place in enumerate(places.tolist()):
            if place >= 0:
                job = Job(int(jobs.length[place]), int(jobs.prefill[place]), int(jobs.decodes[place]))
                job.start_s, job.first_token_s, job.finish_s, job.batch_size = times[:, place].tolist()
                self.last[tenant] = job, int(admitted.priority[order[place]])


def _times(jobs: list[Job]) -> np.ndarray:
    """As `extrapolate` gives them."""
    starts_s, first_tokens_s = [job.start_s for job in jobs], [job.first_token_s for job in jobs]
    return np.array([starts_s, first_tokens_s, [job.finish_s for job in jobs], [job.batch_size for job in jobs]])


def _prefills(admitted: Columns, batcher: Batcher) -> np.ndarray:
    """The tokens that each has yet to prefill."""
    sizes = admitted.size.copy()
    if batcher.capacity.prefix_caching:
        first_draw = admitted.arrival - admitted.draw
        first_draw[: len(batcher.running)] = np.nan
        shared = 1 + np.flatnonzero(first_draw[1:] == first_draw[:-1])  # each follows another draw of its prompt
        sizes[shared] = np.minimum(sizes[shared], batcher.capacity.pool.block_size)
    sizes[: len(batcher.running)] = [
        left if (left := each.num_uncomputed_tokens) > 1 else 0 for each in batcher.running
    ]
    return sizes


def _prefill_order(prefill: np.ndarray, admitted: Columns, batcher: Batcher) -> np.ndarray:
    """The order in which those prefills will end."""
    running, order = len(batcher.running), np.arange(len(prefill))
    order[:running] = np.argsort(prefill[:running] > 0, kind="stable")
    step_tokens, streams = batcher.capacity.max_num_batched_tokens, batcher.waiting.mid_stream_size
    if prefill.max(initial=0) <= step_tokens and not streams:
        return order
    sizes: Any = prefill[order]
    ahead: Any = np.maximum.accumulate(sizes)
    too_long = bisect_left(range(streams + SHORT_PROMPT + 1), True, key=lambda n: not may_overtake_streams(n, streams))
    passes_streams = (admitted.has_output[order] == 0) & (sizes < too_long)
    short = np.flatnonzero((ahead > step_tokens) & may_overtake(sizes, ahead) | passes_streams)
    short = short[np.argsort(sizes[short] * len(sizes) + short)]  # by size, and then by place
    done_after = sizes.cumsum()
    done_after[short] = np.minimum(done_after[short], sizes[short].cumsum() / OVERTAKING_SHARE)
    return order[np.argsort(done_after, kind="stable")]


def _blocks(tokens: np.ndarray, batcher: Batcher) -> np.ndarray:
    """`blocks_for` each, with one call for each number of whole blocks."""
    pool = batcher.capacity.pool
    whole = np.ceil(tokens / pool.block_size).astype(int)
    counts = np.bincount(whole)
    found = np.flatnonzero(counts)
    counts[found] = [pool.blocks_for(each * pool.block_size) for each in found.tolist()]
    return np.asarray(counts[whole], float)
