"""Each stand-in and guard catches a fault that is planted here, and that a CPU would otherwise let pass."""

import importlib.util
import inspect
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from rayllm.kernels import graphs
from rayllm.kernels.interface import Forward, Heads, StepShape
from rayllm.kernels.transfer import upload
from rayllm.kernels.triton import linear
from rayllm.kernels.triton.kernels import TritonKernels
from rayllm.protocol.step import Admission, NewBlocks, SchedulerOutput
from rayllm.worker.device_input_batch import DeviceInputBatch
from rayllm.worker.input_batch import InputBatch
from tests.support import kernel_bounds
from tests.support.attention import make_batch, new_attention
from tests.support.stand_in_graphs import StaleAddressError, stand_in_graphs
from tests.support.sync_guard import HostSyncError, forbid_sync
from tests.support.triton_process import HAS_GPU, interpreted, stop_processes
from tests.support.workers import GREEDY

teardown_module = stop_processes
pytestmark = pytest.mark.skipif(HAS_GPU, reason="these stand in for a GPU")

CPU = torch.device("cpu")
PROMPT = (11, 12, 13)


class Echo:
    """The real input batch and graphs, around a model whose final state is the token's id."""

    def __init__(self, layers=lambda x, residual, metadata: x):
        self.inputs = DeviceInputBatch(TritonKernels(CPU, torch.float32), rows=1, max_len=16, groups=1)
        eager = Forward(self.inputs.gather, lambda ids, positions: (ids[:, None].float(), positions), layers)
        self._graphs = graphs.Graphs(eager, StepShape(1, 4, 4, 16), lambda done, total: None)

    def run(self):
        step = SchedulerOutput(0, 0, [0], [0], [3], (Admission(0, PROMPT, 3, 0, GREEDY),), (NewBlocks(0, (0,)),))
        batch = InputBatch(1, 1)
        batch.apply(step)
        self.inputs.apply(step)
        self.inputs.set_order(spans := batch.spans(step))
        return tuple(self._graphs(spans.shape()).flatten().tolist())


@interpreted
def test_a_graph_reads_the_buffer_that_it_captured_and_not_the_one_that_took_its_name():
    def run():
        echo = Echo()
        assert echo.run() == PROMPT
        captured = echo.inputs.tokens.zero_()
        echo.inputs.tokens = captured.clone()
        return echo.run()

    assert run() == PROMPT
    with stand_in_graphs():
        assert run() == (0, 0, 0)


@interpreted
def test_a_graph_fails_once_a_buffer_that_it_captured_is_freed():
    def run():
        echo = Echo()
        echo.inputs.tokens, echo.inputs._following = echo.inputs.tokens.clone(), None  # two views of one buffer
        return echo.run()

    assert run() == PROMPT
    with stand_in_graphs(), pytest.raises(StaleAddressError, match=r"gives `gather` a torch.int32 .* \[1, 17\]"):
        run()


@pytest.mark.parametrize("where", ["operator", "grid", "scalar"])
@interpreted
def test_a_graph_keeps_the_length_that_the_host_had_at_capture(where):
    def run():
        def layers(x, residual, metadata):
            out = torch.zeros_like(x)
            if where == "operator":
                out[:length] = x[:length]
            else:
                copy_first[lambda _: (length if where == "grid" else len(x),)](out, x, 4 if where == "grid" else length)
            return out

        length = 1
        echo = Echo(layers)
        length = 3
        return echo.run()

    assert run() == PROMPT
    with stand_in_graphs():
        assert run() == (11, 0, 0)


@triton.jit
def copy_first(out, x, length):
    at = tl.program_id(0)
    tl.store(out + at, tl.load(x + at, at < length, 0.0), at < length)


@interpreted
def test_a_capture_computes_nothing_and_a_result_in_the_pool_lasts_only_until_another_graph_runs():
    x, copied, kept = torch.ones(1), torch.zeros(1), []

    def work():
        copy_first[(1,)](copied, x.add_(1), 1)
        kept.append(x * 2)

    with stand_in_graphs():
        first, second = graphs.record(work, CPU, None), graphs.record(lambda: x + 1, CPU, None)
    assert (x.item(), copied.item(), kept[0].isnan().item()) == (1, 0, True)
    first()
    assert (x.item(), copied.item(), [each.item() for each in kept]) == (2, 2, [4])
    second()
    assert kept[0].isnan()


WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "a tensor as a bound": lambda x: x[: x[1]],
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "print": str,
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu", non_blocking=True),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "where": torch.where,
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.bincount(),
    "read by a mask": lambda x: x[x > 1],
    "write by a mask": lambda x: x.__setitem__(x > 1, x[2:] + 1),
    "write a number": lambda x: x.__setitem__(0, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "a list as an index": lambda x: x[[0, 2]],
    "an array as an index": lambda x: x[np.array([0, 2])],
    "tensor": lambda x: torch.tensor([1], device=x.device),
    "new_tensor": lambda x: x.new_tensor(1),
    "from_numpy": lambda x: x.copy_(torch.from_numpy(np.arange(4)), non_blocking=True),
    "no device": lambda x: x + torch.arange(4),
    "an upload where no transfer is allowed": lambda x: upload(x.device, np.arange(4)),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", WAITS)
def test_each_way_of_waiting_for_the_device_fails_in_a_step_and_in_a_capture(name, mode):
    with mode():
        WAITS[name](torch.arange(4))
        x = torch.arange(4)
        with pytest.raises(HostSyncError, match="In a step"), forbid_sync("a step"):
            WAITS[name](x)
        with pytest.raises(HostSyncError, match="In a graph's capture"), stand_in_graphs():
            graphs.record(lambda: WAITS[name](x), CPU, None)


def test_their_twins_that_do_not_wait_pass():
    x = torch.arange(4)
    with forbid_sync("a step"):
        repeated = x.repeat_interleave(x, output_size=6)
        found = torch.where(x > 1, x[torch.arange(4, device=x.device)], 0).to(torch.int32)
    assert (repeated.tolist(), found.tolist()) == ([1, 2, 2, 3, 3, 3], [0, 0, 2, 3])


def edited(module, old, new, folder):
    """A copy of the module with a fault in it. Triton needs a kernel's source in a file."""
    source, path = inspect.getsource(module), folder / "edited.py"
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


@interpreted
def test_a_missing_mask_fails_though_the_result_is_right(tmp_path):
    faulty = edited(linear, "tl.load(source, real, 0.0)", "tl.load(source)", tmp_path)
    x = torch.randn(2000)[:10].view(2, 5)  # with room after it, so that the stray reads harm nothing
    with mock.patch.object(kernel_bounds, "_check"):
        assert torch.equal(faulty.apply_activation(x, "silu", False), linear.apply_activation(x, "silu", False))
    with pytest.raises(InterpreterError, match="`activate` loads from element 1023 of `product`, which has 10"):
        faulty.apply_activation(x, "silu", False)


@triton.jit
def touch(x, neighbour, offset, HOW: tl.constexpr):
    at = x + offset + tl.arange(0, 2)[:, None] + tl.zeros((2, 2), tl.int32)
    if HOW == "load":
        tl.load(at)
    elif HOW == "store":
        tl.store(at, 1)
    elif HOW == "add":
        tl.atomic_add(at, 1)
    else:
        tl.atomic_cas(x + offset + (offset > 0), 0, 1)


@pytest.mark.parametrize("how", ["load", "store", "add", "cas"])
@interpreted
def test_a_pointer_may_not_leave_its_own_tensor_even_for_another_argument(how):
    before, x, after = torch.zeros(12, dtype=torch.int32).split(4)
    touch[(1,)](x, after, 0, how)
    touch[(1,)](x, after, 2, how)
    for neighbour, offset, element in (after, 3, 4), (before, -1, -1):
        with pytest.raises(InterpreterError, match=f"element {element} of `x`, which has 4"):
            touch[(1,)](x, neighbour, offset, how)
    assert not torch.cat([before, after]).any()


@triton.jit
def copy_from_table(out, other, table):
    tl.store(out, tl.load(tl.load(table).to(out.dtype)))
    tl.store(tl.where(tl.program_id(0) == 0, other, out), 5.0)


@interpreted
def test_an_address_from_a_table_must_be_declared():
    out, other, peer = torch.zeros(1), torch.zeros(1), torch.ones(1)
    table = torch.tensor([peer.data_ptr()])
    with kernel_bounds.reachable(peer):
        copy_from_table[(1,)](out, other, table)
    assert (out.item(), other.item()) == (1, 5)
    with pytest.raises(InterpreterError, match="in none of its tensors"):
        copy_from_table[(1,)](out, other, table)


@interpreted
def test_scratch_and_cache_slots_that_nothing_wrote_are_poison(tmp_path):
    faulty = edited(linear, "activate[tokens, ", "activate[tokens - 1, ", tmp_path)
    assert faulty.apply_activation(torch.ones(2, 1), "silu", False).isnan().tolist() == [[False], [True]]
    assert torch.empty(1, dtype=torch.int32).item() == 2**31 - 1

    attention = new_attention(TritonKernels(CPU, torch.float32), Heads(1, 1, 16, 1.0), None, blocks=1)
    qkv, tables = torch.ones(1, 48), torch.zeros((1, 1), dtype=torch.int32)
    assert attention(qkv, make_batch([(0, 1)], tables)).isfinite().all()
    assert attention(qkv, make_batch([(2, 3)], tables)).isnan().all()  # position 1 was never computed
