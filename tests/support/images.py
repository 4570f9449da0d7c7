"""Pictures, and small random checkpoints that take them, with a tokenizer and an image processor."""

import base64
import io
import json
import string

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

from rayllm.frontend.images import ImageParts
from rayllm.frontend.params import SamplingParams
from rayllm.frontend.prepare import prepare
from rayllm.text.chat import Chat
from rayllm.vision import image_processor
from tests.support.architectures import hybrids
from tests.support.checkpoints import FAMILIES, edit_tensors, save_config, small_settings

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MULTIMODAL = transformers.AutoModelForImageTextToText
_SPECIAL = ["<pad>", "<s>", "</s>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_SPECIAL += ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]
_SPECIAL += ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}<s>assistant:"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 1, "patch_size": 4}
_QWEN_TOWER |= {"num_position_embeddings": 16}
_QWEN_IDS = {"vision_start_token_id": 3, "image_token_id": 4, "vision_end_token_id": 5, "video_token_id": 6}
_QWEN_PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
_QWEN_PROCESSOR |= {"size": {"shortest_edge": 256, "longest_edge": 2048}}
_ROPE = {"rope_type": "default", "rope_theta": 20.0}


def _qwen_vl():
    text = small_settings(head_dim=32, rope_parameters=_ROPE | {"mrope_section": [6, 5, 5]})
    tower = _QWEN_TOWER | {"out_hidden_size": 96, "deepstack_visual_indexes": [0, 1]}
    return transformers.Qwen3VLConfig(text_config=text, vision_config=tower, **_QWEN_IDS)


def _qwen_35():
    rope = _ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}
    text = hybrids.QWEN | {"intermediate_size": 96, "rope_parameters": rope}
    return transformers.Qwen3_5Config(
        text_config=text, vision_config=_QWEN_TOWER | {"out_hidden_size": 64}, **_QWEN_IDS
    )


def _gemma():
    text = small_settings(**FAMILIES["Gemma3Text"] | {"sliding_window": 40})
    ids = {"boi_token_index": 7, "image_token_index": 8, "eoi_token_index": 9}
    tower = _TOWER | {"image_size": 20, "patch_size": 4}
    return transformers.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=25, **ids)


def _idefics():
    text, tower = small_settings(model_type="llama", pad_token_id=0), _TOWER | {"image_size": 16, "patch_size": 4}
    return transformers.Idefics3Config(text_config=text, vision_config=tower, image_token_id=10, pad_token_id=0)


_IDEFICS_PROCESSOR = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
VISION_FAMILIES = {  # its config, what its template writes for an image, and its processor's config
    "Idefics3": (_idefics, "<image>", {"image_processor_type": "Idefics3ImageProcessor"} | _IDEFICS_PROCESSOR),
    "Qwen3VL": (_qwen_vl, "<|vision_start|><|image_pad|><|vision_end|>", _QWEN_PROCESSOR),
    "Qwen3_5": (_qwen_35, "<|vision_start|><|image_pad|><|vision_end|>", _QWEN_PROCESSOR),
    "Gemma3": (
        _gemma,
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 20, "width": 20}},
    ),
}


def save_vision_model(family, folder, positions=256):
    make, marker, processor = VISION_FAMILIES[family]
    (config := make()).text_config.max_position_embeddings = positions
    save_config(config, folder, MULTIMODAL)
    placeholder = torch.tensor(config.image_token_id)  # in a reply, transformers would take it for another image
    edit_tensors(
        folder, lambda all_: {k: x.index_fill(0, placeholder, 0) if "lm_head" in k else x for k, x in all_.items()}
    )
    vocabulary = {token: number for number, token in enumerate([*_SPECIAL, *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(_SPECIAL)
    backend.add_tokens([f"<{number}>" for number in range(len(vocabulary), 203)])
    template = _TEMPLATE.replace("MARKER", marker)
    transformers.TokenizersBackend(tokenizer_object=backend, chat_template=template).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def noise(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def circle(colour, size=(320, 240)):
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).circle((size[0] / 2, size[1] / 2), size[1] / 3, colour)
    return picture


def file_of(picture, kind="PNG", **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def image_part(picture):
    data = picture if isinstance(picture, bytes) else file_of(picture)
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def user(*parts):
    content = [{"type": "text", "text": each} if isinstance(each, str) else image_part(each) for each in parts]
    return [{"role": "user", "content": content}]


def prepared(config, tokenizer, limits, *parts):
    """The prompt and the images of a user's message."""
    messages = (found := ImageParts(config)).referenced(user(*parts), "messages")
    images = {name: tokenizer.images.read(each.inline_data(), each.param) for name, each in found.sources.items()}
    request = prepare("", [Chat(messages, images=images)], SamplingParams(max_tokens=1), tokenizer, limits)
    return list(request.choices[0].prompt), request.images


def seeing(oracle, config, pictures):
    """transformers' model as a function of token ids, for `assert_scores`."""
    pixels = image_processor(config)([pictures], return_tensors="pt")
    types = {"gemma3": "token_type_ids", "idefics3": None}.get(oracle.config.model_type, "mm_token_type_ids")
    names = "pixel_values", "pixel_attention_mask", "image_grid_thw"

    def call(ids, use_cache):
        inputs = {name: pixels[name] for name in names if name in pixels}
        inputs |= {types: (ids == oracle.config.image_token_id).long()} if types else {}
        return oracle(ids, attention_mask=torch.ones_like(ids), use_cache=use_cache, **inputs)

    return call
