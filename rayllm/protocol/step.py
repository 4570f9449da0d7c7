"""What a driver and its workers say to each other.

Start-up: each worker sends Hello and gets Load. With several ranks, rank 0 sends Rendezvous, which the driver
passes on to the others. Each sends Progress throughout, and then Ready.
A worker that gets Check in place of Load sends Finding and Progress, and then Checked.

Serving: every rank gets every SchedulerOutput and its Masks, in order. Rank 0 of the last stage alone answers, with a
ModelRunnerOutput.
Each repeats its last Progress now and then while it computes. Prefetch may come at any time, and rank 0 answers each of
its items with Prefetched. So may KVRead: see transfer.py.

A worker that raises sends Failed and exits. It also exits when the channel closes.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from rayllm.config import ModelConfig
from rayllm.protocol.cache import KVPool
from rayllm.protocol.channel import Address
from rayllm.protocol.keeper import Damage, KeeperAddress
from rayllm.protocol.request import Adapter, Image, Limits, Sampling, TokenLogprobs
from rayllm.protocol.speculation import Proposal, Speculated, SpeculationLimits
from rayllm.protocol.startup import Checked, Finding, Progress
from rayllm.protocol.transfer import KVRead, KVReadDone

Together = Literal["nothing", "images", "prompts"]  # the tokens that see each other, and so must be in one step


@dataclass(frozen=True, slots=True)
class Hello:
    rank: int
    pid: int


@dataclass(frozen=True, slots=True)
class Load:
    config: ModelConfig
    calibrate: bool = True  # time some steps, for a driver that does not yet know what they cost
    nvls: bool = True
    keepers: tuple[KeeperAddress, ...] = ()  # by rank. Without them, the weights and the KV cache die with the worker
    standby: bool = False  # another group may be serving: attach to the kept memory or fail, and never load
    transfers: bool = False  # listen for the workers of other replicas


@dataclass(frozen=True, slots=True)
class Check:
    """Run the preflight alone. The config's model is not read."""

    config: ModelConfig
    nvls: bool = True


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """Where rank 0 keeps the process group's store."""

    host: str
    port: int


@dataclass(frozen=True, slots=True)
class Ready:
    """The worker has loaded, compiled and allocated everything, and has run steps. All ranks report the same pool."""

    limits: Limits
    pool: KVPool  # holds at least one sequence of max_model_len tokens
    max_num_batched_tokens: int
    device: str
    dtype: str
    notices: tuple[str, ...] = ()  # for the operator, such as a lowered max_model_len
    timings: tuple[tuple[int, float], ...] = ()  # (a prompt's tokens, the seconds of its step)
    # Equal between two starts exactly when every rank has the same KV memory, swap space and pool. Empty if not kept.
    kv_id: str = ""
    speculation: SpeculationLimits | None = None
    draft_timings: tuple[tuple[Proposal, float], ...] = ()  # each with its seconds
    together: Together = "nothing"
    encoding_tokens: int = 0  # of images, whose encodings it has room to keep
    generates: bool = True  # and does not embed or score
    kv_format: str = ""  # equal between two replicas only if their blocks mean the same
    kv_address: Address | None = None  # this rank's


@dataclass(frozen=True, slots=True)
class Failed:
    message: str
    bad_config: bool  # a ConfigError: trying again will not help
    stack: str = ""  # of an unforeseen error in start-up
    damage: Damage = "none"


@dataclass(frozen=True, slots=True)
class Admission:
    """A sequence takes over a row of the worker's tables, whatever the row held, with empty block tables."""

    row: int  # below max_num_seqs
    tokens: tuple[int, ...]  # the prompt, then any output so far
    prompt_len: int
    draw: int
    sampling: Sampling
    samples: bool = True  # False for a sequence that is only scored
    adapter: tuple[str, int] | None = None  # its key, and its slot
    images: tuple[Image, ...] = ()  # without their files


class NewBlocks(NamedTuple):
    """The end of one of a row's block tables. Entries that are skipped lie before the group's window."""

    row: int
    blocks: tuple[int, ...]
    group: int = 0
    start: int = 0  # the entry that the first of them goes in


class StateRole(IntEnum):
    WORKING = 0  # each step reads the row's recurrent state here, and leaves it here
    SOURCE = 1  # but the step that starts at `position` reads it here. At position 0 the state is all zeros
    CHECKPOINT = 2  # the step that reaches `position` also writes the state at that position here


READ_ONLY = -2  # on the device, as the position of WORKING: the step verifies drafts, and leaves the state as it is


class StateBlocks(NamedTuple):
    """Where a row's recurrent state is, until the row is admitted again or the role is given to other blocks."""

    row: int
    role: StateRole
    position: int
    blocks: tuple[int, ...]  # the pool's `state_blocks`: an equal run for each group of layers with state


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    """One step, as a difference from the last.

    Row `rows[i]` computes the `counts[i]` tokens from position `starts[i]`. If that reaches the row's last token,
    the worker samples one more and appends it to the row, so the next step can be scheduled before this one's
    output is known. A row with `prompt_logprobs` also scores each prompt token that follows a computed one.

    Once a row has had drafts, its `starts` are upper bounds: it goes on from its last token.
    """

    epoch: int  # rises when the driver starts afresh; it then admits every row anew
    step: int
    rows: list[int]
    starts: list[int]
    counts: list[int]
    admissions: tuple[Admission, ...] = ()  # applied first
    new_blocks: tuple[NewBlocks, ...] = ()
    masked_rows: tuple[int, ...] = ()  # if any, the next message is this step's Masks: read it just before sampling
    # Copies of whole KV blocks, as (device block, host block). All go out, then all come in, then the step runs.
    swap_out: tuple[tuple[int, int], ...] = ()
    swap_in: tuple[tuple[int, int], ...] = ()
    state_blocks: tuple[StateBlocks, ...] = ()
    drafts: tuple[int, ...] = ()  # for the first rows: how many of their `counts` are drafts
    proposals: tuple[Proposal, ...] = ()
    first_tokens: tuple[int, ...] = ()  # for a pipeline, whose first stage samples nothing: each row's, at its start


@dataclass(frozen=True, slots=True)
class Masks:
    """The tokens that each of a step's `masked_rows` may sample, in that order, and then after each of its drafts.

    A row has ceil(vocab_size / 32) little-endian 32-bit words; bit `t % 32` of word `t // 32` allows token `t`.
    Empty bits mask nothing: the driver has abandoned the step, and will drop its result.
    """

    bits: bytes


@dataclass(frozen=True, slots=True)
class ModelRunnerOutput:
    epoch: int
    step: int
    counts: list[int]  # tokens sampled for each of the step's rows, in its order: one more for each accepted draft
    tokens: list[int]  # all of them, end to end
    elapsed_s: float
    logprobs: tuple[tuple[int, tuple[TokenLogprobs, ...]], ...] = ()  # (row, one for each token sampled)
    prompt_logprobs: tuple[tuple[int, tuple[TokenLogprobs, ...]], ...] = ()  # (row, from position start + 1 on)
    # (row, why): its hidden states or logits were not finite, or every token was ruled out. If it was due to
    # sample, it still gets a valid token, because a later step may already count on one.
    failures: tuple[tuple[int, str], ...] = ()
    speculated: Speculated | None = None
    pooled: tuple[tuple[int, bytes], ...] = ()  # (row, its `Output.pooled`)


@dataclass(frozen=True, slots=True)
class Prefetch:
    """What to forget, by key, and then what to prepare beside the steps. A new epoch forgets everything."""

    epoch: int
    drop: tuple[str, ...]
    adapters: tuple[Adapter, ...]
    images: tuple[Image, ...]


@dataclass(frozen=True, slots=True)
class Prefetched:
    """It is ready, or has failed. The step that needs it says which."""

    key: str
    elapsed_s: float


ToWorker = Load | Check | Rendezvous | SchedulerOutput | Masks | Prefetch | KVRead
ToDriver = (
    Hello | Rendezvous | Progress | Finding | Checked | Ready | Failed | ModelRunnerOutput | Prefetched | KVReadDone
)
