"""Which prefill replica a request's decoder should ask, should the prompt be long and not cached there."""

from collections.abc import Sequence
from dataclasses import replace

from rayllm.engine.recovery.supervision import Heartbeat
from rayllm.protocol.health import State
from rayllm.protocol.request import KVSource, Request
from rayllm.replica_config import PrefillConfig
from rayllm.serve.ingress.balancer import Balancer


class PrefillRouter:
    def __init__(self, config: PrefillConfig) -> None:
        self._config = config
        self._balancer = Balancer()
        self._sources: dict[str, KVSource] = {}

    def update(self, replicas: Sequence[Heartbeat]) -> None:
        config, engines = self._config, {each.replica: each.engine for each in replicas if each.prefills}
        self._balancer.update(engines)
        for name, engine in engines.items():
            self._balancer.reported(name, engine.load_tokens)
        self._sources = {
            name: KVSource(engine.kv_address, True, config.min_prompt_tokens, config.connector == "nccl")
            for name, engine in engines.items()
            if engine.state is State.READY and engine.kv_address
        }

    def with_source(self, request: Request) -> Request:
        """While no prefill replica is ready, decoders compute all."""
        longest = max(len(choice.prompt) + len(choice.output) for choice in request.choices)
        if request.kv_source or not self._sources or longest < self._config.min_prompt_tokens:
            return request
        with self._balancer.route(request, list(self._sources)) as route:
            self._balancer.admitted(route.order[0], route.prefix, route.tokens)
        return replace(request, kv_source=self._sources[route.order[0]])
