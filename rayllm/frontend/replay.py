"""Going on with a generation that another process began."""

import asyncio
import math
from dataclasses import replace
from time import monotonic

from rayllm.errors import Reason, RequestError
from rayllm.frontend.assemble import Delta
from rayllm.frontend.generate import Generation, Job, ServedModel
from rayllm.protocol.request import Output, Request

_RETRY_S = 0.5


class ReplayedGeneration(Generation):
    """Of a request with one choice. `replay` the outputs that it has had, and `open` then asks only for the rest."""

    def __init__(self, request: Request, job: Job, model: ServedModel) -> None:
        super().__init__(job, model, lambda grammar: request)
        self._tokens: list[int] = []

    def replay(self, outputs: list[Output]) -> list[Delta]:
        self._tokens += (token for output in outputs for token in output.tokens)
        return self.assembler.feed(outputs)[0]

    async def open(
        self, tenant: str = "", priority: int = 0, timeout_s: float | None = None, weight: float | None = None
    ) -> None:
        """It was admitted once, so a busy model only makes it wait."""
        (choice,) = self.request.choices
        self.request = replace(self.request, choices=(replace(choice, output=tuple(self._tokens)),), resumed=True)
        deadline = math.inf if timeout_s is None else monotonic() + timeout_s
        patience = monotonic() + self.model.config.recovery_timeout_s
        while (left_s := deadline - monotonic()) > 0:
            try:
                return await super().open(tenant, priority, None if timeout_s is None else left_s, weight)
            except RequestError as error:
                if error.reason is not Reason.OVERLOADED or monotonic() > patience:
                    raise
            await asyncio.sleep(_RETRY_S)
        raise RequestError("The request's deadline passed while it moved to another ingress.", Reason.DEADLINE_EXCEEDED)
