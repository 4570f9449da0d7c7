"""An error's HTTP status, and its body in each dialect."""

from typing import Any

from rayllm.errors import Reason, RequestError

THREAD_NOT_FOUND = "thread_not_found"

_STATUS_OF_REASON = {
    Reason.INVALID_REQUEST: 400,
    Reason.CLIENT_TOO_SLOW: 408,
    Reason.POISON_REQUEST: 422,
    Reason.OVERLOADED: 429,
    Reason.RATE_LIMITED: 429,
    Reason.CANCELLED: 499,
    Reason.ENGINE_UNAVAILABLE: 503,
    Reason.SHUTDOWN: 503,
    Reason.DEADLINE_EXCEEDED: 504,
}
_STATUS_OF_CODE = {
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "admin_key_required": 403,
    "model_not_allowed": 403,
    "model_not_found": 404,
    "replica_not_found": 404,
    "request_not_found": 404,
    "response_not_found": 404,
    "previous_response_not_found": 404,
    THREAD_NOT_FOUND: 404,
    "unknown_url": 404,
    "method_not_allowed": 405,
    "last_replica": 409,
    "request_too_large": 413,
    "unsupported_encoding": 415,
}
_SHARED_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _SHARED_TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}


def status_of(error: RequestError) -> int:
    return _STATUS_OF_CODE.get(error.code or "") or _STATUS_OF_REASON.get(error.reason, 500)


def openai_error(error: RequestError) -> dict[str, Any]:
    return {"error": _details(error, _SHARED_TYPES, "server_error")}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    for_sdk = {"details": {"error_code": error.code}} if error.code == THREAD_NOT_FOUND else {}
    return {"type": "error", "error": _details(error, _ANTHROPIC_TYPES, "api_error") | for_sdk}


def _details(error: RequestError, types: dict[int, str], servers_fault: str) -> dict[str, Any]:
    status = status_of(error)
    return {
        "message": error.message.encode(errors="replace").decode(),  # a library's message can quote anything
        "type": types.get(status, servers_fault if status >= 500 else "invalid_request_error"),
        "param": error.param,
        "code": error.code or error.reason.value,
    }
