"""Requests that were found to crash the engine, which are refused for a while."""

from collections.abc import Mapping
from dataclasses import replace
from hashlib import blake2b

from rayllm.protocol.codec import encode
from rayllm.protocol.request import Choice, Request

REFUSE_FOR_S = 600.0
MAX_ENTRIES = 1024


def fingerprint(request: Request) -> str:
    """Leaves out any progress, and the seed and the cache salt: a client could change those to get round the list."""
    prompts = sorted({(choice.prompt, choice.max_tokens) for choice in request.choices})
    choices = tuple(Choice(0, prompt, max_tokens) for prompt, max_tokens in prompts)
    essence = Request("", choices, replace(request.sampling, seed=0), request.grammar)
    identity = replace(request, cache_salt="").cache_identity + "".join(each.key for each in request.images).encode()
    return blake2b(encode(essence) + identity, digest_size=16).hexdigest()


class PoisonList:
    """Each replica and the supervisor keep one, and exchange them, so the list outlives any one of them."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}  # Unix time

    def add(self, request: Request, now: float) -> None:
        self.merge({fingerprint(request): now + REFUSE_FOR_S}, now)

    def refuses(self, request: Request, now: float) -> bool:
        return bool(self._until) and self._until.get(fingerprint(request), 0.0) > now

    def merge(self, entries: Mapping[str, float], now: float) -> None:
        latest_last = sorted([*self._until.items(), *entries.items()], key=lambda entry: entry[1])
        live = {name: until for name, until in latest_last if until > now}
        self._until = dict(list(live.items())[-MAX_ENTRIES:])

    def entries(self) -> dict[str, float]:
        return dict(self._until)
