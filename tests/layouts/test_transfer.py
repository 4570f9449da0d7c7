"""KV blocks between two real engines, whose workers are threads."""

import random
import threading
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from rayllm.config import ModelConfig
from rayllm.core.kv.pool import BlockIndex, BlockPool
from rayllm.engine.executor import Executor, _Thread
from rayllm.engine.local import LocalEngine
from rayllm.errors import Reason
from rayllm.protocol.channel import Address
from rayllm.protocol.health import State
from rayllm.protocol.request import Choice, KVSource, Limits, Request, Sampling
from rayllm.serve.replica.succession import can_take_over
from rayllm.worker.connectors import remote
from rayllm.worker.loop import preload, run_worker
from tests.support.conformance import all_cases
from tests.support.marks import cases
from tests.support.server import wait_for

SAMPLING = Sampling(5, top_k=20, logprobs=0)
PROMPTS = [tuple(random.Random(length).choices(range(3, 200), k=length)) for length in (100, 97, 65, 48, 7)]
SETTINGS = {"device": "cpu", "max_model_len": 128, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 8 << 20}


class Threads(Executor):
    def __init__(self, ranks):
        self._ranks = ranks

    def launch(self, address):
        threads = [
            threading.Thread(target=run_worker, args=(address, rank), daemon=True) for rank in range(self._ranks)
        ]
        for thread in threads:
            thread.start()
        return _Thread(threads[0])


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def engine(name="Llama", **settings):
            if not (tmp_path / name).exists():
                (tmp_path / name).mkdir()
                all_cases()[name].save(tmp_path / name)
            preload(config := ModelConfig(str(tmp_path / name), **SETTINGS | settings))
            made = stack.enter_context(closing(LocalEngine(config, Threads(config.world_size), transfers=True)))
            made.load()
            return made

        yield engine


def requests(salt="", max_tokens=24, **fields):
    return [
        Request(f"{salt}{number}", (Choice(0, prompt, max_tokens),), SAMPLING, cache_salt=salt, **fields)
        for number, prompt in enumerate(PROMPTS)
    ]


def run(engine, given, meanwhile=lambda outputs: None):
    """Each one's outputs, until it has ended or been handed over."""
    outputs = {each.id: [] for each in given}
    for request in given:
        engine.submit(request)
    for _ in range(10_000):
        for output in engine.read():
            if output.request_id in outputs:
                assert output.reason in (None, Reason.LENGTH), output
                outputs[output.request_id].append(output)
        meanwhile(outputs)
        if all(own and (own[-1].reason or own[-1].note) for own in outputs.values()):
            return list(outputs.values())
    raise AssertionError(engine.status())


def tokens(outputs):
    return [[token for each in own for token in each.tokens] for own in outputs]


def assert_no_block_is_held(*engines):
    wait_for(
        lambda: not any(each.status().kv_cache_usage or each.kv_source.busy for each in engines), 15, "every block"
    )
    assert not any(each._scheduler.batcher.imports.reserved or each.status().restarts for each in engines)


LAYOUTS = {"one rank": {}, "pipeline 2, tensor 2": {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}}


@pytest.mark.parametrize(
    ("name", "layout", "collective"),
    cases(
        [("Gemma3Text", "one rank", False), ("Llama", "pipeline 2, tensor 2", True)],
        [(name, "one rank", False) for name in ("Llama", "Mistral", "DeepseekV32", "Qwen3_5Text", "NemotronH")],
    ),
)
def test_a_decoder_computes_only_the_last_token_of_a_long_prompt(start, name, layout, collective):
    prefill, decoder = start(name, **LAYOUTS[layout]), start(name, **LAYOUTS[layout])
    expected, source = (
        tokens(run(decoder, requests("alone"))),
        KVSource(prefill.kv_source.address, True, 20, collective),
    )
    found = run(decoder, requests(kv_source=source))
    assert tokens(found) == expected
    assert [own[0].cached_tokens for own in found] == [0] * 5, "another replica's work is no hit of the cache"
    stateful, status = decoder._ready.pool.state_blocks, decoder.status()
    assert status.kv_transferred_tokens == (96 + 80 + 48 + 32 if stateful else 99 + 96 + 64 + 47)
    assert not status.kv_transfer_failures

    assert tokens(run(decoder, requests(kv_source=source))) == expected
    assert decoder.status().kv_transferred_tokens == status.kv_transferred_tokens, "cached prompts stay"
    assert_no_block_is_held(prefill, decoder)


@pytest.mark.parametrize("name", cases(["Llama"], ["Gemma3Text", "DeepseekV3"]))
def test_streams_move_with_their_blocks_and_recompute_nothing(start, name):
    old, new = start(name), start(name)
    expected, given, handed = tokens(run(new, requests("alone", 28))), requests(max_tokens=28), []

    def hand_over(outputs):
        if not handed and all(outputs.values()):
            handed.append(old.hand_over())

    before = run(old, given, hand_over)
    rest = [
        replace(
            each,
            choices=(replace(each.choices[0], output=tuple(made)),),
            resumed=True,
            kv_source=own[-1].note.kv_source,
        )
        for each, own, made in zip(given, before, tokens(before), strict=True)
        if own[-1].note
    ]
    after = dict(zip((each.id for each in rest), tokens(run(new, rest)), strict=True))
    assert [made + after.get(each.id, []) for each, made in zip(given, tokens(before), strict=True)] == expected
    status = new.status()
    assert (
        status.kv_transferred_tokens
        == sum(len(each.choices[0].prompt + each.choices[0].output) - 1 for each in rest)
        > 0
    )
    assert status.recomputed_tokens == 0
    assert_no_block_is_held(old, new)


def test_however_a_transfer_fails_the_text_is_the_same_and_no_block_is_held(start, monkeypatch):
    prefill, decoder, unlike = start(), start(), start(kernels="reference")
    expected, address = tokens(run(decoder, requests("alone"))), prefill.kv_source.address

    def fails(salt, address):
        before = decoder.status().kv_transfer_failures
        assert tokens(run(decoder, requests(salt, kv_source=KVSource(address, True, 20)))) == expected
        assert_no_block_is_held(prefill, decoder, unlike)
        return decoder.status().kv_transfer_failures - before

    assert fails("format", unlike.kv_source.address) == 4
    assert fails("secret", Address(address.host, address.port)) == 4
    assert decoder.status().kv_transferred_tokens == 0

    def half(self, staged):
        self.connection.sendall(b"\xff" * (staged.numel() * 4))
        raise ConnectionError

    monkeypatch.setattr(remote.SocketConnector, "save", half)
    assert fails("cut", address) == 4


def test_requests_that_end_in_mid_transfer_leave_nothing_behind(start):
    prefill, decoder, rng = start(), start(), random.Random(0)
    source = KVSource(prefill.kv_source.address, True, 20)
    for number in range(20):
        given = requests(f"round {number} ", kv_source=source)
        for request in given:
            decoder.submit(replace(request, choices=(*request.choices, replace(request.choices[0], index=1, draw=1))))
        threading.Event().wait(rng.random() * 0.05)
        for request in given:
            decoder.abort(request.id)
    assert tokens(run(decoder, requests("last", kv_source=source))) == tokens(run(decoder, requests("alone")))
    assert_no_block_is_held(prefill, decoder)


def test_a_block_that_is_still_on_its_way_from_host_memory_is_not_offered():
    pool = BlockPool(1, 2, BlockIndex())
    for key in b"old", b"new":
        pool.cache(block := pool.allocate(), key)
        pool.release(block)
        pool.end_step()
    pool.acquire([b"old"])
    assert [pool.on_device([b"old"], step) for step in (pool.step, pool.step + 1)] == [[], [b"old"]]


def test_streams_move_early_only_if_every_ready_replica_could_go_on_with_them(start):
    own = replace(start().status(), kv_cache_usage=0.5)
    idle = replace(own, kv_cache_usage=0.0)
    assert can_take_over([idle, replace(own, state=State.DRAINING, kv_format="another")], own)
    for changes in {"kv_format": "another"}, {"limits": Limits(64, 203)}, {"kv_address": None}:
        assert not can_take_over([idle, replace(idle, **changes)], own)
    for changes in {"kv_cache_usage": 0.6}, {"waiting": 1}, {"state": State.DRAINING}:
        assert not can_take_over([replace(idle, **changes)], own)
