"""The service's adapters. Those loaded at run time are in Ray's key-value store, so every ingress has the same."""

import json
import logging
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path

from rayllm.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError, RequestError
from rayllm.models.families.registry import read_architecture
from rayllm.models.lora.plan import checked_adapter
from rayllm.protocol.request import Adapter
from rayllm.serve import ray_compat

MAX_LOADED = 1024

Found = tuple[str, Adapter]  # with its base model's name


class AdapterRegistry:
    """Every call but `configured` can block."""

    def __init__(self, application: str, models: Iterable[ModelConfig]) -> None:
        models = list(models)
        self._prefix = f"adapter:{json.dumps(application)}:"
        self.open_models = {model.name: model for model in models if model.allowed_lora_path}
        self._architecture = cache(read_architecture)
        self.configured: dict[str, Found] = {}
        for model in models:
            for name, path in model.lora_modules:
                try:
                    self.configured[name] = model.name, checked_adapter(model, self._architecture(model), name, path)
                except ConfigError as error:  # it was whole when the application was built
                    logging.getLogger(__name__).error("This ingress cannot serve the adapter %r. %s", name, error)
        self._taken = {*self.configured, *(name for model in models for name in model.names)}

    def find(self, name: str) -> Found | None:
        """One that was checked against another checkpoint, before an update, is forgotten."""
        if name in self.configured or not self.open_models:
            return self.configured.get(name)
        if (stored := ray_compat.read_shared(self._prefix + name)) is None:
            return None
        base, checkpoint, adapter = json.loads(stored)
        model = self.open_models.get(base)
        return (base, Adapter(**adapter)) if model and model.checkpoint == checkpoint else None

    def all(self) -> list[Found]:
        loaded = (
            [key.removeprefix(self._prefix) for key in ray_compat.list_shared(self._prefix)] if self.open_models else []
        )
        return list(filter(None, map(self.find, dict.fromkeys([*self.configured, *loaded]))))

    def load(self, model: ModelConfig, name: str, path: str, replace: bool) -> None:
        self._check_name(name)
        folder, key = _allowed_folder(model, path), self._prefix + name
        try:
            adapter = checked_adapter(model, self._architecture(model), name, str(folder))
        except ConfigError as error:
            raise RequestError(str(error), param="lora_path") from None
        keys = ray_compat.list_shared(self._prefix)
        if len(keys) >= MAX_LOADED and key not in keys:
            raise RequestError(f"{MAX_LOADED} adapters are loaded, which is the limit. Unload one.", param="lora_name")
        replace = replace or (key in keys and self.find(name) is None)
        if (
            ray_compat.write_shared(key, json.dumps([model.name, model.checkpoint, asdict(adapter)]), replace)
            and not replace
        ):
            problem = f"The adapter {name!r} has already been loaded. Set `load_inplace` to replace it."
            raise RequestError(problem, param="lora_name")

    def unload(self, name: str) -> None:
        self._check_name(name)
        if ray_compat.read_shared(self._prefix + name) is None:
            raise RequestError(f"The adapter {name!r} is not loaded.", param="lora_name", code="model_not_found")
        ray_compat.delete_shared(self._prefix + name)

    def _check_name(self, name: str) -> None:
        if name in self._taken:
            raise RequestError(f"The server's config has a model or an adapter named {name!r}.", param="lora_name")
        if not name.isprintable():
            raise RequestError("`lora_name` must have only printable characters.", param="lora_name")


def _allowed_folder(model: ModelConfig, path: str) -> Path:
    """One message for every failure, so that it tells nothing of the files elsewhere."""
    allowed = Path(model.allowed_lora_path or "").resolve()
    try:
        folder = (allowed / path).resolve(strict=True)
        files = [(folder / name).resolve() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        if all(each.is_relative_to(allowed) for each in (folder, *files)):
            return folder
    except (OSError, ValueError, RuntimeError):
        pass
    raise RequestError("`lora_path` must be a folder within the model's `allowed_lora_path`.", param="lora_path")
