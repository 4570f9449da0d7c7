"""The config.json of the gated Llamas, so that they can be planned or timed with no licence and no network."""

from pathlib import Path
from typing import Any

from rayllm.config import ModelConfig


def _llama3(layers: int, hidden: int, heads: int, mlp: int, rope_factor: float, tied: bool) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": hidden // heads,
        "intermediate_size": mlp,
        "hidden_act": "silu",
        "vocab_size": 128256,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "torch_dtype": "bfloat16",
    }


_SIZES = {
    "llama-3.2-1b": (16, 2048, 32, 8192, 32.0, True),
    "llama-3.2-3b": (28, 3072, 24, 8192, 32.0, True),
    "llama-3.1-8b": (32, 4096, 32, 14336, 8.0, False),
    "llama-3.1-70b": (80, 8192, 64, 28672, 8.0, False),
    "llama-3.3-70b": (80, 8192, 64, 28672, 8.0, False),
    "llama-3.1-405b": (126, 16384, 128, 53248, 8.0, False),
}


def built_in_config(model: str) -> dict[str, Any] | None:
    """For a hub name such as `meta-llama/Llama-3.3-70B-Instruct`. It holds the shape only, and no token ids."""
    owner, _, name = model.lower().partition("/")
    size = _SIZES.get(name.removeprefix("meta-").removesuffix("-instruct"))
    return _llama3(*size) if size and owner == "meta-llama" else None


def built_in_shape(config: ModelConfig) -> dict[str, Any] | None:
    """With random weights, a well-known model needs no files at all."""
    wanted = config.load_format == "dummy" and not Path(config.model).expanduser().is_dir()
    return built_in_config(config.model) if wanted else None
