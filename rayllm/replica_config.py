"""The settings that say how many replicas there are, and of which kinds."""

from dataclasses import dataclass, field

from rayllm.errors import ConfigError
from rayllm.setting_parser import about, parse_settings
from rayllm.setting_values import as_choice, as_count, as_labels, as_pairs, as_positive


@dataclass(frozen=True, slots=True)
class Autoscaling:
    """The names are Ray Serve's."""

    max_replicas: int = field(metadata=about(as_count(1), "The most replicas."))
    min_replicas: int = field(default=1, metadata=about(as_count(0), "The fewest."))
    initial_replicas: int | None = field(default=None, metadata=about(as_count(0), "Default: the fewest."))
    upscale_delay_s: float = field(default=30.0, metadata=about(as_positive(or_zero=True), "Of need, before adding."))
    downscale_delay_s: float = field(default=600.0, metadata=about(as_positive(or_zero=True), "Likewise, removing."))
    downscale_to_zero_delay_s: float | None = field(
        default=None, metadata=about(as_positive(or_zero=True), "For the last. Default: `downscale_delay_s`.")
    )

    def __post_init__(self) -> None:
        if not self.min_replicas <= self.first_replicas <= self.max_replicas:
            raise ConfigError(
                "Autoscaling needs `min_replicas` <= `initial_replicas` <= `max_replicas`, but they are "
                f"{self.min_replicas}, {self.first_replicas} and {self.max_replicas}."
            )

    @property
    def first_replicas(self) -> int:
        return self.min_replicas if self.initial_replicas is None else self.initial_replicas


def as_autoscaling(value: object) -> Autoscaling:
    pairs = as_pairs(value)
    if "target_ongoing_requests" in pairs:
        raise ConfigError("rayllm scales on queued work and KV use, not on `target_ongoing_requests`. Remove it.")
    return parse_settings(Autoscaling, pairs, "autoscaling setting", lambda name: None)


@dataclass(frozen=True, slots=True)
class PrefillConfig:
    """In all else, prefill replicas are as the model's others, so that their KV blocks have the same layout."""

    num_replicas: int = field(default=1, metadata=about(as_count(1), "Replicas that only compute prompts."))
    autoscaling_config: Autoscaling | None = field(
        default=None, metadata=about(as_autoscaling, "In place of `num_replicas`.")
    )
    label_selector: tuple[tuple[str, str], ...] = field(
        default=(), metadata=about(as_labels, "The Ray labels of their nodes. Default: the model's.")
    )
    max_num_batched_tokens: int | None = field(
        default=None, metadata=about(as_count(1), "Tokens in one of their steps. Default: the model's.")
    )
    min_prompt_tokens: int = field(
        default=512, metadata=about(as_count(2), "A prompt with fewer tokens left to compute stays on the decoder.")
    )
    connector: str = field(
        default="tcp", metadata=about(as_choice("tcp", "nccl"), "tcp, or nccl, for which CPUs use gloo.")
    )

    def __post_init__(self) -> None:
        if self.autoscaling_config and self.num_replicas != 1:
            raise ConfigError("In `prefill_config`, `num_replicas` and `autoscaling_config` are both set. Remove one.")
        if self.autoscaling_config and not self.autoscaling_config.min_replicas:
            raise ConfigError("`prefill_config` needs a `min_replicas` of at least 1, since no request would wake one.")


def as_prefill(value: object) -> PrefillConfig:
    return parse_settings(PrefillConfig, as_pairs(value), "setting of `prefill_config`", lambda name: None)
