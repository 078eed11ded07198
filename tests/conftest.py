import gc
import itertools
import os
import random
import time

import hypothesis
import jax
import pytest

# Much of the suite's time goes to compiling tiny programs, so XLA need not polish their machine
# code. The kernel's own compiler is not affected. Set XLA_FLAGS, even to nothing, for XLA's usual.
QUICK_COMPILES = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILES))
gc.set_threshold(100_000, 20, 100)  # Tracing makes many objects that live on in JAX's caches.

# Before any array exists. The tests of sharding need several devices; the others use the first.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

# `--hypothesis-profile=thorough` runs tests/test_properties.py on 10,000 cases.
hypothesis.settings.register_profile("quick", max_examples=12)
hypothesis.settings.register_profile("thorough", max_examples=1000)
hypothesis.settings.load_profile("quick")


def is_slow(case):
    return case.get_closest_marker("slow") is not None


def pytest_addoption(parser):
    what = "skip the tests that have not begun by this Unix time"
    parser.addoption("--deadline", type=int, metavar="SECONDS", help=what)


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(config, items):
    """Marks as slow all but a fixed sample of the cases of each test that asks for that.

    With a deadline, the tests take turns, so that it costs each only the last of its cases.
    """
    turns = {}
    for name, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(cases)
        random.Random(name).shuffle(cases)
        if sample := cases[0].get_closest_marker("sample"):
            for case in [case for case in cases if not is_slow(case)][sample.args[0] :]:
                case.add_marker("slow")
        turns |= {case: turn for turn, case in enumerate(filter(is_slow, cases), 1)}
    if config.option.deadline:
        items.sort(key=lambda item: turns.get(item, 0))


def pytest_runtest_setup(item):
    if item.config.option.deadline and time.time() > item.config.option.deadline:
        pytest.skip("the deadline has passed")
