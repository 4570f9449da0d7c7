"""Admission. Overload is refused here, at once, so that all which is admitted can finish."""

import math

from rayllm.core.admission.forecast import MAX_AGE_S, MAX_DRIFT, Forecast
from rayllm.core.admission.images import ImageCosts
from rayllm.core.batcher import Batcher
from rayllm.core.cost import CostModel, Rates
from rayllm.core.sequence import Sequence
from rayllm.core.speculation.tuner import Tuner
from rayllm.errors import Reason, RequestError

TENANT_SHARE = 4  # a tenant may hold this many times the room that is left: at most four fifths of the queue


class AdmissionController:
    def __init__(self, cost: CostModel, tuner: Tuner) -> None:
        self._cost, self._tuner = cost, tuner
        self._forecast: Forecast | None = None
        self.images = ImageCosts()

    def admit(self, batcher: Batcher, arrivals: list[Sequence], any_deadline: bool, now: float, free_at: float) -> None:
        """Queue a request's sequences, or raise RequestError. The steps in flight will be done by `free_at`."""
        request = arrivals[0].request
        if request.images:
            self._forecast = None
        if any_deadline or request.images:
            free_at += self.images.backlog_s(request, batcher.prefetches.has_image)
        if not self.images.has_room(request):
            raise _refusal("The images of admitted requests fill the memory that is kept for them.", free_at - now)
        self._check_room(batcher, arrivals, now, free_at)
        busy = bool(batcher.running or batcher.waiting)
        for sequence in arrivals:
            batcher.enqueue(sequence)
        if not busy:  # an idle engine refuses nothing
            self._forecast = None
        elif any_deadline:
            self._check_deadlines(batcher, arrivals, now, free_at)
        elif self._forecast:
            self._forecast.add(arrivals, now)

    def forget(self) -> None:
        """Work has come, or been lost, that no forecast allowed for."""
        self._forecast = None

    def _rates(self, batcher: Batcher) -> Rates:
        """With what drafts save when all the admitted sequences decode at once, and so at the least."""
        rates, rows = self._cost.rates, len(batcher.running) + len(batcher.waiting)
        rates = rates._replace(step=rates.step * batcher.capacity.stages)  # a stage reads its weights for each batch
        if not 0 < rows <= batcher.capacity.max_num_seqs:
            return rates
        context = batcher.waiting.tokens + sum(len(sequence.tokens) for sequence in batcher.running)
        saved_s = rates.decode_s(rows, context) * (1 - 1 / self._tuner.speedup(rates, rows, context / rows))
        return rates._replace(step=max(rates.step - saved_s, 0.0))

    def _check_room(self, batcher: Batcher, arrivals: list[Sequence], now: float, free_at: float) -> None:
        queue, capacity, tenant = batcher.waiting, batcher.capacity, arrivals[0].request.tenant
        own = queue.shares.get(tenant) if tenant else None
        tokens = sum(len(sequence.tokens) for sequence in arrivals)
        for unit, held, owned, more, limit in (
            ("requests", len(queue), len(own or ()), len(arrivals), capacity.max_queued_requests),
            ("tokens", queue.tokens, own.tokens if own else 0, tokens, capacity.max_queued_tokens),
        ):
            room = limit - held - more
            if queue and owned > TENANT_SHARE * room:
                whose, forecast = "The queue" if room < 0 else "This API key's share of the queue", self._forecast
                if forecast is None or now - forecast.made_at > max(MAX_AGE_S, MAX_DRIFT * forecast.backlog_s):
                    forecast = self._forecast = Forecast(batcher, self._rates(batcher), now, free_at)
                # By then a tenth of the queue has gone, so that retries do not all fight for one place.
                raise _refusal(f"{whose} is full: {held} {unit} wait (`max_queued_{unit}`).", forecast.backlog_s / 10)

    def _check_deadlines(self, batcher: Batcher, arrivals: list[Sequence], now: float, free_at: float) -> None:
        if self._forecast and (estimate := self._forecast.estimate(arrivals, now)):
            late_s, harm_s = estimate
        else:
            with_them = self._forecast = Forecast(batcher, self._rates(batcher), now, free_at)
            if not with_them.any_late:
                return
            late_s, harm_s = with_them.late_s(arrivals), 0.0
            if not late_s:
                self._forecast, harm_s = with_them.without(arrivals)
        if late_s > 0 or harm_s > 0:
            for sequence in arrivals:
                batcher.waiting.discard(sequence)
            left_s = arrivals[0].deadline - now
            late = f"It would take about {left_s + late_s:.1f} s, but its deadline is in {left_s:.1f} s."
            harm = "It would make admitted requests miss their deadlines."
            raise _refusal(late, late_s) if late_s > 0 else _refusal(harm, harm_s)
        self._forecast.add(arrivals, now)


def _refusal(problem: str, wait_s: float) -> RequestError:
    wait_s = max(1, math.ceil(wait_s))
    message = f"The server is too busy for this request. {problem} Try again in {wait_s} s."
    return RequestError(message, Reason.OVERLOADED, retry_after_s=wait_s)
