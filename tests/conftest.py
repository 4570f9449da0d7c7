"""Fixtures that the whole suite shares. Kernel tests must run without Ray or httpx, so imports are local."""

import gc
import os

import pytest

from rayllm.kernels.cpu import environment

environment.configure()  # before any test imports torch
# Ray lowers its actors' priority, so a busy test in the other pytest process would starve them.
os.environ.setdefault("RAY_worker_niceness", "0")

# The groups that take longest, which start first so that neither pytest process is left to finish alone.
LONGEST = (
    "server",
    "teams/test_service.py",
    "faults/test_ladder.py",
    "layouts/test_split_service.py",
    "fleet/test_nodes.py",
    "faults/test_adapters.py",
    "faults/test_spares.py",
    "telemetry/test_service.py",
    "worker/test_llama_70b.py",
    "kernels/test_triton_compile.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests run in two processes. A file's tests stay in one, and so do all the files that use the server."""
    served = {item.path for item in items if "server" in item.fixturenames}

    def group(item):
        return "server" if item.path in served else f"{item.path.parent.name}/{item.path.name}"

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: LONGEST.index(group(item)) if group(item) in LONGEST else len(LONGEST))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """A worker collects garbage as it closes, which would otherwise walk all that the suite has imported."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(scope="session")
def server():
    """One real server for all tests that leave it as they found it.

    To use one that is already running, set RAYLLM_TEST_URL, and RAYLLM_TEST_LOG to the file that it logs to.
    """
    from tests.support.server import GPT2, SMOL, Endpoint, start_server

    if url := os.environ.get("RAYLLM_TEST_URL"):
        yield Endpoint(url, os.environ.get("RAYLLM_TEST_LOG"))
        return
    models = [
        {"model": SMOL, "served_model_name": "smol", "max_model_len": 2048},
        {"model": GPT2, "served_model_name": "gpt2"},
    ]
    with start_server(models) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_smol(tmp_path_factory):
    from tests.support.checkpoints import save_tiny_smol

    return save_tiny_smol(tmp_path_factory.mktemp("tiny-smol"))
