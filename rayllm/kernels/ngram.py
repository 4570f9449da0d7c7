"""Drafts by n-gram lookup: what followed the longest earlier occurrence of a row's end, and of those the latest."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Lookup(NamedTuple):
    rows: NDArray[np.int32]
    counts: NDArray[np.int32]  # the drafts that each row has room for
    shortest: int  # of the n-grams
    longest: int


def look_up(tokens: Tensor, lengths: Tensor, lookup: Lookup) -> NDArray[np.int32]:
    """On the host, a row at a time. A short n-gram is weak evidence, so its draft is no longer than itself."""
    found, ends = np.zeros_like(lookup.counts), lengths.tolist()
    for index, (row, count) in enumerate(zip(lookup.rows.tolist(), lookup.counts.tolist(), strict=True)):
        own, length = tokens[row, : ends[row] + count], ends[row]
        on_host = own.cpu()
        values = on_host.numpy()
        size, source = _longest_match(values[:length], lookup.longest)
        if size >= lookup.shortest:
            values[length:] = np.resize(values[source : min(length, source + count)], count)  # it may run into itself
            found[index] = count if size == lookup.longest else min(count, size)
        else:
            values[length:] = values[length - 1]
        own.copy_(on_host)
    return found


def _longest_match(tokens: NDArray[np.int32], longest: int) -> tuple[int, int]:
    """Its size, and the position that follows it."""
    (ends,) = (tokens[:-1] == tokens[-1]).nonzero()
    size = source = 0
    while len(ends) > 1 and size + 1 < longest:
        size, source = size + 1, int(ends[-1]) + 1
        ends = ends[(ends >= size) & (tokens[ends - size] == tokens[-1 - size])]
    if not len(ends):
        return size, source
    source = int(ends[-1]) + 1
    most = min(longest, source)
    (unequal,) = (tokens[source - most : source] != tokens[-most:]).nonzero()
    return most - 1 - int(unequal[-1]) if len(unequal) else most, source
