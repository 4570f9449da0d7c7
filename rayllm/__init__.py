"""rayllm: an LLM server on Ray Serve, with its own engine. These names are its offline API."""

from importlib import import_module
from typing import TYPE_CHECKING

from rayllm.errors import ConfigError, EngineError, RequestError

if TYPE_CHECKING:
    from rayllm.frontend.inputs import LoRARequest, TextPrompt, TokensPrompt
    from rayllm.frontend.params import SamplingParams, StructuredOutputsParams
    from rayllm.frontend.results import CompletionOutput, Logprob, RequestOutput
    from rayllm.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "ConfigError",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Loaded on first use: every process imports this package, and each needs only a part of it.
_HOMES = {
    "LLM": "llm",
    **dict.fromkeys(["SamplingParams", "StructuredOutputsParams"], "frontend.params"),
    **dict.fromkeys(["LoRARequest", "TextPrompt", "TokensPrompt"], "frontend.inputs"),
    **dict.fromkeys(["CompletionOutput", "Logprob", "RequestOutput"], "frontend.results"),
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rayllm' has no attribute {name!r}")
    return getattr(import_module(f"rayllm.{_HOMES[name]}"), name)
