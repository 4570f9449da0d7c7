"""A request as the collector and the log know it, and the sentence that says what became of it."""

from enum import Enum
from typing import NamedTuple

from rayllm.errors import Reason

LIKELY_TIMEOUT_S = 5.0  # a client that leaves after this much silence has probably timed out


def named_tenant(name: str) -> str:
    """The tenant of a key without a name is a hash, which has no `@`."""
    return f"@{name}"


def key_name(tenant: str | None) -> str:
    """Empty for a key without a name, whose hash is never shown."""
    return tenant[1:] if tenant and tenant.startswith("@") else ""


class Phase(Enum):
    RECEIVING = "receiving the body"
    PREPARING = "checking and tokenizing"
    LOADING = "waiting for the model to load"
    ADMISSION = "waiting for admission"
    QUEUED = "queued"
    PREFILL = "computing the prompt"
    DECODING = "generating"
    RECOVERING = "waiting for the engine to recover"
    REPLYING = "sending the reply"

    __hash__ = object.__hash__  # Enum's own is written in Python, and each entry needs six


_ENDINGS = {
    Reason.STOP: "the model finished",
    Reason.LENGTH: "the token limit ended it",
    Reason.INVALID_REQUEST: "the server refused it as invalid",
    Reason.OVERLOADED: "the server refused it for lack of room",
    Reason.RATE_LIMITED: "the server refused it at a limit of its API key",
    Reason.CLIENT_DISCONNECTED: "the client closed the connection",
    Reason.CLIENT_TOO_SLOW: "the server gave up on a client that stalled",
    Reason.CANCELLED: "it was cancelled",
    Reason.DEADLINE_EXCEEDED: "the server ended it at its deadline",
    Reason.REQUEST_FAILED: "the server failed it",
    Reason.POISON_REQUEST: "the server refused it because it crashes the engine",
    Reason.ENGINE_UNAVAILABLE: "the server had no engine for it",
    Reason.INGRESS_LOST: "its ingress replica died",
    Reason.PROXY_LOST: "the HAProxy process that held its connection died",
    Reason.SHUTDOWN: "the server shut down",
}


class Entry(NamedTuple):
    """Of what a client wrote it holds only the id. A named tuple, because each open request makes one every second."""

    id: str
    route: str
    tenant: str | None  # "" when the API is open; None until a key has been accepted
    model: str | None
    received_at: float  # Unix time
    phase: Phase  # the last, if it has ended
    reason: Reason | None = None
    detail: str = ""
    duration_s: float = 0.0
    silence_s: float = 0.0  # for which the client has had no output
    queue_s: float = 0.0
    prefill_s: float = 0.0
    decode_s: float = 0.0
    recovery_s: float = 0.0
    first_token_s: float | None = None
    ahead: int | None = None  # requests before it in the queue, while it is there
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    recoveries: int = 0
    trace_id: str | None = None
    client_request_id: str | None = None  # printable ASCII without spaces. Many requests may have the same
    replicas: tuple[str, ...] = ()  # that admitted it, in order

    def sentence(self) -> str:
        if self.reason is None:
            text = f"it has been open for {self.duration_s:.2f} s, and is {self._place()}"
        elif self.reason is Reason.STOP and not self.prompt_tokens:
            text = f"the server answered after {self.duration_s:.2f} s"
        else:
            text = f"{_ENDINGS[self.reason]} after {self.duration_s:.2f} s"
            if self.reason not in (Reason.STOP, Reason.LENGTH):
                text += f", {'still' if self.phase is Phase.QUEUED else 'while'} {self._place()}"
        if self.prompt_tokens:
            text += f", with {self.prompt_tokens} prompt and {self.output_tokens} output tokens"
        if self.detail:
            text += f" ({self.detail})"
        if self.reason is Reason.CLIENT_DISCONNECTED and self.silence_s >= LIKELY_TIMEOUT_S:
            text += "; a client timeout is the likely cause"
        return text

    def line(self) -> str:
        """For the log."""
        text = f"{self.id} {self.route}{f' {self.model}' if self.model else ''} {self.reason}: {self.sentence()}."
        if self.prefill_s or self.decode_s:
            text += f" Queue {self.queue_s:.2f} s, prefill {self.prefill_s:.2f} s, decode {self.decode_s:.2f} s."
        extras = {"Cached tokens": self.cached_tokens, "Preemptions": self.preemptions, "Recoveries": self.recoveries}
        names = {"Key": key_name(self.tenant), "Replicas": ", ".join(self.replicas)}
        text += "".join(f" {name}: {value}." for name, value in (extras | names).items() if value)
        return f"{text} Client's id: {self.client_request_id}" if self.client_request_id else text

    def document(self) -> dict[str, object]:
        """For JSON."""
        sentence = self.sentence()
        fields = {name: round(value, 4) if type(value) is float else value for name, value in self._asdict().items()}
        del fields["tenant"], fields["detail"], fields["silence_s"]
        front = {"id": self.id, "reason": self.reason, "explanation": f"{sentence[0].upper()}{sentence[1:]}."}
        return front | fields | {"phase": self.phase.name.lower(), "key_name": key_name(self.tenant) or None}

    def _place(self) -> str:
        if self.phase is not Phase.QUEUED or self.ahead is None:
            return self.phase.value
        if not self.ahead:
            return "queued, and next in line"
        return f"queued behind {self.ahead} request{'s' * (self.ahead > 1)}"
