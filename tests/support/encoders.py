"""Small random checkpoints that embed or score, and what transformers makes of a prompt with them."""

import json

import torch
import transformers

from tests.support.checkpoints import FAMILIES, load_oracle, save_config, small_settings

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_ENCODER = {"vocab_size": 203, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
_ENCODER |= {"num_attention_heads": 3, "max_position_embeddings": 400}
_POOL = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.amax(0),
}


def save_pooling_model(family, mode, folder, **settings):
    """`mode` is sentence-transformers' name, or `score`. Returns the oracle, a function of a prompt."""
    sizes = small_settings(**FAMILIES[family], pad_token_id=202) if family in FAMILIES else _ENCODER
    config = getattr(transformers, f"{family}Config")(**sizes | settings, num_labels=1)
    auto = transformers.AutoModelForSequenceClassification if mode == "score" else transformers.AutoModel
    model = load_oracle(save_config(config, folder, auto), auto)
    if mode != "score":
        modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": mode}))

    @torch.no_grad()
    def oracle(prompt):
        ids = torch.tensor([prompt])
        found = model(ids % 203, **{"token_type_ids": ids // 203} if family == "Bert" else {})
        return (found.logits[0] if mode == "score" else _POOL[mode](found.last_hidden_state[0])).numpy()

    return oracle
