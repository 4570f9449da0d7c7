"""Sequences as arrays, so that a long queue can be ordered and forecast without a loop over it."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rayllm.core.sequence import Sequence


class Columns(NamedTuple):
    """One float for each sequence."""

    arrival: np.ndarray
    tenant: np.ndarray  # a number
    priority: np.ndarray
    submitted_at: np.ndarray
    deadline: np.ndarray
    length: np.ndarray
    size: np.ndarray
    expected_len: np.ndarray
    draw: np.ndarray
    has_output: np.ndarray

    def take(self, indices: np.ndarray) -> "Columns":
        return Columns(*(column[indices] for column in self))


_ROW = struct.Struct(f"{len(Columns._fields)}d")


def pack(sequence: Sequence, tenant: int) -> bytes:
    return _ROW.pack(
        sequence.arrival,
        tenant,
        sequence.request.priority,
        sequence.submitted_at,
        sequence.deadline,
        len(sequence.tokens),
        sequence.size,
        sequence.expected_len,
        sequence.choice.draw,
        sequence.has_output,
    )


def unpack(rows: Iterable[bytes]) -> Columns:
    return Columns(*np.frombuffer(b"".join(rows)).reshape(-1, len(Columns._fields)).T)
