"""Caches that leave device or pinned memory: unpinned arrays, NumPy views and pickles.

All are on a CPU device, also beside a GPU, which has no unpinned memory.
"""

import pickle

import jax
import numpy as np
import pytest
import reference
from helpers import PINS, assert_same, library_spec, random_twin
from mesh_helpers import make_mesh
from reference import Spec

import jaxkv

SPEC = Spec("e4m3/head", H=4)


def on_cpu(arrays, memory):
    sharding = jax.device_put(0, jax.devices("cpu")[0]).sharding.with_memory_kind(memory)
    return jax.device_put(arrays, sharding)


def cpu_cache(twin, memory="device"):
    arrays, scales = on_cpu((twin.arrays(), twin.scale_arrays()), memory)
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


@pytest.mark.skipif(not PINS, reason="this JAX aborts if a pinned array is donated")
@pytest.mark.parametrize("viewed", [False, True])
def test_a_numpy_view_of_a_host_pool_makes_a_donating_transfer_copy_it(rng, viewed):
    twins = [random_twin(rng, SPEC, 4) for _ in range(2)]
    transfer = jax.jit(jaxkv.transfer_blocks, donate_argnums=1)
    # The pool comes from a call, as `device_put` may share the memory of its NumPy argument.
    cache, host = cpu_cache(twins[0]), cpu_cache(twins[1], "pinned_host")
    host = jax.block_until_ready(transfer(cache, host, [-1], [-1]))
    address = host.arrays[0].unsafe_buffer_pointer()
    view = jax.device_get(host) if viewed else None
    host = transfer(cache, host, [0], [1])
    assert (host.arrays[0].unsafe_buffer_pointer() != address) == viewed
    if viewed:
        assert_same(view, twins[1])
    assert_same(host, reference.transfer_blocks(*twins, [0], [1]))


def test_a_pickled_host_pool_loads_into_device_memory_unless_it_is_pinned_again(rng):
    twin = random_twin(rng, SPEC, 4)
    host = cpu_cache(twin, "pinned_host")
    plain = pickle.loads(pickle.dumps(host))
    pinned = on_cpu(pickle.loads(pickle.dumps(jax.device_get(host))), "pinned_host")
    assert [x.arrays[0].sharding.memory_kind for x in (plain, pinned)] == ["device", "pinned_host"]
    assert_same([plain, pinned], [twin, twin])
