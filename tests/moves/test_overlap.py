"""`with_transfers` equals an offload, the step, then a restore, though they run side by side."""

import concurrent.futures
import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import (
    KEEP_BARRIERS,
    MEMORIES,
    assert_same,
    distinct,
    make,
    random_twin,
    random_values,
    row_of,
    stacked,
    to_cache,
)
from reference import Spec
from specs import KINDS

import jaxkv

# Without its barriers, XLA may copy a pool between a fork and its join, which a delay would show.
pytestmark = pytest.mark.usefixtures("delayed_forks")
jit = functools.partial(jax.jit, compiler_options=KEEP_BARRIERS)
check = functools.partial(helpers.check, compiler_options=KEEP_BARRIERS)

SPEC = Spec("int8/token", L=2)


def serve(kv, cache, host, slots, values, offload, restore, layer=None):
    def step(cache, slots, values):
        before = kv.load(cache, slots, layer=1)
        return kv.store(cache, slots, *values, layer=1), {"before": before}

    moves = {"offload": offload, "restore": restore, "layer": layer}
    return kv.with_transfers(step, cache, host, slots, values, **moves)


def request(rng, spec=SPEC, num_blocks=6):
    """The step overwrites offloaded blocks and writes to restored ones; one block comes back."""
    blocks, parked = distinct(rng, num_blocks, num_blocks), distinct(rng, num_blocks, num_blocks)
    half = num_blocks // 2
    # Users bring indices of either width, also within one pair.
    offload = np.int64([*blocks[:half], -1]), np.int32([*parked[:half], parked[-1]])
    restore = np.int64([*parked[half - 1 : -1], 0]), np.int64([*blocks[half - 1 : -1], num_blocks])
    slots = distinct(rng, num_blocks * spec.S, min(num_blocks * spec.S * 3 // 4, 256))
    return slots, random_values(rng, spec, slots.shape), offload, restore


def pools(rng, spec=SPEC, num_blocks=6):
    parked = spec if spec.packed else spec.but(layout="PAGE_MAJOR")
    return [random_twin(rng, spec, num_blocks), random_twin(rng, parked, num_blocks + 2)]


@pytest.mark.parametrize("spec", [*KINDS, Spec(layout="X_PACKED", L=2)], ids=str)
def test_every_kind_of_format(rng, spec):
    check(serve, pools(rng, spec), *request(rng, spec), memories=MEMORIES)


@pytest.mark.parametrize("layout", ["NHD", "PAGE_MAJOR"])
def test_real_sizes(rng, layout):
    spec = Spec(L=2, S=16, H=8, D=128)
    twins = [random_twin(rng, spec, 128), random_twin(rng, spec.but(layout=layout), 130)]
    check(serve, twins, *request(rng, spec, 128), memories=MEMORIES)


@pytest.mark.parametrize("case", ["offload", "restore", "neither", "empty"])
def test_a_direction_may_be_missing(rng, case):
    slots, values, offload, restore = request(rng)
    empty = (np.zeros(0, np.int32),) * 2
    moves = {
        "offload": (offload, None),
        "restore": (None, restore),
        "neither": (None, None),
        "empty": (empty, empty),
    }
    check(serve, pools(rng), slots, values, *moves[case], memories=MEMORIES)


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_one_layer(rng, layer):
    check(serve, pools(rng), *request(rng), layer, memories=MEMORIES)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("direction", "layer"), [("offload", (0, 4)), ("restore", (4, 0))])
def test_a_pair_of_layers_need_only_suit_the_direction_that_moves(rng, direction, layer, traced):
    def program(kv, cache, host, numbers):
        moves = {direction: ([1, 2], [3, 0]), "layer": numbers if traced else layer}
        return kv.with_transfers(lambda c: (c, None), cache, host, **moves)

    twins = [random_twin(rng, SPEC, 6), random_twin(rng, SPEC.but(L=5), 6)]
    check(program, twins, layer, memories=MEMORIES)


def test_eagerly(rng):
    check(serve, pools(rng), *request(rng), memories=MEMORIES, jit=False)


def test_a_second_pool_in_device_memory(rng):
    check(serve, pools(rng), *request(rng))


def test_a_list_of_layers(rng):
    def program(kv, caches, host, slots, values, offload, restore):
        def step(caches):
            return [kv.store(cache, slots, *values) for cache in caches], None

        return kv.with_transfers(step, caches, host, offload=offload, restore=restore)

    layers = [random_twin(rng, SPEC.but(L=None), 6) for _ in range(2)]
    check(program, [layers, pools(rng)[1]], *request(rng), memories=MEMORIES)


@pytest.mark.parametrize("kept", [0, 1, 2], ids=["cache", "host", "out"])
def test_results_that_are_partly_unused(rng, kept):
    twins, arguments = pools(rng), request(rng)
    program = jit(lambda *args: serve(jaxkv, *args)[kept])
    result = program(*map(to_cache, twins, MEMORIES), *arguments)
    assert_same(result, serve(reference, *twins, *arguments)[kept])


def test_under_scan(rng):
    def body(caches, arguments):
        *caches, out = serve(jaxkv, *caches, *arguments)
        return caches, out

    twins, requests = pools(rng), [request(rng) for _ in range(20)]
    program = jit(functools.partial(jax.lax.scan, body), donate_argnums=0)
    result = program(list(map(to_cache, twins, MEMORIES)), stacked(requests))
    outs = [serve(reference, *twins, *arguments)[2] for arguments in requests]
    assert_same(result, (twins, stacked(outs)))


def test_under_vmap(rng):
    twins, requests = [pools(rng) for _ in range(3)], [request(rng) for _ in range(3)]
    caches = stacked([list(map(to_cache, pair)) for pair in twins])
    result = jit(jax.vmap(functools.partial(serve, jaxkv)))(*caches, *stacked(requests))
    for row, (pair, arguments) in enumerate(zip(twins, requests, strict=True)):
        assert_same(row_of(result, row), serve(reference, *pair, *arguments))


def test_vmap_over_the_layer_that_one_pool_restores(rng):
    def restore(kv, host, cache, layer):
        moves = {"restore": ([1, 2], [3, 0]), "layer": (0, layer)}
        return kv.with_transfers(lambda c: (c, None), cache, host, **moves)[0]

    twins, (host, parked) = [pools(rng)[0] for _ in range(2)], make(rng, SPEC, 6, "pinned_host")
    program = jit(jax.vmap(functools.partial(restore, jaxkv), (None, 0, 0)))
    result = program(host, stacked(list(map(to_cache, twins))), np.arange(2))
    for row, twin in enumerate(twins):
        assert_same(row_of(result, row), restore(reference, parked, twin, row))


def test_one_call_inside_another(rng):
    def program(kv, cache, outer, inner, arguments, offload, restore):
        def step(cache):
            cache, *rest = serve(kv, cache, inner, *arguments)
            return cache, rest

        return kv.with_transfers(step, cache, outer, offload=offload, restore=restore)

    twins, memories = [*pools(rng), pools(rng)[1]], [*MEMORIES, "pinned_host"]
    check(program, twins, request(rng), *request(rng)[2:], memories=memories)


def test_from_several_threads(rng):
    # Later steps would overwrite a wrong byte, so each one reads both pools whole.
    def serve_and_read(kv, cache, host, *arguments):
        (*pair, out), slots = serve(kv, cache, host, *arguments), np.arange(6 * SPEC.S)
        return *pair, (out, [kv.load_raw(pool, slots, layer=n) for pool in pair for n in (0, 1)])

    program = jit(functools.partial(serve_and_read, jaxkv), donate_argnums=(0, 1))

    def work(rng):
        (cache, twin), (host, host_twin) = (make(rng, SPEC, 6, memory) for memory in MEMORIES)
        requests, reads = [request(rng) for _ in range(50)], []
        for arguments in requests:
            cache, host, read = program(cache, host, *arguments)
            reads.append(read)
        expected = [serve_and_read(reference, twin, host_twin, *x)[2] for x in requests]
        assert_same((cache, host, reads), (twin, host_twin, expected))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(work, rng.spawn(4)))


def test_an_offload_waits_for_the_write_before_it_and_not_for_the_step():
    spec = jaxkv.CacheSpec(block_size=16, num_heads=8, head_dim=128, format=jnp.int32)

    def fill(cache, number):
        rows = jnp.full((16, 8, 128), number)
        return jaxkv.store(cache, np.arange(16), rows, rows)

    @functools.partial(jit, donate_argnums=(0, 1))
    def one_round(cache, host, r):
        slow = jax.lax.fori_loop(0, 30, lambda _, x: jnp.tanh(x @ x), jnp.full((64, 64), r + 1.0))
        cache = fill(cache, r * slow.max().round().astype(jnp.int32))
        return jaxkv.with_transfers(
            lambda c: (fill(c, -1), None), cache, host, offload=([0], r[None])
        )

    cache, host = jaxkv.allocate(spec, 2), jaxkv.allocate(spec, 200, memory="pinned_host")
    for r in np.arange(200, dtype=np.int32):
        cache, host, _ = one_round(cache, host, r)
    for array in host.arrays:
        assert (np.asarray(array).reshape(200, -1) == np.arange(200)[:, None]).all()


def test_python_values_in_the_result_stay_python_values(rng):
    @jit
    def program(cache, host):
        out = jaxkv.with_transfers(lambda c: (c, ("a", 3)), cache, host, offload=([0], [0]))[2]
        return out == ("a", 3)

    assert program(*map(to_cache, pools(rng), MEMORIES))


def test_tokens_keys_and_references_pass_through(rng):
    def step(cache, token, key, total):
        total[...] += 5
        return cache, (token, jax.random.fold_in(key, 1))

    @jit
    def program(cache, host, key):
        args = jax.lax.create_token(), key, jax.new_ref(jnp.int32(2))
        cache, host, (_, key) = jaxkv.with_transfers(step, cache, host, *args, offload=([0], [1]))
        return host, jax.random.key_data(key), args[2][...]

    twins, key = pools(rng), jax.random.key(0)
    folded = np.asarray(jax.random.key_data(jax.random.fold_in(key, 1)))
    with jax.debug_key_reuse(True):
        result = program(*map(to_cache, twins, MEMORIES), key)
    assert_same(result, (reference.transfer_blocks(*twins, [0], [1]), folded, np.int32(7)))
