"""What the host's vector unit offers, and how kernels are compiled for it and cached on disk."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias

import numba
from numba.core.registry import cpu_target

logger = logging.getLogger(__name__)

# Values that exist only inside compiled code, where Numba checks their types.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Record: TypeAlias = Any

_TRIPLE, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_ARM = _TRIPLE.startswith(("aarch64", "arm64"))


def _has(feature: str) -> bool:
    return f"+{feature}" in _FEATURES.split(",")


# Float32 values in a vector. LLVM spreads a vector over two 128-bit registers, so NEON's 32 count as 16.
LANES = 16 if _has("avx512f") else 8
REGISTERS = 32 if _has("avx512f") else 16 if _has("avx") or _ARM else 8
CONVERTS_FLOAT16 = _has("f16c") or _ARM
HAS_VNNI = _has("avx512vnni" if LANES == 16 else "avxvnni")
HAS_PAIRS = LANES == 8 and _has("avx2")  # `vpmaddwd`, which multiplies twice as many values as an FMA
ZEN = _CPU.startswith("znver")

# No fastmath: it would let LLVM reorder sums and drop NaNs.
_OPTIONS = {"error_model": "numpy"}

# Numba notices a change only in a function's own file, but a kernel inlines code from other files, and the sampler
# inlines the reference's constants and the layout of its settings.
_FOLDER = Path(__file__).parent
_SOURCES = b"".join(path.read_bytes() for path in (*sorted(_FOLDER.glob("*.py")), _FOLDER.parent / "sampling.py"))


def device(function: Callable[..., Any]) -> Any:
    """Mark a function that only compiled code calls. It is cached as a part of its callers."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def compile_entry(function: Callable[..., Any], *arguments: Any, nogil: bool = False) -> Callable[..., Any]:
    """Compile a function for Python to call. The call converts its arguments without looking for an overload."""
    dispatcher = _cached(lambda cache: numba.njit(cache=cache, nogil=nogil, **_OPTIONS), function, arguments)
    entry: Callable[..., Any] = dispatcher.compile(arguments)
    _loaded.append(dispatcher)
    return entry


def compile_task(function: Callable[..., None], *arguments: Any) -> int:
    """Compile `function(index, *arguments)` for the thread pool, and return its address. Each argument is one word."""
    signature = numba.void(numba.int64, *arguments)
    task = _cached(lambda cache: numba.cfunc(signature, cache=cache, **_OPTIONS), function, arguments)
    _loaded.append(task)
    return int(task.address)


_loaded: list[Any] = []  # owners of the machine code whose addresses were handed out


def _cached(decorator: Callable[[bool], Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    # Numba names cache files after the function. With one name for each source, host and signature, no file is ever
    # stale, and hosts with different CPUs can fill a shared folder at the same time without loading each other's code.
    digest = hashlib.sha256(_SOURCES + repr((_TRIPLE, _CPU, _FEATURES, arguments)).encode()).hexdigest()
    variant = FunctionType(function.__code__, function.__globals__)
    variant.__qualname__ = f"{function.__name__}_{digest[:16]}"
    try:
        return decorator(True)(variant)
    except RuntimeError as error:
        if "cannot cache function" not in str(error):
            raise
    logger.warning("No folder can cache the CPU kernel %s. Set NUMBA_CACHE_DIR to start faster.", function.__name__)
    return decorator(False)(variant)
