"""Whether a checkpoint takes images, and what both the ingress and the workers must know of how."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rayllm.checkpoint import metadata_folder, read_json, with_hf_overrides
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError

if TYPE_CHECKING:
    from PIL.Image import Image

Family = Literal["idefics3", "qwen", "gemma3"]

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow would run Ghostscript on some others
_FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("idefics3", "smolvlm"), "idefics3"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen"),
    "gemma3": "gemma3",
}
_DEFAULT_TOKEN_IDS = {"idefics3": 128257, "qwen": 151655, "gemma3": 262144}


@dataclass(frozen=True, slots=True)
class Vision:
    family: Family
    token_id: int  # of the placeholders, which an image's encoding replaces
    num_parameters: int  # of the tower, roughly
    tile_tokens: int = 0  # the placeholders in one run, unless that depends on the image
    rope_sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies turn with an image's time, rows and columns
    levels: int = 1  # of a placeholder's encoding

    @property
    def bidirectional_tokens(self) -> int:
        """If any, the placeholders of a run all see each other."""
        return self.tile_tokens if self.family == "gemma3" else 0


def read_vision(config: ModelConfig) -> Vision | None:
    """None if the model is served as a text model."""
    folder = metadata_folder(config)
    values = with_hf_overrides(config, read_json(folder / "config.json"))
    family = _FAMILIES.get(str(values.get("model_type")))
    if family is None or not config.max_images or config.model_impl == "transformers" or not _has_processor(folder):
        return None
    try:
        token_id = int(values.get("image_token_id") or values.get("image_token_index") or _DEFAULT_TOKEN_IDS[family])
        run = (
            _tile_tokens(values)
            if family == "idefics3"
            else int(values.get("mm_tokens_per_image", 256))
            if family == "gemma3"
            else 0
        )
        levels = 1 + len(values["vision_config"].get("deepstack_visual_indexes") or ())
        return Vision(
            family, token_id, _count_parameters(values), run, _sections(values) if family == "qwen" else (), levels
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        if not config.demands_images:
            return None
        remedy = "Repair the file, or set `language_model_only` to serve text alone."
        raise ConfigError(
            f"The config.json of {config.model!r} does not describe its vision: {error!r}. {remedy}"
        ) from None


def image_processor(config: ModelConfig) -> Any:
    """transformers' processor, in its form that needs only Pillow and NumPy."""
    from transformers import AutoImageProcessor

    options = json.loads(config.mm_processor_kwargs or "{}")
    try:
        processor = AutoImageProcessor.from_pretrained(
            metadata_folder(config), backend="pil", trust_remote_code=False, **options
        )
    except Exception as error:  # transformers raises every kind
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot load the image processor of {config.model!r}: {cause}") from None
    if unknown := sorted(options.keys() - processor.valid_kwargs.__annotations__.keys()):
        raise ConfigError(f"`mm_processor_kwargs` has `{unknown[0]}`, which {type(processor).__name__} does not take.")
    return processor


def open_image(data: bytes) -> "Image":
    """Reads only its header."""
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=FORMATS)


def decoded(image: "Image") -> "Image":
    """Upright, and in RGB on a white ground."""
    from PIL import Image, ImageOps

    upright = ImageOps.exif_transpose(image)
    if not upright.has_transparency_data:
        return upright.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA")).convert("RGB")


def _has_processor(folder: Path) -> bool:
    combined = folder / "processor_config.json"
    return (folder / "preprocessor_config.json").is_file() or (
        combined.is_file() and "image_processor" in read_json(combined)
    )


def _tile_tokens(values: Mapping[str, Any]) -> int:
    tower = values["vision_config"]
    return int((tower.get("image_size", 224) // tower.get("patch_size", 32) // values.get("scale_factor", 2)) ** 2)


def _sections(values: Mapping[str, Any]) -> tuple[int, ...]:
    text = values["text_config"]
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    return tuple(
        map(int, rope.get("mrope_section") or ((24, 20, 20) if "vl" in values["model_type"] else (11, 11, 10)))
    )


def _count_parameters(values: Mapping[str, Any]) -> int:
    tower, text_size = values["vision_config"], int(values["text_config"].get("hidden_size", 4096))
    size, layers = int(tower.get("hidden_size", 1152)), int(tower.get("num_hidden_layers") or tower.get("depth") or 12)
    merged = size * int(values.get("scale_factor") or tower.get("spatial_merge_size") or 1) ** 2
    mergers = len(tower["deepstack_visual_indexes"]) + 1 if "deepstack_visual_indexes" in tower else 0
    return layers * size * (4 * size + 2 * int(tower.get("intermediate_size", 3072))) + merged * (
        text_size * max(mergers, 1) + merged * mergers
    )
