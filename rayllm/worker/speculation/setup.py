"""Which proposer a worker uses, from its settings and its device to the object that the runner calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rayllm.config import ModelConfig
from rayllm.models.drafters.heads import DraftHead
from rayllm.models.interface import LayerCache, Model
from rayllm.models.layout import Layout
from rayllm.protocol.speculation import SpeculationLimits
from rayllm.speculative_config import SpeculativeConfig
from rayllm.worker.speculation.models import DraftHeadProposer, DraftModelProposer, RunnerParts
from rayllm.worker.speculation.proposer import NgramProposer, Proposer


@dataclass(frozen=True, slots=True)
class Speculation:
    limits: SpeculationLimits
    drafter: Model | DraftHead | None  # None for n-gram lookup
    num_caches: int  # the last of the model's `cache_specs`, which are the drafter's
    lookup_sizes: tuple[int, int]
    step_tokens: int

    @staticmethod
    def of(
        config: ModelConfig,
        limits: SpeculationLimits,
        drafter: Model | DraftHead | None,
        layout: Layout,
        step_tokens: int,
    ) -> "Speculation":
        caches = len(layout.drafter.cache_specs()) if layout.drafter else 0
        sizes = (config.speculative_config or SpeculativeConfig()).lookup_sizes
        return Speculation(limits, drafter, caches, sizes, step_tokens)

    def proposer(self, parts: RunnerParts, caches: Sequence[LayerCache], tick: Callable[[], None]) -> Proposer:
        if self.drafter is None:
            return NgramProposer(parts.kernels, parts.batch, parts.inputs, self.lookup_sizes)
        layers = self.drafter.bind(caches, parts.inputs.max_len, tick)
        if isinstance(self.drafter, DraftHead):
            return DraftHeadProposer(parts, self.drafter, layers, self.step_tokens)
        return DraftModelProposer(parts, self.drafter, layers)
