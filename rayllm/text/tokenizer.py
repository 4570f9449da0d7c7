"""A model's tokenizer, chat template, end tokens and sampling defaults."""

import copy
import inspect
import json
import os
import random
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from rayllm.checkpoint import (
    metadata_folder,
    read_generation_config,
    read_json,
    tekken_file,
    tokenizer_folder,
    with_hf_overrides,
)
from rayllm.config import ModelConfig
from rayllm.errors import ConfigError, RequestError
from rayllm.pooling import read_pooling
from rayllm.text.chat import Chat, template_messages, tool_names
from rayllm.text.images import expanded, image_reader, with_image_parts
from rayllm.text.parsers import ChatFormat
from rayllm.text.parsers.capabilities import repaired
from rayllm.text.token_bytes import TokenBytes
from rayllm.text.turns import arrangements

_CUT_MARGIN_TOKENS = 64  # how far from a cut in a text its tokens may differ from the whole text's
_RENDERER_ARGUMENTS = {"self", "messages", "conversations"}


class Tokenizer:
    """Safe to use from several threads. Encoding releases the GIL."""

    def __init__(self, config: ModelConfig) -> None:
        self._name = config.name
        self._hf = _load(config.tokenizer or config.model, tokenizer_folder(config))
        self._backend = self._hf.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        if config.chat_template is not None:
            self._hf.chat_template = _read_template(config.chat_template, self._hf.chat_template)
        self._reserved = {*inspect.signature(self._hf.apply_chat_template).parameters, *_RENDERER_ARGUMENTS}
        self._variables: dict[str, Any] = json.loads(config.default_chat_template_kwargs or "{}")
        if problem := self._reserved_among("default_chat_template_kwargs", self._variables):
            raise ConfigError(problem)

        model = with_hf_overrides(config, read_json(metadata_folder(config) / "config.json"))
        self.generation_config = read_generation_config(config)
        # As in vLLM, the operator's `max_new_tokens` is a limit. The model's own is only a default.
        self.max_new_tokens: int | None = json.loads(config.override_generation_config or "{}").get("max_new_tokens")
        self.seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        self.size: int = 1 + max(self._backend.get_vocab().values())
        self.token_bytes = TokenBytes(self._backend)
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, about in added.items() if about.special)
        spellings = {about.content: token for token, about in added.items()}
        self._parsers = config.tool_call_parser, config.reasoning_parser
        self._formats = {
            tools: ChatFormat(self.chat_template(tools) or "", spellings, *self._parsers) for tools in (False, True)
        }
        sources = (self.generation_config, model, model.get("text_config") or {})
        ends = [self._hf.eos_token_id, *(source.get("eos_token_id") for source in sources)]
        self.end_ids = self._known([*ends, *self._formats[True].stop_tokens])
        starts = self._known([self._hf.bos_token_id, *(source.get("bos_token_id") for source in sources)])
        self.start_id = starts[0] if starts else None
        self.pooling = read_pooling(config)
        self.images = None if self.pooling else image_reader(config)

    def chat_template(self, with_tools: bool = False) -> str | None:
        """The template's source. Some models have a second one for chats with tools."""
        template = self._hf.chat_template
        if isinstance(template, dict):
            template = (with_tools and template.get("tool_use")) or template.get("default")
        return str(template) if template else None

    def read_template(self, setting: str) -> str:
        """The source of a template that is given as the `chat_template` setting is."""
        return _read_template(setting, self._hf.chat_template)

    def transformers_copy(self) -> Any:
        """transformers' tokenizer. A copy, because a call that pads or truncates changes the tokenizer's state."""
        return copy.deepcopy(self._hf)

    def chat_format(self, chat: Chat) -> ChatFormat:
        """How the model writes tool calls and reasoning in its reply to this chat."""
        if chat.template:
            return ChatFormat(chat.template, self._hf.get_added_vocab(), *self._parsers)
        return self._formats[bool(chat.tools)]

    def ending(self, prompt: Sequence[int]) -> str:
        """Enough of a prompt's end to tell whether it opens or closes the model's reasoning."""
        return self.decode(prompt[-16:])

    def encode(
        self, text: str, add_special_tokens: bool = True, limit: int | None = None, keep_end: bool = False
    ) -> list[int]:
        """The text's ids. With a `limit`, the work is bounded by it and not by the text's size.

        A result longer than `limit` may then be of the text's beginning only, or with `keep_end` of its end.
        """
        return self.encodings([text], add_special_tokens, limit, keep_end)[0].ids  # type: ignore[no-any-return]

    def encodings(
        self, texts: Sequence[str], add_special_tokens: bool, limit: int | None = None, keep_end: bool = False
    ) -> list[Any]:
        """As `encode`, but as the tokenizers library has them, for `joined`."""
        found: dict[int, Any] = {}
        size = sys.maxsize if limit is None else 6 * (limit + _CUT_MARGIN_TOKENS)
        while left := [place for place in range(len(texts)) if place not in found]:
            cut = [texts[place][-size:] if keep_end else texts[place][:size] for place in left]
            try:
                "".join(cut).encode()
            except UnicodeEncodeError:
                raise RequestError("The text holds half of a surrogate pair, so it is not valid Unicode.") from None
            for place, each in zip(
                left, self._backend.encode_batch_fast(cut, add_special_tokens=add_special_tokens), strict=True
            ):
                if len(texts[place]) <= size or len(each) > (limit or 0) + _CUT_MARGIN_TOKENS:
                    found[place] = each
            size *= 2
        return [found[place] for place in range(len(texts))]

    def joined(self, encodings: Sequence[Any], add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """The ids of one text or of a pair, and each one's type."""
        whole = self._backend.post_process(*encodings, add_special_tokens=add_special_tokens)
        return whole.ids, whole.type_ids

    def count_special(self, pair: bool) -> int:
        """The tokens that `joined` adds."""
        return int(self._backend.num_special_tokens_to_add(pair))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        (text,) = self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)
        return str(text)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The tokens as the vocabulary spells them."""
        return [self._backend.id_to_token(token) for token in ids]

    def render(self, chat: Chat) -> str:
        """The chat as text. transformers runs the template in Jinja's immutable sandbox."""
        return str(self._apply_template(chat, tokenize=False))

    def encode_chat(
        self, chat: Chat, limit: int | None = None, keep_end: bool = False, truncates: bool = False
    ) -> list[int]:
        """Exactly the ids of `apply_chat_template`. `limit` and `keep_end` are as for `encode`.

        `truncates` says that ids over the limit will be cut and used, and not refused.
        """
        if chat.images:
            return self.encode(expanded(self.render(chat), chat.images), False, limit, keep_end)
        ids = self.encode(self.render(chat), add_special_tokens=False, limit=limit, keep_end=keep_end)
        used = truncates or keep_end or limit is None or len(ids) <= limit
        if used and getattr(self._hf, "sanitize_control_tokens", False):
            # This tokenizer tells the template's control tokens from ones that users typed, which plain text cannot.
            return list(self._apply_template(chat, tokenize=True))
        return ids

    def _apply_template(self, chat: Chat, tokenize: bool) -> Any:
        template = chat.template or self.chat_template(with_tools=bool(chat.tools))
        if template is None:
            raise RequestError(
                f"The model {self._name!r} has no chat template. Send it a plain prompt (/v1/completions), "
                "or set its `chat_template`.",
                param="messages",
            )
        if problem := self._reserved_among("chat_template_kwargs", chat.template_kwargs):
            raise RequestError(problem, param="chat_template_kwargs")
        chat_format = self.chat_format(chat)
        caps = chat_format.caps
        messages = template_messages(chat.messages, caps.developer_role)
        tool_names(chat.tools)
        variables = chat_format.variables({**self._variables, **chat.template_kwargs})
        causes = []
        for turns in arrangements(chat_format.rewrite(messages, chat.tools), caps.shows_later_instructions):
            shaped = [with_image_parts(turn, chat.images) for turn in turns] if chat.images else turns
            try:
                return self._hf.apply_chat_template(
                    list(map(caps.shaped, shaped)),
                    tools=list(map(caps.shaped_tool, chat.tools)) if chat.tools and caps.shows_tools else None,
                    chat_template=repaired(template),
                    add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                    continue_final_message=chat.continue_final_message,
                    tokenize=tokenize,
                    return_dict=False,
                    **variables,
                )
            except Exception as error:  # a template is a program, and can raise anything at messages it does not expect
                causes.append(str(error).strip().partition("\n")[0][:200] or type(error).__name__)
        raise RequestError(f"The model's chat template refused these messages: {causes[-1]}", param="messages")

    def _reserved_among(self, setting: str, variables: Iterable[str]) -> str | None:
        taken = sorted((self._reserved - {"documents"}).intersection(variables))
        return f"`{setting}` cannot set `{taken[0]}`: that is not a variable of the template's own." if taken else None

    def _known(self, entries: Iterable[object]) -> tuple[int, ...]:
        """The distinct valid ids in config entries, each of which is an id, a list of ids or None."""
        ids = [token for entry in entries for token in (entry if isinstance(entry, list) else [entry])]
        return tuple(dict.fromkeys(token for token in ids if isinstance(token, int) and 0 <= token < self.size))


def keep_torch_out() -> None:
    """For a process that only handles text. transformers would import torch, which takes seconds and much memory."""
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would say that torch is not installed
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's way to say that a module is not there
    try:
        from transformers.utils.import_utils import is_torch_available

        is_torch_available()  # it asks only once
    finally:
        del sys.modules["torch"]


def _load(name: str, folder: Path) -> Any:
    from transformers import AutoTokenizer  # takes seconds, which importing this module should not

    remedy = "Put the model's tokenizer.json and tokenizer_config.json in its folder. rayllm never runs a model's code."
    try:
        if tekken := tekken_file(folder):
            tokenizer = _load_tekken(tekken)
        else:  # with mistral-common installed, transformers would prefer a class that runs no chat template
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # transformers and tokenizers raise every kind, plain Exception included
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot load the tokenizer of {name!r}: {cause} {remedy}") from None
    # Without any tokenizer file, transformers makes one that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ConfigError(f"The model {name!r} has no tokenizer that rayllm can use. {remedy}")
    return tokenizer


def _load_tekken(path: Path) -> Any:
    """transformers makes a chat template for it, if the folder has none and mistral-common is installed."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer: Any = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # as Mistral's own library does, and the conversion does not
    return tokenizer


def _read_template(setting: str, own: object) -> str:
    """The `chat_template` setting is a template, the name of one of the model's own, or a file."""
    if isinstance(own, dict) and setting in own:
        return str(own[setting])
    template = setting
    if "{{" not in setting and "{%" not in setting:
        try:
            template = Path(setting).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"`chat_template` is neither a Jinja template nor a readable file: {error}. Check the path."
            ) from None
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template(conversations=[], chat_template=template)  # compiles it, and renders nothing
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"`chat_template` is not valid Jinja: {error} Correct line {error.lineno}.") from None
    return template
