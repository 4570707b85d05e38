"""Mistakes in run-time values are reported under `checkify`, and cost nothing without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_same, make, random_twin, row_of, to_cache
from jax.experimental import checkify
from reference import F32, Spec

import jaxkv

SPEC = Spec("e4m3/head", L=2, H=2)  # With 6 blocks, so 24 slots.
ROWS = np.ones((3, 2, 16), F32)
FINE = np.array([0, 1, 2], np.int32)

# Each takes two caches and three indices. The number is the first index that is too large.
READS = {
    "load": (24, lambda a, b, ids: jaxkv.load(a, ids, layer=0)),
    "load_raw": (24, lambda a, b, ids: jaxkv.load_raw(a, ids, layer=0)),
    "zero_blocks": (6, lambda a, b, ids: jaxkv.zero_blocks(a, ids)),
    "copy_blocks from": (6, lambda a, b, ids: jaxkv.copy_blocks(a, ids, FINE)),
    "transfer_tokens from": (24, lambda a, b, ids: jaxkv.transfer_tokens(a, b, ids, FINE)),
}
WRITES = {
    "store": (24, lambda a, b, ids: jaxkv.store(a, ids, ROWS, ROWS, layer=0)),
    "store_raw": (
        24,
        lambda a, b, ids: jaxkv.store_raw(a, ids, *jaxkv.load_raw(b, FINE, layer=0), layer=0),
    ),
    "copy_tokens to": (24, lambda a, b, ids: jaxkv.copy_tokens(a, FINE, ids)),
    "transfer_blocks to": (6, lambda a, b, ids: jaxkv.transfer_blocks(a, b, FINE, ids)),
    "scatter_heads to": (6, lambda a, b, ids: jaxkv.scatter_heads(a, [b], FINE, ids)),
    "gather_heads to": (6, lambda a, b, ids: jaxkv.gather_heads([a], b, FINE, ids)),
    "offload to": (
        6,
        lambda a, b, ids: jaxkv.with_transfers(lambda c: (c, 0), a, b, offload=(FINE, ids)),
    ),
    "restore to": (
        6,
        lambda a, b, ids: jaxkv.with_transfers(lambda c: (c, 0), a, b, restore=(FINE, ids)),
    ),
}
CALLS = READS | WRITES


@pytest.fixture
def caches(rng):
    return [make(rng, SPEC, 6)[0] for _ in range(2)]


def reporter(function, *first):
    """A function from indices to the message that `checkify` gives, or None."""
    checked = jax.jit(checkify.checkify(function))
    return lambda *rest: checked(*first, *(np.array(x, np.int32) for x in rest))[0].get()


@pytest.mark.parametrize("name", CALLS)
def test_large_indices_and_repeated_destinations(caches, name):
    limit, call = CALLS[name]
    report = reporter(call, *caches)
    assert report([limit - 1, 0, 3]) is None
    assert report([-1, -1, 3]) is None, "negative indices are padding"
    assert report([0, limit, 3])
    if name != "zero_blocks":
        assert bool(report([4, 3, 4])) == (name in WRITES)


def test_a_pair_with_padding_on_either_side_is_not_reported(caches):
    report = reporter(jaxkv.transfer_blocks, *caches)
    assert report([0, -1, -1, -1, 99], [5, 5, 5, 99, -1]) is None
    assert "repeat" in report([0, 1, -1, -1, 99], [5, 5, 5, 99, -1])


def test_under_vmap_each_row_has_its_own_report(caches):
    def read(ids):
        return jaxkv.load(caches[0], ids, layer=0)

    ids = np.array([[0, 1], [2, 24], [3, 4]], np.int32)
    assert "got 24" in reporter(jax.vmap(read))(ids)
    assert reporter(jax.vmap(read))(ids[:0]) is None
    errors, _ = jax.jit(jax.vmap(checkify.checkify(read)))(ids)
    assert [bool(row_of(errors, at).get()) for at in range(3)] == [False, True, False]


JAX_CHECKS = checkify.index_checks | checkify.div_checks


@pytest.mark.parametrize("name", CALLS)
def test_jax_s_own_checks_find_nothing_in_padding(caches, name):
    checked = jax.jit(checkify.checkify(CALLS[name][1], JAX_CHECKS))
    assert checked(*caches, np.array([-1, 2**31 - 1, 3], np.int32))[0].get() is None


@pytest.mark.parametrize("layer", [-5, -1, 2])
def test_jax_s_own_checks_find_nothing_in_a_layer_or_position_out_of_range(caches, layer):
    def program(a, b, layer):
        slots = jaxkv.slots_for([[0, -1]], jnp.array([[-9, 5, 99]]) * layer, 4)
        b = jaxkv.transfer_tokens(a, b, slots, slots, layer=layer)
        return jaxkv.convert(b, format=F32), jaxkv.convert(b, layout=jaxkv.layouts.HND)

    assert jax.jit(checkify.checkify(program, JAX_CHECKS))(*caches, layer)[0].get() is None


def test_a_large_layer(caches):
    report = reporter(lambda cache, layer: jaxkv.load(cache, FINE, layer=layer), caches[0])
    assert report(1) is None
    assert "layer" in report(2)


@pytest.mark.parametrize("copy", [jaxkv.copy_blocks, jaxkv.copy_tokens])
def test_a_broken_promise_of_disjointness(caches, copy):
    report = reporter(lambda *args: copy(*args, disjoint=True), caches[0])
    assert report([0, 0, -1], [1, 2, -1]) is None
    assert "disjoint" in report([0, 1, -1], [1, 2, -1])


def test_the_check_of_disjointness_takes_linear_scratch():
    count, spec = 2**16, jaxkv.CacheSpec(block_size=1, num_heads=1, head_dim=1)
    cache, src = jaxkv.allocate(spec, 2 * count), np.arange(count, dtype=np.int32)
    copy = checkify.checkify(lambda *args: jaxkv.copy_blocks(*args, disjoint=True))
    compiled = jax.jit(copy).lower(cache, src, src).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**25
    assert compiled(cache, src, src + count)[0].get() is None
    assert f"{count - 1} is both" in compiled(cache, src, src + count - 1)[0].get()


def test_unequal_static_scales(rng, caches):
    twin = random_twin(rng, SPEC, 6)
    twin.scales[1][1, 0, 0, 1] *= 2
    report = reporter(jaxkv.transfer_blocks, caches[0], to_cache(twin))
    assert "scales" in report(FINE, FINE)


@pytest.mark.parametrize("layers", [None, 1])
def test_only_the_scales_of_the_layers_that_move_are_compared(rng, layers):
    twins = [random_twin(rng, SPEC.but(L=layers), 6) for _ in range(2)]
    twins[1].scales[1] *= 2

    def transfer(sources, targets, a, b):
        return jaxkv.transfer_blocks(sources, targets, FINE, FINE, layer=(a, b))

    report = reporter(transfer, list(map(to_cache, twins)), list(map(to_cache, twins[::-1])))
    assert [report(*pair) for pair in [(0, 1), (1, 0), (-1, 0)]] == [None] * 3
    assert all("scales" in report(layer, layer) for layer in range(2))


def test_a_checked_call_gives_the_same_bytes_with_a_host_pool(rng):
    (cache, twin), (host, host_twin) = make(rng, SPEC, 6), make(rng, SPEC, 9, "pinned_host")
    src, dst = np.array([0, 6, 2], np.int32), np.array([8, 1, 3], np.int32)
    error, host = jax.jit(checkify.checkify(jaxkv.transfer_blocks))(cache, host, src, dst)
    assert error.get()
    assert_same(host, reference.transfer_blocks(twin, host_twin, src, dst))


def test_the_checks_cost_nothing_otherwise(caches):
    @jax.jit
    def program(a, b, ids):
        results = [call(a, b, ids) for _, call in CALLS.values()]
        return results, jaxkv.copy_blocks(a, ids, ids + 1, disjoint=True)

    text = program.lower(*caches, FINE).compile().as_text()
    assert " sort(" not in text
    assert "callback" not in text
    targets = map(jax.export.DisabledSafetyCheck.custom_call, jaxkv.build_info()["ffi_targets"])
    exported = jax.export.export(program, disabled_checks=list(targets))(*caches, FINE)
    assert not exported.ordered_effects
    assert not exported.unordered_effects, "effects take a call off JAX's fast dispatch path"


def test_checks_follow_the_64_bit_mode():
    cache = jaxkv.allocate(jaxkv.CacheSpec(block_size=1, num_heads=1, head_dim=1), 13)
    for wide in (True, False, True):
        with jax.enable_x64(wide):
            error, _ = jax.jit(checkify.checkify(jaxkv.load))(cache, np.array([13], np.int32))
        assert "slots must be below 13" in error.get()
