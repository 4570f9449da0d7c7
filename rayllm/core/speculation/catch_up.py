"""A draft model computes a sequence's tokens only while its drafts are wanted, so that otherwise it costs nothing."""

from rayllm.core.sequence import Sequence
from rayllm.core.speculation.drafting import Drafting
from rayllm.protocol.cache import KVPool
from rayllm.protocol.speculation import Proposal

_CONTINUING = 2  # the last draft, if it was accepted, and the token after it


class CatchUp:
    """The draft model's keys and values lie in the sequence's own blocks, and are cached with them."""

    def __init__(self, pool: KVPool) -> None:
        self._block_size = pool.block_size
        self._group = max(group for group, window in enumerate(pool.windows) if window is None)
        self._computed: dict[int, bytes] = {}  # cached blocks that it has computed, with the hash that they had then

    def proposal(
        self, sequence: Sequence, drafting: Drafting, tokens: int, budget: int, worth: float
    ) -> Proposal | None:
        """It may compute `budget` tokens in this step. Drafting for this sequence would repay `worth` of them."""
        if drafting.continues:
            drafting.computed = len(sequence.tokens)
            return Proposal(sequence.row, tokens, _CONTINUING, _CONTINUING) if budget >= _CONTINUING else None
        if drafting.computed < 0:
            drafting.computed = self._cached_tokens(sequence)
        behind = sequence.num_computed_tokens + 1 - drafting.computed
        if sequence.num_drafts or not budget or behind - _CONTINUING > worth:  # with drafts, its length is unknown
            return None
        drafting.computed += (count := min(behind, budget))
        if count < behind:
            return Proposal(sequence.row, 0, behind, count)
        self._computed.update(self._cached_blocks(sequence))
        return Proposal(sequence.row, tokens, behind, count)

    def _cached_blocks(self, sequence: Sequence) -> list[tuple[int, bytes]]:
        hashes = sequence.block_hashes[: sequence.cached_blocks]
        return list(zip(sequence.block_tables[self._group], hashes, strict=False))

    def _cached_tokens(self, sequence: Sequence) -> int:
        blocks = self._cached_blocks(sequence)
        missing = (index for index, (block, name) in enumerate(blocks) if self._computed.get(block) != name)
        return self._block_size * next(missing, len(blocks))
