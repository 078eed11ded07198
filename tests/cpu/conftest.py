import functools

import jax
import pytest

from jaxrnn.engines.cpu import engine, splitting


@pytest.fixture
def patch(monkeypatch):
    """`monkeypatch.setattr` for things that JAX's compiled functions would otherwise remember."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


@pytest.fixture
def split(patch):
    """Sets some of the `Sizes` of every call. With teams, even a small cell's steps are shared."""

    generate = engine.generate.__wrapped__

    def set_sizes(**sizes):
        choose, sizes = splitting.choose_sizes, {"threads": 64, "runners": 1} | sizes
        patch(engine, "choose_sizes", lambda *args, **kw: choose(*args, **kw)._replace(**sizes))
        if sizes.get("members", 1) > 1:
            patch(splitting, "MEMBER_WEIGHTS", 1)
            patch(engine, "generate", functools.cache(generate))
        jax.clear_caches()

    return set_sizes
