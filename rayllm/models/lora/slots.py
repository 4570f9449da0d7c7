"""The adapters that a step can use. Their memory never moves, so graphs may read it."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor

from rayllm.adapters import adapter_key
from rayllm.checkpoint import ADAPTER_WEIGHTS, adapter_folder
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.kernels.base import Kernels
from rayllm.kernels.interface import Activation
from rayllm.kernels.lora import TILE, Lora, LoraBatch, LoraWeights, tile_table
from rayllm.models.layout import Layout, ShardedWeight
from rayllm.models.lora.plan import LoraPlan
from rayllm.protocol.request import Adapter


class HostAdapter(NamedTuple):
    """A rank's share of one, laid out as a slot is."""

    values: Tensor
    ranks: NDArray[np.int32]  # of each linear layer; 0 leaves it as it is


class AdapterSlots:
    def __init__(self, layout: Layout, kernels: Kernels, config: ModelConfig, step_tokens: int) -> None:
        self._config, count, max_rank = config, config.max_loras, config.max_lora_rank
        self._plan, self._kernels, self._bare = LoraPlan(layout, max_rank), kernels, layout.architecture.names.bare
        device = kernels.device
        self._values = torch.zeros((count, self._plan.size), dtype=kernels.activation_dtype, device=device)
        self._ranks = torch.zeros((len(self._plan.linears), count), dtype=torch.int32, device=device)
        slots = torch.full((step_tokens,), -1, dtype=torch.int32, device=device)
        self._batch = LoraBatch(slots, slots.new_full((step_tokens // TILE + count, 1 + TILE), -1))
        self._in_use = False
        self._unbound = set(self._plan.linears)

    def lora(self, weight: ShardedWeight, activation: Activation | None, gated: bool) -> Lora | None:
        """What follows that linear layer's product, if it can be adapted."""
        if (own := self._plan.linears.get((weight.layer, weight.spec.key))) is None:
            return None
        self._unbound.discard((weight.layer, weight.spec.key))
        down, up = self._matrices(self._values, weight)
        sections = tuple(len(each.rows) for each in weight.slices)
        weights = LoraWeights(down, up, self._ranks[own.number], sections)
        return self._kernels.lora(weights, self._batch, activation, gated)

    def check_bound(self) -> None:
        """A part that multiplies a matrix in some other way would ignore its share of an adapter."""
        if self._unbound:
            raise ConfigError(f"`enable_lora` is set, but this model's `{min(self._unbound)[1]}` cannot be adapted.")

    def read(self, adapter: Adapter) -> HostAdapter:
        """Any thread may call it."""
        folder = adapter_folder(self._config, adapter.path, adapter.revision)
        modules, ranks = self._plan.modules(folder), np.zeros(len(self._ranks), np.int32)
        values = torch.zeros((1, self._plan.size), dtype=self._values.dtype, pin_memory=self._values.is_cuda)
        with safe_open(folder / ADAPTER_WEIGHTS, framework="pt") as file:
            for own in self._plan.linears.values():
                (down,), (up,) = self._matrices(values, own.weight)
                slices, columns = own.weight.slices, own.weight.spec.columns[0].local
                for each, section, target in zip(
                    slices, down, up.split([len(each.rows) for each in slices], 1), strict=True
                ):
                    if module := modules.get(self._bare(each.name)):
                        section[: module.rank] = file.get_tensor(module.down)[:, columns.start : columns.stop]
                        rows = file.get_tensor(module.up)[each.rows.start : each.rows.stop]
                        target[: module.rank] = rows.T.float() * module.scale
                        ranks[own.number] = max(ranks[own.number], module.rank)
        if adapter_key(adapter.path, folder) != adapter.key:
            raise ConfigError(
                f"The files of the adapter {adapter.name!r} have changed since it was loaded. Load it again"
            )
        return HostAdapter(values[0], ranks)

    def install(self, slot: int, adapter: HostAdapter | None) -> None:
        """None stands for one that could not be read. Whatever uses the slot then fails, on every rank."""
        if adapter is None:
            self._values[slot].fill_(torch.nan)
            self._ranks[:, slot].fill_(1)
        else:
            self._values[slot].copy_(adapter.values, non_blocking=True)
            self._ranks[:, slot].copy_(self._kernels.upload(adapter.ranks)[0])

    def select(self, slots: NDArray[np.int32]) -> None:
        """The slot of each of the next step's tokens, or -1."""
        was_in_use, self._in_use = self._in_use, bool(slots.max() >= 0)
        if was_in_use or self._in_use:
            padded = np.full(len(self._batch.slots), -1, np.int32)
            padded[: len(slots)] = slots
            tables = self._kernels.upload(padded, tile_table(slots, len(self._batch.tiles)))
            for target, table in zip(self._batch, tables, strict=True):
                target.copy_(table)

    def _matrices(self, values: Tensor, weight: ShardedWeight) -> tuple[Tensor, Tensor]:
        own, rank, (outputs, inputs) = self._plan.linears[weight.layer, weight.spec.key], self._plan.rank, weight.shape
        shapes = (own.down, (len(weight.slices), rank, inputs)), (own.up, (rank, outputs))
        down, up = (values.narrow(1, start, int(np.prod(shape))).unflatten(1, shape) for start, shape in shapes)
        return down, up
