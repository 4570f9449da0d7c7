"""The bounds that a scheduler works within."""

from dataclasses import dataclass, field, replace

from rayllm.config import ModelConfig
from rayllm.protocol.cache import KVPool
from rayllm.protocol.step import Ready, Together

_INPUTS_PER_PLACE = 16  # in the queue: a request to embed brings up to 2,048, and each needs only one step


@dataclass(frozen=True, slots=True)
class Capacity:
    """The defaults describe workers that are not ready yet: nothing fits."""

    pool: KVPool = field(default_factory=KVPool)
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    vocab_size: int = 0
    prefix_caching: bool = True
    max_step_time_s: float = 0.2
    max_queued_requests: int = 1024
    max_queued_tokens: int = 1 << 21
    together: Together = "nothing"
    adapter_slots: int = 0
    host_adapters: int = 0
    encoding_tokens: int = 0
    stages: int = 1

    @staticmethod
    def of(config: ModelConfig, ready: Ready) -> "Capacity":
        return Capacity(
            ready.pool,
            config.max_num_seqs,
            ready.max_num_batched_tokens,
            ready.limits.vocab_size,
            config.enable_prefix_caching and ready.together != "prompts",
            config.max_step_time_s / config.pipeline_parallel_size,  # a token waits for one step on each stage
            config.max_queued_requests * (1 if ready.generates else _INPUTS_PER_PLACE),
            config.max_queued_tokens,
            ready.together,
            config.max_loras,
            max(config.max_loras, config.max_cpu_loras or 2 * config.max_loras),
            ready.encoding_tokens,
            config.pipeline_parallel_size,
        )

    @property
    def steps_in_flight(self) -> int:
        """One for each stage. A single stage has two, so that the next is already there when one ends."""
        return max(2, self.stages)

    @property
    def prefix_cache_tokens(self) -> int:
        both_tiers = replace(self.pool, num_blocks=self.pool.num_blocks + self.pool.num_host_blocks)
        return both_tiers.tokens if self.prefix_caching else 0
