"""One step, from its first sequence until its output is committed."""

from dataclasses import dataclass, field
from typing import Literal

from rayllm.core.kv.swap import Copies
from rayllm.core.sequence import Sequence
from rayllm.protocol.speculation import Proposal
from rayllm.protocol.step import Admission, NewBlocks, SchedulerOutput, StateBlocks


@dataclass(slots=True)
class ScheduledBatch:
    epoch: int
    step: int
    budget: int  # tokens that may still be added
    trial: bool = False  # it runs only crash candidates, to see whether they crash the engine
    decoding: int = 0  # its first sequences, which get one token each, and any drafts
    lacked: Literal["rows", "blocks"] | None = None  # what kept a waiting sequence from starting
    sequences: list[Sequence] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    new_blocks: list[NewBlocks] = field(default_factory=list)
    state_blocks: list[StateBlocks] = field(default_factory=list)
    masked: list[Sequence] = field(default_factory=list)  # those whose masks are still to be sent
    drafts: list[int] = field(default_factory=list)  # of its first sequences
    proposals: list[Proposal] = field(default_factory=list)
    draft_work: tuple[int, ...] = ()  # the `Work` of the proposals
    first_tokens: tuple[int, ...] = ()

    def add(self, sequence: Sequence, count: int, completes: bool) -> None:
        self.budget -= count
        self.sequences.append(sequence)
        self.starts.append(sequence.num_computed_tokens)
        self.counts.append(count)
        sequence.num_computed_tokens += count
        sequence.steps_in_flight += 1
        if sequence.new_blocks:
            self.new_blocks += sequence.new_blocks
            sequence.new_blocks = []
            if not sequence.announced:
                self.admissions.append(sequence.admission())
                sequence.announced = True
        if completes and sequence.choice.max_tokens:
            sequence.num_placeholders += 1
            if sequence.constraint is not None:
                self.masked.append(sequence)

    def add_drafts(self, index: int, count: int) -> None:
        """To the sequences in their order."""
        sequence = self.sequences[index]
        self.budget -= count
        self.drafts += [0] * (index - len(self.drafts)) + [count]
        self.counts[index] += count
        sequence.num_computed_tokens += count
        sequence.num_placeholders += count
        sequence.num_drafts += count

    def output(self, swap_out: Copies, swap_in: Copies) -> SchedulerOutput:
        return SchedulerOutput(
            self.epoch,
            self.step,
            [sequence.row for sequence in self.sequences],
            self.starts,
            self.counts,
            tuple(self.admissions),
            tuple(self.new_blocks),
            tuple(sequence.row for sequence in self.masked),
            swap_out,
            swap_in,
            tuple(self.state_blocks),
            tuple(self.drafts),
            tuple(self.proposals),
            self.first_tokens,
        )
