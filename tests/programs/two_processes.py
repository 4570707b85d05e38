"""One of two JAX processes that share a head-sharded cache. Arguments: its number, and a port."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkv

process, port = map(int, sys.argv[1:])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

mesh = jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Explicit,))
spec = jaxkv.CacheSpec(block_size=4, num_heads=8, head_dim=16, format=jnp.float32)
cache = jaxkv.allocate(spec, 6, mesh=mesh, head_axis="model")
host = jaxkv.allocate_like(cache, 9, memory="pinned_host")
rows = np.random.default_rng(0).random((4, 8, 16), np.float32)
key = jax.make_array_from_callback(
    rows.shape, NamedSharding(mesh, P(None, "model")), lambda index: rows[index]
)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(cache, host, key):
    cache = jaxkv.store(cache, np.arange(4, 8), key, -key)
    host = jaxkv.transfer_blocks(cache, host, [1], [8])
    cache = jaxkv.transfer_blocks(host, cache, [8], [5])
    return cache, host, jax.sharding.reshard(jaxkv.load(cache, np.arange(20, 24))[1], P())


with jax.set_mesh(mesh):
    cache, host, value = step(cache, host, key)

np.testing.assert_array_equal(value.addressable_data(0), -rows)
pool = np.zeros((6, 4, 8, 16), np.float32)
pool[[1, 5]] = rows
shards = cache.arrays[0].addressable_shards
for shard in shards:
    np.testing.assert_array_equal(shard.data, pool[shard.index])

# The same devices as two replicas of two, so that each process needs heads that the other holds.
pairs = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
specs = jaxkv.partition_specs(cache, head_axis="model")
resharded = jax.device_put(cache, jax.tree.map(lambda x: NamedSharding(pairs, x), specs))
for shard in resharded.arrays[0].addressable_shards:
    assert shard.data.shape[2] == 4
    np.testing.assert_array_equal(shard.data, pool[shard.index])
print("first heads", *(shard.index[2].start for shard in shards))
jax.distributed.shutdown()
