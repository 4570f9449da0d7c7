# mypy: allow-untyped-decorators
"""The lookup of `rayllm.kernels.ngram`, without waiting for the device."""

import triton
import triton.language as tl
from torch import Tensor

from rayllm.kernels.ngram import Lookup
from rayllm.kernels.transfer import upload
from rayllm.kernels.triton.tiles import options
from rayllm.speculative_config import MAX_DRAFT_TOKENS

_LANES = 2048


@triton.jit(do_not_specialize=["width", "shortest", "longest"])
def copy_continuation(
    tokens: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    LANES: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    """One program for each row."""
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    own, length = tokens + row * width, tl.load(lengths + row)
    best_size, source = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for first in range(0, length - 1, LANES):
        ends = first + tl.arange(0, LANES)
        matching = tl.load(own + ends, ends < length - 1, -1) == tl.load(own + length - 1)
        size, last = tl.zeros((), tl.int32), tl.max(tl.where(matching, ends, -1), 0)
        while (last >= 0) & (size < longest):
            size += 1
            source = tl.where(size >= best_size, last + 1, source)
            best_size = tl.maximum(size, best_size)
            matching = tl.load(own + ends - size, matching & (ends >= size), -1) == tl.load(own + length - 1 - size)
            last = tl.max(tl.where(matching, ends, -1), 0)
    source, offsets = tl.where(best_size >= shortest, source, length - 1), tl.arange(0, DRAFTS)
    wanted = offsets < tl.load(counts + tl.program_id(0))
    tl.store(own + length + offsets, tl.load(own + source + offsets % (length - source), wanted, 0), wanted)


def look_up(tokens: Tensor, lengths: Tensor, lookup: Lookup) -> None:
    rows, counts = upload(tokens.device, lookup.rows, lookup.counts)
    copy_continuation[(len(rows),)](
        tokens, lengths, rows, counts, tokens.stride(0), lookup.shortest, lookup.longest, _LANES, MAX_DRAFT_TOKENS,
        **options(8),
    )  # fmt: skip
