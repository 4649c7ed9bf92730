import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture
def run_page(float32, tmp_path, monkeypatch, capsys):
    """Runs a page's code. Returns the names that it defines, and under "out" what it prints."""
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)

    def run(page, block=None):
        blocks = BLOCK.findall((ROOT / page).read_text("utf-8"))
        names, code = {}, "\n".join(blocks) if block is None else blocks[block]
        exec(compile(code, page, "exec"), names)
        return names | {"out": capsys.readouterr().out}

    return run
