"""Images in a chat: checking a file, and the placeholders that stand for it in the prompt.

A message's text holds a reference in place of each image, so that all which rearranges text also moves the images.
"""

import hashlib
import logging
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError, RequestError
from rayllm.protocol.request import Image
from rayllm.vision import FORMATS, Vision, decoded, image_processor, open_image, read_vision

_GRIDS_KEPT = 4096  # a client sends a conversation's images again with every turn
# What each family's chat template writes for an image, and its placeholder.
_SPELLINGS = {
    "idefics3": ("<image>", "<image>"),
    "qwen": ("<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"),
    "gemma3": ("<start_of_image>", "<image_soft_token>"),
}


@dataclass(frozen=True, slots=True)
class ChatImage:
    image: Image  # without its spans
    marker: str
    placeholder: str
    token_id: int  # the placeholder's
    text: str  # that the prompt has for it


ChatImages = Mapping[str, ChatImage]  # by reference


class ImageReader:
    """Safe to use from several threads."""

    def __init__(self, config: ModelConfig, vision: Vision) -> None:
        self._config, self._vision, self._processor = config, vision, image_processor(config)
        self._grids: OrderedDict[str, tuple[int, int]] = OrderedDict()
        self._lock = threading.Lock()
        if getattr(self._processor, "do_pan_and_scan", False):
            raise ConfigError(f"The image processor of {config.model!r} has `do_pan_and_scan`, which rayllm lacks.")

    def read(self, data: bytes, param: str) -> ChatImage:
        """Raises RequestError for a file that a worker could not encode. Can block for long."""
        if len(data) > (most := self._config.max_image_bytes):
            raise RequestError(f"`{param}` is over the limit of {most} bytes (`max_image_bytes`).", param=param)
        key, family = hashlib.sha256(data).hexdigest()[:32], self._vision.family
        grid = self._grids.get(key) or self._measure(data, param)
        with self._lock:
            self._grids[key] = grid
            while len(self._grids) > _GRIDS_KEPT:
                self._grids.popitem(last=False)
        image = Image(key, data, grid=grid if family == "qwen" else ())
        return ChatImage(image, *_SPELLINGS[family], self._vision.token_id, self._text(*grid))

    def _measure(self, data: bytes, param: str) -> tuple[int, int]:
        """Rows and columns: of Qwen's placeholders, or of Idefics's tiles."""
        most = self._config.max_image_pixels
        try:
            image = open_image(data)
            if image.width * image.height > most:
                size = f"{image.width} by {image.height}"
                raise RequestError(
                    f"`{param}` is {size}, over the limit of {most} pixels (`max_image_pixels`).", param=param
                )
            options = {"return_row_col_info": True} if self._vision.family == "idefics3" else {}
            prepared = self._processor([decoded(image)], **options)
        except RequestError:
            raise
        except Exception as error:  # Pillow and the processors raise every kind
            cause = "it is in none of them" if type(error).__name__ == "UnidentifiedImageError" else str(error)[:200]
            problem = f"`{param}` cannot be read as an image. The formats are {', '.join(FORMATS)}, and {cause}"
            raise RequestError(f"{problem.rstrip('.')}.", param=param) from None
        if self._vision.family == "qwen":
            _, rows, columns = (int(each) // self._processor.merge_size for each in prepared["image_grid_thw"][0])
            return rows, columns
        return (int(prepared["rows"][0][0]), int(prepared["cols"][0][0])) if options else (0, 0)

    def _text(self, rows: int, columns: int) -> str:
        """As each family's processor in transformers writes it."""
        family = self._vision.family
        run = _SPELLINGS[family][1] * (self._vision.tile_tokens or rows * columns)
        if family == "qwen":
            return f"<|vision_start|>{run}<|vision_end|>"
        if family == "gemma3":
            return f"\n\n<start_of_image>{run}<end_of_image>\n\n"
        edge = "<fake_token_around_image>"
        lines = (
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns)) for row in range(rows)
        )
        return "".join(f"{line}\n" for line in lines) + "\n" * (rows > 0) + f"{edge}<global-img>{run}{edge}"


def image_reader(config: ModelConfig) -> ImageReader | None:
    try:
        return ImageReader(config, vision) if (vision := read_vision(config)) else None
    except ConfigError as error:
        if config.demands_images:
            raise
        logging.getLogger(__name__).warning("%s Only text is served.", error)
        return None


def with_image_parts(message: dict[str, Any], images: ChatImages) -> dict[str, Any]:
    """As transformers gives a template a user's images, each followed by its reference."""
    if message["role"] != "user" or len(pieces := _split(message["content"], images, r"\n?({})\n?")) == 1:
        return message
    parts: list[dict[str, str]] = []
    for piece in filter(None, pieces):
        parts += [*[{"type": "image"}] * (piece in images), {"type": "text", "text": piece}]
    return {**message, "content": parts}


def expanded(text: str, images: ChatImages) -> str:
    """A rendered chat, with placeholders for its references."""
    return "".join(each if isinstance(each, str) else each.text for each in _pieces(text, images))


def placed(text: str, ids: Sequence[int], images: ChatImages) -> tuple[Image, ...]:
    """Each image with its spans among the `ids` of that rendered chat. A placeholder that a user typed has no image."""
    any_image, found = next(iter(images.values())), []
    positions = (position for position, token in enumerate(ids) if token == any_image.token_id)
    for piece in _pieces(text, images):
        count = (piece if isinstance(piece, str) else piece.text).count(any_image.placeholder)
        if len(own := list(islice(positions, count))) < count:
            raise RequestError("The model's tokenizer lacks its token for images.", param="messages")
        if isinstance(piece, ChatImage):
            runs = (list(run) for _, run in groupby(enumerate(own), key=lambda pair: pair[1] - pair[0]))
            found.append(replace(piece.image, spans=tuple((run[0][1], len(run)) for run in runs)))
    return tuple(found)


def _pieces(text: str, images: ChatImages) -> Iterator[str | ChatImage]:
    marker = re.escape(next(iter(images.values())).marker)
    return (images.get(piece, piece) for piece in _split(text, images, f"(?:{marker})?({{}})"))


def _split(text: str, images: ChatImages, pattern: str) -> list[str]:
    return re.split(pattern.format("|".join(map(re.escape, images))), text)
