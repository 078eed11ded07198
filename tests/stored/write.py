"""Stores every subject in one archive, which `test_stored.py` then loads in every later version.

Never write an archive again. When a release stores anything new, add one, using that release and
the oldest JAX and Flax that it supports:

    python -m tests.stored.write tests/stored/format_2.zip

`format_1.zip` was written by jaxrnn 0.2.0, with JAX 0.10.2, Flax 0.12.8 and Orbax 0.12.13.
"""

import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from tests.stored.subjects import NAMES, filled, make


def write(archive):
    subjects = {name: filled(make(name), seed) for seed, name in enumerate(NAMES)}
    with tempfile.TemporaryDirectory() as temporary, zipfile.ZipFile(archive, "x") as file:
        folder = Path(temporary)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "orbax", {n: s.state for n, s in subjects.items()})
        (folder / "orbax/commit_success.txt").write_text("")  # It names the temporary folder.
        for name, subject in subjects.items():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(subject.value))
            np.save(folder / f"{name}.npy", flat(subject.run(deterministic=True)))
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            file.write(path, path.relative_to(folder), zipfile.ZIP_DEFLATED)


def flat(results):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(results)])


if __name__ == "__main__":
    write(*sys.argv[1:])
