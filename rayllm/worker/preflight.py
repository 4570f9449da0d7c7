"""One kernel, one collective and one graph, each against a known answer. They take seconds, and need no model."""

import torch
from torch import Tensor

from rayllm.errors import EngineError
from rayllm.kernels import graphs
from rayllm.kernels.base import Kernels
from rayllm.parallel.group import Group
from rayllm.parallel.pipeline import Pipe

_SHAPE = (4, 256)
_LARGE_BYTES = 8 << 20  # NCCL picks its algorithm by size, and connects each when it is first used


def check_device(device: torch.device) -> None:
    """Waits for all queued work, and raises if any of it has faulted the device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@torch.inference_mode()
def check_kernel(kernels: Kernels) -> None:
    x = _values(kernels, 1)
    found = kernels.norm(torch.ones(_SHAPE[1]), None, 1e-6, centred=False)(x, torch.zeros_like(x))
    _compare("A norm kernel", found, _normalized(x))


@torch.inference_mode()
def check_collective(kernels: Kernels, group: Group) -> None:
    for size_bytes in (16, _LARGE_BYTES) if kernels.device.type == "cuda" else (16,):
        dtype = kernels.activation_dtype
        total = group.all_reduce(
            torch.full((size_bytes // dtype.itemsize,), group.rank + 1, dtype=dtype, device=kernels.device)
        )
        _compare(f"An all-reduce of {size_bytes} bytes", total, torch.tensor(group.size * (group.size + 1) / 2))


@torch.inference_mode()
def check_pipe(kernels: Kernels, pipe: Pipe, stage: int) -> None:
    if not pipe.first:
        pipe.receive(found := _values(kernels, 0))
        _compare("A transfer between stages", found, _values(kernels, stage).cpu().float())
    if not pipe.last:
        pipe.send(_values(kernels, stage + 1))


@torch.inference_mode()
def check_graph(kernels: Kernels, group: Group) -> None:
    """The graph holds a collective and a kernel, and is replayed on other inputs than it was captured with."""
    norm = kernels.norm(torch.ones(_SHAPE[1]), None, 1e-6, centred=False)
    x, out = _values(kernels, 1), _values(kernels, 0)

    def work() -> None:
        out.copy_(norm(group.all_reduce(x.clone()), torch.zeros_like(x)))

    replay = graphs.record(work, kernels.device, None)
    try:
        x.copy_(_values(kernels, 2))
        replay()
        found = out.cpu()
    finally:
        del replay  # NCCL cannot end a communicator while a graph that uses it lives, as it would in a traceback
    _compare("A replayed graph", found, _normalized(x))  # a norm takes out the factor that the sum puts in


def _values(kernels: Kernels, step: int) -> Tensor:
    """Small integers, which every type holds and sums exactly."""
    values = torch.arange(_SHAPE[0] * _SHAPE[1]).view(_SHAPE) * step % 7 - 3
    return values.to(kernels.device, kernels.activation_dtype)


def _normalized(x: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x.cpu().float(), _SHAPE[1:], eps=1e-6)


def _compare(what: str, found: Tensor, expected: Tensor) -> None:
    error = (found.cpu().float() - expected).abs().max()
    if not error <= 0.02 * expected.abs().max():
        raise EngineError(f"{what} gave a wrong answer, off by {float(error):.3g}.")
