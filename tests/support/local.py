"""A real engine with worker processes, in token ids. It needs no tokenizer and none of the server's libraries."""

import time
from contextlib import closing, contextmanager

from rayllm.config import ModelConfig
from rayllm.engine.executor import ProcessExecutor
from rayllm.engine.local import LocalEngine
from rayllm.errors import Reason
from rayllm.protocol.request import Choice, Request


@contextmanager
def start_engine(model, worker="rayllm.worker", transfers=False, **settings):
    config = ModelConfig.parse({"model": str(model), **settings})
    with closing(LocalEngine(config, ProcessExecutor(worker, config.world_size), transfers)) as engine:
        engine.load()
        yield engine


def stream(engine, prompts, max_tokens, sampling, timeout_s=400, **fields):
    """Yields (the prompt's index, Output) until every prompt has had its tokens."""
    for index, prompt in enumerate(prompts):
        engine.submit(Request(str(index), (Choice(0, tuple(prompt), max_tokens),), sampling, **fields))
    running, deadline = len(prompts), time.monotonic() + timeout_s
    while running:
        assert time.monotonic() < deadline, f"{running} requests are unfinished: {engine.status()}"
        for output in engine.read():
            assert output.reason in (None, Reason.LENGTH), output
            running -= output.reason is not None
            yield int(output.request_id), output


def generate(engine, prompts, max_tokens, sampling, **fields):
    """Each prompt's tokens and logprobs."""
    results = [([], []) for _ in prompts]
    for index, output in stream(engine, prompts, max_tokens, sampling, **fields):
        results[index][0].extend(output.tokens)
        results[index][1].extend(score.logprob for score in output.logprobs)
    return results
