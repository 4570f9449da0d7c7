"""What the engine is asked to do, and what it answers. Everything here is in token ids, and already checked."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from rayllm.errors import Reason
from rayllm.protocol.argument_syntax import ArgumentSyntax
from rayllm.protocol.channel import Address


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose tokens. The defaults change nothing."""

    seed: int  # 0 <= seed < 2**63
    temperature: float = 1.0  # 0 is greedy; otherwise at least 1e-5
    top_k: int = 0  # 0 is no filter; otherwise below the vocabulary size
    top_p: float = 1.0  # above 0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    repetition_penalty: float = 1.0  # over the prompt and the output
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()  # the model's end tokens too, unless the client ignores them
    min_tokens: int = 0  # stop tokens cannot be drawn until the output has this many tokens
    logprobs: int | None = None  # alternatives to report beside each output token
    prompt_logprobs: int | None = None  # the same, for each prompt token after the first


@dataclass(frozen=True, slots=True)
class SchemaSource:
    """Where a grammar's JSON schema came from."""

    tool: str = ""  # whose parameters it describes, if not the answer
    strict: bool = False  # it is refused unless all of it can be enforced


@dataclass(frozen=True, slots=True)
class Grammar:
    """A constraint on the output. `text` is a JSON schema, a regular expression, or a Lark or GBNF grammar."""

    kind: Literal["json_schema", "regex", "grammar"]
    text: str
    wrapper: str = ""  # a Lark grammar for the whole reply, reasoning included, in which `@answer` stands for `text`
    sources: tuple[SchemaSource, ...] = ()  # of the JSON schemas in `text`, in order, if they are known
    has_calls: bool = False  # `text` is of tool calls, and has the markers of any answer that it allows beside them
    argument_syntax: ArgumentSyntax | None = None  # in which the tools' schemas are enforced, if that is not JSON
    marker_tokens: tuple[tuple[str, int], ...] = ()  # the text and id of each of its markers that is a token


@dataclass(frozen=True, slots=True)
class CrashRecord:
    """The engine crashes that a request may have caused."""

    crashes: int = 1  # that it was in, since it last made real progress
    alone: int = 0  # of those, the latest that it was alone in, with no unexplained crash between them
    at_one_place: int = 0  # of those, the latest that came at `place`
    place: tuple[int, int] = (0, 0)  # the positions that it was computing when it last crashed alone: first, end
    control_s: float = 0.0  # that an engine must stay up without it, before it runs again


@dataclass(frozen=True, slots=True)
class Choice:
    """One sequence to generate."""

    index: int  # unique in its request
    prompt: tuple[int, ...]  # not empty
    max_tokens: int  # 0 only scores or pools the prompt; len(prompt) + max_tokens <= max_model_len
    draw: int = 0  # which of its prompt's `n` choices this is: part of the sampling noise's key
    output: tuple[int, ...] = ()  # tokens delivered before a resume; they count towards max_tokens
    crash_record: CrashRecord | None = None  # its request's, if it was running when a replica died


@dataclass(frozen=True, slots=True)
class Adapter:
    """One version of a LoRA adapter. A request carries all that a replica needs to load it."""

    name: str
    path: str  # a folder that every node has, or a hub name
    key: str  # a hash of its files
    revision: str | None = None


@dataclass(frozen=True, slots=True)
class Image:
    key: str  # a hash of the file
    data: bytes = field(repr=False)  # the file
    spans: tuple[tuple[int, int], ...] = ()  # the runs of its placeholders in the prompt: first position, length
    grid: tuple[int, ...] = ()  # under M-RoPE, their rows and columns

    @property
    def tokens(self) -> int:
        return sum(length for _, length in self.spans)

    @property
    def end(self) -> int:
        return sum(self.spans[-1])


@dataclass(frozen=True, slots=True)
class KVSource:
    """Another replica, which has a request's KV blocks or will compute them."""

    address: Address  # of its driver
    computes: bool = False
    min_tokens: int = 2  # it is not asked unless so many are left to compute
    collective: bool = False  # by torch.distributed, and not by TCP


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    choices: tuple[Choice, ...]
    sampling: Sampling
    grammar: Grammar | None = None
    cache_salt: str = ""  # requests share cached prefixes only when their salts are equal
    tenant: str = ""  # names the API key. Tenants share a busy engine by their weights
    priority: int = 0  # among its tenant's requests; lower goes first
    timeout_s: float | None = None  # the time left until its deadline, if it has one
    resumed: bool = False  # another replica admitted it, so it cannot be refused for load
    adapter: Adapter | None = None
    images: tuple[Image, ...] = ()  # in order. All its choices then have one prompt
    weight: float = 1.0  # its tenant's
    kv_source: KVSource | None = None
    keeps_tail: bool = False  # it is computed for another replica, which will want its last, partial block too

    @property
    def cache_identity(self) -> bytes:
        """All that, beside the tokens, must be equal for two requests to share a cached prefix."""
        salt = self.cache_salt.encode(errors="surrogatepass")
        return salt + b"\xff" + self.adapter.key.encode() if self.adapter else salt  # no text has that byte

    def images_between(self, start: int, end: int) -> bytes:
        """Names those that begin at these positions. From there on, they are part of the cache identity too."""
        return "".join(image.key for image in self.images if start <= image.spans[0][0] < end).encode()


@dataclass(frozen=True, slots=True)
class Limits:
    """What a loaded engine accepts."""

    max_model_len: int
    vocab_size: int  # ids that the model has embeddings for


@dataclass(slots=True)
class Usage:
    prompt_tokens: int  # each prompt once, whatever `n` is
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # of the completion tokens


class Event(StrEnum):
    ADMITTED = "admitted"  # once for a request, before anything else
    REFUSED = "refused"  # in place of that
    QUEUED = "queued"  # the request still waits, and its place has changed
    STARTED = "started"  # the choice has left the queue, for the first time or again
    PREEMPTED = "preempted"
    INTERRUPTED = "interrupted"  # by a fault of the engine; it will go on
    CRASH_CANDIDATE = "crash_candidate"
    HANDED_OVER = "handed_over"  # the replica is draining. The whole request must go on elsewhere


@dataclass(frozen=True, slots=True)
class Note:
    """Something that happened to a choice, other than a token."""

    event: Event
    ahead: int = 0  # ADMITTED: the sequences that were waiting already. QUEUED: the requests before it
    retry_after_s: float | None = None  # REFUSED
    crash_record: CrashRecord | None = None  # CRASH_CANDIDATE: the request's record, if the replica dies next
    replica: str = ""  # ADMITTED, as the ingress passes it on
    kv_source: KVSource | None = None  # HANDED_OVER: where its blocks are, if it has any


# These two are made for every token, so they are named tuples: several times cheaper to build and to encode.


class TokenLogprobs(NamedTuple):
    """The model's own distribution at one position, before penalties, masks and temperature."""

    logprob: float  # of the token that stands there
    rank: int  # of that token, from 1
    top_ids: tuple[int, ...]  # most likely first
    top_logprobs: tuple[float, ...]


class Output(NamedTuple):
    """An update on one choice. A stop token is delivered like any other, in the output that ends with STOP."""

    request_id: str
    choice: int  # a Choice.index
    tokens: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprobs, ...] = ()  # one for each token, if asked for
    reason: Reason | None = None  # set on a choice's last output
    message: str = ""  # for the client, when the reason is not STOP or LENGTH
    cached_tokens: int = 0  # on a choice's first output only: prompt tokens found in the prefix cache
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # on a choice's first output only: len(prompt) - 1 entries
    note: Note | None = None  # an output with a note has no tokens, and a reason only if it is a refusal
    pooled: bytes = b""  # on the last output of a model that embeds or scores: little-endian float32
