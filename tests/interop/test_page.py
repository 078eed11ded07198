"""The snippets that are fenced as `py`, not `python`, because they need other frameworks."""

import re

import pytest

from tests.programs import ROOT


def test_the_page_runs_with_the_frameworks(tmp_path, monkeypatch):
    for name in "torch", "safetensors", "keras", "onnx", "onnxruntime":
        pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/interop.md").read_text()
    first, *_ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    snippets = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    assert len(snippets) == 3
    exec("\n".join([first, *snippets]), {})
