"""A `BlockPool` runs a real cache and host pool."""

import functools

import jax
import numpy as np
import pytest

import jaxkv

SIZE, BLOCKS, HOST_BLOCKS, LENGTH = 4, 7, 9, 14
SPEC = jaxkv.CacheSpec(block_size=SIZE, num_heads=2, head_dim=8, format=np.int32)


def padded(values, length):
    return np.array([*values, *[-1] * (length - len(values))], np.int32)


def kv_of(tokens):
    """K and V that depend on every earlier token."""
    digests = [hash(tuple(tokens[: at + 1])) % 2**24 for at in range(len(tokens))]
    key = np.array(digests, np.int32)[:, None, None] + np.arange(16, dtype=np.int32).reshape(2, 8)
    return key, -key


@functools.partial(jax.jit, donate_argnums=(0, 1), static_argnums=2)
def step(cache, host, overlapped, slots, kv, offload, restore):
    def write(cache):
        return jaxkv.store(cache, slots, *kv), ()

    if overlapped:
        return jaxkv.with_transfers(write, cache, host, offload=offload, restore=restore)[:2]
    host = jaxkv.transfer_blocks(cache, host, *offload)
    return write(jaxkv.transfer_blocks(host, cache, *restore))[0], host


@pytest.mark.parametrize("overlapped", [False, True])
def test_every_hit_reads_the_bytes_of_its_own_prompt(rng, overlapped):
    pool = jaxkv.prefix.BlockPool(BLOCKS, SIZE, num_host_blocks=HOST_BLOCKS)
    cache = jaxkv.allocate(SPEC, BLOCKS)
    host = jaxkv.allocate_like(cache, HOST_BLOCKS, memory="pinned_host", layout=jaxkv.layouts.HND)
    stems, positions = rng.integers(100, size=(6, LENGTH)), np.arange(LENGTH)
    load, hits, restored = jax.jit(jaxkv.load), 0, 0
    for request in range(40):
        shared = rng.integers(6, LENGTH)
        tokens = [*stems[rng.integers(6), :shared], *rng.integers(100, size=LENGTH - shared)]
        cached = pool.admit(request, tokens)
        assert pool.reserve(request, LENGTH)
        slots = np.array(pool.table(request), np.int32)[positions // SIZE] * SIZE + positions % SIZE
        offload, restore = pool.take_moves()
        moves = [tuple(padded(x, BLOCKS) for x in move) for move in (offload, restore)]
        new_slots = np.where(positions < cached, -1, slots)
        # This step reads no hit, so it need not wait for the restore.
        cache, host = step(cache, host, overlapped, new_slots, kv_of(tokens), *moves)
        pool.commit(request, tokens)
        np.testing.assert_array_equal(load(cache, slots), kv_of(tokens))
        pool.release(request)
        hits, restored = hits + cached // SIZE, restored + len(restore[0])
    assert hits > restored > 5
