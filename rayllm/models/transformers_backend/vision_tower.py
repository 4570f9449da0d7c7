"""A checkpoint's vision tower and projector, as transformers has them. Every rank holds and runs all of it."""

import copy
import logging
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from rayllm.checkpoint import metadata_folder, read_json, weight_files, with_hf_overrides
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError
from rayllm.models.transformers_backend.build import LOCK, summary
from rayllm.vision import decoded, image_processor, open_image

_TEXT_MODULES = ("language_model", "text_model", "lm_head")
_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


class VisionTower:
    """One thread at a time may encode, beside the one that runs steps."""

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._processor, self._device, self._max_pixels = image_processor(config), device, config.max_image_pixels
        self._model = _load(config, dtype).to(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.modules_run = 0
        for module in self._model.modules():
            module.register_forward_hook(self._count)

    def encode(self, data: bytes) -> Tensor:
        return self._encode(decoded(open_image(data)))

    def encode_largest(self) -> None:
        side = int(self._max_pixels**0.5)
        self._encode(Image.new("RGB", (side, side), "gray"))

    @torch.inference_mode()
    def _encode(self, image: Image.Image) -> Tensor:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            prepared = self._processor([image], return_tensors="pt")
            inputs = {name: prepared[name].to(self._device) for name in _INPUTS if name in prepared}
            inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
            found = self._model.get_image_features(**inputs, return_dict=True)
            levels = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
            rows = [each if isinstance(each, Tensor) else torch.cat(list(each)) for each in levels]
            features = torch.stack([each.flatten(0, -2) for each in rows], dim=1)
            return torch.empty(features.shape, dtype=features.dtype, pin_memory=features.is_cuda).copy_(features)

    def _count(self, *_: object) -> None:
        self.modules_run += 1


def _load(config: ModelConfig, dtype: torch.dtype) -> Any:
    """transformers knows each release's names for the tensors. It is given a text model with nothing in it."""
    folder = metadata_folder(config)
    values = copy.deepcopy(with_hf_overrides(config, read_json(folder / "config.json")))
    for section in values, values["text_config"]:
        for key in "quantization_config", "auto_map", "pad_token_id":
            section.pop(key, None)
    weight_files(config)
    auto: Any = transformers.AutoModelForImageTextToText
    try:
        with LOCK:
            whole = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
            text = whole.text_config
            text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
            if getattr(text, "layer_types", None):
                text.layer_types = []
            verbosity = transformers.logging.get_verbosity()
            transformers.logging.set_verbosity(logging.ERROR)  # or it lists the text model's tensors
            transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
            try:
                if config.load_format == "dummy":
                    model, found = auto.from_config(whole, dtype=dtype), {}
                else:
                    options = {"ignore_mismatched_sizes": True, "output_loading_info": True, "use_safetensors": True}
                    model, found = auto.from_pretrained(folder, config=whole, dtype=dtype, **options)
            finally:
                transformers.logging.set_verbosity(verbosity)
    except Exception as error:
        raise _failure(config, summary(error)) from error
    wrong = [*found.get("missing_keys", ()), *(name for name, *_ in found.get("mismatched_keys", ()))]
    if wrong := sorted(name for name in wrong if not any(part in name for part in _TEXT_MODULES)):
        raise _failure(config, f"{wrong[0]} is missing, quantized or of the wrong shape")
    return model.eval().requires_grad_(False)


def _failure(config: ModelConfig, cause: str) -> ConfigError:
    remedy = "Set `language_model_only` to serve text alone."
    return ConfigError(f"Cannot load the vision tower of {config.model!r}: {cause}. {remedy}")
