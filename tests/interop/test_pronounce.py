"""The pronouncing example. `G2P_EN_WHEEL` names the wheel that has the trained weights."""

import os
import runpy
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from tests.interop.common import Draw, assert_close
from tests.programs import ROOT

example = SimpleNamespace(**runpy.run_path(ROOT / "examples/pronounce.py"))


@pytest.fixture
def trained():
    if not (wheel := os.environ.get("G2P_EN_WHEEL")):
        pytest.skip("set G2P_EN_WHEEL to the file from `pip download --no-deps g2p-en==2.1.0`")
    return wheel


@pytest.fixture
def random(tmp_path):
    shapes = {"enc_emb": (29, 3), "dec_emb": (74, 3), "fc_w": (74, 5), "fc_b": (74,)}
    for name, shape in {"w_ih": (15, 3), "w_hh": (15, 5), "b_ih": (15,), "b_hh": (15,)}.items():
        shapes |= {f"enc_{name}": shape, f"dec_{name}": shape}
    draw, wheel = Draw(), tmp_path / "random.whl"
    with zipfile.ZipFile(wheel, "w") as archive, archive.open(example.CHECKPOINT, "w") as file:
        np.savez(file, **{name: draw(*shape) for name, shape in shapes.items()})
    return wheel


@pytest.mark.parametrize("weights", ["random", "trained"])
def test_the_batch_matches_pytorch_word_by_word(weights, request):
    torch = pytest.importorskip("torch")
    arrays = example.read_checkpoint(request.getfixturevalue(weights))
    letters, lengths = example.spell(example.WORDS)
    encoded, logits = example.predict(example.make_model(arrays), letters, lengths)
    tensors = {name: torch.tensor(array).double() for name, array in arrays.items()}

    def gru(part, symbol, h):
        cell = [tensors[f"{part}_{name}"] for name in ("w_ih", "w_hh", "b_ih", "b_hh")]
        return torch.gru_cell(tensors[f"{part}_emb"][None, int(symbol)], h, *cell)

    for row, length in enumerate(lengths):
        h, symbol = torch.zeros_like(tensors["fc_w"][:1]), example.START
        for letter in letters[row, :length]:
            h = gru("enc", letter, h)
        assert_close(encoded[row], h[0])
        expected = []
        while symbol != example.END and len(expected) < example.MOST_PHONEMES:
            h = gru("dec", symbol, h)
            expected.append(tensors["fc_w"] @ h[0] + tensors["fc_b"])
            symbol = expected[-1].argmax()
        expected = torch.stack(expected).numpy()
        scale = np.abs(expected).max()
        assert_close(np.asarray(logits)[row, : len(expected)] / scale, expected / scale)


def test_words_are_pronounced(trained, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pronounce.py", "--wheel", trained])
    example.main()
    printed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert printed["cat"] == "K AE1 T"
    assert printed["speech"] == "S P IY1 CH"
    assert printed["activationist"] == "AE2 K T IH0 V EY1 SH AH0 N IH0 S T"  # As in its README.


def test_a_missing_or_damaged_wheel_says_where_to_get_one(random, monkeypatch, capsys):
    random.write_bytes(random.read_bytes()[:-30])
    for wheel in random, random.with_name("absent.whl"):
        monkeypatch.setattr(sys, "argv", ["pronounce.py", "--wheel", str(wheel)])
        with pytest.raises(SystemExit):
            example.main()
        assert "Get the wheel with `pip download" in capsys.readouterr().err
