"""The manual's code and the examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = ["usage", "dynamic-shapes", "precision", "migrating", "extending", "troubleshooting"]
PAGES += ["deployment", "quantization"]


@pytest.mark.parametrize("page", PAGES)
def test_code_blocks(page, tmp_path, run_script):
    path = ROOT / "docs" / f"{page}.md"
    blocks = re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    (tmp_path / "page.py").write_text("\n".join(blocks))
    run_script(tmp_path / "page.py")


@pytest.mark.parametrize("name", ["converter", "graph_pass"])
def test_examples(name, run_script):
    run_script(ROOT / "examples" / f"{name}.py")
