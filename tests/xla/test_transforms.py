"""Every operation eagerly, in JAX's control flow, under `vmap`, and under `grad`."""

import functools

import jax
import numpy as np
import pytest
import reference
from helpers import (
    MEMORIES,
    assert_bytes,
    assert_same,
    check,
    distinct,
    make,
    put,
    random_twin,
    random_values,
    row_of,
    stacked,
    to_cache,
)
from reference import F32, Spec
from specs import KINDS

import jaxkv
from jaxkv._tokens.plan import MAX_UNINDEXED


def step(kv, cache, host, slots, values, blocks, layer):
    cache = kv.store(cache, slots, *values, layer=layer)
    cache = kv.copy_blocks(cache, blocks[:2], blocks[1:3])
    host = kv.transfer_blocks(cache, host, blocks[:2], blocks[2:])
    cache = kv.zero_blocks(cache, blocks[:1])
    cache = kv.transfer_blocks(host, cache, blocks[1:3], blocks[2:], layer=layer)
    return cache, host, kv.load(cache, slots, layer=layer)


def arguments(rng, spec):
    layer = rng.integers(3, dtype=np.int32)
    return distinct(rng, 24, 5), random_values(rng, spec, (5,)), distinct(rng, 6, 4), layer


def pools(rng, spec):
    return [random_twin(rng, spec, 6) for _ in MEMORIES]


def count_calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("custom_call @jaxkv")


@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_eagerly(rng, spec):
    check(step, pools(rng, spec), *arguments(rng, spec), memories=MEMORIES, jit=False)


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_without_donation_the_old_caches_keep_their_bytes(rng, jit):
    twins = pools(rng, KINDS[0])
    caches = list(map(to_cache, twins, MEMORIES))
    jax.block_until_ready(jit(functools.partial(step, jaxkv))(*caches, *arguments(rng, KINDS[0])))
    assert_same(caches, twins)


def test_new_indices_and_layers_compile_nothing(rng, caplog):
    caches = list(map(to_cache, pools(rng, KINDS[0]), MEMORIES))
    step(jaxkv, *caches, *arguments(rng, KINDS[0])[:3], 0)
    with jax.log_compiles():
        step(jaxkv, *caches, *arguments(rng, KINDS[0])[:3], 2)
    assert "Compiling" not in caplog.text


def scanned(body, caches, steps):
    return jax.lax.scan(lambda caches, args: (body(caches, args), None), caches, steps)[0]


def looped(body, caches, steps):
    def advance(state):
        at, caches = state
        return at + 1, body(caches, jax.tree.map(lambda x: x[at], steps))

    return jax.lax.while_loop(lambda state: state[0] < 4, advance, (0, caches))[1]


@pytest.mark.parametrize("loop", [scanned, looped])
@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_in_a_loop(rng, spec, loop):
    twins, steps = pools(rng, spec), [arguments(rng, spec) for _ in range(4)]
    # Finite values, as XLA's own slicing need not keep the bits of a NaN.
    steps = [(s, random_values(rng, spec, (5,), F32), b, layer) for s, _, b, layer in steps]
    program = functools.partial(loop, lambda caches, args: step(jaxkv, *caches, *args)[:2])
    caches = tuple(map(to_cache, twins, MEMORIES))
    caches = jax.jit(program, donate_argnums=0)(caches, stacked(steps))
    for args in steps:
        step(reference, *twins, *args)
    assert_same(caches, tuple(twins))


@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_in_a_conditional(rng, spec):
    @functools.partial(jax.jit, donate_argnums=0)
    def program(caches, taken, args):
        return jax.lax.cond(taken, lambda c: step(jaxkv, *c, *args)[:2], lambda c: c, caches)

    twins, args = tuple(pools(rng, spec)), arguments(rng, spec)
    skipped, taken = (
        program(tuple(map(to_cache, twins, MEMORIES)), branch, args) for branch in (False, True)
    )
    assert_same(skipped, twins)
    assert_same(taken, step(reference, *twins, *args)[:2])


@pytest.mark.parametrize("shared_arguments", [False, True])
@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_vmap_over_caches(rng, spec, shared_arguments):
    twins, rows = [pools(rng, spec) for _ in range(3)], [arguments(rng, spec) for _ in range(3)]
    rows = rows[:1] * 3 if shared_arguments else rows
    axes = (0, None if shared_arguments else 0)
    program = jax.vmap(lambda caches, args: step(jaxkv, *caches, *args), axes)
    caches = stacked([list(map(to_cache, pair)) for pair in twins])
    result = jax.jit(program)(caches, rows[0] if shared_arguments else stacked(rows))
    for row in range(3):
        assert_same(row_of(result, row), step(reference, *twins[row], *rows[row]))


@pytest.mark.parametrize("name", ["load", "load_raw"])
@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_vmap_over_reads_of_one_cache_is_one_call(rng, spec, name):
    cache, twin = make(rng, spec, 6)
    slots = rng.integers(-1, 25, (2, 5, 3), np.int32)
    read = functools.partial(getattr(jaxkv, name), layer=1)
    program = jax.vmap(jax.vmap(read, (None, 1)), (None, 0))
    expected = getattr(reference, name)(twin, slots.swapaxes(1, 2), layer=1)
    assert_same(jax.jit(program)(cache, slots), expected)
    assert count_calls(program, cache, slots) == 1
    assert "while" not in jax.jit(program).lower(cache, slots).as_text()


@pytest.mark.parametrize("format", ["int8/token", "DSV4_584", "DSV4_528", "INDEX_FP4"])
def test_vmap_over_the_layer_of_a_read(rng, format):
    cache, twin = make(rng, Spec(format, L=3), 6)
    slots, layers = distinct(rng, 24, 5), np.array([2, 0, 3, 1], np.int32)
    result = jax.vmap(lambda layer: jaxkv.load(cache, slots, layer=layer))(layers)
    assert_same(result, stacked([reference.load(twin, slots, layer=layer) for layer in layers]))


@pytest.mark.parametrize("shared_slots", [False, True])
def test_vmap_over_per_block_stores_that_need_an_index(rng, shared_slots):
    spec, count = Spec("int8/block", S=16, H=2, D=16), MAX_UNINDEXED + 1
    twins = [random_twin(rng, spec, 20) for _ in range(3)]
    slots = [distinct(rng, 320, count) for _ in range(3)]
    slots = slots[:1] * 3 if shared_slots else slots
    values = [random_values(rng, spec, (count,)) for _ in range(3)]
    program = jax.jit(jax.vmap(jaxkv.store, (0, None if shared_slots else 0, 0, 0)))
    caches = stacked(list(map(to_cache, twins)))
    result = program(caches, slots[0] if shared_slots else stacked(slots), *stacked(values))
    for row in range(3):
        assert_same(row_of(result, row), reference.store(twins[row], slots[row], *values[row]))


def test_vmap_over_targets_of_one_source(rng):
    cache, twin = make(rng, Spec(), 6)
    targets, blocks = pools(rng, Spec()), np.array([[0, 3], [5, 1]], np.int32)
    program = jax.vmap(lambda target, b: jaxkv.transfer_blocks(cache, target, b, b))
    result = program(stacked(list(map(to_cache, targets))), blocks)
    for row, (target, b) in enumerate(zip(targets, blocks, strict=True)):
        assert_same(row_of(result, row), reference.transfer_blocks(twin, target, b, b))


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, other, ids: jaxkv.store(cache, ids, *jaxkv.load(other, ids)),
        lambda cache, other, ids: jaxkv.zero_blocks(cache, ids),
        lambda cache, other, ids: jaxkv.copy_tokens(cache, ids, ids + 1),
        lambda cache, other, ids: jaxkv.transfer_blocks(other, cache, ids, ids),
    ],
    ids=["store", "zero_blocks", "copy_tokens", "transfer_blocks"],
)
def test_vmap_over_writes_to_one_cache_is_refused(rng, write):
    caches = map(to_cache, pools(rng, Spec()))
    with pytest.raises((ValueError, TypeError), match="vmap"):
        jax.eval_shape(jax.vmap(write, (None, None, 0)), *caches, np.zeros((2, 3), np.int32))


@pytest.mark.parametrize("format", ["f32", "e4m3/token"])
def test_differentiating_names_the_remedy(rng, format):
    cache, _ = make(rng, Spec(format), 6)
    x = np.ones((2, 3, 16), F32)

    def loss(x, guard):
        stored = jaxkv.store(cache, [0, 1], guard(x), guard(x))
        return (jaxkv.load(stored, [0, 1], dtype=F32)[0] * x).sum()

    with pytest.raises(Exception, match="stop_gradient"):
        jax.grad(loss)(x, lambda x: x)
    np.testing.assert_allclose(jax.grad(loss)(x, jax.lax.stop_gradient), x, rtol=1e-6)


@pytest.mark.parametrize("spec", [s for s in KINDS if s.per != "block"], ids=str)
def test_a_store_is_one_call(rng, spec):
    cache, _ = make(rng, spec, 6)
    slots, values, _, layer = arguments(rng, spec)
    assert count_calls(lambda c: jaxkv.store(c, slots, *values, layer=layer), cache) == 1


def test_a_transfer_of_a_list_is_one_call(rng):
    layers = [make(rng, Spec(), 6)[0] for _ in range(32)]
    host, _ = make(rng, Spec(L=32), 6, "pinned_host")
    assert count_calls(lambda a, b: jaxkv.transfer_blocks(a, b, [0], [1]), layers, host) == 1


def test_vmap_over_host_pools_is_refused(rng):
    hosts = put(stacked(list(map(to_cache, pools(rng, Spec())))), "pinned_host")
    with pytest.raises(ValueError, match="cannot map over pinned_host"):
        jax.jit(jax.vmap(lambda host: jaxkv.zero_blocks(host, [0]))).trace(hosts)


def test_vmap_over_convert(rng):
    caches = list(map(to_cache, pools(rng, Spec("int8/head", L=2))))
    for change in ({"layout": jaxkv.layouts.HND}, {"format": np.float32}):
        convert = functools.partial(jaxkv.convert, **change)
        expected = stacked([convert(cache) for cache in caches])
        assert_bytes(jax.vmap(convert)(stacked(caches)), expected)
