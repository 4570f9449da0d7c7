"""Random LoRA adapters, saved by peft."""

import torch

from rayllm.models.families.registry import read_architecture
from rayllm.models.lora.plan import checked_adapter
from tests.support.checkpoints import load_oracle


@torch.no_grad()
def save_adapter(base, folder, seed=0, spread=0.1, **options):
    """Returns peft's model. `options` go to its LoraConfig."""
    import peft

    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    model, generator = peft.get_peft_model(load_oracle(base), config), torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(0, spread, generator=generator)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def load_adapter(config, folder, name="adapter"):
    return checked_adapter(config, read_architecture(config), name, str(folder))
