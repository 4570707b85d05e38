"""A run in which memcheck checks that a forked move uses its buffers only while they exist.

That check takes JAX's own copies to and from the device for races. So every input here is made on
the device, only host pools are read, and `helpers`, which copies when imported, is not used.
"""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv

SPEC = jaxkv.CacheSpec(block_size=4, num_heads=2, head_dim=16, format=jnp.int32)
SLOTS, STEPS = np.arange(4), 100


@functools.partial(jax.jit, donate_argnums=(0, 1, 2))
def count(cache, host, at):
    """Adds one to the cache's block, parks it in host block `at`, spoils it and restores it."""

    def spoil(cache):
        rows = jnp.full((4, 2, 16), -1)
        return jaxkv.store(cache, SLOTS, rows, rows), None

    cache = jaxkv.store(cache, SLOTS, *(rows + 1 for rows in jaxkv.load(cache, SLOTS)))
    cache, host, _ = jaxkv.with_transfers(spoil, cache, host, offload=([0], at), restore=(at, [0]))
    return cache, host, at + 1


@pytest.mark.gpu
def test_threads_count_through_the_host():
    def work(host):
        cache, at = jax.jit(lambda: (jaxkv.allocate(SPEC, 1), jnp.zeros(1, jnp.int32)))()
        for _ in range(STEPS):
            cache, host, at = count(cache, host, at)
        for array in host.arrays:
            assert (np.asarray(array).reshape(STEPS, -1) == 1 + np.arange(STEPS)[:, None]).all()

    pools = [jaxkv.allocate(SPEC, STEPS, memory="pinned_host") for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(work, pools))
