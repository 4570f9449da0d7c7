"""An engine for a caller that blocks. While that caller waits, it stands in for the supervisor."""

import queue
import sys
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from rayllm.config import ModelConfig
from rayllm.engine.executor import Executor
from rayllm.engine.loop import Engine
from rayllm.engine.recovery.policy import RestartPolicy
from rayllm.errors import ConfigError, EngineError
from rayllm.protocol.health import EngineStatus, State
from rayllm.protocol.request import Limits, Output


class LocalEngine(Engine):
    def __init__(self, config: ModelConfig, executor: Executor, transfers: bool = False) -> None:
        self._outputs: queue.SimpleQueue[list[Output]] = queue.SimpleQueue()
        self._policy = RestartPolicy(config.max_restarts)
        config = replace(config, max_queued_requests=sys.maxsize, max_queued_tokens=sys.maxsize)  # the caller waits
        super().__init__(config, executor, self._outputs.put, lambda: self._outputs.put([]), transfers=transfers)

    def load(self, progress: Callable[[str], object] = lambda detail: None) -> Limits:
        while (status := self._supervise()).state is State.LOADING:
            progress(status.detail)
            self.read()
        assert status.limits is not None
        return status.limits

    def read(self) -> list[Output]:
        """The next outputs, or none after a short wait. Raises EngineError once restarting has proved useless."""
        try:
            outputs = self._outputs.get(timeout=0.25)
        except queue.Empty:
            outputs = []
        if not outputs:
            self._supervise()
        return [output for output in outputs if output.note is None or output.reason or output.note.kv_source]

    def _supervise(self) -> EngineStatus:
        status = self.status()
        if status.state is State.FAILED:
            raise ConfigError(status.detail)
        order = self._policy.decide(status, monotonic())
        if order and not self.obey(order):
            raise EngineError(order.cause)
        return status
