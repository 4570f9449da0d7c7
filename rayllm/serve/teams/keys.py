"""Reading API keys. No message here quotes the file, because any word of it may be a secret."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from rayllm.config import ServiceConfig
from rayllm.errors import ConfigError
from rayllm.setting_parser import setting_name
from rayllm.setting_values import as_count, as_positive, as_switch, as_texts
from rayllm.telemetry.entry import named_tenant
from rayllm.vllm_flags.translation import KEYS_VARIABLE


def _as_name(value: str) -> str:
    if not re.fullmatch(r"[\w.@-]{1,64}", value, re.ASCII):
        raise ValueError("up to 64 letters, digits, `_`, `-`, `.` and `@`")
    return value


def _as_weight(value: str) -> float:
    if (weight := as_positive(1000)(value)) < 0.001:
        raise ValueError("a number of at least 0.001")
    return weight


@dataclass(frozen=True, slots=True)
class Team:
    """What a key may do. Keys with one name are one team, and a key without a name is a team of its own."""

    tenant: str = ""  # owns its records, its stored responses and its share of a queue. Empty if the API is open
    name: str = field(default="", metadata={"parse": _as_name})
    admin: bool = field(default=False, metadata={"parse": as_switch})  # of one key, and not of all with its name
    models: tuple[str, ...] = field(default=(), metadata={"parse": as_texts})
    weight: float = field(default=1.0, metadata={"parse": _as_weight})
    requests_per_minute: int | None = field(default=None, metadata={"parse": as_count(1)})
    tokens_per_minute: int | None = field(default=None, metadata={"parse": as_count(1)})
    max_concurrent_requests: int | None = field(default=None, metadata={"parse": as_count(1)})

    @property
    def limited(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.max_concurrent_requests)

    def may_use(self, names: Iterable[str]) -> bool:
        """`names` are those of one model, or of an adapter and its base."""
        return not self.models or not set(self.models).isdisjoint(names)


Keys = dict[str, Team]  # by the digest of the key

_SETTINGS = {each.name: each.metadata["parse"] for each in fields(Team) if each.metadata}


def digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode()).hexdigest()


def load_api_keys(config: ServiceConfig) -> Keys:
    """From the environment and from the file. With none, the API is open. Raises ConfigError."""
    return environment_keys() | (file_keys(read_key_file(config.api_keys_file)) if config.api_keys_file else {})


def environment_keys() -> Keys:
    setting = os.environ.get(KEYS_VARIABLE, "")
    keys = [_checked(key.strip(), KEYS_VARIABLE) for key in setting.split(",") if key.strip()]
    if setting and not keys:
        raise _no_key(KEYS_VARIABLE)
    return {key: _unnamed(key) for key in keys}


def read_key_file(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read `api_keys_file`: {error}. It must exist on every node.") from None
    except ValueError:
        raise ConfigError("Cannot read `api_keys_file`, which is not UTF-8. Save it as that.") from None


def file_keys(text: str) -> Keys:
    """A line is a key, and then any `setting=value` words."""
    names: dict[str, str] = {}  # by key
    admins: set[str] = set()
    teams: dict[str, dict[str, Any]] = {}  # by name: the settings from all its lines
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := list(takewhile(lambda word: not word.startswith("#"), line.split()))):
            continue
        where = f"line {number} of `api_keys_file`"
        if "=" in words[0] and setting_name(words[0].partition("=")[0]) in _SETTINGS:
            raise ConfigError(f"There is no key on {where}. Write the key first, and its settings on the same line.")
        key, settings = _checked(words[0], where), _settings(words[1:], where)
        name = settings.get("name", "")
        if settings and not name:
            raise ConfigError(f"The key on {where} has settings, so it needs a `name=` too.")
        if names.setdefault(key, name) != name:
            raise ConfigError(f"The key on {where} is on an earlier line under another name. Remove one.")
        if settings.pop("admin", False):
            admins.add(key)
        for setting, value in settings.items():
            if teams.setdefault(name, {}).setdefault(setting, value) != value:
                raise ConfigError(f"`{setting}` on {where} differs from an earlier line with that name. Remove one.")
    if not names:
        raise _no_key("`api_keys_file`")
    named = {name: Team(named_tenant(name), **settings) for name, settings in teams.items()}
    return {key: replace(named[name], admin=key in admins) if name else _unnamed(key) for key, name in names.items()}


def _settings(words: list[str], where: str) -> dict[str, Any]:
    settings = {}
    for word in words:
        given, _, value = word.partition("=")
        if (name := setting_name(given)) not in _SETTINGS or name in settings:
            known = ", ".join(f"{each}=" for each in _SETTINGS)
            raise ConfigError(f"On {where}, a space may be followed only by these, once each: {known}.")
        try:
            settings[name] = _SETTINGS[name](value.strip("\"'"))
        except ValueError as expected:
            raise ConfigError(f"`{name}` on {where} must be {expected}.") from None
    return settings


def _checked(key: str, where: str) -> str:
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise ConfigError(f"A key in {where} has a space or a character that is not ASCII. Choose another.")
    return digest(key)


def _unnamed(key: str) -> Team:
    return Team(hashlib.sha256(bytes.fromhex(key)).hexdigest()[:16])


def _no_key(source: str) -> ConfigError:
    """Whoever set it meant to close the API, so it must not be open."""
    return ConfigError(f"{source} is set, but holds no key. Add a key, or remove the setting.")
