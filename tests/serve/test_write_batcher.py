import asyncio

import pytest

from rayllm.serve.ingress.http import write_batcher
from rayllm.serve.ingress.http.write_batcher import MAX_DELAY_S, WriteBatcher


@pytest.mark.parametrize(
    ("batch_s", "step_s", "delay_s"), [(0.0003, 0.006, 0), (0.002, 0.006, 0.01), (1, 0, MAX_DELAY_S), (0.025, 0.1, 0)]
)
def test_writes_wait_only_while_batches_take_much_of_the_time_and_never_for_long(monkeypatch, batch_s, step_s, delay_s):
    clock, timers, batcher = [0.0], [], WriteBatcher()
    monkeypatch.setattr(write_batcher, "monotonic", lambda: clock[0])
    monkeypatch.setattr(write_batcher, "thread_time", lambda: clock[0])

    def take(seconds):
        clock[0] += seconds

    async def two_steps():
        with monkeypatch.context() as patch:
            patch.setattr(asyncio.get_running_loop(), "call_later", lambda *timer: timers.append(timer))
            for _ in range(2):
                batcher.add(lambda: take(batch_s / 2))
                batcher.add(lambda: take(batch_s / 2))
                timers[-1][1]()
                take(step_s)

    asyncio.run(two_steps())
    assert [delay for delay, _ in timers] == [0, pytest.approx(delay_s)]
