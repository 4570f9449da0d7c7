"""Whether a team may make one more request. It has no I/O, and Unix time is an argument.

Each ingress keeps account of what it has let a team use. The ledger has a copy of every account, and decides on their
sum. So a lost message is made good by the next, and a new ledger learns all from the ingresses.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from rayllm.serve.teams.keys import Team

WINDOW_S = 60
SILENT_S = 5.0  # after which an ingress is taken to hold no open request
LEARNING_S = 3.0  # for which a new ledger may not have heard from every ingress

Limit = Literal["requests_per_minute", "tokens_per_minute", "max_concurrent_requests"]


@dataclass(slots=True)
class Account:
    """Amounts are kept by the second in which they stop counting."""

    requests: Counter[int] = field(default_factory=Counter)
    tokens: Counter[int] = field(default_factory=Counter)
    open: int = 0

    def __bool__(self) -> bool:
        return bool(self.open or self.requests or self.tokens)

    def expire(self, now: float) -> None:
        for amounts in self.requests, self.tokens:
            for second in [each for each in amounts if each <= now]:
                del amounts[second]

    def charge(self, tokens: int, until: int) -> None:
        self.requests[until] += 1
        self.tokens[until] += tokens
        self.open += 1

    def settle(self, unused: int, until: int) -> None:
        self.open -= 1
        if until in self.tokens:
            self.tokens[until] -= min(unused, self.tokens[until])

    def overrun(self, tokens: int, limit: int, now: float) -> None:
        """Tokens beyond a charge count from now, and for longer if there are more than a minute allows."""
        minutes = max(1, (self.tokens.total() + tokens) / limit)
        self.tokens[math.ceil(now + WINDOW_S * minutes)] += tokens


class Ask(NamedTuple):
    team: Team
    tokens: int  # that the request is expected to use


class Room(NamedTuple):
    limit: int
    remaining: int
    reset_s: float  # until all that has been used stops counting


class Verdict(NamedTuple):
    until: int  # when its charge stops counting
    rooms: dict[str, Room]  # for "requests" and "tokens", where they are limited
    exceeded: Limit | None = None
    retry_after_s: float = 0.0


def decide(ask: Ask, own: Account, others: Collection[Account], now: float) -> Verdict:
    """Charges `own` if the request may go ahead."""
    team, accounts, until = ask.team, (own, *others), math.ceil(now) + WINDOW_S
    for account in accounts:
        account.expire(now)
    windows: list[tuple[Limit, str, int | None, int]] = [
        ("requests_per_minute", "requests", team.requests_per_minute, 1),
        ("tokens_per_minute", "tokens", team.tokens_per_minute, ask.tokens),
    ]

    def used(unit: str) -> Counter[int]:
        return sum((getattr(account, unit) for account in accounts), Counter())

    waits = {name: _wait_s(used(unit), limit - more, now) for name, unit, limit, more in windows if limit}
    if sum(account.open for account in accounts) >= (team.max_concurrent_requests or math.inf):
        waits["max_concurrent_requests"] = 1.0
    exceeded = max((name for name in waits if waits[name]), key=waits.__getitem__, default=None)
    if exceeded is None:
        own.charge(ask.tokens, until)
    rooms = {unit: _room(used(unit), limit, now) for _, unit, limit, _ in windows if limit}
    return Verdict(until, rooms, exceeded, waits[exceeded] if exceeded else 0.0)


def share_of(team: Team, ingresses: int) -> Team:
    """The limits for one ingress that must decide alone."""

    def part(limit: int | None) -> int | None:
        return limit and math.ceil(limit / ingresses)

    return replace(
        team,
        requests_per_minute=part(team.requests_per_minute),
        tokens_per_minute=part(team.tokens_per_minute),
        max_concurrent_requests=part(team.max_concurrent_requests),
    )


class Accounts:
    """The ledger's copies."""

    def __init__(self) -> None:
        self._accounts: dict[str, dict[str, Account]] = {}  # by tenant, and then by ingress
        self._heard_at: dict[str, float] = {}

    def exchange(self, ingress: str, changed: Mapping[str, Account], asks: Sequence[Ask], now: float) -> list[Verdict]:
        self._heard_at[ingress] = now
        for silent in [name for name, at in self._heard_at.items() if now - at > SILENT_S]:
            self.lose(silent, now)
        for tenant, account in changed.items():
            self._accounts.setdefault(tenant, {})[ingress] = account
        verdicts = []
        for ask in asks:
            accounts = self._accounts.setdefault(ask.team.tenant, {})
            others = [account for name, account in accounts.items() if name != ingress]
            verdicts.append(decide(ask, accounts.setdefault(ingress, Account()), others, now))
        return verdicts

    def lose(self, ingress: str, now: float) -> None:
        """Its open requests have ended. What they used still counts."""
        self._heard_at.pop(ingress, None)
        for tenant, accounts in list(self._accounts.items()):
            if ingress in accounts:
                accounts[ingress].open = 0
            for account in accounts.values():
                account.expire(now)
            self._accounts[tenant] = {name: account for name, account in accounts.items() if account}


def _wait_s(amounts: Counter[int], allowed: int, now: float) -> float:
    """Until no more than `allowed` counts, or else nothing does."""
    total, wait_s = amounts.total(), 0.0
    for second in sorted(amounts):
        if total <= allowed:
            break
        total, wait_s = total - amounts[second], second - now
    return wait_s


def _room(amounts: Counter[int], limit: int, now: float) -> Room:
    return Room(limit, max(0, limit - amounts.total()), max(amounts, default=now) - now)
