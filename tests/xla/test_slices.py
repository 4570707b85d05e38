"""Operands and results that are slices of larger arrays, which XLA fuses into a call on the GPU.

It fuses only slices that are a multiple of 256 bytes, so every size here is one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import BARRIERS_HOLD, assert_same, distinct, make, random_values, row_of, stacked
from reference import BF16, Spec

import jaxkv

SPECS = [Spec(name, S=16, H=8, D=128) for name in ("bf16", "e4m3/token", "int8/block")]
LAYERS, BLOCKS, TOKENS = 3, 64, 64


def inputs(rng, spec):
    slots = [distinct(rng, BLOCKS * spec.S, TOKENS) for _ in range(LAYERS)]
    return [(x, *random_values(rng, spec, x.shape, BF16)) for x in slots]


@pytest.mark.parametrize("unroll", [1, True])
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_carried_cache_with_sliced_tokens_stays_in_place(rng, spec, unroll):
    def program(cache, xs):
        def body(cache, x):
            cache = jaxkv.store(cache, *x[1], layer=x[0])
            return jax.lax.optimization_barrier((cache, jaxkv.load(cache, x[1][0], layer=x[0])))

        return jax.lax.scan(body, cache, (jnp.arange(LAYERS), xs), unroll=unroll)

    (cache, twin), xs = make(rng, spec.but(L=LAYERS), BLOCKS), inputs(rng, spec)
    step = jax.jit(program, donate_argnums=0)
    if BARRIERS_HOLD:
        jaxkv.testing.assert_in_place(step, cache, stacked(xs))
        memory = step.lower(cache, stacked(xs)).compile().memory_analysis()
        assert memory.temp_size_in_bytes < cache.arrays[0].nbytes
    cache, loaded = step(cache, stacked(xs))
    for layer, x in enumerate(xs):
        reference.store(twin, *x, layer=layer)
        assert_same(row_of(loaded, layer), reference.load(twin, x[0], layer=layer))
    assert_same(cache, twin)


def as_inputs_and_outputs(caches, xs):
    return jax.lax.map(lambda x: jaxkv.store(x[0], *x[1]), (caches, xs))


def slice_by_slice(caches, xs, loop):
    def body(at, caches):
        cache, x = jax.tree.map(lambda leaf: leaf[at], (caches, xs))
        return jax.tree.map(lambda old, new: old.at[at].set(new), caches, jaxkv.store(cache, *x))

    return jax.lax.fori_loop(0, LAYERS, body, caches, unroll=not loop)


def stacked_again(caches, xs):
    rows = [jax.tree.map(lambda leaf, at=at: leaf[at], (caches, xs)) for at in range(LAYERS)]
    return jax.tree.map(lambda *x: jnp.stack(x), *(jaxkv.store(cache, *x) for cache, x in rows))


PROGRAMS = {
    "map": as_inputs_and_outputs,
    "loop": lambda caches, xs: slice_by_slice(caches, xs, loop=True),
    "unrolled": lambda caches, xs: slice_by_slice(caches, xs, loop=False),
    "stack": stacked_again,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("spec", [SPECS[0].but(format="int16"), SPECS[2]], ids=str)
def test_sliced_caches_keep_their_other_bytes(rng, spec, name):
    caches, twins = zip(*(make(rng, spec, BLOCKS) for _ in range(LAYERS)))
    xs = inputs(rng, spec)
    if not spec.quantized:
        xs = [(slots, *(x.view(np.int16) for x in values)) for slots, *values in xs]
    result = jax.jit(PROGRAMS[name], donate_argnums=0)(stacked(caches), stacked(xs))
    for at, (twin, x) in enumerate(zip(twins, xs, strict=True)):
        assert_same(row_of(result, at), reference.store(twin, *x))
