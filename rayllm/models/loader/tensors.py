"""The tensors in a checkpoint's safetensors files: what is there, and slices of them."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rayllm.errors import ConfigError, TransientError
from rayllm.models.architecture import WeightNames
from rayllm.retry import is_passing_disk_error, read_with_retries

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
INTEGERS = {"I32": torch.int32, "I64": torch.int64}
_MAPPED_BYTES = 16 << 20  # pages that were read count towards this process until their file is closed
_MAPPED_BYTES_A_TENSOR = 8 << 10  # each opening parses the header, where an MoE model may list 70,000 tensors


@dataclass(frozen=True, slots=True)
class Expected:
    shape: tuple[int, ...] | None  # None for one number, whatever its dimensions
    dtypes: tuple[str, ...] = tuple(FLOATS)


@dataclass(frozen=True, slots=True)
class View:
    """Some rows of one expert in a stack."""

    expert: int
    transposed: bool
    rows: range

    def of(self, stack: Tensor) -> Tensor:
        matrix = stack[self.expert].T if self.transposed else stack[self.expert]
        rows = matrix[self.rows.start : self.rows.stop : self.rows.step]
        return rows.flatten(1) if rows.ndim > 2 else rows

    def shape(self, stack: tuple[int, ...]) -> tuple[int, ...]:
        columns = stack[1:2] if self.transposed else stack[2:]
        return (len(self.rows), math.prod(columns)) if columns else (len(self.rows),)


@dataclass(frozen=True, slots=True)
class Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    view: View | None = None  # then `shape` is the view's


class Tensors:
    """Construction reads only the headers. A name may be given with any of its family's prefixes."""

    def __init__(
        self, model: str, files: list[Path], names: WeightNames, ignored: tuple[str, ...], optional: tuple[str, ...]
    ) -> None:
        """Tensors whose names have an `ignored` ending are left out. Those with an `optional` one pass any `check`."""
        self._model = model
        self._bare, self._unneeded = names.bare, names.unneeded
        self._stored: dict[str, Stored] = {}
        self._mapped: tuple[Path, Any] | None = None
        self._mapped_bytes = 0
        self._most_mapped_bytes: dict[Path, int] = {}
        for path in files:
            with _reading(path), _open(path) as file:
                listed = file.offset_keys()
                self._most_mapped_bytes[path] = max(_MAPPED_BYTES, len(listed) * _MAPPED_BYTES_A_TENSOR)
                for name in listed:
                    unwanted = name.endswith(ignored) and not name.endswith(optional)
                    if unwanted or names.bare(name).startswith(names.unused):
                        continue
                    if name in self:
                        self.refuse("holds a tensor twice", [name])
                    view = file.get_slice(name)
                    self._stored[names.bare(name)] = Stored(path, name, tuple(view.get_shape()), view.get_dtype())
        self._optional = {name: stored for name, stored in self._stored.items() if name.endswith(optional)}

    def __contains__(self, name: str) -> bool:
        return self._bare(name) in self._stored

    def __getitem__(self, name: str) -> Stored:
        return self._stored[self._bare(name)]

    def optional(self, start: str, end: str) -> list[Stored]:
        """The optional tensors whose names begin and end so."""
        start = self._bare(start)
        return [stored for name, stored in self._optional.items() if name.startswith(start) and name.endswith(end)]

    def rename(self, name: str, new_name: str) -> None:
        self._stored[self._bare(new_name)] = self._stored.pop(self._bare(name))

    def split(self, name: str, views: Mapping[str, View | None]) -> None:
        """List these views of a tensor in its place. None is all of it."""
        stack = self._stored.pop(self._bare(name))
        for new_name, view in views.items():
            if new_name in self:
                self.refuse("holds a tensor twice", [new_name, stack.name])
            shape = view.shape(stack.shape) if view else stack.shape
            self._stored[self._bare(new_name)] = replace(stack, shape=shape, view=view)

    def read(self, name: str, *ranges: range) -> Tensor:
        """It may be a view of the file, whose pages it then keeps in memory: copy it, and let it go."""
        stored = self[name]
        with _reading(stored.path):
            if self._mapped is None or self._mapped[0] != stored.path:
                self._mapped, self._mapped_bytes = (stored.path, _open(stored.path)), 0
            whole: Tensor = self._mapped[1].get_tensor(stored.name)
        whole = stored.view.of(whole) if stored.view else whole
        self._mapped_bytes += whole.nbytes
        if self._mapped_bytes > self._most_mapped_bytes[stored.path]:
            self._mapped = None
        return torch.atleast_1d(whole)[tuple(slice(span.start, span.stop) for span in ranges)] if ranges else whole

    def check(self, expected: Mapping[str, Expected]) -> None:
        """Refuse a checkpoint that holds anything but these."""
        if missing := [name for name in expected if name not in self]:
            self.refuse("lacks tensors", missing)
        found = {self[name]: wanted for name, wanted in expected.items()}
        allowed = found.keys() | self._optional.values()
        extra = [stored.name for stored in self._stored.values() if stored not in allowed]
        if extra := [name for name in extra if not any(re.search(each, name) for each in self._unneeded)]:
            self.refuse("has tensors that its config.json does not call for", extra)
        if unreadable := [
            f"{stored.name} is {stored.dtype} and should be {' or '.join(wanted.dtypes)}"
            for stored, wanted in found.items()
            if stored.dtype not in wanted.dtypes
        ]:
            self.refuse("has tensors of the wrong type", unreadable)
        if misshapen := [
            f"{stored.name} is {list(stored.shape)} and should be {list(wanted.shape or [1])}"
            for stored, wanted in found.items()
            if ((stored.shape or (1,)) != wanted.shape if wanted.shape else math.prod(stored.shape) != 1)
        ]:
            self.refuse("has tensors of the wrong shape", misshapen)

    def refuse(self, problem: str, cases: list[str]) -> NoReturn:
        more = f", and {len(cases) - 3} more" if len(cases) > 3 else ""
        raise ConfigError(
            f"The checkpoint of {self._model!r} {problem}: {', '.join(cases[:3])}{more}. "
            "Check that config.json and the weights belong to the same model, or download it again."
        )


def _open(path: Path) -> Any:
    return read_with_retries(lambda: safe_open(path, framework="pt"), path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        if is_passing_disk_error(error):
            raise TransientError(f"Cannot read the weights in {path}: {error}. Check the disk or its mount.") from None
        raise ConfigError(
            f"Cannot read the weights in {path}: {error}. "
            "The file may be cut short, or a Git LFS pointer. Delete it and download the model again."
        ) from None
