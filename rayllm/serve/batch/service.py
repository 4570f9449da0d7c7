"""One model that answers request bodies as the server would, with enough of them under way to fill its batch."""

import asyncio
import json
from dataclasses import replace
from typing import Any, NamedTuple

from rayllm.checkpoint import pinned
from rayllm.config import ModelConfig, ServiceConfig
from rayllm.errors import ConfigError, EngineError
from rayllm.frontend.generate import ServedModel
from rayllm.models.families.registry import read_architecture
from rayllm.models.lora.plan import check_adapters
from rayllm.serve.batch.backend import LocalBackend
from rayllm.serve.ingress.http.app import create_batch_app
from rayllm.serve.ingress.http.direct import post_whole
from rayllm.text.tokenizer import Tokenizer, keep_torch_out

_BATCHES_SUBMITTED = 2  # one runs, and the next waits in the engine to take each place that comes free
_BUSY_S = 0.5


class Answer(NamedTuple):
    status: int
    request_id: str
    body: dict[str, Any]


def checked(config: ModelConfig) -> ModelConfig:
    """Refuses what can be refused before any process has started, and fixes the revision."""
    if config.nnodes > 1 or config.scaling.max_replicas > 1 or config.prefill_config:
        raise ConfigError(
            "A job's engine is one replica on one node. Remove `nnodes`, `prefill_config` and the number of replicas."
        )
    config = replace(pinned(config), allowed_lora_path=None)
    check_adapters(config, read_architecture(config))
    return config


class BatchService:
    def __init__(self, config: ModelConfig) -> None:
        self._backend = LocalBackend(config)  # whose workers load meanwhile
        try:
            keep_torch_out()
            model = ServedModel(config, Tokenizer(config), self._backend)
            self._app = create_batch_app(ServiceConfig((config,)), {config.name: model})
            self._backend.load()
        except BaseException:
            self.close()
            raise
        self._places = asyncio.Semaphore(_BATCHES_SUBMITTED * config.max_num_seqs)

    async def post(self, path: str, body: bytes) -> Answer:
        """Raises EngineError once the engine has failed for good, which is no fault of this request."""
        async with self._places:
            while (reply := await post_whole(self._app, path, body, {})).status == 429:  # noqa: ASYNC110
                await asyncio.sleep(_BUSY_S)  # with images or grammars, which is no result
        if reply.status != 200 and self._backend.failure:
            raise EngineError(str(self._backend.failure))
        return Answer(reply.status, reply.headers["request-id"], json.loads(reply.data))

    def close(self) -> None:
        self._backend.close()
