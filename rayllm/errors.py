"""Why a request ends, and the errors that rayllm raises on purpose."""

from enum import StrEnum


class Reason(StrEnum):
    """Every request ends for exactly one of these."""

    STOP = "stop"
    LENGTH = "length"
    INVALID_REQUEST = "invalid_request"
    OVERLOADED = "overloaded"
    RATE_LIMITED = "rate_limited"
    CLIENT_DISCONNECTED = "client_disconnected"
    CLIENT_TOO_SLOW = "client_too_slow"
    CANCELLED = "cancelled"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    REQUEST_FAILED = "request_failed"
    POISON_REQUEST = "poison_request"
    ENGINE_UNAVAILABLE = "engine_unavailable"
    INGRESS_LOST = "ingress_lost"
    PROXY_LOST = "proxy_lost"
    SHUTDOWN = "shutdown"


class ConfigError(ValueError):
    """Start-up cannot go on. The message names the setting or cause, and the remedy."""


class TransientError(ConfigError):
    """The hub or a disk kept failing in a way that may yet pass, so a later start is worth trying."""


class EngineError(RuntimeError):
    """The engine or one of its workers failed."""


class RequestError(Exception):
    """One request was refused or failed. The message is fit to show to its client."""

    def __init__(
        self,
        message: str,
        reason: Reason = Reason.INVALID_REQUEST,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message, reason, param, code, retry_after_s)  # all in `args`, so Ray can carry it
        self.message = message
        self.reason = reason
        self.param = param
        self.code = code
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return self.message
