"""Runs a store on a mesh with the persistent compilation cache, and prints its hits.

The arguments are the cache's folder and the type of the mesh's axis.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType[sys.argv[2]],))
spec = jaxkv.CacheSpec(block_size=4, num_heads=2, head_dim=16, format=jnp.float32)
cache = jaxkv.allocate(spec, 3, mesh=mesh, head_axis="model")
rows = np.random.default_rng(0).random((4, 2, 16), np.float32)

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

with jax.set_mesh(mesh):
    cache = jax.jit(jaxkv.store, donate_argnums=0)(cache, np.arange(4), rows, rows)
np.testing.assert_array_equal(np.asarray(cache.arrays[0])[0], rows)
print(events.count("/jax/compilation_cache/cache_hits"))
