"""The keys of `speculative_config`, which are vLLM's."""

from dataclasses import dataclass, field

from rayllm.errors import ConfigError
from rayllm.setting_parser import about, parse_settings, setting_name
from rayllm.setting_values import as_choice, as_count, as_pairs, as_text

MAX_DRAFT_TOKENS = 32
_DEFAULT_TOKENS = {"ngram": 16, "draft_model": 6, "eagle3": 4, "mtp": 3}
_LOOKUP_MIN, _LOOKUP_MAX = 2, 16

# These choose among vLLM's ways of getting the same text.
_WITHOUT_EFFECT = (
    *("attention_backend", "code_revision", "disable_logprobs", "disable_mqa_scorer", "disable_padded_drafter_batch"),
    *("draft_sample_method", "draft_tensor_parallel_size", "enforce_eager", "moe_backend"),
    "use_local_argmax_reduction",
)
_ALREADY_SO = {"rejection_sample_method": ("standard", "strict", "probabilistic"), "parallel_drafting": (False,)}
_ADVICE = {
    "rejection_sample_method": "A draft is accepted only if it is the token that would have been sampled. Remove it.",
    "parallel_drafting": "Drafts are made one token at a time. Use a head that was trained for that.",
    "speculative_token_tree": "A draft is a chain of tokens, and not a tree. Remove it.",
}


def _as_method(value: object) -> str:
    """vLLM has a name for each family's MTP layers, such as `deepseek_mtp`."""
    return "mtp" if str(value).endswith("_mtp") else as_choice(*_DEFAULT_TOKENS, ngram_gpu="ngram")(value)


@dataclass(frozen=True, slots=True)
class SpeculativeConfig:
    method: str | None = field(
        default=None, metadata=about(_as_method, "ngram, draft_model, eagle3 or mtp. Default: as `model` shows.")
    )
    model: str | None = field(default=None, metadata=about(as_text, "The draft model, or the EAGLE-3 head."))
    num_speculative_tokens: int | None = field(
        default=None, metadata=about(as_count(0, MAX_DRAFT_TOKENS), "The longest draft. 0 turns speculation off.")
    )
    revision: str | None = field(default=None, metadata=about(as_text, "A branch, tag or commit of `model`."))
    quantization: str | None = field(
        default=None, metadata=about(as_text, "As the model's setting, for the weights of `model`.")
    )
    max_model_len: int | None = field(
        default=None, metadata=about(as_count(1), "Longer sequences get no drafts. Default: the draft model's context.")
    )
    disable_by_batch_size: int | None = field(
        default=None, metadata=about(as_count(1), "With more sequences running, there are no drafts.")
    )
    prompt_lookup_min: int | None = field(
        default=None, metadata=about(as_count(1, 64), "The shortest n-gram that a draft may follow.")
    )
    prompt_lookup_max: int | None = field(default=None, metadata=about(as_count(1, 64), "The longest to look for."))

    def __post_init__(self) -> None:
        if self.method in ("draft_model", "eagle3") and not self.model:
            raise ConfigError(f"In `speculative_config`, `method` is {self.method}, which needs a `model`.")
        if self.method in ("ngram", "mtp") and self.model:
            raise ConfigError(f"In `speculative_config`, `method` is {self.method}, which takes no `model`. Remove it.")
        if self.lookup_sizes[0] > self.lookup_sizes[1]:
            raise ConfigError(
                f"In `speculative_config`, `prompt_lookup_min` is {self.prompt_lookup_min}, which is more than "
                f"`prompt_lookup_max`, {self.prompt_lookup_max}."
            )

    @property
    def max_tokens(self) -> int:
        if self.num_speculative_tokens is not None:
            return self.num_speculative_tokens
        return _DEFAULT_TOKENS[self.method or ("draft_model" if self.model else "ngram")]

    @property
    def lookup_sizes(self) -> tuple[int, int]:
        shortest = self.prompt_lookup_min or min(_LOOKUP_MIN, self.prompt_lookup_max or _LOOKUP_MIN)
        return shortest, self.prompt_lookup_max or max(shortest, _LOOKUP_MAX)

    @staticmethod
    def parse(value: object) -> "SpeculativeConfig":
        pairs = {
            key: each
            for key, each in as_pairs(value).items()
            if (name := setting_name(key)) not in _WITHOUT_EFFECT and each not in _ALREADY_SO.get(name, ())
        }
        if pairs.get("model") in ("ngram", "[ngram]"):  # as older releases of vLLM chose that method
            pairs |= {"model": None, "method": "ngram"}
        return parse_settings(SpeculativeConfig, pairs, "key of `speculative_config`", _ADVICE.get)
