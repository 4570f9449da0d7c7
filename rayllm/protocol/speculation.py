"""Speculative decoding, as a driver and its workers speak of it.

After a row has sampled, a proposer in the worker writes drafts after the row's last token. The next step computes them
with that token, and samples at every one of those positions. A draft is accepted if it is the token that was sampled
for its position, so the text is the one that plain decoding gives.

The driver schedules that next step before it knows how many drafts this one accepted. It counts them all, so its
positions are upper bounds, and the device keeps each row's true length.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Method = Literal["ngram", "draft_model", "eagle3", "mtp"]


@dataclass(frozen=True, slots=True)
class SpeculationLimits:
    method: Method
    max_tokens: int  # in a draft
    max_len: int  # of a sequence, with its draft
    max_sequences: int  # that may decode in a step that drafts
    max_step_tokens: int  # of a step's decoding rows, with their drafts. Each needs a row of logits


class Proposal(NamedTuple):
    """What a proposer is to do for a row, once the step has sampled for it."""

    row: int
    tokens: int  # to draft
    # A draft model must first compute the row's last `behind` tokens. It `computes` the first few of them, and
    # drafts only if that is all.
    behind: int = 0
    computes: int = 0


@dataclass(frozen=True, slots=True)
class Speculated:
    """Of a step that verified or proposed drafts."""

    verified: list[int]  # for each of the step's `drafts`: how many were computed. A lookup may have found fewer
    skipped: int  # those that were not
    draft_s: float  # that proposing took, after the step's `elapsed_s`
    drafts: tuple[tuple[int, tuple[int, ...]], ...] = ()  # (row, its new drafts), for those that are masked
