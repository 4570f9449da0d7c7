"""`rayllm run-batch`. Results are written in the input's order, so the output file alone says how far a run got."""

import asyncio
import fcntl
import hashlib
import json
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tqdm.auto import tqdm

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.serve.batch.lines import answer_line
from rayllm.serve.batch.service import BatchService, checked

_AHEAD = 16  # batches that may be read while the oldest line is unanswered
_AHEAD_BYTES = 256 << 20
_SYNC_S = 5.0
_ID_PREFIX = "batch_req_"


class _Input(NamedTuple):
    id: str  # a hash of the model's name, the line, and its place among the requests
    number: int
    line: bytes


@dataclass(slots=True)
class Tally:
    total: int
    done: int = 0
    errors: int = 0


def run_batch(config: ModelConfig, source: Path, target: Path, overwrite: bool) -> Tally:
    """Raises ConfigError or EngineError. The same call then goes on where this one stopped."""
    if not source.is_file():
        raise ConfigError(f"The input {str(source)!r} is not a file on this machine. Copy it to one.")
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise ConfigError(f"The output {str(target)!r} must be a file, and not the input.")
    try:
        with ExitStack() as stack:
            tally = Tally(sum(1 for _ in _inputs(source, config.model)))
            output = stack.enter_context(target.open("a+b"))
            _lock(output, target)
            if overwrite:
                output.truncate(0)
            _resume(output, _inputs(source, config.model), tally)
            if tally.done < tally.total:
                service = stack.enter_context(closing(BatchService(checked(config))))
                bar = stack.enter_context(tqdm(total=tally.total, initial=tally.done, unit="request"))
                rest = islice(_inputs(source, config.model), tally.done, None)
                asyncio.run(_answer(service, rest, _AHEAD * config.max_num_seqs, _Writer(output, tally, bar)))
            os.fsync(output)
            return tally
    except OSError as error:
        raise ConfigError(f"The batch stopped: {error}. Mend that, and run the command again.") from None


def _inputs(source: Path, model: str) -> Iterator[_Input]:
    with source.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = ((number, text.strip()) for number, text in enumerate(file, 1) if not text.isspace())
        for place, (number, text) in enumerate(lines):
            line = text.encode(errors="surrogateescape")
            digest = hashlib.sha256(f"{model} {place} ".encode() + line).hexdigest()
            yield _Input(_ID_PREFIX + digest[:32], number, line)


def _lock(output: BinaryIO, target: Path) -> None:
    try:
        fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"Another run is writing {target}. Wait for it, or choose another output.") from None


def _resume(output: BinaryIO, inputs: Iterator[_Input], tally: Tally) -> None:
    """Counts the results that are there, and cuts off the one that a kill left unfinished."""
    output.seek(size := 0)
    for line in output:
        expected = next(inputs, None)
        start = f'{{"id":"{expected.id}"'.encode() if expected else b"\0"
        if not start.startswith(line[: len(start)]):
            raise ConfigError(
                f"Line {tally.done + 1} of {output.name} is no result of this input with this model. "
                "Choose another output, or pass --overwrite."
            )
        try:
            failed = json.loads(line)["error"] is not None
        except (ValueError, KeyError):
            break
        if line.endswith(b"\n"):
            size, tally.done, tally.errors = size + len(line), tally.done + 1, tally.errors + failed
    output.truncate(size)


class _Writer:
    def __init__(self, output: BinaryIO, tally: Tally, bar: "tqdm[Any]") -> None:
        self._output, self._tally, self.bar = output, tally, bar
        self._synced_at = time.monotonic()

    def write(self, line: bytes, failed: bool) -> None:
        self._output.write(line)
        self._output.flush()
        if time.monotonic() - self._synced_at > _SYNC_S:
            os.fsync(self._output)
            self._synced_at = time.monotonic()
        self._tally.done += 1
        self._tally.errors += failed


async def _answer(service: BatchService, inputs: Iterator[_Input], ahead: int, writer: _Writer) -> None:
    pending: deque[tuple[asyncio.Task[tuple[bytes, bool]], int]] = deque()
    held_bytes = 0
    try:
        while True:
            while len(pending) < ahead and held_bytes < _AHEAD_BYTES and (each := next(inputs, None)):
                pending.append((task := asyncio.create_task(answer_line(service, *each)), len(each.line)))
                task.add_done_callback(lambda task: task.cancelled() or writer.bar.update())
                held_bytes += len(each.line)
            if not pending:
                return
            writer.write(*await pending[0][0])
            held_bytes -= pending.popleft()[1]
    finally:
        for task, _ in pending:
            task.cancel()
        await asyncio.gather(*(task for task, _ in pending), return_exceptions=True)
