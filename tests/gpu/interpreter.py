"""Runs the GPU kernel on a CPU, in Pallas's interpreter.

The interpreter cannot store to another block's shared memory. So here the blocks of a cluster run
as the warpgroups of one block, each with its own copy of the shared memory and of the barriers.
"""

import contextlib
import dataclasses
from unittest import mock

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

_kernel = plgpu.kernel


@contextlib.contextmanager
def interpreting():
    """Memory starts as NaN, a read outside an array raises, and a race is printed."""
    parameters = plgpu.InterpretGPUParams(detect_races=True)
    with (
        plgpu.force_gpu_interpret_mode(parameters),
        mock.patch.object(plgpu, "kernel", _unclustered),
    ):
        yield


def _unclustered(body, *, cluster, cluster_names, **options):
    if not cluster:
        return _kernel(body, **options)
    (blocks,), (axis,) = cluster, cluster_names
    assert options["num_threads"] == 1

    def for_each_block(kind):
        if isinstance(kind, plgpu.Barrier):
            return dataclasses.replace(kind, num_barriers=(blocks, *kind.num_barriers))
        return plgpu.SMEM((blocks, *kind.shape), kind.dtype, transforms=kind.transforms)

    def block(*refs, scratch):
        def store_in_block(value, view, barrier, *, cluster_idx, cluster_dim):
            assert cluster_dim == axis
            _in_block(cluster_idx, view)[...] = value
            plgpu.barrier_arrive(_in_block(cluster_idx, barrier))

        index = lax.axis_index(axis)
        own = [type(refs)(*(_Copy(ref, index) for ref in refs)) for refs in scratch]
        with mock.patch.object(plgpu, "async_store_smem", store_in_block):
            body(*refs, scratch=own)

    scratch_types = jax.tree.map(for_each_block, options["scratch_types"])
    changes = {"num_threads": blocks, "thread_name": axis, "scratch_types": scratch_types}
    return _kernel(block, **options | changes)


class _Copy:
    """One block's copy of a ref, to be indexed with `at`."""

    def __init__(self, ref, block):
        self._ref, self._block, self.at = ref, block, self

    def __getitem__(self, index):
        return self._ref.at[self._block, index]


def _in_block(block, view):
    """The same view of another block's copy."""
    transforms = list(view.transforms)
    first = next(i for i, transform in enumerate(transforms) if hasattr(transform, "indices"))
    indices = block, *transforms[first].indices[1:]
    transforms[first] = dataclasses.replace(transforms[first], indices=indices)
    return dataclasses.replace(view, transforms=tuple(transforms))
