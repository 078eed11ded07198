"""The examples of serving, and the C program of the deployment page."""

import os
import re
import shutil

import numpy as np
import pytest

from jaxrnn.native import export
from tests.native.layers import dense
from tests.native.test_export import STRICT, tool
from tests.programs import ROOT, python

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")
def test_the_audio_effect_is_learned_and_runs_in_c():
    printed = python(ROOT / "examples/realtime.py", "--updates", 150).stdout
    assert float(re.search(r"new sound: (\S+)%", printed)[1]) < 2
    assert float(re.search(r"C and scan: (\S+)", printed)[1]) < 1e-5
    assert re.search(r"^\d+ times faster than real time", printed, re.MULTILINE)


def test_words_are_pronounced_with_either_weights(tmp_path):
    if not (wheel := os.environ.get("G2P_EN_WHEEL")):
        pytest.skip("set G2P_EN_WHEEL to the file from `pip download --no-deps g2p-en==2.1.0`")
    lines = [
        "cat K AE1 T",
        "it's IH1 T S",
        "speech Z",
        "speech(2) S P IY1 CH # note",
        "dog Z",
        "a Z",
    ]
    (tmp_path / "words").write_text("\n".join(lines))
    options = tmp_path / "words", "--wheel", wheel, "--every", 1
    assert python(ROOT / "examples/pronounce_int8.py", *options).stdout.splitlines() == [
        "float32: 50.00% of 4 words are right",
        "int8: 50.00% of 4 words are right",
        "The two differ on 0.00%.",
    ]


def test_the_pages_c_program_runs(tmp_path):
    export(dense(np.ones((12, 1), "f4"), np.ones(1, "f4")), tmp_path / "out/vad")
    source = re.search(r"```c\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    (tmp_path / "main.c").write_text(source)
    tool(tmp_path, "cc", *STRICT, "-std=c99", "-pedantic", "main.c", "out/vad.o", "-lm")
    assert tool(tmp_path, "./a.out", check=False).returncode == 0
