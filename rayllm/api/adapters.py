"""The bodies of vLLM's routes for loading and unloading adapters."""

from pydantic import Field

from rayllm.api.dialect import ModelRequest


class UnloadAdapterRequest(ModelRequest):
    lora_name: str = Field(min_length=1, max_length=200)


class LoadAdapterRequest(UnloadAdapterRequest):
    """`model` is the base model, and may be left out when only one has an `allowed_lora_path`."""

    lora_path: str = Field(min_length=1, max_length=4096, description="A folder within `allowed_lora_path`.")
    load_inplace: bool = Field(default=False, description="Replace an adapter that has this name.")
