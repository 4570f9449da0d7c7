"""The choice of a replica, without a server."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from rayllm.protocol.request import Adapter, Choice, Request, Sampling
from rayllm.serve.ingress.balancer import Balancer

RNG = random.Random(0)


def words(count):
    return tuple(RNG.randrange(50_000) for _ in range(count))


def fleet(balancer=None, restarts=0, cache_tokens=100_000, adapters=()):
    balancer = balancer or Balancer()
    engine = partial(SimpleNamespace, restarts=restarts, prefix_cache_tokens=cache_tokens)
    balancer.update({"a": engine(adapters=()), "b": engine(adapters=adapters)})
    return balancer


def request(prompt, salt=""):
    return Request("id", (Choice(0, prompt, 16),), Sampling(seed=0), cache_salt=salt)


def send(balancer, prompt, usable="ab", salt=""):
    with balancer.route(request(prompt, salt), usable) as route:
        balancer.admitted(route.order[0], route.prefix, route.tokens)
    return route.order[0]


def loads(balancer, a, b):
    balancer.reported("a", a)
    balancer.reported("b", b)


def test_a_conversation_returns_to_its_cache_until_the_wait_outweighs_the_gain():
    balancer, talk = fleet(), words(1000)
    assert send(balancer, talk, "a") == "a"
    for _ in range(20):
        loads(balancer, 1500, 0)
        assert send(balancer, talk := talk + words(40)) == "a"
    loads(balancer, 5000, 0)
    assert send(balancer, talk + words(40)) == "b"


def test_load_is_in_tokens_so_one_long_prompt_outweighs_many_short_ones():
    balancer = fleet()
    send(balancer, words(8000), "a")
    assert {send(balancer, words(50)) for _ in range(40)} == {"b"}


def test_requests_that_are_still_on_their_way_count():
    balancer = fleet()
    loads(balancer, 0, 50)
    with balancer.route(request(words(100)), "ab") as first, balancer.route(request(words(100)), "ab") as second:
        assert (first.order, second.order) == (("a", "b"), ("b", "a"))


def test_a_system_prompt_that_all_share_does_not_draw_all_to_one_replica():
    balancer, system, chosen = fleet(), words(2000), Counter()
    for _ in range(200):
        loads(balancer, 64 * (chosen["a"] % 4), 64 * (chosen["b"] % 4))
        chosen[send(balancer, system + words(100))] += 1
    assert min(chosen["a"], chosen["b"]) >= 70


def test_a_prefix_is_forgotten_when_it_is_evicted_or_the_engine_restarts_and_is_not_shared_across_salts():
    def draws(balancer, prompt, salt=""):
        loads(balancer, 100, 0)
        with balancer.route(request(prompt, salt), "ab") as route:
            return route.order[0] == "a"

    balancer, old, new = fleet(cache_tokens=1024), words(1024), words(1024)
    send(balancer, old, "a")
    assert draws(balancer, old)
    send(balancer, new, "a")
    assert not draws(balancer, old)
    assert not draws(balancer, new, salt="another")
    assert draws(fleet(balancer, cache_tokens=1024), new)
    assert not draws(fleet(balancer, restarts=1), new)


@pytest.mark.parametrize(("load", "best"), [(400, "b"), (600, "a")])
def test_an_adapter_draws_its_requests_until_the_wait_outweighs_loading_it(load, best):
    balancer = fleet(adapters=("key",))
    balancer.reported("b", load)
    with balancer.route(replace(request((1,)), adapter=Adapter("name", "path", "key")), "ab") as route:
        assert route.order[0] == best
