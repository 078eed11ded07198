"""Compiling for an H100 that is not there. `.ci/gpu` installs what that needs."""

import importlib.metadata
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies

needs_compiler = pytest.mark.skipif(
    not any(re.match(r"jax.cuda\d+.pjrt", d.name) for d in importlib.metadata.distributions()),
    reason="compiling for a GPU needs JAX's CUDA plugin and ptxas: see .ci/gpu",
)

# NVIDIA's published figures for the H100 SXM and compute capability 9.0, under XLA's names.
DESCRIPTION = f"""
platform_name: "CUDA"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: {2**16 - 1}  block_dim_limit_z: {2**16 - 1}
  registers_per_core_limit: {64 << 10}  registers_per_block_limit: {64 << 10}
  shared_memory_per_core: {228 << 10}
  shared_memory_per_block: {48 << 10}  shared_memory_per_block_optin: {227 << 10}
  l2_cache_size: {50 << 20}  device_memory_size: {80 * 10**9}  memory_bandwidth: {3350 * 10**9}
}}
"""


def mesh(count=1, axis_type=jax.sharding.AxisType.Auto):
    """A mesh of H100s with one axis, "data"."""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=DESCRIPTION, topology=f"1x1x{count}"
    )
    return jax.sharding.Mesh(np.array(topology.devices), ("data",), axis_types=(axis_type,))


def placed(tree, mesh, *axes):
    sharding = jax.NamedSharding(mesh, jax.P(*axes))
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def lowered(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))


def compiled_text(function, *args):
    return lowered(function, *placed(args, mesh())).compile().as_text()


def launches(text):
    """For each loop of a compiled program, a line of it for every kernel that the loop launches."""
    free = re.compile(r" (parameter|constant|tuple|get-tuple-element|bitcast|[a-z-]+-done)\(")
    loops = re.findall(r' while\(.*body=(%[\w.-]+).*"known_trip_count":\{"n":"(\d+)"', text)
    assert len(loops) == text.count(" while(")
    found = []
    for name, turns in loops:
        (body,) = re.findall(rf"^{re.escape(name)} \(.*?\n(.*?)^\}}", text, re.S | re.M)
        found.append([line for line in body.splitlines() if not free.search(line)] * int(turns))
    return found
