"""Predicts the far end of a long queue from the engine's throughput. `Simulator` would hold up several steps."""

from typing import Any, NamedTuple

import numpy as np

from rayllm.core.capacity import Capacity
from rayllm.core.policy import MIN_CHUNK

_TINY = 1e-9


class Jobs(NamedTuple):
    """Fields of `Job`, for many."""

    length: np.ndarray
    prefill: np.ndarray
    decodes: np.ndarray
    blocks: np.ndarray


def extrapolate(jobs: Jobs, started: int, capacity: Capacity, num_blocks: int, rates: Any) -> np.ndarray:
    """Each job's start, first token and finish in seconds from now, and its batch size, as [4, jobs].

    The first `started` are decoding already. The rest go a batch at a time, and each batch takes as many steps as
    its scarcest resource needs: rows, blocks, a step's tokens or a step's time. The error is about half a batch.
    """
    length, prefill, decodes, blocks = jobs
    prefill_s = rates.prefill_s(length - prefill, prefill) * (prefill > 0)
    cost_s = rates.decode_s(1, length + decodes / 2) - rates.step  # in each of its steps
    spare_s = max(capacity.max_step_time_s - rates.step, _TINY)
    chunks = np.maximum(prefill / capacity.max_num_batched_tokens, prefill_s / max(spare_s, rates.step))
    held = decodes + 2 + np.floor(chunks)  # the steps for which it has its row and blocks
    mean_blocks = float(np.average(blocks, weights=held * blocks + _TINY)) or 1.0
    fitting = max(num_blocks // mean_blocks, 1)
    bounds = np.append(np.arange(started, len(held), int(min(fitting, capacity.max_num_seqs))), len(held))

    def by_batch(amounts: np.ndarray) -> np.ndarray:
        return np.add.reduceat(amounts, bounds[:-1])

    def waits(amounts: np.ndarray) -> np.ndarray:
        """While a batch starts, the one before it does the second half of its work, and it does the first."""
        halves = by_batch(amounts) / 2
        return np.asarray(halves + np.append(amounts[:started].sum(), halves[:-1]))

    prefills_s, decodes_s = by_batch(prefill_s), by_batch(decodes * cost_s)
    # The steps in which those prefills use up `prefill_budget_s`, by either of its two terms or by MIN_CHUNK.
    in_time = [(prefills_s + decodes_s) / spare_s, (prefills_s - decodes_s) / max(rates.step, _TINY)]
    steps = np.max(
        [
            waits(held) / capacity.max_num_seqs,
            waits(held * blocks) / (fitting * mean_blocks),
            by_batch(prefill + decodes) / capacity.max_num_batched_tokens,
            np.min([*in_time, by_batch(prefill) / MIN_CHUNK], axis=0),
        ],
        axis=0,
    )
    first_step = np.interp(np.arange(len(held)) + 1, bounds, np.append(0, steps.cumsum()))

    # Each job joins the batch and leaves it. Between two such events, all steps take equally long.
    events = np.append(first_step, first_step + decodes + 1e-6)
    order = events.argsort()
    step_s = rates.step + np.append(cost_s, -cost_s)[order].cumsum()
    joins = order < len(held)
    spent_s = np.append(prefill_s, np.zeros(len(held)))[order]
    spent_s[1:] += np.diff(events[order]) * step_s[:-1]
    at_s, batch_size = np.empty((2, len(events)))
    at_s[order], batch_size[order] = spent_s.cumsum(), (2 * joins - 1).cumsum()
    first_token_s, finish_s = np.split(at_s, 2)
    return np.array([first_token_s - prefill_s, first_token_s, finish_s, batch_size[: len(held)]])
