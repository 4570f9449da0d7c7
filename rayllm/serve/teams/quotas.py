"""An ingress's side of the teams' limits: it asks the ledger before a limited team's request goes to a replica."""

import asyncio
import contextlib
import contextvars
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import NamedTuple

from rayllm.errors import Reason, RequestError
from rayllm.protocol.request import Request
from rayllm.serve.teams.keys import Team
from rayllm.serve.teams.limits import Account, Ask, Room, Verdict, decide, share_of
from rayllm.telemetry.record import Record

# Takes the accounts that have changed and the asks. Gives the verdicts and the number of ingresses, or None.
AskLedger = Callable[[dict[str, Account], list[Ask]], Awaitable[tuple[list[Verdict], int] | None]]
Headers = list[tuple[bytes, bytes]]

RATE_LIMIT_HEADERS = [
    f"x-ratelimit-{part}-{unit}" for unit in ("requests", "tokens") for part in ("limit", "remaining", "reset")
]

_HEARTBEAT_S = 1.0
_ENDING_S = 0.1  # for the news of a request's end to reach the ledger from another ingress
_REFUSAL_KEPT_S = 0.25  # so that a flood is refused without tokenizing it, or asking about it
_FIRST_OUTPUT_SHARE = 0.1  # of a minute's tokens: the most that an output is expected to take, until one has ended
_MEMORY = 0.8


class _Lease(NamedTuple):
    team: Team
    tokens: int
    until: int


class Quotas:
    """One call to the ledger is under way at a time, and it takes all the asks that have gathered."""

    def __init__(self, ask_ledger: AskLedger | None = None, ingresses: int = 1) -> None:
        self._ask_ledger, self._ingresses = ask_ledger, ingresses
        self._accounts: defaultdict[str, Account] = defaultdict(Account)
        self._changed: set[str] = set()
        self._asks: list[tuple[Record, Ask, asyncio.Future[Verdict]]] = []
        self._leases: dict[Record, _Lease] = {}
        self._output_tokens: dict[str, float] = {}  # by tenant: a moving mean of its choices' lengths
        self._refusals: dict[Team, tuple[Verdict, float]] = {}  # each with its time
        self._ledger_up = True
        self._woken = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def check(self, team: Team, headers: Headers) -> None:
        """Refuses, without asking, a team that has just been refused for its minute's use."""
        verdict, at = self._refusals.get(team, (None, 0.0))
        if verdict and time.monotonic() - at < min(_REFUSAL_KEPT_S, verdict.retry_after_s):
            raise _refusal(team, verdict, headers)

    async def take(self, team: Team, record: Record, request: Request, prompt_tokens: int, headers: Headers) -> None:
        """Raises RequestError past a limit. Either way, `headers` gets what is left. The record's end settles it."""
        if not team.limited:
            return
        ask = Ask(team, self._expected_tokens(team, request, prompt_tokens))
        verdict = await self._verdict(record, ask)
        if verdict.exceeded == "max_concurrent_requests":
            await asyncio.sleep(_ENDING_S)
            verdict = await self._verdict(record, ask)
        if verdict.exceeded not in (None, "max_concurrent_requests"):
            self._refusals[team] = verdict, time.monotonic()
        if verdict.exceeded:
            raise _refusal(team, verdict, headers)
        headers += _headers(verdict.rooms)

    def adopt(self, team: Team, record: Record) -> None:
        """A request that another ingress began, and charged for."""
        if team.limited:
            self._accounts[team.tenant].open += 1
            entry = record.entry()
            self._hold(record, _Lease(team, entry.prompt_tokens + entry.output_tokens, until=0))

    def _expected_tokens(self, team: Team, request: Request, prompt_tokens: int) -> int:
        if (limit := team.tokens_per_minute) is None:
            return 0
        if prompt_tokens > limit:
            problem = f"The request has {prompt_tokens} tokens, and this API key's `tokens_per_minute` is {limit}."
            raise RequestError(f"{problem} Shorten it.", Reason.RATE_LIMITED, code="rate_limit_exceeded")
        usual = self._output_tokens.get(team.tenant, limit * _FIRST_OUTPUT_SHARE)
        return min(limit, prompt_tokens + round(sum(min(choice.max_tokens, usual) for choice in request.choices)))

    async def _verdict(self, record: Record, ask: Ask) -> Verdict:
        answer: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        if self._ask_ledger and self._ledger_up:
            self._asks.append((record, ask, answer))
            self._wake()
        else:
            self._answer(record, ask, answer, None)
        return await answer

    def _answer(self, record: Record, ask: Ask, answer: asyncio.Future[Verdict], verdict: Verdict | None) -> None:
        """Without the ledger's verdict, this ingress holds the team to its share."""
        account = self._accounts[ask.team.tenant]
        if answer.cancelled():
            self._changed.add(ask.team.tenant)  # which takes back the ledger's charge
            self._wake()
            return
        if verdict is None:
            verdict = decide(ask._replace(team=share_of(ask.team, self._ingresses)), account, (), time.time())
        elif not verdict.exceeded:
            account.charge(ask.tokens, verdict.until)
        if not verdict.exceeded:
            self._hold(record, _Lease(ask.team, ask.tokens, verdict.until))
        answer.set_result(verdict)

    def _hold(self, record: Record, lease: _Lease) -> None:
        self._leases[record], record.release = lease, self._settle
        self._wake()

    def _settle(self, record: Record) -> None:
        entry, lease = record.entry(), self._leases[record]
        tenant, unused = lease.team.tenant, lease.tokens - self._catch_up(record)
        self._accounts[tenant].settle(max(unused, 0), lease.until)
        del self._leases[record]
        if entry.output_tokens and record.request and (limit := lease.team.tokens_per_minute):
            each = entry.output_tokens / len(record.request.choices)
            usual = self._output_tokens.get(tenant, limit * _FIRST_OUTPUT_SHARE)
            if entry.reason is Reason.STOP:
                usual = self._output_tokens.get(tenant, each)
            if entry.reason is Reason.STOP or each > usual:  # one that was cut short says only that outputs get so long
                self._output_tokens[tenant] = _MEMORY * usual + (1 - _MEMORY) * each
        self._changed.add(tenant)
        self._wake()

    def _catch_up(self, record: Record) -> int:
        """Charges what the request has used beyond its lease, and returns all that it has used."""
        lease, entry = self._leases[record], record.entry()
        used = entry.prompt_tokens + entry.output_tokens if record.admitted_s is not None else 0
        if used > lease.tokens and (share := share_of(lease.team, self._ingresses).tokens_per_minute):
            self._accounts[lease.team.tenant].overrun(used - lease.tokens, share, time.time())
            self._leases[record] = lease._replace(tokens=used)
        return used

    def _wake(self) -> None:
        self._woken.set()
        if self._ask_ledger and (self._task is None or self._task.done()):
            # Serve cancels the calls that were made in a request's context when that request ends.
            self._task = asyncio.create_task(self._keep_exchanging(self._ask_ledger), context=contextvars.Context())

    async def _keep_exchanging(self, ask_ledger: AskLedger) -> None:
        sent_all_at = 0.0
        while self._asks or self._changed or self._accounts:
            self._woken.clear()
            if time.monotonic() - sent_all_at >= _HEARTBEAT_S or not self._ledger_up:
                for record in list(self._leases):
                    self._catch_up(record)
                self._changed.update(self._accounts)
                sent_all_at = time.monotonic()
                self._forget_idle()
            if self._asks or self._changed:
                await self._exchange(ask_ledger)
            if not self._ledger_up:
                await asyncio.sleep(_HEARTBEAT_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), _HEARTBEAT_S)

    async def _exchange(self, ask_ledger: AskLedger) -> None:
        asks, self._asks = self._asks, []
        tenants, self._changed = self._changed | {ask.team.tenant for _, ask, _ in asks}, set()
        changed = {tenant: deepcopy(self._accounts.get(tenant, Account())) for tenant in tenants}
        answer = await ask_ledger(changed, [ask for _, ask, _ in asks])
        self._ledger_up = answer is not None
        if answer is None:
            asks, self._asks, self._changed = asks + self._asks, [], self._changed | tenants
        else:
            self._ingresses = answer[1]
        for place, waiting in enumerate(asks):
            self._answer(*waiting, answer[0][place] if answer else None)

    def _forget_idle(self) -> None:
        self._refusals.clear()
        for tenant, account in list(self._accounts.items()):
            account.expire(time.time())
            if not account:
                del self._accounts[tenant]


def _refusal(team: Team, verdict: Verdict, headers: Headers) -> RequestError:
    assert verdict.exceeded is not None
    headers += _headers(verdict.rooms)
    problem = (
        f"The API key {team.name!r} has reached its `{verdict.exceeded}` of {getattr(team, verdict.exceeded)}. "
        f"Try again in {max(verdict.retry_after_s, 1):.0f} s."
    )
    return RequestError(problem, Reason.RATE_LIMITED, code="rate_limit_exceeded", retry_after_s=verdict.retry_after_s)


def _headers(rooms: dict[str, Room]) -> Headers:
    """OpenAI's, whose durations are written as Go's are."""
    return [
        (f"x-ratelimit-{part}-{unit}".encode(), str(value).encode())
        for unit, room in rooms.items()
        for part, value in (("limit", room.limit), ("remaining", room.remaining), ("reset", f"{room.reset_s:.0f}s"))
    ]
