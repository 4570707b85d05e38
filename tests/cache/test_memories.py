"""Caches that leave device or pinned memory: unpinned arrays, NumPy views and pickles.

All are on a CPU device, also beside a GPU, which has no unpinned memory.
"""

import jax
import numpy as np
import pytest
import reference
from helpers import assert_same, library_spec, random_twin
from mesh_helpers import make_mesh
from reference import Spec

import jaxkv

SPEC = Spec("e4m3/head", H=4)


def on_cpu(arrays, memory):
    sharding = jax.device_put(0, jax.devices("cpu")[0]).sharding.with_memory_kind(memory)
    return jax.device_put(arrays, sharding)


def cpu_cache(twin):
    arrays, scales = on_cpu((twin.arrays(), twin.scale_arrays()), "device")
    return jaxkv.wrap(library_spec(twin.spec), *arrays, scales=scales)


@pytest.mark.parametrize("unpinned", ["arrays", "scales"])
def test_wrap_refuses_an_unpinned_array(rng, unpinned):
    twin = random_twin(rng, SPEC, 4)
    given = {"arrays": twin.arrays(), "scales": twin.scale_arrays()}
    given[unpinned] = on_cpu(given[unpinned], "unpinned_host")
    with pytest.raises(ValueError, match="pinned_host memory, got an array in unpinned_host"):
        jaxkv.wrap(library_spec(SPEC), *given["arrays"], scales=given["scales"])


def zero_wrapped(cache):
    return jaxkv.zero_blocks(jaxkv.wrap(cache.spec, *cache.arrays), [0]).arrays


@pytest.mark.parametrize(
    "call",
    [
        lambda cache: jaxkv.load(cache, [0]),
        jax.jit(lambda cache: jaxkv.zero_blocks(cache, [0]), donate_argnums=0),
        jax.jit(zero_wrapped, donate_argnums=0),
    ],
    ids=["eager", "donated", "wrapped inside"],
)
def test_a_call_refuses_a_cache_that_was_moved_to_unpinned_memory(rng, call):
    cache = on_cpu(jax.device_get(cpu_cache(random_twin(rng, SPEC, 4))), "unpinned_host")
    with pytest.raises(ValueError, match="unpinned_host"):
        call(cache)


def test_shard_map_refuses_an_unpinned_cache(rng):
    cache, mesh = jax.device_get(cpu_cache(random_twin(rng, SPEC, 4))), make_mesh()
    specs = jaxkv.partition_specs(cache, head_axis="model")
    places = jax.tree.map(lambda x: jax.NamedSharding(mesh, x, memory_kind="unpinned_host"), specs)
    clear = jax.shard_map(
        lambda cache: jaxkv.zero_blocks(cache, [0]), mesh=mesh, in_specs=(specs,), out_specs=specs
    )
    with pytest.raises(ValueError, match="unpinned_host"):
        jax.jit(clear, donate_argnums=0).lower(jax.device_put(cache, places))


def test_other_arguments_may_be_unpinned(rng):
    twin, slots = random_twin(rng, SPEC, 4), np.arange(3, dtype=np.int32)
    loaded = jax.jit(jaxkv.load)(cpu_cache(twin), on_cpu(slots, "unpinned_host"))
    assert_same(loaded, reference.load(twin, slots))
