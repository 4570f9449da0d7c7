# mypy: allow-untyped-decorators
"""Where a step reads and writes a sequence's recurrent state, which is spread over pages of the KV cache."""

import triton
import triton.language as tl

from rayllm.protocol.step import READ_ONLY, StateRole

_ROLES = tl.constexpr(len(StateRole))
_WORKING = tl.constexpr(int(StateRole.WORKING))
_SOURCE = tl.constexpr(int(StateRole.SOURCE))
_CHECKPOINT = tl.constexpr(int(StateRole.CHECKPOINT))
_READ_ONLY = tl.constexpr(READ_ONLY)


@triton.jit
def find_state(
    rows: tl.tensor,
    positions: tl.tensor,
    context_lens: tl.tensor,
    sequence: tl.tensor,
    count: tl.tensor,
    PAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a sequence with `count` tokens in this step.

    Returns its first position; where in the block table its source, its working state and its checkpoint begin; and
    after how many of these tokens the checkpoint is due, or 0. A working state that is not to be written begins at -1.
    """
    first_role, start = tl.load(rows + sequence) * _ROLES, tl.load(context_lens + sequence) - count
    source = tl.where(tl.load(positions + first_role + _SOURCE) == start, _SOURCE, _WORKING)
    due = tl.load(positions + first_role + _CHECKPOINT) - start
    return (
        start,
        (first_role + source) * PAGES,
        tl.where(tl.load(positions + first_role + _WORKING) == _READ_ONLY, -1, (first_role + _WORKING) * PAGES),
        (first_role + _CHECKPOINT) * PAGES,
        tl.where((due > 0) & (due <= count), due, 0),
    )


@triton.jit
def locate(pages: tl.tensor, table: tl.tensor, index: tl.tensor, mask: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Pointers to these values of a state."""
    return pages + tl.load(table + index // PAGE, mask, 0).to(tl.int64) * PAGE + index % PAGE
