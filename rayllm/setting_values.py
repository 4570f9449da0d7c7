"""Readers for the kinds of value that settings have. Each raises ValueError with what it expected."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import cast

from rayllm.errors import ConfigError

_COUNT = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?)b?)?", re.IGNORECASE)


def as_count(minimum: int, maximum: float = math.inf) -> Callable[[object], int]:
    """Whole numbers with vLLM's suffixes: `32k` is 32,000, while `32K` and `32KiB` are 32,768."""

    def parse(value: object) -> int:
        match = _COUNT.fullmatch(str(value).strip().replace("_", ""))
        if match:
            digits, unit, binary = match.groups()
            number = Decimal(digits)
            if unit:
                number *= (1024 if binary or unit.isupper() else 1000) ** (1 + "kmgt".index(unit.lower()))
            if minimum <= number <= maximum and (unit or number == int(number)):
                return int(number)
        raise ValueError(f"a whole number of at least {minimum}" + _at_most(maximum))

    return parse


def as_positive(maximum: float = math.inf, or_zero: bool = False) -> Callable[[object], float]:
    def parse(value: object) -> float:
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if math.isfinite(number) and (0 < number <= maximum or (or_zero and number == 0)):
            return number
        least = "a number of at least 0" if or_zero else "a number above 0"
        raise ValueError(least + _at_most(maximum))

    return parse


def _at_most(maximum: float) -> str:
    return f" and at most {maximum:g}" if maximum < math.inf else ""


def as_choice(*options: str, **aliases: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        name = str(value).strip().lower()
        if name in options or name in aliases:
            return aliases.get(name, name)
        raise ValueError(f"one of {', '.join(options)}")

    return parse


def as_switch(value: object) -> bool:
    name = str(value).strip().lower()
    if name not in ("true", "false"):
        raise ValueError("true or false")
    return name == "true"


def as_context(value: object) -> int | None:
    return None if str(value).strip().lower() in ("auto", "-1") else as_count(2)(value)


def as_spares(value: object) -> int:
    return int(value) if isinstance(value, bool) else as_count(0)(value)


def as_text(value: object) -> str:
    if isinstance(value, bool | Mapping | list | tuple) or not str(value).strip():
        raise ValueError("a text that is not empty")
    return str(value)


def as_texts(value: object) -> tuple[str, ...]:
    """Also from a flag: with commas between them, or as the JSON list that vLLM takes."""
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    items = value if isinstance(value, list | tuple) else re.sub(r"^\[(.*)\]$", r"\1", as_text(value)).split(",")
    return tuple(as_text(item).strip("\"' ") for item in items)


def as_counts(value: object) -> tuple[int, ...]:
    try:
        return tuple(map(as_count(1), as_texts(value)))
    except ValueError:
        raise ValueError("a list of whole numbers of at least 1") from None


def as_metric_name(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_:]*", str(value)) or not isinstance(value, str):
        raise ValueError("letters, digits, `_` and `:`, such as `vllm:`")
    return value if value.endswith((":", "_")) else f"{value}:"


def as_pairs(value: object) -> Mapping[object, object]:
    """A flag gives them as JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        raise ValueError("`key: value` pairs, or a JSON object")
    return value


def as_json_object(value: object) -> str:
    """As text with its keys in order, so that the settings stay hashable, and equal objects compare equal."""
    try:
        return json.dumps(as_pairs(value), sort_keys=True, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("`key: value` pairs, or a JSON object") from None


_SAMPLING_DEFAULTS = {  # name: (lowest, highest). Whole bounds ask for a whole number.
    "temperature": (0.0, 2.0),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "top_k": (-1, math.inf),
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
    "repetition_penalty": (1e-6, 1e6),
    "max_new_tokens": (1, math.inf),
}


def as_generation_overrides(value: object) -> str:
    """A bad default would get every request refused, so it is refused here."""
    for key, number in as_pairs(value).items():
        if key == "eos_token_id":
            if not all(type(token) is int for token in (number if isinstance(number, list) else [number])):
                raise ValueError("an object whose `eos_token_id` is a token id, or a list of them")
        elif key not in _SAMPLING_DEFAULTS:
            raise ValueError(f"an object without `{key}`. It can set {', '.join(_SAMPLING_DEFAULTS)} and eos_token_id")
        elif number is not None:
            low, high = _SAMPLING_DEFAULTS[str(key)]
            if type(number) not in (int, type(low)) or not low <= cast(float, number) <= high:
                kind = "a whole number" if isinstance(low, int) else "a number"
                raise ValueError(f"an object whose `{key}` is {kind} of at least {low:g}{_at_most(high)}")
    return as_json_object(value)


def as_labels(value: object) -> tuple[tuple[str, str], ...]:
    try:
        return tuple(sorted((as_text(key), as_text(label)) for key, label in as_pairs(value).items()))
    except ValueError:
        raise ValueError("`label: text` pairs, such as `ray.io/accelerator-type: H100`") from None


def as_variables(value: object) -> tuple[tuple[str, str], ...]:
    try:
        return tuple(sorted((as_text(name), str(text)) for name, text in as_pairs(value).items()))
    except ValueError:  # without the value, which may hold a secret
        raise ConfigError("`env_vars` must be `NAME: text` pairs.") from None


def as_adapters(value: object) -> tuple[tuple[str, str], ...]:
    """vLLM's `name=path` and `{"name", "path"}`, alone or in a list, or `name: path` pairs."""

    def pairs(item: object) -> list[tuple[object, object]]:
        if isinstance(item, str) and not item.lstrip().startswith("{"):
            return [item.partition("=")[::2]]
        if isinstance(item, list | tuple) and len(item) == 2:
            return [(item[0], item[1])]
        found = as_pairs(item)
        return [(found["name"], found["path"])] if {"name", "path"} <= found.keys() else list(found.items())

    try:
        value = json.loads(value) if isinstance(value, str) and value.startswith("[") else value
        items = value if isinstance(value, list | tuple) else [value]
        return tuple((as_text(name), as_text(path)) for item in items for name, path in pairs(item))
    except ValueError:
        raise ValueError("a list of `name=path`, or of objects with a `name` and a `path`") from None


def as_image_limit(value: object) -> int | None:
    """A count, or vLLM's `{"image": 2}` or `image=2`."""
    if isinstance(value, int) or str(value).strip().isdecimal():
        return as_count(0)(value)
    older = isinstance(value, str) and "=" in value
    pairs = dict(each.strip().partition("=")[::2] for each in str(value).split(",")) if older else as_pairs(value)
    counts = {kind: each.get("count") if isinstance(each, Mapping) else each for kind, each in pairs.items()}
    if any(as_count(0)(count) for kind, count in counts.items() if kind != "image"):
        raise ValueError("0 for video and audio, which rayllm does not take")
    return as_count(0)(counts["image"]) if "image" in counts else None
