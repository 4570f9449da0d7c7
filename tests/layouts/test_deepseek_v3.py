"""The GPU path of configs/deepseek_v3.yaml on 16 GPUs, from start-up through traffic, without a GPU."""

import json
import os
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.support.meta.ranks import H100, start_replica
from tests.support.meta.traffic import Traffic
from tests.worker.test_llama_70b import capture_few_graphs, check

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture(scope="module")
def shape():
    if not (folder := os.environ.get("RAYLLM_CONFIGS")):
        pytest.skip("RAYLLM_CONFIGS does not name a folder of published configs")
    return json.loads((Path(folder) / "deepseek-ai--DeepSeek-V3/config.json").read_text())


def test_all_16_ranks_agree_on_every_collective_and_every_transfer(shape):
    """Each stage has a layer of experts, and the first a dense one too. More would only repeat their calls."""
    short = shape | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
    with start_replica("deepseek_v3.yaml", short, prepare=capture_few_graphs, pp_layer_partition=(2, 1)) as replica:
        Traffic(replica).largest_batches()
    check(replica)
    assert len(replica.ranks) == 16
    assert {trace.launches["graph"] for trace in replica.ranks[8].steps} == {0, 1}


def test_all_61_layers_fit_two_stages_of_h100s(shape):
    with start_replica("deepseek_v3.yaml", shape, alone=True, prepare=capture_few_graphs) as replica:
        Traffic(replica).largest_batches()
    check(replica)
    peaks_mib = [max(trace.peak_bytes for trace in rank.steps) / 2**20 for rank in replica.ranks]
    print(f"peaks of {peaks_mib} MiB, with a pool of {replica.ready.pool.tokens} tokens")
    assert all(0.9 * H100.memory_mib - each < 1024 for each in peaks_mib)
    assert replica.ready.limits.max_model_len == 65536
