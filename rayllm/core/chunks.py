"""Where a prompt may be cut. Tokens that see each other must be computed in one step."""

from rayllm.core.sequence import Sequence
from rayllm.protocol.step import Together


def whole_run(together: Together, sequence: Sequence, position: int) -> tuple[int, int]:
    """The first and the end of the tokens that must go with the one at `position`."""
    if together == "prompts":
        return 0, len(sequence.tokens)
    for image in sequence.request.images if together == "images" else ():
        for start, length in image.spans:
            if start <= position < start + length:
                return start, start + length
    return position, position + 1


def shortest_chunk(together: Together, sequence: Sequence) -> int:
    return whole_run(together, sequence, sequence.num_computed_tokens)[1] - sequence.num_computed_tokens


def fit_chunk(together: Together, sequence: Sequence, count: int) -> int:
    """The longest chunk of up to `count` tokens, or else the shortest."""
    start = sequence.num_computed_tokens
    first, end = whole_run(together, sequence, start + count - 1)
    return count if end == start + count else first - start if first > start else end - start
