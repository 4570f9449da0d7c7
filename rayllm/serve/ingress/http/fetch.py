"""Fetching an image by its URL, from the hosts that the operator allows and no other."""

import asyncio

import aiohttp
from yarl import URL

from rayllm.config import ModelConfig
from rayllm.errors import RequestError
from rayllm.frontend.images import ImageSource

TIMEOUT_S = 10.0
MAX_REDIRECTS = 5


async def fetch(source: ImageSource, config: ModelConfig, most_bytes: int) -> bytes:
    def refusal(problem: str) -> RequestError:
        return RequestError(f"Cannot fetch `{source.param}`: {problem}.", param=source.param)

    allowed = {host.lower() for host in config.allowed_media_domains}
    try:
        url = URL(source.url)
        async with asyncio.timeout(TIMEOUT_S), aiohttp.ClientSession() as session:
            for _ in range(1 + MAX_REDIRECTS):
                if url.scheme not in ("http", "https") or not allowed & {url.host, f"{url.host}:{url.port}"}:
                    raise refusal(
                        "its host, or one that it redirects to, is not in `allowed_media_domains`. Send a data URL"
                    )
                async with session.get(url, allow_redirects=False) as response:
                    if response.status in (301, 302, 303, 307, 308) and "location" in response.headers:
                        url = url.join(URL(response.headers["location"]))
                        continue
                    if response.status != 200:
                        raise refusal(f"its server answered {response.status}")
                    data = bytearray()
                    async for chunk in response.content.iter_chunked(1 << 16):
                        data += chunk
                        if len(data) > most_bytes:
                            raise refusal("it is over `max_image_bytes`, or with the others over `max_body_bytes`")
                    return bytes(data)
    except TimeoutError:
        raise refusal(f"it took more than {TIMEOUT_S:g} s") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise refusal(type(error).__name__) from None
    raise refusal(f"it redirects more than {MAX_REDIRECTS} times")
