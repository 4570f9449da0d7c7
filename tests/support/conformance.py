"""What an architecture must do to count as supported, checked with the real scheduler, workers and keepers.

A small random checkpoint, saved by transformers, must give transformers' logprobs through chunked prefill, a prefix
hit, a preemption and the loss of its workers. Each file in `tests/support/architectures` has a table of `CASES`, and
`tests/models/test_conformance.py` runs them all.
"""

import importlib
import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

from rayllm.core.capacity import Capacity
from rayllm.core.cost import CostModel
from rayllm.core.scheduler import Scheduler
from rayllm.errors import Reason
from rayllm.protocol.request import Choice, Request
from rayllm.protocol.step import ModelRunnerOutput, Ready
from tests.support.checkpoints import load_oracle
from tests.support.kept import keep
from tests.support.parity import PROMPTS, assert_scores
from tests.support.workers import SCORED, Generated, Ranks

CHUNK = 23  # no multiple of a block
SETTINGS = {"kv_cache_memory_bytes": 4 << 20, "max_model_len": 128, "max_num_seqs": 4}
_DECODED = replace(SCORED, prompt_logprobs=None)  # a prompt that is scored takes nothing from the prefix cache


@dataclass(frozen=True)
class Case:
    """A checkpoint needs 203 tokens or more, and 128 positions. Give it windows of under 70 tokens."""

    save: Callable[[Path], object]  # writes the checkpoint into a folder
    settings: Mapping[str, object] = field(default_factory=dict)  # of ModelConfig
    tolerance: float = 1e-3
    oracle: Callable[[Path], object] = load_oracle
    in_ci: tuple[int, ...] = ()  # the tensor-parallel sizes, of 1 and 2, that `make test` runs


def all_cases():
    names = sorted(path.stem for path in Path(__file__).with_name("architectures").glob("*.py"))
    tables = [importlib.import_module(f"tests.support.architectures.{name}").CASES for name in names]
    cases = {name: case for table in tables for name, case in table.items()}
    assert len(cases) == sum(map(len, tables)), "two files have a case of the same name"
    return cases


def assert_conforms(oracle, folder, tolerance=1e-3, kind=Ranks, **settings):
    """Workers are threads, unless `kind` is ProcessRanks: then they are processes, and are lost to SIGKILL."""
    with keep(folder, **SETTINGS | settings) as kept:
        run = _Run(lambda: kept.start(kind), lambda *result: assert_scores(oracle, *result, tolerance))
        _chunked_prefill(run)
        _prefix_hit(run)
        _preemption(run)
        _lost_workers(run, Path(folder))


def _chunked_prefill(run):
    run.submit(PROMPTS, 6, SCORED)
    run.finish()


def _prefix_hit(run):
    """One prompt goes on from an earlier one, and one parts from it in the middle."""
    longer, _ = run.submit([PROMPTS[0] + _prompt(9), PROMPTS[0][:40] + _prompt(11)], 3)
    run.finish()
    assert run.cached_tokens[longer] > 0, "no prefix was found in the cache"


def _preemption(run):
    """No block is to be had for a sequence that decodes, until one has been preempted."""
    kv, totals = run.scheduler.batcher.kv, run.scheduler.totals

    def scarce(sequence, end, allocate=kv.allocate):
        if totals["preemptions"] or not sequence.has_output:
            allocate(sequence, end)

    run.submit([_prompt(28), _prompt(41)], 10)
    with mock.patch.object(kv, "allocate", scarce):
        run.finish()
    assert totals["preemptions"], "nothing was preempted"


def _lost_workers(run, folder):
    """One sequence decodes and one is in its prefill. Two steps have run, whose results never arrive."""
    (first,) = run.submit([_prompt(37)], 12)
    while len(run.outputs[first].tokens) < 2:
        run.step()
    run.submit([_prompt(75)], 4, SCORED)
    run.step()
    run.step()
    for _ in range(2):
        run.ranks.execute(run.scheduler.schedule(0.0))
    files = list(folder.glob("*.safetensors"))
    for file in files:
        file.rename(file.with_suffix(".hidden"))  # so the new workers can read no weights
    try:
        run.replace_workers()
    finally:
        for file in files:
            file.with_suffix(".hidden").rename(file)
    run.finish()


def _prompt(length):
    return random.Random(f"prompt {length}").choices(range(203), k=length)


class _Run:
    """Does what the engine's loop does, a step at a time."""

    def __init__(self, start, check):
        self._start, self._check, self._unchecked = start, check, {}
        self.outputs, self.cached_tokens = defaultdict(Generated), defaultdict(int)
        self.scheduler = Scheduler(Capacity(), CostModel(), 0.0)
        self._serve(kv_kept=False)

    def _serve(self, kv_kept):
        self.ranks = self._start()
        ready = self.ranks.ready
        assert all(isinstance(answer, Ready) for answer in self.ranks.answers), self.ranks.answers
        capacity = Capacity(ready.pool, SETTINGS["max_num_seqs"], CHUNK, ready.limits.vocab_size, max_step_time_s=1e3)
        capacity = replace(capacity, stages=self.ranks.config.pipeline_parallel_size)
        return self.scheduler.restarted(capacity, 0.0, kv_kept)

    def replace_workers(self):
        before = self.ranks.ready
        self.ranks.close()
        self.scheduler.crashed(0.0)
        assert self._serve(kv_kept=True), "the KV cache was dropped"
        assert self.ranks.ready.kv_id == before.kv_id != ""

    def submit(self, prompts, max_tokens, sampling=_DECODED):
        names = [str(len(self.outputs) + index) for index in range(len(prompts))]
        for name, prompt in zip(names, prompts, strict=True):
            self.outputs[name], self._unchecked[name] = Generated(), (prompt, max_tokens, sampling)
            self.scheduler.add(Request(name, (Choice(0, tuple(prompt), max_tokens),), sampling), None, 0.0)
        return names

    def step(self):
        step = self.scheduler.schedule(0.0)
        assert step, "nothing could be scheduled"
        result = self.ranks.execute(step)
        assert isinstance(result, ModelRunnerOutput), result
        self.scheduler.commit(result, 0.0)
        for output in self.scheduler.take_outputs():
            assert output.reason in (None, Reason.LENGTH), output
            generated = self.outputs[output.request_id]
            generated.tokens += output.tokens
            generated.logprobs += output.logprobs
            generated.prompt_logprobs += output.prompt_logprobs
            self.cached_tokens[output.request_id] += output.cached_tokens

    def finish(self):
        while self.scheduler.requests:
            self.step()
        for name, (prompt, max_tokens, sampling) in self._unchecked.items():
            output = self.outputs[name]
            assert len(output.tokens) == len(output.logprobs) == max_tokens
            assert len(output.prompt_logprobs) == (0 if sampling.prompt_logprobs is None else len(prompt) - 1)
            self._check(prompt, output)
        self._unchecked = {}
