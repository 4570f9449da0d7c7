"""Fetching a model from `s3://` or `gs://` into a node's cache, once for all the processes on that node."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from fnmatch import fnmatch
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock, Timeout
from pyarrow import ArrowException, fs

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError, TransientError

_LISTING = ".listing"
_THREADS, _CHUNK_BYTES = 8, 16 << 20
_POLL_S = 0.25
_GCS_RETRYING = timedelta(seconds=30)  # the library's own is 15 minutes
_LASTING = (
    "ACCESS_DENIED",
    "INVALID_ACCESS_KEY",
    "SIGNATURE_DOES_NOT",
    "NO_SUCH_BUCKET",
    "PERMISSION_DENIED",
    "UNAUTH",
)

Listing = dict[str, tuple[int, int]]  # by name: the size, and the time of the last change in nanoseconds


def download(
    config: ModelConfig, patterns: list[str], tracked: list[str], progress: Callable[[int, int], None]
) -> Path:
    """The snapshot's folder, whose name is its revision. Once that is pinned and fetched, the store is not asked.

    A change to a file that is not `tracked` makes no new revision.
    """
    url = urlsplit(config.model)
    if url.query or "@" in url.netloc or not url.netloc:  # without the name, which may hold a secret
        raise ConfigError(
            f"A model in object storage is named `{url.scheme}://BUCKET/PATH`. Keys go in the environment."
        )
    prefix, cached = f"{url.netloc}{url.path}".rstrip("/"), _cache(config)
    try:
        folder, listing = _snapshot(config, url.scheme, prefix, cached, tracked)
        wanted = [name for name in listing if any(fnmatch(name, pattern) for pattern in patterns)]
        missing = {name: listing[name][0] for name in wanted if not (folder / name).exists()}
        done, total = 0, sum(missing.values())

        def advance(count: int) -> None:
            progress(done + count, total)

        for name, size in missing.items():
            _fetch(_file_system(url.scheme, url.netloc), f"{prefix}/{name}", folder / name, listing[name], advance)
            done += size
        return folder
    except (OSError, ArrowException) as error:
        lasting = getattr(error, "errno", None) is not None or any(word in str(error) for word in _LASTING)
        remedy = "Check the name, the keys, the region, the endpoint and the disk."
        raise (ConfigError if lasting else TransientError)(
            f"Cannot fetch {config.model!r}: {error}. {remedy}"
        ) from None


def _cache(config: ModelConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rayllm/models"
    return Path(config.download_dir or default).expanduser() / _digest(config.model.rstrip("/"))


@cache
def _file_system(scheme: str, bucket: str) -> Any:
    """Without keys in the environment, each cloud's library looks in its usual places."""
    variable = os.environ.get
    if scheme == "gs":
        if emulator := urlsplit(variable("STORAGE_EMULATOR_HOST", "")).netloc:
            return fs.GcsFileSystem(
                anonymous=True, scheme="http", endpoint_override=emulator, retry_time_limit=_GCS_RETRYING
            )
        return fs.GcsFileSystem(retry_time_limit=_GCS_RETRYING)
    endpoint = variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL")
    region = variable("AWS_REGION") or variable("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        access_key=variable("AWS_ACCESS_KEY_ID"),
        secret_key=variable("AWS_SECRET_ACCESS_KEY"),
        session_token=variable("AWS_SESSION_TOKEN"),
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        endpoint_override=endpoint,
    )


def _snapshot(config: ModelConfig, scheme: str, prefix: str, cached: Path, tracked: list[str]) -> tuple[Path, Listing]:
    if config.revision and (kept := cached / config.revision / _LISTING).is_file():
        return kept.parent, {name: tuple(about) for name, about in json.loads(kept.read_text()).items()}
    listing = _list(_file_system(scheme, prefix.partition("/")[0]), prefix, tracked)
    if not listing:
        raise ConfigError(f"There is no model at {config.model!r}. Name the folder that holds its config.json.")
    revision = _digest(text := json.dumps(listing, sort_keys=True))
    if config.revision not in (None, revision):
        raise ConfigError(
            f"The files at {config.model!r} are no longer those of revision {config.revision!r}. Deploy again, "
            "without `revision`."
        )
    (folder := cached / revision).mkdir(parents=True, exist_ok=True)
    (draft := folder / f"{_LISTING}.{os.urandom(8).hex()}").write_text(text)
    draft.replace(folder / _LISTING)
    return folder, listing


def _list(system: Any, prefix: str, tracked: list[str]) -> Listing:
    def inside(folder: str) -> list[Any]:
        return list(system.get_file_info(fs.FileSelector(folder, allow_not_found=True)))

    found = inside(prefix)
    for each in list(found):
        if not each.is_file and any(fnmatch(each.base_name, one.rpartition("/")[0]) for one in tracked):
            found += inside(each.path)
    files = {str(PurePosixPath(each.path).relative_to(prefix)): each for each in found if each.is_file}
    return {
        name: (each.size, each.mtime_ns) for name, each in files.items() if any(fnmatch(name, one) for one in tracked)
    }


def _fetch(system: Any, source: str, target: Path, listed: tuple[int, int], advance: Callable[[int], None]) -> None:
    """A file has its name only once it is whole. A process that waits for another's download reports that one's."""
    target.parent.mkdir(exist_ok=True)
    partial, lock, seen = (
        target.with_name(f".{target.name}.partial"),
        FileLock(target.with_name(f".{target.name}.lock")),
        0,
    )
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_POLL_S)
        except Timeout:
            if (size := _size(partial)) != seen:
                advance(seen := size)
    try:
        if not target.exists():
            _copy(system, source, partial, listed[0], advance)
            if ((now := system.get_file_info(source)).size, now.mtime_ns // 10**9) != (listed[0], listed[1] // 10**9):
                partial.unlink()
                raise ConfigError(f"{source} has changed since the model was deployed. Deploy again.")
            partial.replace(target)
    finally:
        lock.release()


def _copy(system: Any, source: str, partial: Path, size: int, advance: Callable[[int], None]) -> None:
    """It goes on from what an earlier attempt left."""
    with system.open_input_file(source) as remote, partial.open("ab") as local, ThreadPoolExecutor(_THREADS) as pool:
        for first in range(local.tell(), size, _THREADS * _CHUNK_BYTES):
            starts = range(first, size, _CHUNK_BYTES)[:_THREADS]
            for chunk in pool.map(lambda start: remote.read_at(min(_CHUNK_BYTES, size - start), start), starts):
                local.write(chunk)
                advance(local.tell())
        local.flush()
        os.fsync(local)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
