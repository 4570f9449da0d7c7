"""What the steps in flight were computing when an engine crashed, and what had been committed before them."""

from collections.abc import Iterable

from rayllm.core.quarantine import Spans
from rayllm.core.scheduled_batch import ScheduledBatch
from rayllm.core.sequence import Sequence


def spans_in_flight(batches: Iterable[ScheduledBatch]) -> Spans:
    spans: Spans = {}
    for batch in batches:
        for sequence, start, tokens in zip(batch.sequences, batch.starts, batch.counts, strict=True):
            if not sequence.ended:
                first = spans[sequence][0] if sequence in spans else min(start, len(sequence.tokens) - 1)
                spans[sequence] = first, start + tokens
    return spans


def committed_tokens(running: Iterable[Sequence], batches: Iterable[ScheduledBatch]) -> dict[Sequence, int]:
    """The tokens that committed steps have computed for each running sequence, short of its last."""
    live = (each for each in running if each.row >= 0 and not each.ended)
    committed = {each: min(each.num_computed_tokens, len(each.tokens) - 1) for each in live}
    for batch in batches:
        for sequence, start in zip(batch.sequences, batch.starts, strict=False):
            if start < committed.get(sequence, 0):
                committed[sequence] = start
    return committed
