"""The command for a machine with a GPU, rehearsed on the CPU."""

import itertools
import re

import pytest

from tests.programs import python

pytest.importorskip("torch", reason="the command compares with PyTorch")

from benchmarks.gpu import checks, modern, speed
from benchmarks.libraries import Runner

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["autograd", "onnx", "onnxruntime", "matplotlib", "llvmlite"]))
from benchmarks.gpu.__main__ import main
del sys.modules["llvmlite"]  # For the CPU's kernel, which stands in for the GPU's.
main()
"""


@pytest.mark.slow
def test_the_rehearsal_fills_every_table():
    printed = python("-c", WITHOUT_EXTRAS, "--tiny").stdout
    rows = [line.strip("|").split("|") for line in re.findall(r"^\|.*", printed, re.MULTILINE)]
    rows = [[cell.strip() for cell in row] for row in rows]
    checked = [row[0] for row in rows if row[-1] == "0"]
    classic = [name for name in ("autodiff", "xla", "kernel") for _ in checks.TINY]
    assert checked == [*classic, "auto"]
    assert [float(cell) > 0 for row in rows if row[0] == "MinGRUCell" for cell in row[2:]] == [
        True
    ] * 4
    timed = {row[0]: [float(cell) > 0 for cell in row[4:] if cell] for row in rows[-3:]}
    assert timed == {"forward": [True] * 6, "training": [True] * 6, "ragged": [True] * 7}
    assert printed.endswith("Every check passed.\n")


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ([0.5], "the error is"),
        ([float("nan")], "the error is nan"),
        ([0] * 9 + [1e-9], "3 repeats gave another answer"),
        ([], "refused"),
    ],
)
def test_a_wrong_changing_or_refused_answer_fails(changes, failure, monkeypatch):
    *others, last = checks.Problem(checks.TINY[0]).expected()
    cycle = itertools.cycle(changes)

    def answer():
        if not changes:
            raise NotImplementedError("refused")
        return [*others, last + next(cycle)]

    monkeypatch.setattr(checks.Problem, "call", lambda *_: answer)
    (found,) = checks.print_table(checks.TINY[:1], ["kernel"])
    assert failure in found


@pytest.mark.parametrize(("hidden", "refusals"), [(256, ["refused"]), (257, [])])
def test_only_what_agrees_is_timed_and_only_a_wide_cell_may_be_refused(hidden, refusals):
    answers = {"xla": [1.0], "PyTorch": [1.01], "Flax": [1.5]}
    answers["kernel"] = NotImplementedError("refused")
    row = dict.fromkeys(answers, Runner(None, read=list))
    sound, faults = speed.compare(row, answers, hidden)
    assert sound == ["xla", "PyTorch"]
    assert faults == ["Flax differs from the scan by 0.5", *refusals]


@pytest.mark.slow
def test_every_modern_case_passes_on_the_cpu():
    assert modern.print_checks(modern.CASES) == []


def test_no_shape_is_begun_after_the_deadline(capsys):
    assert speed.print_table(speed.LOADS, ["xla"], "cpu", deadline=0) == []
    assert capsys.readouterr().out.count("out of time") == len(speed.LOADS)
