"""Every Python block of the manual runs. A page's blocks share their names, in order."""

import re
import sys
import types
from pathlib import Path

import pytest

import stillframe as sf

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text(encoding="utf-8")
    with sf.translation_cache():
        for block in BLOCK.finditer(text):
            # The padding makes a traceback show the page's own lines.
            padding = "\n" * text.count("\n", 0, block.start(2))
            source = padding + re.sub(f"(?m)^{block[1]}", "", block[2])
            exec(compile(source, str(page), "exec"), vars(module))
