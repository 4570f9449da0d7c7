"""Carrying an admin's orders to a model's supervisor, or to the ledger."""

from collections.abc import Mapping

from rayllm.errors import Reason, RequestError
from rayllm.protocol.health import Command
from rayllm.serve.ingress.model_client import ModelClient
from rayllm.serve.telemetry.collector import CANCEL_S, FLUSH_WAIT_S
from rayllm.serve.telemetry.reporter import TelemetryReporter
from rayllm.telemetry.entry import Entry


class ServiceControl:
    def __init__(self, models: Mapping[str, ModelClient], reporter: TelemetryReporter) -> None:
        self._models, self._reporter = models, reporter

    async def command(self, replica: str, command: Command) -> None:
        for model in self._models.values():
            await model.refresh()
            if any(beat.replica == replica for beat in model.view.replicas):
                await model.command(replica, command)
                return
        raise RequestError("No replica has that id. /status lists them.", param="id", code="replica_not_found")

    async def reset_prefix_cache(self, model: str) -> None:
        await self._models[model].command(None, "reset_prefix_cache")

    async def cancel(self, request_id: str) -> Entry:
        found: list[Entry] | None = await self._reporter.ask(
            "cancel", request_id, timeout_s=CANCEL_S + 3 * FLUSH_WAIT_S
        )
        if found == []:
            raise RequestError("The ledger knows no request with that id.", param="id", code="request_not_found")
        if found is None or found[0].reason is None:
            problem = "The ledger, or the ingress that has the request, has not answered. Try again."
            raise RequestError(problem, Reason.ENGINE_UNAVAILABLE, retry_after_s=1)
        return found[0]
