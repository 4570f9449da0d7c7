"""How long a step will take, learnt from the steps so far."""

from operator import mul
from typing import NamedTuple

import numpy as np

from rayllm.core.scheduled_batch import ScheduledBatch
from rayllm.protocol.step import SchedulerOutput

_MEMORY = 0.97  # the share of its weight that a step keeps when another of its size comes
_REFIT_STEPS = 8
# Short steps cannot tell attention's cost from noise, and a wrong figure would be multiplied by long contexts. So
# the fit is told, with the weight of one step, that this much context and this many pairs cost nothing.
_FREE_ATTENTION = (200, 20_000)


class Work(NamedTuple):
    """A step's time is close to linear in these."""

    steps: int  # reading the weights: 1, except in the passes of a draft model
    tokens: int  # matrix products
    context: int  # reading the KV cache
    pairs: int  # of a query and a key: attention's arithmetic

    @staticmethod
    def of(step: SchedulerOutput | ScheduledBatch) -> "Work":
        tokens = sum(step.counts)
        pairs = sum(map(mul, step.starts, step.counts)) + sum(map(mul, step.counts, step.counts)) // 2
        return Work(1, tokens, sum(step.starts) + tokens, pairs)


class Rates(NamedTuple):
    """Seconds for one of each kind of work."""

    step: float = 0.0
    token: float = 0.0
    context: float = 0.0
    pair: float = 0.0

    def of(self, work: Work) -> float:
        return sum(map(mul, self, work), 0.0)

    def decode_s(self, sequences: int, context: float) -> float:
        """A step that only decodes. `context` is all its sequences' together."""
        return self.step + self.token * sequences + (self.context + self.pair) * context

    def prefill_s(self, start: int, count: int) -> float:
        """What a chunk adds to a step."""
        return self.token * count + self.context * (start + count) + self.pair * count * (start + count / 2)

    def chunk(self, start: int, seconds: float, most: int) -> int:
        """The longest chunk, up to `most`, that adds no more than `seconds` to a step."""
        if self.prefill_s(start, most) <= seconds:
            return most
        each_s = self.token + self.context + self.pair * (start + most / 2)
        return max(0, int((seconds - self.context * start) / each_s)) if each_s else 0


class CostModel:
    """Least squares on relative error, with no negative rates.

    Old steps are forgotten size by size, so that hours of decoding do not wash out what a prefill costs.
    """

    def __init__(self) -> None:
        self._moments: dict[int, np.ndarray] = {}  # by size: the sum of v vT, where v is (work / seconds, 1)
        self._rates = Rates()
        self._unfitted = 0

    def observe(self, work: Work, elapsed_s: float) -> None:
        size, elapsed_s = work.tokens.bit_length(), max(elapsed_s, 1e-6)
        row = np.array([*work, elapsed_s]) / elapsed_s
        self._unfitted += 1 if size in self._moments else _REFIT_STEPS
        self._moments[size] = self._moments.get(size, 0.0) * _MEMORY + np.outer(row, row)

    @property
    def rates(self) -> Rates:
        if self._unfitted >= _REFIT_STEPS:
            self._rates, self._unfitted = self._fit(), 0
        return self._rates

    def _fit(self) -> Rates:
        moments = np.sum(list(self._moments.values()), axis=0)
        moments[[2, 3], [2, 3]] += np.square(_FREE_ATTENTION) * moments[0, 0] / moments[-1, -1]
        scale = np.sqrt(moments.diagonal()) + 1e-12
        moments /= np.outer(scale, scale)
        rates = np.zeros(len(Rates._fields))
        used = list(range(len(rates)))
        while True:
            fitted = np.linalg.lstsq(moments[np.ix_(used, used)], moments[used, -1], rcond=1e-6)[0]
            if fitted.min() >= 0:
                break
            del used[int(fitted.argmin())]
        # Relative error favours the quick steps. This scales the fit so that, on average, it is not hopeful.
        rates[used] = fitted / (fitted @ moments[used, -1]) ** 2 * scale[-1] / scale[used]
        return Rates(*rates.tolist())
