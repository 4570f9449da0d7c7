"""LoRA adapters on one rank: where their matrices lie, and the slots that hold those in use."""
