"""Following one sequence through a grammar."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits

from rayllm.errors import RequestError
from rayllm.grammar.budget import Budget
from rayllm.grammar.vocabulary import Vocabulary

# The default row of 2,000 items is too short for an object with 500 optional properties.
LIMITS = LLParserLimits(max_items_in_row=4096, verbose_errors=False)

_MAX_CAUSE_CHARS = 400
_OVER_LIMIT = re.compile(r"too many|too (big|large|complex|deep)|fuel|limit|; max is", re.IGNORECASE)


def build(definition: str, vocabulary: Vocabulary) -> LLMatcher:
    """A matcher at the grammar's start, to be copied. llguidance releases the GIL while it works."""
    start = LLMatcher(vocabulary.tokenizer, definition, log_level=0, limits=LIMITS)
    if start.is_error():
        raise _failure(start)
    start.compute_bitmask()  # copies inherit the lexer states that this builds
    if start.is_error():
        raise _failure(start)
    return start


@dataclass(frozen=True, slots=True)
class GrammarConstraint:
    origin: LLMatcher  # shared, and never advanced
    vocabulary: Vocabulary
    stop_token_ids: tuple[int, ...]
    budget: Budget

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self.origin.deep_copy(), self.vocabulary, self.stop_token_ids, self.budget)


class GrammarMatcher:
    """llguidance knows one end token. The request's stop tokens take its place, so one compilation serves them all."""

    def __init__(
        self, matcher: LLMatcher, vocabulary: Vocabulary, stop_token_ids: tuple[int, ...], budget: Budget
    ) -> None:
        self._matcher = matcher
        self._size = vocabulary.size
        self._known = vocabulary.tokenizer.vocab_size
        self._end = vocabulary.tokenizer.eos_token
        self._stops = frozenset(stop_token_ids or (self._end,))
        self._nothing = bytes(-(-self._size // 32) * 4)
        self._ended = False
        self._budget, self._draft_budget = budget, budget.for_drafts()

    def mask(self) -> bytes:
        return self._mask(self._budget)

    def _mask(self, budget: Budget) -> bytes:
        bits = bytearray(self._nothing)
        may_end = True
        if not self._ended:
            allowed = budget.spend(self._matcher.compute_bitmask)
            if self._matcher.is_error():
                raise _failure(self._matcher)
            may_end = bool(allowed[self._end >> 3] >> (self._end & 7) & 1)
            count = min(len(allowed), -(-self._size // 8))
            bits[:count] = allowed[:count]
            if self._size & 7:
                bits[self._size >> 3] &= (1 << (self._size & 7)) - 1
        if self._end < self._size:
            bits[self._end >> 3] &= ~(1 << (self._end & 7))
        for token in self._stops:
            bit = 1 << (token & 7)
            bits[token >> 3] = bits[token >> 3] | bit if may_end else bits[token >> 3] & ~bit
        if bits == self._nothing:
            raise RequestError(
                "The grammar can only go on with a token that would stop the output. Remove it from `stop_token_ids`."
            )
        return bytes(bits)

    def advance(self, token: int) -> None:
        self._budget.check()  # if it is spent, a thread that was left behind may still hold the matcher
        stops = token in self._stops
        if self._ended and stops:
            return
        if self._ended or not (stops or 0 <= token < self._known):
            raise RequestError(f"The grammar does not allow token {token} here.")
        if stops and self._matcher.is_accepting():
            self._ended = True
        elif self._matcher.consume_token(self._end if stops else token):
            self._ended = stops
        else:
            raise _failure(self._matcher)

    def masks_after(self, drafts: Sequence[int], mask: bytes) -> list[bytes]:
        masks: list[bytes] = []
        for token in drafts:
            if not self._draft_budget or token in self._stops or not mask[token >> 3] >> (token & 7) & 1:
                break
            self.advance(token)
            masks.append(mask := self._mask(self._draft_budget))
        if masks and not self._matcher.rollback(len(masks)):
            raise _failure(self._matcher)
        return masks


def _failure(matcher: LLMatcher) -> RequestError:
    return refusal(matcher.get_error())


def refusal(error: str, subject: str = "The grammar") -> RequestError:
    """An error of llguidance's, for the client."""
    cause = error.replace("<non-verbose/>", "").strip()
    if cause.startswith("NoExtension"):
        return RequestError(f"{subject} cannot be satisfied: it reaches a point where no text can follow.")
    if "retrieving it failed" in cause:
        return RequestError(f"{subject} has a $ref to another document, which is never fetched. Move it into $defs.")
    problem = "is too costly" if _OVER_LIMIT.search(cause.partition("\n")[0]) else "cannot be used"
    return RequestError(f"{subject} {problem}: {cause[:_MAX_CAUSE_CHARS]}")
