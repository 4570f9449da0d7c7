"""The one parser of settings, whether they come from YAML, flags or keyword arguments."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from rayllm.errors import ConfigError

T = TypeVar("T")

CURLY_QUOTED = re.compile(r"[\u2018-\u201f].*[\u2018-\u201f]")  # as word processors and chat programs paste them


def about(parse: Callable[[Any], object], description: str) -> dict[str, object]:
    """The metadata of a dataclass's field that is a setting."""
    return {"parse": parse, "description": description}


def setting_name(key: object) -> str:
    return str(key).lstrip("-").replace("-", "_")


def parse_settings(kind: type[T], settings: object, noun: str, advise: Callable[[str], str | None]) -> T:
    """`advise` says what to do about an unknown name, if it knows."""
    if not isinstance(settings, Mapping):
        raise ConfigError(f"Expected {noun}s as `key: value` pairs, but found {settings!r}.")
    known = {setting.name: setting for setting in fields(kind)}  # type: ignore[arg-type]
    values: dict[str, object] = {}
    for key, value in settings.items():
        name = setting_name(key)
        if name not in known:
            raise ConfigError(f"Unknown {noun} `{key}`. {advise(name) or _suggest(name, list(known))}")
        if name in values:
            raise ConfigError(f"The {noun} `{name}` is given twice, in two spellings. Remove one.")
        if isinstance(value, str) and CURLY_QUOTED.fullmatch(value):
            raise ConfigError(f"`{name}` is {value}, with curly quotes. Type straight ones.")
        if value is not None:
            try:
                values[name] = known[name].metadata["parse"](value)
            except ConfigError:
                raise
            except ValueError as expected:
                raise ConfigError(f"`{name}` must be {expected}, but is {value!r}.") from None
    for name, setting in known.items():
        if setting.default is MISSING and name not in values:
            raise ConfigError(f"The {noun} `{name}` is missing. {setting.metadata['description']}")
    return kind(**values)


def _suggest(name: str, known: list[str]) -> str:
    if close := difflib.get_close_matches(name, known, n=1, cutoff=0.7):
        return f"Did you mean `{close[0]}`?"
    return f"The known ones are: {', '.join(known)}."
