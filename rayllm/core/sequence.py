"""The scheduler's record of one choice of a request."""

import math
from array import array
from dataclasses import replace

from rayllm.core.speculation.drafting import Drafting
from rayllm.errors import RequestError
from rayllm.protocol.constraint import Constraint, Matcher
from rayllm.protocol.request import Choice, Request, TokenLogprobs
from rayllm.protocol.step import Admission, NewBlocks


class Sequence:
    """There are no phases: whenever all its tokens have been computed, one more is sampled."""

    __slots__ = (
        "adapter_slot",
        "announced",
        "arrival",
        "block_hashes",
        "block_tables",
        "cached_blocks",
        "cached_tokens",
        "choice",
        "constraint",
        "counted_import",
        "deadline",
        "drafting",
        "ended",
        "expected_len",
        "first_blocks",
        "held_before_import",
        "lost_in_crash",
        "lost_tokens",
        "matched",
        "matcher",
        "max_len",
        "new_blocks",
        "num_computed_tokens",
        "num_drafts",
        "num_placeholders",
        "num_slots",
        "passing_size",
        "prompt_logprobs",
        "request",
        "reserve",
        "row",
        "shared_blocks",
        "size",
        "skips_cache",
        "steps_in_flight",
        "stop_ids",
        "submitted_at",
        "tokens",
    )

    def __init__(
        self, request: Request, choice: Choice, constraint: Constraint | None, arrival: int, now: float
    ) -> None:
        self.request = request
        self.choice = choice
        self.constraint = constraint
        self.arrival = arrival
        self.submitted_at = now
        self.deadline = math.inf if request.timeout_s is None else now + request.timeout_s
        self.tokens = array("I", choice.prompt + choice.output)  # a list would be walked by the garbage collector
        self.max_len = len(choice.prompt) + choice.max_tokens
        self.stop_ids = frozenset(request.sampling.stop_token_ids)
        self.block_hashes: list[bytes] = []  # of its leading full blocks
        self.size = len(self.tokens)  # the tokens to prefill, going by the prefix cache when it was queued
        self.passing_size = self.size  # the same, counting a prefix that another has yet to compute
        self.expected_len = self.max_len  # a forecast of its final length
        self.lost_tokens = 0  # that were computed when it last lost its blocks
        self.lost_in_crash = False  # and not by preemption
        self.skips_cache = False  # it computes all its own blocks, so that a spoiled one is not held against it
        self.held_before_import = -1  # the tokens that the prefix cache had, if it has asked another replica for more
        self.counted_import = False
        self.ended = False
        self.reset()

    def reset(self) -> None:
        """Forget all that can be rebuilt from the tokens. Preemption and crash recovery both come to this."""
        self.row = -1
        self.adapter_slot = -1
        self.announced = False  # the workers have been sent its admission
        self.block_tables: list[list[int]] = []  # one for each cache group
        self.first_blocks: list[int] = []  # of each table: the first entry that it still holds
        self.new_blocks: list[NewBlocks] = []  # that the workers have not heard of
        self.num_slots = 0  # positions that all its tables reach
        self.reserve = 0  # blocks that it is expected to need, beyond those that it holds
        self.cached_blocks = 0  # leading blocks that came from, or were offered to, the prefix cache
        self.cached_tokens = 0  # that came from it
        self.shared_blocks = 0  # leading blocks that another sequence held when this one started
        self.num_computed_tokens = 0  # tokens whose keys and values are computed, or in a step in flight
        self.num_placeholders = 0  # tokens that steps in flight will sample
        self.num_drafts = 0  # in steps in flight. Both counts above take them all as accepted
        self.drafting: Drafting | None = None
        self.steps_in_flight = 0  # that use its row and blocks
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.matcher: Matcher | None = None
        self.matched = len(self.choice.prompt)  # tokens that the matcher has passed

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.choice.prompt)

    @property
    def num_uncomputed_tokens(self) -> int:
        """The tokens that a step could compute now: 1 while it decodes."""
        return len(self.tokens) + self.num_placeholders - self.num_computed_tokens

    @property
    def is_complete(self) -> bool:
        return self.has_output and (len(self.tokens) >= self.max_len or self.tokens[-1] in self.stop_ids)

    @property
    def needs_scores(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and not self.has_output

    def admission(self) -> Admission:
        choice, sampling = self.choice, self.request.sampling
        if self.has_output and sampling.prompt_logprobs is not None:
            sampling = replace(sampling, prompt_logprobs=None)  # they went out with the first token
        adapter = (self.request.adapter.key, self.adapter_slot) if self.request.adapter else None
        images, samples = tuple(replace(each, data=b"") for each in self.request.images), choice.max_tokens > 0
        return Admission(
            self.row, tuple(self.tokens), len(choice.prompt), choice.draw, sampling, samples, adapter, images
        )

    def masks(self, drafts: int) -> list[bytes]:
        """The tokens that its grammar allows next, and after each draft. All its sampled tokens must be committed."""
        assert self.constraint is not None
        if self.matcher is None:
            self.matcher, self.matched = self.constraint.start(), len(self.choice.prompt)
        for token in self.tokens[self.matched :]:
            self.matcher.advance(token)
        self.matched = len(self.tokens)
        masks = [self.matcher.mask()]
        if drafts and self.drafting:
            try:
                masks += self.matcher.masks_after(self.drafting.tokens[:drafts], masks[0])
            except RequestError:  # it fails later if its own text ever gets there
                self.matcher, self.drafting.stopped = None, True
        return masks + [bytes(len(masks[0]))] * (1 + drafts - len(masks))  # no draft is accepted that leads nowhere
