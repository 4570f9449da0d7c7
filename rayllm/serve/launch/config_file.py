"""Reading a config file, and naming the mistakes that YAML would misread in silence or report in its own terms."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rayllm.config import ModelConfig, ServiceConfig
from rayllm.errors import ConfigError
from rayllm.setting_parser import CURLY_QUOTED

_NAMES = (
    "model",
    "served_model_name",
    "revision",
    "tokenizer_revision",
    "model_id",
)  # text that may look like a number
_SETTINGS = {*ModelConfig.__dataclass_fields__, *ServiceConfig.__dataclass_fields__}
_ODD_SPACE = "has a no-break or other special space. Type a plain one"
_SYNTAX = {
    r"^```": "is a Markdown code fence. Remove it, and the one at the end",
    r"^[ -]*([\w-]+: *)?\t": "has a tab. YAML allows only spaces there",
    r"^[ -]*([\w-]+: *)?[\xa0\u2000-\u200b\u3000]": _ODD_SPACE,
}


def read_config(path: str) -> Any:
    try:
        loader = yaml.SafeLoader(Path(path).read_bytes())
        root = loader.get_single_node()
        if root is None:
            raise ConfigError(f"{path} is empty. configs/local.yaml is a config to start from.")
        for line, problem in _mistakes(root, set()):
            raise ConfigError(f"Line {line + 1} of {path} {problem}.")
        document = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_error(path, error)) from None
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None
    if isinstance(document, dict):
        applications = document.get("applications")
        for holder in (document, *(applications if isinstance(applications, list) else ())):
            _refuse_misplaced(path, holder)
    return document


def _mistakes(node: yaml.Node, seen: set[int]) -> Iterator[tuple[int, str]]:
    if id(node) in seen:  # an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _mistakes(item, seen)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line
            if name in lines and name != "<<":
                yield line, f"sets `{name}` again, after line {lines[name] + 1}. Remove one"
            lines[name] = line
            if name.replace("-", "_") in _NAMES and value.tag.endswith((":int", ":float")):
                read = str(yaml.safe_load(value.value))
                if read != value.value:
                    yield line, f"has `{name}: {value.value}`, which YAML reads as the number {read}. Put it in quotes"
            yield from _mistakes(key, seen)
            yield from _mistakes(value, seen)
    elif node.style is None:  # type: ignore[attr-defined]
        if CURLY_QUOTED.fullmatch(node.value):
            yield node.start_mark.line, f"has curly quotes in {node.value}. Type straight ones"
        elif node.value != node.value.strip() or ":\xa0" in node.value:
            yield node.start_mark.line, _ODD_SPACE


def _syntax_error(path: str, error: yaml.MarkedYAMLError) -> str:
    # YAML often stumbles some lines after the mistake, so the earlier ones are searched too.
    lines = Path(path).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    last = error.problem_mark.line if error.problem_mark else len(lines)
    for number, line in enumerate(lines[: last + 1], 1):
        for pattern, problem in _SYNTAX.items():
            if re.match(pattern, line):
                return f"Line {number} of {path} {problem}."
    return f"Cannot read {path}: " + str(error).replace('in "<byte string>", ', "at ")


def _refuse_misplaced(path: str, holder: object) -> None:
    """Serve ignores keys that it does not know, so a setting indented too little would have no effect."""
    for key in holder if isinstance(holder, dict) else ():
        if (name := str(key).replace("-", "_")) in _SETTINGS:
            place = "an entry of `args.models`" if name in ModelConfig.__dataclass_fields__ else "`args`"
            raise ConfigError(
                f"`{key}` in {path} belongs in {place}, under `applications`. configs/local.yaml shows the layout."
            )
