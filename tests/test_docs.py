"""The manual's code runs, its links lead somewhere, and its API page is complete."""

import inspect
import pkgutil
import re
import sys
import types
from pathlib import Path

import pytest

import stillframe as sf
from stillframe.ir.op import OPS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each link inside the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def api_section(title):
    return prose(ROOT / "docs/api.md").split(f"\n## {title}\n")[1].split("\n## ")[0]


def public_names(owner):
    if hasattr(owner, "__all__"):
        return set(owner.__all__)
    names = {name for name in dir(owner) if not name.startswith("_")}
    if inspect.isclass(owner):
        return names
    return {name for name in names if inspect.getmodule(getattr(owner, name)) is owner}


def namespaces(name):
    """This module, and the public modules of ours under it."""
    yield name
    module = pkgutil.resolve_name(name)
    for member in (getattr(module, each) for each in sorted(public_names(module))):
        if inspect.ismodule(member) and member.__name__.startswith(f"{name}."):
            yield from namespaces(member.__name__)


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Where a page's blocks run, in order. The ops that they declare must not reach other tests."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    yield module
    for name, op in list(OPS.items()):
        if getattr(op.array, "__module__", None) == module.__name__:
            del OPS[name]


@each_page
def test_python_blocks(page, module):
    text = page.read_text(encoding="utf-8")
    with sf.translation_cache():
        for block in BLOCK.finditer(text):
            # The padding makes a traceback show the page's own lines.
            padding = "\n" * text.count("\n", 0, block.start(2))
            source = padding + re.sub(f"(?m)^{block[1]}", "", block[2])
            exec(compile(source, str(page), "exec"), vars(module))


@each_page
def test_links(page):
    for file, anchor in links(page):
        assert file.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(file).lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page_and_example():
    wanted = {file.resolve() for file in (*PAGES[1:], *ROOT.glob("examples/*.py"))}
    assert wanted - {file for file, _ in links(PAGES[0])} == set()


@pytest.mark.parametrize("name", [*namespaces("stillframe"), "stillframe.Tensor"])
def test_every_public_name_is_on_the_api_page(name):
    names = public_names(pkgutil.resolve_name(name))
    assert names
    assert names - set(re.findall(r"`(\w+)[`(]", api_section(f"`{name}`"))) == set()


def test_the_api_page_lists_the_settings_that_the_code_reads():
    folders = "stillframe", "tracer", "runtime", "kernels", "ir"
    files = (file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    setting = re.compile(r"STILLFRAME_[A-Z_]+")
    assert set(setting.findall(api_section("Environment"))) == set(setting.findall(source))
