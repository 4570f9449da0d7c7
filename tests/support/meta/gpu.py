"""A CUDA device that computes nothing, so that the product's GPU path can run at a real model's size on any machine.

Tensors live on torch's meta device and say that they are on CUDA. Triton's own launcher runs, down to the compiler and
the driver. No value exists: a copy to the host gives zeros, any comparison of tensors holds, and a single number that
the host reads is 0 if it is a float, such as an error, and otherwise 1.
"""

import itertools
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from torch import Tensor, distributed
from torch.distributed import _symmetric_memory
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed import fake_pg
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from rayllm.parallel import link
from tests.support.meta.allocator import Allocator, Pool

CONTEXT_BYTES = 2 << 30  # an assumption, for CUDA's context and NCCL's buffers
MAX_GRID = (2**31 - 1, 65535, 65535)

_META = torch.device("meta")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DEVICE, _IS_CUDA = Tensor.device.__get__, Tensor.is_cuda.__get__
_VENDOR_KERNELS = ("_scaled_mm", "_scaled_dot_product")
_COMPARISONS = ("equal", "allclose")
_SYMMETRIC = range(1 << 46, 2 << 46, 1 << 40)  # addresses: a kernel that is given one is a collective


class Card(NamedTuple):
    name: str
    memory_mib: int
    capability: int = 90
    multiprocessors: int = 132


@dataclass
class Trace:
    """What a rank did in its start-up, or in one step."""

    launches: Counter = field(default_factory=Counter)  # from Python, by kind
    collectives: list = field(default_factory=list)  # in order, those inside a graph too
    transfers: list = field(default_factory=list)  # between stages: "send" or "recv", a shape and a type
    compiled: list = field(default_factory=list)  # the name and key of each variant that Triton had to compile
    bad_grids: set = field(default_factory=set)
    values_read: int = 0  # by blocking reads, whose answers were made up
    peak_bytes: int = 0  # of the whole card


class MetaGpu:
    """`install` changes the process for good, so each rank needs its own."""

    def __init__(self, card, index, vendor_wins=False, node=0):
        """`vendor_wins` says whether torch's matmuls and attention seem faster or slower than Triton's when timed."""
        self._node = node
        self.card, self.device = card, torch.device("cuda", index)
        self.allocator = Allocator((card.memory_mib << 20) - CONTEXT_BYTES)
        self.trace = Trace()
        self.profiled_bytes = None  # the most that the profile's steps added to what was held before them
        self._vendor_wins, self._vendor_calls = vendor_wins, 0
        self._held_at_reset = 0
        self._results = {}

    def install(self):
        self._replace_cuda()
        self._replace_distributed()
        self._replace_triton()
        _AsCuda(self.device).__enter__()
        _Operators(self).__enter__()

    def take_trace(self):
        trace, self.trace = self.trace, Trace()
        trace.peak_bytes = CONTEXT_BYTES + self.allocator.peak_held
        self.allocator.reset_peaks()
        return trace

    def operator(self, func, args, kwargs):
        name, mutates = _describe(func)
        on_device = [each for each in _tensors((*args, *kwargs.values())) if each.is_meta]
        if func.namespace == "c10d":
            self._collective(name, on_device, [each for each in args if isinstance(each, int)])
            return func(*args, **kwargs)
        if on_device and (name in _COMPARISONS or name == "_local_scalar_dense"):
            self.trace.values_read += 1
            return name in _COMPARISONS or (0.0 if args[0].is_floating_point() else 1)
        if on_device and name == "copy_" and not args[0].is_meta:
            self.trace.values_read += not (args[2:] and args[2])
            result = args[0].zero_()
        elif on_device and name == "_to_copy" and kwargs.get("device", _META) != _META:
            self.trace.values_read += not kwargs.get("non_blocking")
            result = torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        else:
            result = self._run(func, args, kwargs) if on_device else func(*args, **kwargs)
        made = [each.untyped_storage() for each in _tensors((result,)) if each.is_meta]
        new = [storage for storage in made if not self.allocator.knows(storage)]
        for storage in new:
            self.allocator.add(storage)
        if "empty" not in name and (new or (on_device and (mutates or not made))):
            self.trace.launches["torch"] += 1
            self._vendor_calls += name.startswith(_VENDOR_KERNELS)
        return result

    def _run(self, func, args, kwargs):
        """Most meta kernels are slow Python, so each runs once for the same shapes."""
        key = func, _signature(args), tuple(kwargs), _signature(kwargs.values())
        if again := self._results.get(key):
            return again(args)
        result = func(*args, **kwargs)
        if result is args[0]:
            self._results[key] = lambda args: args[0]
        elif isinstance(result, Tensor) and not self.allocator.knows(result.untyped_storage()):
            shape, strides, dtype = result.shape, result.stride(), result.dtype
            self._results[key] = lambda args: torch.empty_strided(shape, strides, dtype=dtype, device=_META)
        return result

    def _collective(self, kind, tensors, details):
        self.trace.launches["collective"] += 1
        self.trace.collectives.append((kind, *((tuple(each.shape), str(each.dtype)) for each in tensors), *details))

    def _replace_triton(self):
        run, target = triton.JITFunction.run, GPUTarget("cuda", self.card.capability, 32)

        def run_unwatched(function, *args, **kwargs):
            with torch._C.DisableTorchFunction():  # only to save time
                return run(function, *args, **kwargs)

        def pretend_to_compile(function, key, signature, device, *rest):
            launches = itertools.count()

            def launch(*args):
                grid, tensors = args[:3], [each for each in args if type(each) is Tensor]
                if next(launches) == 0 and 0 in grid:
                    return  # a way to compile a kernel without running it
                if not all(0 < extent <= most for extent, most in zip(grid, MAX_GRID, strict=True)):
                    self.trace.bad_grids.add((function.__name__, grid))
                assert all(each.is_meta for each in tensors), f"{function.__name__} was given a tensor on the host"
                if any(type(each) is int and each in _SYMMETRIC for each in args):
                    self._collective(function.__name__, tensors, grid)
                else:
                    self.trace.launches["triton"] += 1

            self.trace.compiled.append((function.__name__, key))
            kernel = SimpleNamespace(run=launch, function=None, packed_metadata=None, launch_metadata=_nothing)
            function.device_caches[device][0][key] = kernel
            return kernel

        triton.JITFunction.run, triton.JITFunction._do_compile = run_unwatched, pretend_to_compile
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: self.device.index,
                get_current_stream=lambda device: 0,
                get_current_target=lambda: target,
            )
        )

    def _replace_distributed(self):
        init_process_group = distributed.init_process_group

        def join(backend, *, rank, world_size, **options):
            init_process_group("cpu:fake,meta:fake", store=fake_pg.FakeStore(), rank=rank, world_size=world_size)

        def symmetric(*size, dtype, device):
            tensor = torch.empty(*size, dtype=dtype, device=device)
            tensor.data_ptr = lambda: _SYMMETRIC[self.device.index]
            return tensor

        def rendezvous(tensor, group):
            buffers = list(_SYMMETRIC[: distributed.get_world_size()])
            return SimpleNamespace(buffer_ptrs=buffers, multicast_ptr=_SYMMETRIC[-1])

        def transfer(kind, tensors, *peer_and_tag):
            self.trace.transfers += [(kind, tuple(each.shape), str(each.dtype)) for each in tensors]
            return SimpleNamespace(wait=_nothing)

        backend = SimpleNamespace(send=partial(transfer, "send"), recv=partial(transfer, "recv"), abort=_nothing)
        distributed.init_process_group, link.nccl_backend = join, lambda *args: backend
        _symmetric_memory.empty, _symmetric_memory.rendezvous = symmetric, rendezvous

    def _replace_cuda(self):
        gpu, card, allocator, generator = self, self.card, self.allocator, torch.Generator
        total, handles = card.memory_mib << 20, itertools.count()
        stream = SimpleNamespace(wait_stream=_nothing, synchronize=_nothing)
        properties = SimpleNamespace(
            name=f"NVIDIA {card.name}", major=card.capability // 10, minor=card.capability % 10, total_memory=total,
            multi_processor_count=card.multiprocessors, uuid=gpu_uuid(8 * self._node + self.device.index),
        )  # fmt: skip

        class Event:
            synchronize = _nothing

            def __init__(self, **options):
                self.vendor_calls = 0

            def record(self, stream=None):
                self.vendor_calls = gpu._vendor_calls

            def elapsed_time(self, later):
                return 1.0 if later.vendor_calls == self.vendor_calls else 0.5 if gpu._vendor_wins else 2.0

        class CUDAGraph:
            def replay(self):
                gpu.trace.launches["graph"] += 1
                gpu.trace.collectives += self.collectives

        @contextmanager
        def graph(captured, pool=None, **options):
            allocator.empty_cache()
            allocator.current = allocator.pools.setdefault(pool or (next(handles), 0), Pool())
            allocator.current.graphs.add(captured)
            first = len(self.trace.collectives)
            try:
                yield
            finally:
                captured.collectives, allocator.current = self.trace.collectives[first:], allocator.pools[None]

        def reset_peak_memory_stats(device=None):
            self._held_at_reset = allocator.held
            allocator.reset_peaks()

        def max_memory_reserved(device=None):
            self.profiled_bytes = allocator.peak_held - self._held_at_reset
            return allocator.peak_reserved

        answers = {
            "is_available": True, "device_count": 8, "current_device": self.device.index, "is_bf16_supported": True,
            "get_device_properties": properties, "get_device_name": properties.name,
            "get_device_capability": (properties.major, properties.minor),
            "Stream": stream, "current_stream": stream, "stream": nullcontext(), "device": nullcontext(),
            "set_device": None, "synchronize": None, "_sleep": None,
        }  # fmt: skip
        vars(torch.cuda).update(
            {name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()},
            Event=Event,
            CUDAGraph=CUDAGraph,
            graph=graph,
            graph_pool_handle=lambda: (next(handles), 0),
            empty_cache=allocator.empty_cache,
            mem_get_info=lambda device=None: (max(0, allocator.capacity - allocator.reserved), total),
            memory_reserved=lambda device=None: allocator.reserved,
            max_memory_reserved=max_memory_reserved,
            reset_peak_memory_stats=reset_peak_memory_stats,
        )
        torch.Generator = type("Generator", (), {"__new__": lambda cls, device="cpu": generator()})


def gpu_uuid(index):
    return f"GPU-meta-{index}"


class _AsCuda(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if kwargs:
            kwargs = {
                name: _for_cuda(value) if name == "device" else value
                for name, value in kwargs.items()
                if name != "pin_memory"
            }
        elif func == _DEVICE and args[0].is_meta:
            return self._device
        elif func == _IS_CUDA:
            return args[0].is_meta
        return func(*(map(_for_cuda, args) if func is Tensor.to else args), **(kwargs or {}))


class _Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if _is_composite(func):  # its parts are what is launched, and they hold memory too
            with self:
                return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        if func.is_view:
            return func(*args, **(kwargs or {}))
        return self._gpu.operator(func, args, kwargs or {})


@cache
def _is_composite(func):
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


@cache
def _describe(func):
    return func._schema.name.partition("::")[2], func._schema.is_mutable


def _signature(values):
    return tuple(
        (each.shape, each.stride(), each.dtype, each.is_meta)
        if type(each) is Tensor
        else _signature(each)
        if isinstance(each, list | tuple)
        else (type(each), each)
        for each in values
    )


def _for_cuda(value):
    return _META if isinstance(value, torch.device | str) and str(value).startswith("cuda") else value


def _tensors(values):
    groups = [value if isinstance(value, (list, tuple)) else (value,) for value in values]
    return [each for group in groups for each in group if type(each) is Tensor]


def _nothing(*args, **kwargs):
    pass
