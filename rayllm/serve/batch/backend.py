"""A backend over an engine in this process, for one event loop."""

import asyncio
import threading
from contextlib import suppress

from rayllm.checkpoint import tokenizer_folder
from rayllm.config import ModelConfig
from rayllm.engine.executor import ProcessExecutor
from rayllm.engine.local import LocalEngine
from rayllm.errors import Reason, RequestError
from rayllm.frontend.backend import Relay
from rayllm.grammar.compiler import GrammarCompiler
from rayllm.protocol.request import Limits, Output, Request

_OUTPUTS_HELD = 16  # for a reader, since no one waits for single tokens. A stop string is seen that much later


class _Stream:
    def __init__(self, request: Request, engine: LocalEngine, streams: dict[str, "_Stream"]) -> None:
        self._id, self._engine, self._streams = request.id, engine, streams
        self._open = {choice.index for choice in request.choices}
        self._outputs: list[Output] = []
        self._error: RequestError | None = None
        self._arrived = asyncio.Event()

    def push(self, output: Output) -> None:
        if output.reason not in (None, Reason.STOP, Reason.LENGTH):
            self.fail(RequestError(output.message, output.reason))
        elif output.choice in self._open:
            self._outputs.append(output)
            if output.reason or len(self._outputs) >= _OUTPUTS_HELD:
                self._arrived.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._arrived.set()

    async def read(self) -> list[Output]:
        while not self._outputs:
            if self._error:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()
        outputs, self._outputs = self._outputs, []
        return outputs

    def relay(self, relay: Relay) -> None:
        """A job streams nothing."""

    def drop(self, choice: int) -> None:
        self._open.discard(choice)
        self._outputs = [output for output in self._outputs if output.choice != choice]
        self._engine.abort(self._id, choice)

    def close(self) -> None:
        if self._streams.pop(self._id, None):
            self._engine.abort(self._id)


class LocalBackend:
    """Workers are processes of their own, so that a crash of theirs is a pause, as it is in the server."""

    def __init__(self, config: ModelConfig) -> None:
        self.failure: Exception | None = None  # once restarting the engine has proved useless
        self._config = config
        self._engine = LocalEngine(config, ProcessExecutor("rayllm.worker", config.world_size))
        self._streams: dict[str, _Stream] = {}
        self._grammars: GrammarCompiler | None = None
        self._reader: threading.Thread | None = None
        self._closed = False

    def load(self) -> None:
        self._limits = self._engine.load()
        self._grammars = GrammarCompiler(tokenizer_folder(self._config), self._limits.vocab_size)

    async def limits(self) -> Limits:
        return self._limits

    async def open(self, request: Request) -> _Stream:
        assert self._grammars is not None
        constraint = None
        if request.grammar:
            constraint = await asyncio.to_thread(
                self._grammars.compile, request.grammar, request.sampling.stop_token_ids
            )
        if self.failure:
            raise RequestError(str(self.failure), Reason.ENGINE_UNAVAILABLE)
        if self._reader is None:
            self._reader = threading.Thread(target=self._read, args=(asyncio.get_running_loop(),), daemon=True)
            self._reader.start()
        stream = self._streams[request.id] = _Stream(request, self._engine, self._streams)
        self._engine.submit(request, constraint)
        return stream

    def close(self) -> None:
        self._closed = True
        self._engine.close()
        if self._grammars:
            self._grammars.close()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the loop has closed
            while not self._closed:
                try:
                    outputs = self._engine.read()
                except Exception as error:
                    loop.call_soon_threadsafe(self._fail, error)
                    return
                loop.call_soon_threadsafe(self._dispatch, outputs)

    def _dispatch(self, outputs: list[Output]) -> None:
        for output in outputs:
            if stream := self._streams.get(output.request_id):
                stream.push(output)

    def _fail(self, error: Exception) -> None:
        self.failure = error
        for stream in self._streams.values():
            stream.fail(RequestError(str(error), Reason.ENGINE_UNAVAILABLE))
