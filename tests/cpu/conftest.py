import jax
import pytest


@pytest.fixture
def patch(monkeypatch):
    """`monkeypatch.setattr` for things that JAX's compiled functions would otherwise remember."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()
