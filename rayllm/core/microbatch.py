"""Which running sequences may join a pipeline's next step."""

from rayllm.core.sequence import Sequence


def microbatch(running: list[Sequence], stages: int) -> list[Sequence]:
    """One that decodes needs its last token, which only the last stage gives. So they go in as many equal batches as
    there are stages, which keeps each stage busy. A prompt's chunks need nothing, and follow each other at once.
    """
    room, chosen = -(-sum(map(decodes, running)) // stages), []
    for sequence in running:
        if not sequence.num_placeholders and (room or not decodes(sequence)):
            room -= decodes(sequence)
            chosen.append(sequence)
    return chosen


def decodes(sequence: Sequence) -> bool:
    return sequence.num_uncomputed_tokens == 1
