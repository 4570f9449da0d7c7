"""Which linear layers an adapter may change, and where a slot keeps each one's matrices. It needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from rayllm.adapters import LoraModule, adapter_key, read_modules
from rayllm.checkpoint import adapter_folder
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.architecture import Architecture
from rayllm.models.layout import Layout, ShardedWeight
from rayllm.protocol.request import Adapter

_MIN_RANK = 16  # the narrowest matrix that a GPU's tensor cores take
_ALIGNMENT = 16  # values
_NEVER_ADAPTED = ("router", "kv_up")  # they are not always multiplied as linear layers


@dataclass(frozen=True, slots=True)
class Adapted:
    """A slot holds A as `[sections * rank, in]` at `down`, and B as `[rank, out]` at `up`."""

    weight: ShardedWeight
    number: int
    down: int
    up: int


class LoraPlan:
    def __init__(self, layout: Layout, max_rank: int) -> None:
        self._names, self._max_rank = layout.architecture.names, max_rank
        self.rank = max(_MIN_RANK, 1 << (max_rank - 1).bit_length())
        self.linears: dict[tuple[int, str], Adapted] = {}  # by layer and key
        self.size = 0  # of a slot, in values
        for weight in (weight for layer in layout.layers for weight in layer.values()):
            if weight.spec.linear and weight.spec.copies == 1 and weight.spec.key not in _NEVER_ADAPTED:
                outputs, inputs = weight.shape
                down, up = self._take(len(weight.slices) * self.rank * inputs), self._take(self.rank * outputs)
                self.linears[weight.layer, weight.spec.key] = Adapted(weight, len(self.linears), down, up)

    def modules(self, folder: Path) -> dict[str, LoraModule]:
        """The adapter's, by their bare names. Raises ConfigError unless it fits this model."""
        bare = self._names.bare
        shapes = {bare(each.name): each.shape for own in self.linears.values() for each in own.weight.slices}
        modules = read_modules(folder)
        for name, module in modules.items():
            if bare(name) not in shapes:
                raise ConfigError(
                    f"The adapter in {folder} changes {name}. Only the linear layers of the text model's attention "
                    "and MLPs can be adapted: no embedding, head, router, expert or vision tower."
                )
            if module.shape != shapes[bare(name)]:
                found = f"{name} is {list(module.shape)} there, and {list(shapes[bare(name)])} in this one"
                raise ConfigError(f"The adapter in {folder} was made for another model: {found}.")
            if module.rank > self._max_rank:
                raise ConfigError(
                    f"The adapter in {folder} has a rank of {module.rank}, but `max_lora_rank` is {self._max_rank}. "
                    "Raise that."
                )
        return {bare(name): module for name, module in modules.items()}

    def _take(self, values: int) -> int:
        start, self.size = self.size, self.size + values + -values % _ALIGNMENT
        return start


def checked_adapter(config: ModelConfig, model: Architecture, name: str, path: str) -> Adapter:
    """Reads all of its files, so it can block for long."""
    folder = adapter_folder(config, path)
    key = adapter_key(path, folder)
    LoraPlan(Layout(model, model.shards(1)[0]), config.max_lora_rank).modules(folder)
    return Adapter(name, path, key, None if folder == Path(path) else folder.name)


def check_adapters(config: ModelConfig, model: Architecture) -> None:
    if config.allowed_lora_path and not Path(config.allowed_lora_path).is_dir():
        raise ConfigError(f"`allowed_lora_path` is {config.allowed_lora_path}, which is not a folder.")
    for name, path in config.lora_modules:
        checked_adapter(config, model, name, path)


def slot_bytes(config: ModelConfig, layout: Layout, value_bytes: int) -> int:
    """Of all of a rank's slots."""
    return config.max_loras * LoraPlan(layout, config.max_lora_rank).size * value_bytes if config.enable_lora else 0
