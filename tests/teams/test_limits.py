"""Limits across ingresses, without Ray."""

import asyncio
import contextlib
import pickle
import random
import time
from bisect import bisect_left

import pytest

from rayllm.errors import Reason, RequestError
from rayllm.protocol.request import Choice, Request, Sampling, Usage
from rayllm.serve.teams.keys import Team
from rayllm.serve.teams.limits import SILENT_S, Account, Accounts, Ask, decide
from rayllm.serve.teams.quotas import Quotas
from rayllm.telemetry.event_buffer import EventBuffer

REQUEST = Request("r", (Choice(0, (1,), 1),), Sampling(0))


@pytest.mark.parametrize("seed", range(3))
def test_no_minute_has_more_than_the_limit_and_a_flood_gets_nearly_all_of_it(seed):
    rng, accounts, admitted = random.Random(seed), Accounts(), []
    ask = Ask(Team("a", requests_per_minute=100), 0)
    for tick in range(6000):
        if not accounts.exchange(rng.choice("xyz"), {}, [ask], tick / 10)[0].exceeded:
            admitted.append(tick / 10)
    assert max(bisect_left(admitted, at + 60) - place for place, at in enumerate(admitted)) == 100
    assert len(admitted) >= 950


def test_tokens_beyond_what_was_expected_are_paid_back():
    team, account, used = Team("a", tokens_per_minute=1000), Account(), 0
    for second in range(3600):
        if not (verdict := decide(Ask(team, 10), account, (), second)).exceeded:
            account.overrun(4990, 1000, second)
            account.settle(0, verdict.until)
            used += 5000
    assert 0.9 <= used / 60_000 <= 1.1


def test_a_silent_ingress_holds_no_place_but_what_it_used_still_counts():
    accounts, ask = Accounts(), Ask(Team("a", requests_per_minute=2, max_concurrent_requests=1), 0)
    times = ("x", 0), ("y", 1), ("y", SILENT_S + 1), ("z", 3 * SILENT_S)
    found = [accounts.exchange(ingress, {}, [ask], now)[0].exceeded for ingress, now in times]
    assert found == [None, "max_concurrent_requests", None, "requests_per_minute"]


class Ledger:
    def __init__(self):
        self.accounts, self.calls, self.events = Accounts(), 0, EventBuffer()
        self.ingresses = [Quotas(lambda *sent, name=name: self._exchange(name, *sent), 2) for name in "xy"]

    async def _exchange(self, name, *sent):
        self.calls += 1
        await asyncio.sleep(0.001)
        return self.accounts and (self.accounts.exchange(name, *pickle.loads(pickle.dumps(sent)), time.time()), 2)

    async def admitted(self, team, count):
        async def one(quotas):
            try:
                await quotas.take(team, record := self.events.begin("r", "/"), REQUEST, 1, [])
            except RequestError:
                return None
            return record

        return [each for each in await asyncio.gather(*map(one, (self.ingresses * count)[:count])) if each]


def test_two_ingresses_share_the_places_through_the_death_of_the_ledger():
    async def scenario():
        ledger, team = Ledger(), Team("a", "a", max_concurrent_requests=6)
        held = await ledger.admitted(team, 64)
        assert (len(held), ledger.calls < 10) == (6, True)
        for record in held:
            record.finish(Reason.STOP)
        await asyncio.sleep(0.05)
        ledger.accounts = None
        held = await ledger.admitted(team, 64)
        assert len(held) == 6, "each ingress has half"
        ledger.accounts = Accounts()
        await asyncio.sleep(1.3)
        held[0].finish(Reason.STOP)
        assert len(await ledger.admitted(team, 64)) == 1, "a new ledger learns what is open"

    asyncio.run(scenario())


def test_replies_that_were_cut_short_do_not_make_long_ones_look_cheap():
    async def scenario():
        quotas, events, team, admitted = Quotas(), EventBuffer(), Team("a", "a", tokens_per_minute=1000), 0
        for max_tokens in [1] * 5 + [2000] * 90:
            request, record = Request("r", (Choice(0, (1,), max_tokens),), Sampling(0)), events.begin("r", "/")
            record.submit(request, Usage(10, int(max_tokens == 1)))
            with contextlib.suppress(RequestError):
                await quotas.take(team, record, request, 10, [])
                record.admit()
                admitted += max_tokens > 1
            if max_tokens == 1:
                record.finish(Reason.LENGTH)
        return admitted

    assert asyncio.run(scenario()) == 8
