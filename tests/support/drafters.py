"""Random EAGLE-3 heads and MTP layers in their published layouts, and what transformers' modules draft with them."""

import json
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

from tests.support.architectures import deepseek, hybrids
from tests.support.checkpoints import edit_config, edit_tensors, load_oracle, save_family, small_settings


@dataclass
class Head:
    """`advance` maps embeddings and states, both `[1, tokens, hidden]`, to the next states."""

    settings: dict  # as `speculative_config`
    model: torch.nn.Module
    states: object  # from the model's output
    embed: object
    advance: object
    logits: object

    @torch.no_grad()
    def drafts(self, tokens, count):
        """The greedy ones, with no cache."""
        states = self.states(self.model(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False))
        ids = list(tokens[1:])
        for _ in range(count):
            last = self.advance(self.embed(torch.tensor([ids])), states)[:, -1:]
            ids.append(int(self.logits(last).argmax()))
            states = torch.cat([states, last], dim=1)
        return ids[len(tokens) - 1 :]


def _random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.15 + (len(shape) == 1)


def _mimo(folder, **settings):
    return save_family("Qwen2", folder, use_sliding_window=False, **settings)


_DEEPSEEK = "model.layers.2.", ("{}enorm", "{}hnorm", "{}eh_proj", "{}shared_head.norm")
_QWEN = "mtp.layers.0.", ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_MIMO = "model.mtp_layers.0.", ("{}token_layernorm", "{}hidden_layernorm", "{}input_proj", "{}final_layernorm")
_ONE_ATTENTION = {"layer_types": ["full_attention"]}
MTP = {  # how to save the model, the settings of a model that is only its MTP layer, and that layer's names
    "DeepseekV3": (partial(deepseek.save, "DeepseekV3"), {"first_k_dense_replace": 0}, _DEEPSEEK),
    "DeepseekV32": (partial(deepseek.save, "DeepseekV32", **deepseek.SPARSE), {"first_k_dense_replace": 0}, _DEEPSEEK),
    "Qwen3Next": (partial(hybrids.save_hybrid, "Qwen3Next"), _ONE_ATTENTION | {"mlp_only_layers": []}, _QWEN),
    "Qwen3_5Text": (partial(hybrids.save_hybrid, "Qwen3_5Text"), _ONE_ATTENTION, _QWEN),
    "Qwen3_5MoeText": (partial(hybrids.save_hybrid, "Qwen3_5MoeText"), _ONE_ATTENTION, _QWEN),
    "MiMo": (_mimo, {}, _MIMO),
}


def save_mtp(name, folder, **settings):
    """Saves the model with its MTP layer in `folder`."""
    save, one_layer, (prefix, names) = MTP[name]
    model = load_oracle(save(folder, **settings))
    layer = load_oracle(donor := save(folder / "layer", **settings | one_layer | {"num_hidden_layers": 1})).model
    size, stored = model.config.hidden_size, load_file(donor / "model.safetensors")
    norms = [type(layer.norm)(size, eps=model.config.rms_norm_eps) for _ in range(2)]
    for seed, norm in enumerate(norms):
        norm.weight.data = _random(size, seed=seed)
    fuse = _random(size, 2 * size, seed=2)
    outer = norms[0].weight.data, norms[1].weight.data, fuse, layer.norm.weight.data
    added = {f"{each.format(prefix)}.weight": tensor for each, tensor in zip(names, outer, strict=True)}
    added |= {prefix + key.partition("layers.0.")[2]: tensor for key, tensor in stored.items() if "layers.0." in key}
    if prefix == _DEEPSEEK[0]:
        added |= {
            prefix + each: stored["lm_head.weight"].clone()
            for each in ("embed_tokens.weight", "shared_head.head.weight")
        }
    edit_tensors(folder, lambda tensors: tensors | added)
    if name == "MiMo":
        edit_config(folder, {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1})

    def advance(embeddings, states):
        both = [norms[0](embeddings), norms[1](states)]
        fused = torch.cat(both[::-1] if name == "MiMo" else both, dim=-1) @ fuse.T
        return layer(inputs_embeds=fused, use_cache=False).last_hidden_state

    embed = model.get_input_embeddings()
    return Head({"method": "mtp"}, model, lambda output: output.hidden_states[-1], embed, advance, model.lm_head)


def save_eagle_3(model_folder, folder, speculators=False, hidden_size=None):
    """As SpecForge saves a head, or as the Speculators library does. The model needs at least 4 layers."""
    model = load_oracle(model_folder)
    width, count = model.config.hidden_size, model.config.num_hidden_layers
    size, vocab = hidden_size or width, model.config.vocab_size
    sizes = {"hidden_size": size, "vocab_size": vocab, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**small_settings(**sizes), attn_implementation="sdpa")
    layer, norm = modeling_llama.LlamaDecoderLayer(config, 0), modeling_llama.LlamaRMSNorm(size, config.rms_norm_eps)
    layer.hidden_norm = modeling_llama.LlamaRMSNorm(size, config.rms_norm_eps)
    for name in "q_proj", "k_proj", "v_proj":
        setattr(layer.self_attn, name, torch.nn.Linear(2 * size, getattr(layer.self_attn, name).out_features, False))
    for seed, parameter in enumerate([*layer.parameters(), norm.weight]):
        parameter.data = _random(*parameter.shape, seed=seed)
    kept = torch.tensor([token for token in range(vocab) if token % 4])
    fuse, head, table = (
        _random(size, 3 * width, seed=20),
        _random(len(kept), size, seed=21),
        _random(vocab, size, seed=22),
    )

    tensors = {("layers.0." if speculators else "midlayer.") + key: each for key, each in layer.state_dict().items()}
    tensors |= {"fc.weight": fuse, "norm.weight": norm.weight.data, "lm_head.weight": head}
    tensors |= {"d2t": kept - torch.arange(len(kept)), "t2d": torch.arange(vocab) % 4 > 0}
    tensors |= {"embed_tokens.weight": table} if hidden_size else {}
    values, taps = config.to_dict() | {"architectures": ["LlamaForCausalLMEagle3"]}, [2, count // 2, count - 3]
    if speculators:
        values = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": config.to_dict()}
        values["eagle_aux_hidden_state_layer_ids"] = taps = [0, 1, 3]
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    values |= {"draft_vocab_size": len(kept), "target_hidden_size": hidden_size and width}
    (folder / "config.json").write_text(json.dumps(values))

    def advance(embeddings, states):
        normed = layer.hidden_norm(states)
        angles = modeling_llama.LlamaRotaryEmbedding(config)(states, torch.arange(states.shape[1])[None])
        both = torch.cat([layer.input_layernorm(embeddings), normed], dim=-1)
        x = (normed if speculators else states) + layer.self_attn(both, angles, None)[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))

    return Head(
        {"method": "eagle3", "model": str(folder)},
        model,
        lambda output: torch.cat([output.hidden_states[tap] for tap in sorted(taps)], dim=-1) @ fuse.T,
        table.__getitem__ if hidden_size else model.get_input_embeddings(),
        advance,
        lambda state: torch.full((vocab,), -torch.inf).index_copy(0, kept, head @ norm(state)[0, 0]),
    )
