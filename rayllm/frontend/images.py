"""Finding the images among a conversation's parts, in any dialect."""

import base64
import secrets
from typing import Any, NamedTuple
from urllib.parse import unquote

from rayllm.config import ModelConfig
from rayllm.errors import RequestError

_TYPES = ("image", "image_url", "input_image", "computer_screenshot")
_HOLDERS = ("content", "output")  # the keys under which a message, an item or a tool's result has its parts


class ImageSource(NamedTuple):
    url: str
    param: str

    @property
    def is_inline(self) -> bool:
        return self.url[:5].lower() == "data:"

    def inline_data(self) -> bytes:
        header, _, payload = self.url.partition(",")
        try:
            if not (self.is_inline and header.lower().endswith(";base64")):
                raise ValueError(header)
            return base64.b64decode("".join(unquote(payload).split()) + "==", altchars=b"-_")
        except ValueError:
            problem = f"`{self.param}` is not a data URL in base64, such as data:image/png;base64,iVBOR…"
            raise RequestError(problem, param=self.param) from None


class ImageParts:
    """Of one request. No client can guess its references."""

    def __init__(self, config: ModelConfig) -> None:
        self.sources: dict[str, ImageSource] = {}  # by reference
        self._most, self._nonce = config.max_images, secrets.token_hex(8)

    def referenced(self, value: Any, param: str) -> Any:
        """Messages or parts, with a text part for each image. The rest is left to be checked."""
        if isinstance(value, list | tuple):
            return [self.referenced(each, f"{param}[{place}]") for place, each in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if not is_image(value):
            return value | {key: self.referenced(value[key], f"{param}.{key}") for key in _HOLDERS if key in value}
        if len(self.sources) == self._most:
            problem = (
                f"A request may have at most {self._most} images (`limit_mm_per_prompt`), and `{param}` is one more."
            )
            raise RequestError(problem, param=param)
        reference = f"[image {self._nonce} {len(self.sources)}]"
        self.sources[reference] = ImageSource(_url(value, param), param)
        return {"type": "text", "text": reference}


def is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _TYPES


def _url(part: dict[str, Any], param: str) -> str:
    match part:
        case {"image_url": str(url) | {"url": str(url)}} | {"source": {"type": "url", "url": str(url)}}:
            return url
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
    raise RequestError(f"`{param}` needs the image as a URL, or in base64. This server keeps no files.", param=param)
