"""The resuming wrapper, over a backend whose every attempt follows a script."""

import asyncio

import pytest

from rayllm.errors import Reason, RequestError
from rayllm.frontend.resume import MAX_LOSSES_WITHOUT_TOKEN, Interrupted, ResumingBackend
from rayllm.protocol.request import Choice, CrashRecord, Event, Note, Output, Request, Sampling

REQUEST = Request("r", (Choice(0, (1,), 9), Choice(1, (1,), 9, draw=1)), Sampling(seed=0), timeout_s=100)
STARTED = Output("r", 0, note=Note(Event.STARTED))
ENDS = [Output("r", index, (7,), reason=Reason.LENGTH) for index in (0, 1)]


class Attempts:
    """Each attempt gives its script's outputs and raises its errors, one to a read."""

    def __init__(self, *scripts):
        self.scripts, self.requests = iter(scripts), []

    async def open(self, request):
        self.requests.append(request)
        self.script = iter(next(self.scripts))
        return self

    async def read(self):
        if isinstance(step := next(self.script), Exception):
            raise step
        return [step]

    def relay(self, relay):
        self.offer = relay

    def close(self):
        pass


def tokens_through(attempts):
    async def read_all():
        stream, tokens, ends = await ResumingBackend(attempts, timeout_s=5).open(REQUEST), [], 0
        while ends < 2:
            for output in await stream.read():
                tokens += output.tokens
                ends += output.reason is not None
        return tokens

    return asyncio.run(read_all())


def test_it_goes_on_from_the_tokens_delivered_and_only_the_choice_that_ran_is_a_crash_candidate():
    attempts = Attempts([STARTED, Output("r", 0, (5,)), Interrupted("a")], ENDS)
    assert tokens_through(attempts) == [5, 7, 7]
    first, second = attempts.requests
    assert [(each.output, each.crash_record) for each in second.choices] == [((5,), CrashRecord()), ((), None)]
    assert (first.resumed, second.resumed) == (False, True)
    assert second.timeout_s < first.timeout_s


def test_an_orderly_hand_over_makes_no_crash_candidate():
    on_trial = Output("r", 0, note=Note(Event.CRASH_CANDIDATE, crash_record=CrashRecord(3, alone=1)))
    attempts = Attempts([STARTED, on_trial, Interrupted()], ENDS)
    tokens_through(attempts)
    assert attempts.requests[1].choices[0].crash_record is None


def test_a_requests_record_follows_it_to_a_replica_on_which_it_is_held_back():
    record = CrashRecord(3, alone=1)
    on_trial = Output("r", 0, note=Note(Event.CRASH_CANDIDATE, crash_record=record))
    attempts = Attempts([STARTED, on_trial, Interrupted("a")], [Output("r", 1, (5,)), Interrupted("b")], ENDS)
    tokens_through(attempts)
    assert [request.choices[0].crash_record for request in attempts.requests] == [None, record, record]


def test_it_gives_up_when_replica_after_replica_dies_without_a_token():
    attempts = Attempts(*[[Interrupted("a")]] * MAX_LOSSES_WITHOUT_TOKEN)
    with pytest.raises(RequestError) as failure:
        tokens_through(attempts)
    assert failure.value.reason is Reason.ENGINE_UNAVAILABLE
    assert attempts.requests[2].choices[0].crash_record == CrashRecord()
