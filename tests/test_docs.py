"""Every file, link and anchor that the docs name exists."""

import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = (".ci", "benchmarks", "configs", "deploy", "docs", "examples", "helm", "rayllm", "tests")
EXAMPLES = {"story.py"}  # files that a page asks its reader to write

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(text, page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(text)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@cache
def files():
    return [f"/{path.relative_to(ROOT)}" for name in FOLDERS for path in (ROOT / name).rglob("*") if is_source(path)]


def is_source(path):
    return path.is_file() and "__pycache__" not in path.parts


def missing_paths(text):
    """A path from the root may stand anywhere. In code spans, a module or a folder may lack its leading folders."""
    text = re.sub(r"^# rayllm/\S+$", "", text, flags=re.MULTILINE)  # the first line of an example of a new file
    roots = "|".join(map(re.escape, FOLDERS))
    whole = {path.rstrip(".") for path in re.findall(rf"(?<![\w/.$-])(?:{roots})/[\w./*-]*", text)}
    modules = re.findall(r"python -m ((?:benchmarks|rayllm|tests)[\w.]*)", text)
    whole |= {module.replace(".", "/") + ".py" for module in modules}
    short = set(re.findall(r"`(\w[\w/]*(?:\.py|/))`", prose(text))) - EXAMPLES
    missing = {path for path in whole if not any(ROOT.glob(path))}
    return sorted(missing | {path for path in short if not any(f"/{path}" in file for file in files())})


@each_page
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page.read_text(), page) == []


@each_page
def test_every_path_exists(page):
    assert missing_paths(page.read_text()) == []


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_the_checks_notice_what_is_wrong():
    links = "[a](docs/api.md#sampling) [b](docs/api.md#gone) [c](gone.md) [d](#limits) [e](https://a.test/b.md)"
    assert broken_links(links, PAGES[0]) == ["docs/api.md#gone", "gone.md"]
    paths = "`core/scheduler.py`, `core/gone.py`, `gone/`, configs/gone.yaml and `python -m benchmarks.gone`."
    assert missing_paths(paths) == ["benchmarks/gone.py", "configs/gone.yaml", "core/gone.py", "gone/"]
