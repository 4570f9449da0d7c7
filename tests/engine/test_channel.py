"""The wire format, and who may connect."""

import asyncio
import math
import pickle
import queue
import random
import select
import socket
import struct
import threading
import time

import pytest

from rayllm.config import ModelConfig
from rayllm.engine.executor import ThreadExecutor
from rayllm.engine.workers import WorkerGroup
from rayllm.errors import Reason
from rayllm.protocol import handshake
from rayllm.protocol.channel import SECRET_BYTES, Channel
from rayllm.protocol.codec import MessageDecoder, encode
from rayllm.protocol.request import CrashRecord, Event, Note, Output, Sampling, TokenLogprobs
from rayllm.protocol.step import Admission, Hello, Load, Masks, ModelRunnerOutput, NewBlocks, SchedulerOutput, ToWorker
from rayllm.serve import token_stream
from rayllm.serve.ingress.balancer import Balancer
from rayllm.serve.ingress.token_receiver import TokenReceiver
from rayllm.serve.token_stream import Greeting, Outputs

SCORE = TokenLogprobs(-math.inf, 3, (1, 2), (-0.1, -2.5))
MESSAGES = [
    Load(ModelConfig("a/b", chat_template="é\ud800")),
    SchedulerOutput(
        1,
        2,
        [3],
        [0],
        [2],
        (Admission(3, (5, 6), 1, 0, Sampling(2**63 - 1, logit_bias=((4, -1.5),))),),
        (NewBlocks(3, (7,), 1, 2),),
    ),
    Masks(bytes(range(256))),
    ModelRunnerOutput(1, 2, [1], [9], 0.25, ((3, (SCORE,)),), (), ((3, "why"),)),
    Outputs.of(
        [
            Output("r", 0, (1,), (SCORE,), Reason.STOP),
            Output("r", 1, note=Note(Event.CRASH_CANDIDATE, 0, None, CrashRecord())),
        ]
    ),
]


@pytest.mark.parametrize("seed", range(5))
def test_messages_arrive_whole_however_the_stream_is_cut(seed):
    rng, data = random.Random(seed), b"".join(map(encode, MESSAGES))
    decoder, received = MessageDecoder(ToWorker | ModelRunnerOutput | Outputs), []
    while data:
        size = rng.randint(1, 10**seed)
        received += decoder.feed(data[:size])
        data = data[size:]
    assert repr(received) == repr(MESSAGES)


def test_a_pickle_is_not_read():
    payload = pickle.dumps(Hello(0, 1))
    with pytest.raises(ValueError, match="decode"):
        list(MessageDecoder(ToWorker).feed(struct.pack("<II", len(payload), 0) + payload))


@pytest.mark.parametrize("cut", range(8))
def test_the_handshake_passes_on_only_what_follows_the_secret_however_it_is_cut(cut):
    right, wrong = handshake.Handshake(b"open", 0), handshake.Handshake(b"open", 0)
    first = right.feed(b"openup!"[:cut])
    assert right.pending == (cut < 4)
    assert first + right.feed(b"openup!"[cut:]) + right.feed(b"more") == b"up!more"
    assert wrong.feed(b"opeNup!"[: min(cut, 3)]) == b""
    for data in (b"opeNup!"[min(cut, 3) :], b"open"):  # there is no second try
        with pytest.raises(PermissionError):
            wrong.feed(data)


def test_a_silent_peer_is_dropped_while_the_workers_are_still_awaited(monkeypatch):
    monkeypatch.setattr(handshake, "CONNECT_TIMEOUT_S", 0.01)
    addresses, done = queue.SimpleQueue(), threading.Event()
    executor = ThreadExecutor(lambda address, rank: (addresses.put(address), done.wait(10)))
    group = WorkerGroup(ModelConfig("m"), executor, "127.0.0.1")
    group.start(Load(ModelConfig("m")))
    address, deadline = addresses.get(timeout=10), time.monotonic() + 5
    with socket.create_connection((address.host, address.port), 1) as silent:
        while not select.select([silent], [], [], 0)[0] and time.monotonic() < deadline:
            list(group.poll(0.05))
        assert silent.recv(1) == b""
    done.set()
    group.close()


def test_an_ingress_drops_a_silent_peer_and_keeps_a_replica(monkeypatch):
    monkeypatch.setattr(token_stream, "CONNECT_TIMEOUT_S", 0.3)

    async def peers():
        receiver = TokenReceiver(Balancer(), lambda link: None)
        await receiver.listen("127.0.0.1")
        _, replica = await asyncio.open_connection(receiver.address.host, receiver.address.port)
        replica.write(receiver.address.secret + encode(Greeting("real")))
        silent, _writer = await asyncio.open_connection(receiver.address.host, receiver.address.port)
        assert await asyncio.wait_for(silent.read(), 5) == b""
        (link,) = receiver.links
        assert link.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        return link.peer, link.transport.is_closing()

    assert asyncio.run(peers()) == ("real", False)


def test_a_peer_without_the_secret_cannot_pose_as_a_worker_or_hold_one_up():
    addresses = []
    group = WorkerGroup(ModelConfig("m"), ThreadExecutor(lambda address, rank: addresses.append(address)), "127.0.0.1")
    group.start(Load(ModelConfig("m")))
    while not addresses:
        pass
    (address,) = addresses
    place = (address.host, address.port)
    with socket.create_connection(place, 5) as silent, socket.create_connection(place, 5) as impostor:
        impostor.sendall(bytes(SECRET_BYTES) + encode(Hello(0, 111)))
        worker = Channel.connect(address, ToWorker)
        worker.send(Hello(0, 222))
        while not group.workers:
            list(group.poll(1))
        assert [each.pid for each in group.workers] == [222]
        assert worker.receive() == Load(ModelConfig("m"))
        assert silent.recv(1) == b""
    worker.close()
    group.close()


def test_a_peer_without_the_secret_cannot_pose_as_a_replica():
    async def peers():
        receiver = TokenReceiver(Balancer(), lambda link: None)
        await receiver.listen("127.0.0.1")
        writers = []
        for name, secret in (("impostor", bytes(SECRET_BYTES)), ("real", receiver.address.secret)):
            _, writer = await asyncio.open_connection(receiver.address.host, receiver.address.port)
            writer.write(secret + encode(Greeting(name)))
            writers.append(writer)
        while not receiver.links:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return [link.peer for link in receiver.links]

    assert asyncio.run(peers()) == ["real"]
