"""Finding a model's files: in a folder, the hub or a bucket. Only JSON, text and safetensors are ever fetched."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rayllm.config import ModelConfig
from rayllm.errors import ConfigError, TransientError
from rayllm.retry import is_passing_disk_error, read_with_retries

OnBytes = Callable[[int, int], None]  # hears how many have been downloaded, and how many there will be

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_GENERATION = "generation_config.json"
_TEKKEN = "tekken.json"
_METADATA = [
    "config.json",
    _GENERATION,
    "tokenizer*",
    _TEKKEN,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "hf_quant_config.json",
    "quant*.json",  # see models/quant/side_files.py
    "modules.json",  # this and the next three are sentence-transformers'
    "*Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "preprocessor_config.json",
    "processor_config.json",
    INDEX,
    ADAPTER_CONFIG,
]


def pinned(config: ModelConfig) -> ModelConfig:
    """Fix the commit, so that a restart neither asks the hub nor loads other weights under open streams."""
    if config.download_dir:  # other processes have other working folders
        config = replace(config, download_dir=str(Path(config.download_dir).expanduser().absolute()))
    if (defaults := _other_generation_config(config)) is not None:
        config = replace(config, generation_config=str(defaults.parent.absolute()))
    if config.speculative_config and (draft := config.draft):
        draft = _pinned_to(draft, draft_folder(draft))
        speculation = replace(config.speculative_config, model=draft.model, revision=draft.revision)
        config = replace(config, speculative_config=speculation)
    adapters = tuple((name, _absolute(path)) for name, path in config.lora_modules)
    allowed = config.allowed_lora_path and _absolute(config.allowed_lora_path)
    config = replace(config, lora_modules=adapters, allowed_lora_path=allowed)
    if (source := _tokenizer_source(config)) is None:
        config = replace(config, tokenizer=None)
    else:
        source = _pinned_to(source, tokenizer_folder(config))
        config = replace(config, tokenizer=source.model, tokenizer_revision=source.revision)
    return _pinned_to(config, metadata_folder(config))


def metadata_folder(config: ModelConfig, progress: OnBytes = lambda done, total: None) -> Path:
    """The folder with the model's config and tokenizer files, downloaded if need be."""
    folder = _find(config, progress)
    _require(config, folder, "config.json")
    return folder


def draft_folder(draft: ModelConfig) -> Path:
    try:
        return metadata_folder(draft)
    except ConfigError as error:
        raise type(error)(f"Cannot find the `model` of `speculative_config`. {error}") from None


def adapter_folder(config: ModelConfig, path: str, revision: str | None = None) -> Path:
    """The folder of one of that model's adapters, downloaded if need be."""
    if (folder := Path(path)).is_absolute() or folder.is_dir():
        return folder
    try:
        source = ModelConfig(path, revision=revision, download_dir=config.download_dir)
        return _download(source, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], lambda done, total: None)
    except ConfigError as error:
        raise type(error)(f"Cannot find an adapter of `lora_modules`. {error}") from None


def tekken_file(folder: Path) -> Path | None:
    """Mistral's vocabulary, if the folder has that in place of a tokenizer.json."""
    return folder / _TEKKEN if (folder / _TEKKEN).is_file() and not (folder / "tokenizer.json").is_file() else None


def tokenizer_folder(config: ModelConfig) -> Path:
    """The folder with the tokenizer's files, downloaded if need be."""
    if (source := _tokenizer_source(config)) is None:
        return metadata_folder(config)
    try:
        return _find(source, lambda done, total: None)
    except ConfigError as error:
        raise type(error)(f"Cannot find the `tokenizer`. {error}") from None


def read_generation_config(config: ModelConfig) -> dict[str, Any]:
    """The model's end tokens and sampling defaults, as `generation_config` and its overrides leave them."""
    path = _other_generation_config(config) or metadata_folder(config) / _GENERATION
    values = read_json(path) if path.exists() else {}
    if config.generation_config == "vllm":
        values = {key: value for key, value in values.items() if key.endswith("_token_id")}
    overrides: dict[str, Any] = json.loads(config.override_generation_config or "{}")
    return values | overrides


def with_hf_overrides(config: ModelConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` is a config.json. An override replaces a key whole, except that it reaches into `text_config`."""
    return _overridden(dict(values), json.loads(config.hf_overrides or "{}"))


def weight_files(config: ModelConfig, progress: OnBytes = lambda done, total: None) -> list[Path]:
    """The model's safetensors files, downloaded if need be."""
    if config.load_format == "dummy":
        return []
    folder = metadata_folder(config)
    if (folder / ADAPTER_CONFIG).exists():
        raise ConfigError(
            f"The model {config.model!r} has an {ADAPTER_CONFIG}. Serve its base model, and name the adapter in "
            "`lora_modules`, or remove that file if it is merged already."
        )
    # As in transformers, a single file wins over an index, which an earlier save may have left.
    names = _shard_names(folder / INDEX) if (folder / INDEX).exists() and not (folder / _SINGLE).exists() else [_SINGLE]
    if folder != Path(config.model).expanduser() and not all((folder / name).is_file() for name in names):
        had = sum((folder / name).stat().st_size for name in names if (folder / name).is_file())
        # The download learns a file's size only as it begins on it.
        stated = 0 if names == [_SINGLE] else _stated_bytes(folder / INDEX)
        at_commit = replace(config, revision=folder.name)
        _download(at_commit, names, lambda done, total: progress(had + done, stated or had + total))
    return [_require(config, folder, name) for name in names]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_with_retries(lambda: path.read_text(encoding="utf-8-sig"), path))
    except (OSError, ValueError) as error:
        if is_passing_disk_error(error):
            raise TransientError(f"Cannot read {path}: {error}. Check the disk or its mount.") from None
        raise ConfigError(f"Cannot read {path}: {error}. Repair the file, or download the model again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object. Repair the file, or download the model again.")
    return content


def _overridden(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if isinstance(inner := values.get("text_config"), dict) and isinstance(overrides.get("text_config"), dict):
        overrides = overrides | {"text_config": _overridden(inner, overrides["text_config"])}
    # transformers 4 and 5 spell the rope differently. An override in either spelling must win over the file's.
    if overrides.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}:
        rope = values.get("rope_parameters")
        if isinstance(rope, dict) and "rope_theta" in rope:
            scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
            older = {"rope_theta": rope["rope_theta"], "rope_scaling": values.get("rope_scaling") or scaling}
            values = values | older | {"rope_parameters": None}
        elif isinstance(rope, dict) and isinstance(rope.get("full_attention"), dict) and "rope_theta" in overrides:
            full = rope["full_attention"] | {"rope_theta": overrides["rope_theta"]}
            values = values | {"rope_parameters": rope | {"full_attention": full}}
        if "rope_parameters" in overrides:
            values = values | {"rope_scaling": None}
    return values | overrides


def _find(config: ModelConfig, progress: OnBytes) -> Path:
    folder = Path(config.model).expanduser()
    return folder if folder.is_dir() else _download(config, _METADATA, progress)


def _absolute(path: str) -> str:
    """A hub name stays as it is."""
    return str(folder.absolute()) if (folder := Path(path).expanduser()).is_dir() else path


def _pinned_to(config: ModelConfig, folder: Path) -> ModelConfig:
    if folder == Path(config.model).expanduser():
        return replace(config, model=str(folder.absolute()), served_model_name=config.name)
    return replace(config, revision=folder.name)


def _tokenizer_source(config: ModelConfig) -> ModelConfig | None:
    """Where the tokenizer is, as if that were the model. None if it is the model's own."""
    if config.tokenizer in (None, config.model) and config.tokenizer_revision is None:
        return None
    return replace(config, model=config.tokenizer or config.model, revision=config.tokenizer_revision)


def _other_generation_config(config: ModelConfig) -> Path | None:
    if config.generation_config in ("auto", "vllm"):
        return None
    if not (path := Path(config.generation_config).expanduser() / _GENERATION).is_file():
        raise ConfigError(
            f"`generation_config` must be auto, vllm or a folder with a {_GENERATION}, but {path} does not exist."
        )
    return path


def _shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not (files and isinstance(files, dict) and all(isinstance(name, str) for name in files.values())):
        raise ConfigError(
            f"{index} must have a `weight_map` from tensors to files. Repair the file, or download the model again."
        )
    return sorted(set(files.values()))


def _stated_bytes(index: Path) -> int:
    match read_json(index):
        case {"metadata": {"total_size": int(size)}}:
            return size
    return 0


def _require(config: ModelConfig, folder: Path, name: str) -> Path:
    if (folder / name).is_file():
        return folder / name
    remedy = (
        "rayllm reads weights from safetensors only, because pickled ones can run code. "
        "Convert them with transformers' `save_pretrained`."
        if name == _SINGLE
        else "Point `model` at a complete Hugging Face checkpoint."
    )
    raise ConfigError(f"The model {config.model!r} has no {name}. {remedy}")


def _download(config: ModelConfig, patterns: list[str], progress: OnBytes) -> Path:
    if config.model.startswith(("s3://", "gs://")):
        from rayllm import object_storage

        return object_storage.download(config, patterns, [*_METADATA, "*.safetensors"], progress)
    from rayllm.hub import download

    return download(config, patterns, progress)
