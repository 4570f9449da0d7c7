"""KV blocks survive a trip through host memory."""

import psutil
import pytest

from rayllm.worker.connectors import blocks, offload
from tests.support.checkpoints import save_llama
from tests.support.offload import check_round_trip
from tests.support.workers import start_ranks


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), num_key_value_heads=3)


@pytest.mark.parametrize(("kernels", "size"), [("cpu", 1), ("cpu", 2), ("reference", 1)])
def test_a_block_that_left_and_came_back_elsewhere_gives_the_same_bits(model, kernels, size, monkeypatch):
    monkeypatch.setattr(blocks, "STAGED_BYTES", 30_000)
    monkeypatch.setattr(offload, "_SLAB_BYTES", 50_000)
    with start_ranks(model, kernels=kernels, tensor_parallel_size=size, swap_space=2**-10) as ranks:
        # Of two ranks, one holds two of the three KV heads, and so fewer blocks.
        block_bytes = 2 * 2 * (3 if size == 1 else 2) * 16 * 4 * ranks.ready.pool.block_size
        assert {answer.pool.num_host_blocks for answer in ranks.answers} == {2**20 // block_bytes}
        check_round_trip(ranks)


def test_swap_space_costs_a_cpu_nothing_until_it_is_used(model):
    with start_ranks(model, kernels="reference"):
        before = psutil.Process().memory_info().rss
    with start_ranks(model, kernels="reference", swap_space=0.5):
        assert psutil.Process().memory_info().rss - before < 100 << 20


def test_more_swap_space_than_the_host_has_is_refused(model):
    with start_ranks(model, swap_space=1e6) as ranks:
        assert ranks.ready.bad_config
        assert "`swap_space` is 1e+06 GiB a worker" in ranks.ready.message
