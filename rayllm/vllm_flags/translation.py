"""vLLM's arguments, by name, as rayllm's settings. They come from a command line, a file or keyword arguments."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rayllm.errors import ConfigError
from rayllm.vllm_flags.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS
from rayllm.vllm_flags.table import FLAGS, Arity

KEYS_VARIABLE = "RAYLLM_API_KEYS"
SECRETS = ("api_key", "hf_token")  # their values are never shown, and never become settings

_MAX_LOGPROBS = 20
_RENAMED = {
    "data_parallel_size": "num_replicas",
    "api_server_count": "num_ingress_replicas",
    "device_memory_utilization": "gpu_memory_utilization",
    "max_num_queued_reqs": "max_queued_requests",
    "max_num_queued_tokens": "max_queued_tokens",
    "override_pooler_config": "pooler_config",
}
_SPECULATIVE_KEYS = {
    "speculative_model": "model",
    "spec_model": "model",
    "spec_method": "method",
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_tokens": "num_speculative_tokens",
    "speculative_max_model_len": "max_model_len",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
}


@dataclass(slots=True)
class Translation:
    """`settings` are still unchecked. Names that are not vLLM's pass through into them."""

    given: Mapping[str, Any]
    spell: Callable[[str], str]  # a name, as its user would write it
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    without_effect: dict[str, list[str]] = field(default_factory=dict)  # the flags for each reason

    @property
    def notes(self) -> list[str]:
        return [f"No effect from {', '.join(flags)}. {reason}" for reason, flags in self.without_effect.items()]

    def shown(self, name: str) -> str:
        value = self.given[name]
        if name in SECRETS or value is True:
            return self.spell(name)
        return f"{self.spell(name)} {_text(value)}"

    def ignore(self, name: str, reason: str) -> None:
        self.without_effect.setdefault(reason, []).append(self.shown(name))

    def set(self, setting: str, value: object) -> None:
        if str(self.settings.setdefault(setting, value)) != str(value):
            raise _Refusal(f"Another argument sets `{setting}` too, to {_text(self.settings[setting])}. Remove one.")


class _Refusal(Exception):
    """Its message is the reason."""


def translate(given: Mapping[str, Any], spell: Callable[[str], str] = "`{}`".format) -> Translation:
    """Raises a ConfigError that names every argument that cannot be honoured."""
    named = {str(key).lstrip("-").replace("-", "_"): value for key, value in given.items() if value is not None}
    if len(named) < sum(value is not None for value in given.values()):
        raise ConfigError("An argument is given twice, in two spellings. Remove one.")
    result, refusals = Translation(named, spell), []
    for name, value in named.items():
        try:
            _CONVERTERS.get(name, _look_up)(result, name, value)
        except _Refusal as refusal:
            refusals.append(f"  {result.shown(name)}: {refusal}")
    if refusals:
        raise ConfigError("\n".join(["rayllm cannot honour these arguments of vLLM's.", *refusals]))
    return result


def instead(name: str) -> str | None:
    """What to do about one of vLLM's arguments, where only settings are taken. None if it is not vLLM's."""
    if flag := FLAGS.get(name):
        return flag.reason if flag.refused else f"Remove it. {flag.reason}"
    return f"Set `{_RENAMED[name]}`." if name in _RENAMED else _ADVICE.get(name)


def _look_up(result: Translation, name: str, value: Any) -> None:
    if (flag := FLAGS.get(name)) is None:
        result.set(_RENAMED.get(name, name), value)
    elif not flag.refused:
        result.ignore(name, flag.reason)
    elif _is_off(value) or _text(value).removesuffix(".0").replace(" ", "") in flag.accepted:
        result.ignore(name, "rayllm already works that way.")
    else:
        raise _Refusal(flag.reason)


def _is_off(value: object) -> bool:
    return _text(value).lower() in ("false", "none", "", "{}", "[]")


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _words(value: object) -> list[str]:
    return [str(word) for word in value] if isinstance(value, list | tuple) else [str(value)]


def _object(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        raise _Refusal("It must be a JSON object.")
    return dict(value)


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise _Refusal(f"{value!r} is not a number.") from None


def _served_model_name(result: Translation, name: str, value: Any) -> None:
    first, *others = _words(value) or [""]
    result.set(name, first)
    if others:
        result.set("served_model_aliases", others)


def _api_key(result: Translation, name: str, value: Any) -> None:
    keys = _words(value)
    if not keys or not all(key.strip() and "," not in key for key in keys):
        raise _Refusal("A key cannot be empty, or hold a comma.")
    result.environment[KEYS_VARIABLE] = ",".join(filter(None, [*keys, os.environ.get(KEYS_VARIABLE)]))


def _hf_token(result: Translation, name: str, value: Any) -> None:
    if value is True or value == [] or _is_off(value):
        result.ignore(name, "The hub's client always uses a token that it has saved.")
    else:
        result.environment["HF_TOKEN"] = _words(value)[0]


def _device_ids(result: Translation, name: str, value: Any) -> None:
    result.environment["CUDA_VISIBLE_DEVICES"] = ",".join(_words(value)).replace(" ", "")


def _otlp_traces_endpoint(result: Translation, name: str, value: Any) -> None:
    """vLLM exports by gRPC, without TLS, unless this variable says otherwise."""
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
    result.environment |= {
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": str(value),
        "OTEL_EXPORTER_OTLP_TRACES_INSECURE": os.environ.get("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "true"),
    }


def _hf_overrides(result: Translation, name: str, value: Any) -> None:
    """`rope_scaling` and `rope_theta` were flags of their own before they became overrides."""
    overrides = _object(value) if name == "hf_overrides" else {name: (_number if "theta" in name else _object)(value)}
    result.settings["hf_overrides"] = result.settings.get("hf_overrides", {}) | overrides


def _speculative_config(result: Translation, name: str, value: Any) -> None:
    """Several of its keys have a flag of their own too."""
    if not _is_off(value):
        keys = {_SPECULATIVE_KEYS[name]: value} if name in _SPECULATIVE_KEYS else _object(value)
        result.settings["speculative_config"] = result.settings.get("speculative_config", {}) | keys


def _kv_offloading_size(result: Translation, name: str, value: Any) -> None:
    """vLLM counts all of a replica's ranks together."""
    result.set("swap_space", _number(value) / max(_number(result.given.get("tensor_parallel_size", 1)), 1))


def _swap_space(result: Translation, name: str, value: Any) -> None:
    if "kv_offloading_size" in result.given:
        result.ignore(name, "`kv_offloading_size` sets the host memory for KV blocks.")
    else:
        result.set(name, value)


def _shutdown_timeout(result: Translation, name: str, value: Any) -> None:
    result.set("shutdown_timeout_s", _number(value) or 0.001)  # vLLM's 0 ends open requests at once


def _max_logprobs(result: Translation, name: str, value: Any) -> None:
    reason = f"A request may ask for up to {_MAX_LOGPROBS} logprobs."
    if not 0 <= _number(value) <= _MAX_LOGPROBS:
        raise _Refusal(reason)
    result.ignore(name, reason)


def _task(result: Translation, name: str, value: Any) -> None:
    """Older releases have `task`, and newer ones `convert`, beside `runner`."""
    if (task := str(value).strip().lower()) in ("embed", "embedding", "score", "classify"):
        result.set("runner", "pooling")
    elif task == "generate":
        result.set("runner", task)
    elif task in ("auto", "none"):
        result.ignore(name, "The checkpoint says whether it generates, embeds or scores.")
    else:
        raise _Refusal("A model generates, embeds or scores.")


def _lora_target_modules(result: Translation, name: str, value: Any) -> None:
    if not _is_off(value) and not _is_off(result.given.get("enable_lora", False)):
        raise _Refusal(FLAGS[name].reason)
    result.ignore(name, FLAGS[name].reason)


def _enable_expert_parallel(result: Translation, name: str, value: Any) -> None:
    result.set(name, value)
    if not _is_off(value) and _number(result.given.get("data_parallel_size", 1)) > 1:
        result.notes.append(
            "Each of the `data_parallel_size` replicas holds all the experts, over its `tensor_parallel_size` ranks."
        )


def _structured_outputs_config(result: Translation, name: str, value: Any) -> None:
    options = _object(value)
    if parser := options.pop("reasoning_parser", None):
        _CONVERTERS["reasoning_parser"](result, "reasoning_parser", parser)
    if others := [key for key, option in options.items() if option and key not in ("backend", "disable_fallback")]:
        raise _Refusal(f"There is no `{others[0]}`. {FLAGS['reasoning_config'].reason}")
    if options:
        result.ignore(name, FLAGS["guided_decoding_backend"].reason)


def _by_value(honoured: str, harmless: str, why_harmless: str, why_refused: str) -> "_Converter":
    """For a setting that has more values in vLLM than here."""

    def convert(result: Translation, name: str, value: Any) -> None:
        choice = str(value).strip().lower()
        if choice in honoured.split():
            result.set(name, value)
        elif choice not in (*harmless.split(), ""):
            raise _Refusal(why_refused)
        elif name in result.given:
            result.ignore(name, why_harmless)

    return convert


_Converter = Callable[[Translation, str, Any], None]
_CONVERTERS: dict[str, _Converter] = {
    "served_model_name": _served_model_name,
    "api_key": _api_key,
    "hf_token": _hf_token,
    "device_ids": _device_ids,
    "otlp_traces_endpoint": _otlp_traces_endpoint,
    "hf_overrides": _hf_overrides,
    "rope_scaling": _hf_overrides,
    "rope_theta": _hf_overrides,
    **dict.fromkeys(("speculative_config", *_SPECULATIVE_KEYS), _speculative_config),
    "kv_offloading_size": _kv_offloading_size,
    "swap_space": _swap_space,
    "shutdown_timeout": _shutdown_timeout,
    "max_logprobs": _max_logprobs,
    "task": _task,
    "convert": _task,
    "lora_target_modules": _lora_target_modules,
    "enable_expert_parallel": _enable_expert_parallel,
    "structured_outputs_config": _structured_outputs_config,
    "tool_call_parser": _by_value(
        " ".join((*TOOL_CALL_PARSERS, "llama4_json")),
        "none",
        FLAGS["enable_auto_tool_choice"].reason,
        f"Leave it out to follow the chat template, or name one of {', '.join(TOOL_CALL_PARSERS)}.",
    ),
    "reasoning_parser": _by_value(
        " ".join(REASONING_PARSERS),
        "none",
        FLAGS["enable_reasoning"].reason,
        f"Leave it out to follow the chat template, or name one of {', '.join(REASONING_PARSERS)}.",
    ),
    "quantization": _by_value(
        "fp8 int8 awq awq_marlin gptq gptq_marlin compressed-tensors modelopt modelopt_fp4 modelopt_mixed mxfp4",
        "none marlin moe_wna16",
        "The checkpoint says how it is quantized, and rayllm chooses the kernels.",
        "The formats are fp8, int8, awq, gptq, compressed-tensors, modelopt and mxfp4.",
    ),
    "load_format": _by_value(
        "auto safetensors dummy",
        "hf mistral fastsafetensors instanttensor runai_streamer",
        FLAGS["safetensors_load_strategy"].reason,
        "Weights are read from safetensors only. The formats are auto, safetensors and dummy.",
    ),
    "kv_cache_dtype": _by_value(
        "auto fp8 fp8_e4m3",
        "bfloat16 float16",
        "A 16-bit cache has the type of the weights.",
        "The cache's types are auto and fp8, which is E4M3.",
    ),
}

# The arguments above that are no setting, with what stands for each in rayllm's own configs.
_ADVICE = {
    "api_key": f"Set {KEYS_VARIABLE} in the environment, or `api_keys_file`, so that no config shows it.",
    "hf_token": "Set HF_TOKEN in the environment.",
    "device_ids": "Set CUDA_VISIBLE_DEVICES where Ray starts.",
    "otlp_traces_endpoint": "Set OTEL_EXPORTER_OTLP_ENDPOINT in the environment.",
    "rope_scaling": "Put it in `hf_overrides`.",
    "rope_theta": "Put it in `hf_overrides`.",
    **{name: f"Put it in `speculative_config`, as `{key}`." for name, key in _SPECULATIVE_KEYS.items()},
    "kv_offloading_size": "Set `swap_space`, in GiB for each worker.",
    "shutdown_timeout": "Set `shutdown_timeout_s`.",
    "max_logprobs": "Remove it. The limit is fixed.",
    **dict.fromkeys(("task", "convert"), "Set `runner`, or leave it to the checkpoint."),
    "structured_outputs_config": "Remove it. Structured output is always on.",
}

# Of all that vLLM has and rayllm's settings lack, and of the settings that take more values in vLLM.
ARITIES: dict[str, Arity] = {
    **{name: flag.arity for name, flag in FLAGS.items()},
    **dict.fromkeys((*_RENAMED, *_ADVICE, "model", "config"), "value"),
    **dict.fromkeys((*SECRETS, "served_model_name", "lora_modules", "allowed_media_domains"), "values"),
}
