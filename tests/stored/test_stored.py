"""Checkpoints and pickles that a release wrote must load, and give the results that they gave."""

import functools
import pickle
import zipfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxrnn
from tests.cases import assert_close
from tests.stored import subjects
from tests.stored.write import flat

make = functools.cache(subjects.make)


def names_in(archive):
    return [Path(name).stem for name in zipfile.ZipFile(archive).namelist() if ".pickle" in name]


STORED = {path: names_in(path) for path in sorted(Path(__file__).parent.glob("format_*.zip"))}
each_subject = pytest.mark.parametrize(
    ("archive", "name"),
    [
        pytest.param(path, name, id=f"{path.stem}-{name}")
        for path in STORED
        for name in STORED[path]
    ],
)


@pytest.fixture(scope="module")
def restored(tmp_path_factory):
    """Each archive's checkpoint, restored into the structures that today's code makes."""

    @functools.cache
    def restore(archive):
        folder = tmp_path_factory.mktemp(archive.stem)
        zipfile.ZipFile(archive).extractall(folder)
        targets = {name: make(name).state for name in STORED[archive]}
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(folder / "orbax", targets)

    return lambda archive, name: make(name).with_state(restore(archive)[name])


@each_subject
def test_a_checkpoint_and_a_pickle_give_the_results_that_they_gave(archive, name, restored):
    with zipfile.ZipFile(archive) as file:
        expected = np.load(file.open(f"{name}.npy"))
        unpickled = type(make(name))(pickle.loads(file.read(f"{name}.pickle")))
    for subject in restored(archive, name), unpickled:
        assert_close(flat(subject.run(deterministic=True)), expected)
    # The rates of noise, and an NNX module's keys, show only in training.
    assert_close(*(s.run(deterministic=False) for s in (unpickled, restored(archive, name))))


def test_what_is_saved_today_loads(tmp_path):
    saved = {name: subjects.filled(make(name), 0) for name in ("stack", "nnx.gru", "linen.gru")}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", {name: saved[name].state for name in saved})
        checkpointer.wait_until_finished()
        states = checkpointer.restore(tmp_path / "orbax", {n: make(n).state for n in saved})
    for name, subject in saved.items():
        unpickled = type(subject)(pickle.loads(pickle.dumps(subject.value)))
        for loaded in make(name).with_state(states[name]), unpickled:
            assert_close(loaded.run(deterministic=True), subject.run(deterministic=True))


def test_every_subject_and_every_module_is_stored():
    assert set(subjects.NAMES) == set().union(*STORED.values())
    kinds = {kind for kind, _, _ in subjects.MODULES.values()}
    kinds.add("RNN")  # It stores what Flax's does, which tests/modules/test_rnn.py checks.
    assert kinds == set(jaxrnn.nnx.__all__) == set(jaxrnn.linen.__all__)
