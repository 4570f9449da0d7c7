"""Made-up steps: to compile what serving will need, to measure its memory, and to time it.

Every block table points at the scratch block, so they need no pool, and spoil none that another group is serving from.
What they compute means nothing.
"""

from dataclasses import dataclass, replace

from rayllm.protocol.cache import BLOCK_SIZE
from rayllm.protocol.request import Sampling
from rayllm.protocol.speculation import Proposal, SpeculationLimits
from rayllm.protocol.step import Admission, ModelRunnerOutput, NewBlocks, SchedulerOutput
from rayllm.worker.model_runner import ModelRunner

_DEMANDING = Sampling(
    seed=0,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    presence_penalty=0.1,
    repetition_penalty=1.1,
    logit_bias=((0, 1.0),),
    logprobs=20,
    prompt_logprobs=20,
)


@dataclass(frozen=True, slots=True)
class WarmUp:
    runner: ModelRunner
    groups: int
    vocab_size: int
    scratch_block: int = 0
    speculation: SpeculationLimits | None = None
    generates: bool = True

    def run_every_path(self, rows: int, tokens: int, context: int) -> None:
        """Run `tokens` tokens over `rows` rows, of which the first reaches position `context`; then decode one row."""
        rows = min(rows, tokens)
        counts, spare = [], tokens - rows
        for _ in range(rows):
            counts.append(1 + min(spare, context - 1))
            spare -= counts[-1] - 1
        # Logprobs take the most memory when all rows but one want them, because those rows' logits are then copied.
        samplings = [_DEMANDING if self.generates else Sampling(seed=0)] * rows
        if rows > 1 and self.generates:
            samplings[-1] = replace(_DEMANDING, logprobs=None)
        self._run([context, *counts[1:]], counts, samplings, masked=self.generates)
        self._run([context], [1], [Sampling(seed=0, temperature=0)])
        if (limits := self.speculation) and (drafts := min(limits.max_tokens, limits.max_len - 4)) > 0:
            self._verify(max(1, min(rows, limits.max_step_tokens // (1 + drafts))), drafts, limits)

    def time_prompt(self, tokens: int) -> float:
        return self._run([tokens], [tokens], [Sampling(seed=0)]).elapsed_s

    def time_drafts(self, most: int) -> tuple[tuple[Proposal, float], ...]:
        """A draft model computes up to `most` tokens of a prompt."""
        if (limits := self.speculation) is None or (most := min(most, limits.max_len - 3)) < 2:
            return ()
        proposals = [Proposal(0, count) for count in (1, 1, 2)]
        if limits.method == "draft_model":
            proposals = [*(each._replace(behind=2, computes=2) for each in proposals), Proposal(0, 0, most, most)]
        outputs = (self._run([most], [1], [Sampling(seed=0)], proposals=(each,)).speculated for each in proposals)
        return tuple((each, output.draft_s) for each, output in zip(proposals, outputs, strict=True) if output)

    def _verify(self, count: int, drafts: int, limits: SpeculationLimits) -> None:
        """Propose for `count` rows, and verify. Their tokens are all alike, so that a lookup finds a draft."""
        if (drafts := min(drafts, limits.max_step_tokens - 1)) < 1:
            return
        rows, behind = list(range(count)), 2 * (limits.method == "draft_model")
        alike = [replace(_DEMANDING, prompt_logprobs=None, logit_bias=((0, 1e4),))] * count
        proposals = tuple(Proposal(row, drafts, behind, behind) for row in rows)
        self._run([2] * count, [1] * count, alike, masked=True, proposals=proposals)
        step = SchedulerOutput(0, 0, rows, [2] * count, [1 + drafts] * count, drafts=(drafts,) * count)
        self.runner.execute(step)

    def _run(
        self,
        lengths: list[int],
        counts: list[int],
        samplings: list[Sampling],
        masked: bool = False,
        proposals: tuple[Proposal, ...] = (),
    ) -> ModelRunnerOutput:
        """Each row computes its last `count` tokens."""
        slots = max(lengths) + max((1 + each.tokens for each in proposals), default=0)
        rows, table = list(range(len(lengths))), (self.scratch_block,) * -(-slots // BLOCK_SIZE)
        step = SchedulerOutput(
            epoch=0,
            step=0,
            rows=rows,
            starts=[length - count for length, count in zip(lengths, counts, strict=True)],
            counts=counts,
            admissions=tuple(
                Admission(row, (0,) * end, end, 0, samplings[row], self.generates) for row, end in enumerate(lengths)
            ),
            new_blocks=tuple(NewBlocks(row, table, group) for row in rows for group in range(self.groups)),
            masked_rows=tuple(rows) if masked else (),
            proposals=proposals,
        )
        return self.runner.execute(step, lambda: b"\xff" * (len(rows) * 4 * -(-self.vocab_size // 32)))
