"""The hot buffer under JAX's transformations, on a mesh, and with bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bytes, assert_same, library_spec, make, put, random_twin, row_of, stacked
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from reference import Spec
from reference import sparse as model
from sparse_helpers import assert_same_results, check_swap_in, random_hot, random_indices

import jaxkv
from jaxkv import sparse

SPEC, LENGTHS = Spec("int8/token", H=2, L=3), np.array([30, 20])


def problem(rng, layers=3):
    """The library's caches, their twins, a hot buffer, and the other arguments."""
    (host, host_twin), (cache, twin) = make(rng, SPEC, 9, "pinned_host"), make(rng, SPEC, 6)
    args = random_indices(rng, 30, 2, 6), LENGTHS, random_indices(rng, 36, 2, 30)
    return (host, cache), (host_twin, twin), random_hot(rng, 2, 8, 30, layers=layers), args


def test_eagerly(rng):
    check_swap_in(rng, SPEC, jit=False)


def test_layers_under_scan_are_in_place_and_skip_those_out_of_range(rng):
    (host, cache), (host_twin, twin), hot, (_, *args) = problem(rng)
    layers, selections = np.array([2, -1, 0, 3, 2]), random_indices(rng, 30, 5, 2, 6)

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(host, cache, hot):
        def body(state, x):
            *state, slots = sparse.swap_in(host, *state, x[1], *args, layer=x[0])
            return state, slots

        return jax.lax.scan(body, [cache, hot], (layers, selections))

    jaxkv.testing.assert_in_place(step, host, cache, put(hot))
    state, slots = step(host, cache, put(hot))
    for at, layer in enumerate(layers):
        twin, hot, found = model.swap_in(host_twin, twin, hot, selections[at], *args, layer=layer)
        assert_bytes(slots[at], found)
    assert_same_results(state, (twin, hot))


def test_a_layer_that_a_cache_lacks_fills_no_entry(rng):
    (host, cache), (_, twin), hot, args = problem(rng, layers=4)
    result = sparse.swap_in(host, cache, hot, *args, layer=jnp.int32(3))
    assert_same_results(result, (twin, hot, np.full((2, 6), -1, np.int32)))


def test_vmap(rng):
    hots = [random_hot(rng, 2, 8, 30) for _ in range(3)]
    selections, table = random_indices(rng, 30, 3, 2, 6), random_indices(rng, 36, 2, 30)
    resolve = functools.partial(sparse.resolve, lengths=LENGTHS, host_slots=table)
    results = jax.vmap(resolve)(stacked(hots), selections)
    for at, hot in enumerate(hots):
        assert_same_results(row_of(results, at), model.resolve(hot, selections[at], LENGTHS, table))
    with pytest.raises(ValueError, match="vmap over writes"):
        jax.vmap(resolve, (None, 0))(hots[0], selections)


@pytest.mark.parametrize("mode", ["shard_map", "Explicit", "Auto"])
def test_a_cache_split_by_heads(rng, mode):
    kind = AxisType.Auto if mode == "Auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("tp",), (kind,), devices=jax.devices("cpu")[:2])
    twins = [random_twin(rng, SPEC, blocks) for blocks in (9, 6)]
    caches = [jaxkv.wrap(library_spec(SPEC), *x.arrays(), scales=x.scale_arrays()) for x in twins]
    specs = jaxkv.partition_specs(caches[0], head_axis="tp")
    caches = jax.device_put(caches, [jax.tree.map(lambda x: NamedSharding(mesh, x), specs)] * 2)
    args = random_indices(rng, 30, 2, 6), LENGTHS, random_indices(rng, 36, 2, 30)

    def step(kv, host, cache):
        hot = kv.reset(kv.hot_buffer(np.arange(18).reshape(2, 9), num_layers=3), [0], [30])
        return *kv.swap_in(host, cache, hot, *args, layer=1), kv.newest_slots(hot, LENGTHS)

    program = functools.partial(step, sparse)
    if mode == "shard_map":
        program = jax.shard_map(program, in_specs=(specs,) * 2, out_specs=(specs, *[jax.P()] * 3))
    with jax.set_mesh(mesh):
        jitted = jax.jit(program, donate_argnums=1)
        jaxkv.testing.assert_in_place(jitted, *caches)
        assert_same_results(jitted(*caches), step(model, *twins))


@pytest.mark.parametrize("split_state", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_split_over_a_mesh(kind, split_state):
    def step(kv, slots, requests, lengths):
        hot = kv.reset(kv.hot_buffer(slots, num_layers=3), requests, lengths)
        return hot, kv.newest_slots(hot, lengths), kv.newest_slots(hot, lengths, requests=requests)

    args = np.arange(18).reshape(2, 9), np.array([1, -1]), np.array([30, 3])
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])):
        placed = jax.device_put(args, (jax.P("x" if split_state else None), *[jax.P("x")] * 2))
        assert_same_results(jax.jit(functools.partial(step, sparse))(*placed), step(model, *args))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_an_empty_selection_changes_nothing(rng, shape):
    caches, (_, twin), hot, (*_, table) = problem(rng)
    args = hot, np.zeros(shape, int), LENGTHS[: shape[0]], table
    empty = np.zeros((shape[0], 2 * shape[1]), np.int32)
    assert_same_results(sparse.swap_in(*caches, *args, group_size=2, layer=0), (twin, hot, empty))
    assert_same_results(sparse.resolve(*args, group_size=2, layer=0), (hot, empty, empty, empty))
    assert_same(sparse.reset(hot, [], []), hot)
    assert sparse.newest_slots(hot, []).shape == (0,)


def test_64_bit_indices_never_wrap():
    hot, big = sparse.hot_buffer([[9, 7, 3, 5, 11]] * 2), 2**32
    table = np.array([[big, 4, 4, 4, 4, 4, 4]] * 2)
    hot = sparse.reset(hot, np.array([0, big + 1]), np.array([big, big]))
    selected, requests = np.array([[0, big + 1, 2]] * 2), np.array([0, big + 1])
    slots = sparse.resolve(hot, selected, [8, 8], table, requests=requests).slots
    assert hot.tokens.tolist() == [[-1] * 4, [0, 1, 2, 3]]
    assert slots.tolist() == [[-1, -1, 9], [-1] * 3]


def call(
    host=SPEC, cache=SPEC, memory="device", entry_slots=((0, 1, 2), (3, 4, 5)), hot=None, **given
):
    """A valid swap-in of two misses, but for what is given."""
    host = jaxkv.allocate(library_spec(host), 2)
    cache = put(jaxkv.allocate(library_spec(cache), 2), memory)
    hot = hot or sparse.hot_buffer(entry_slots, num_layers=3)
    valid = {"selected": [[5], [5]], "lengths": [8, 8], "host_slots": [range(8)] * 2, "layer": 0}
    return sparse.swap_in(host, cache, hot, **valid | given).slots


def ints(*shapes, dtype=np.int32):
    return sparse.HotBuffer(*(np.zeros(shape, dtype) for shape in shapes))


REFUSALS = {
    r"N from 1 to 32768, got \(1, 32770\)": {"entry_slots": np.zeros((1, 32770), int)},
    r"N from 1 to 32768, got \(2, 1\)": {"entry_slots": [[0], [1]]},
    r"K \* group_size <= 2, got 3 \* 1": {"selected": [[0, 1, 2]] * 2},
    r"K \* group_size <= 2, got 1 \* 3": {"group_size": 3},
    "group_size must be from 1": {"group_size": 0},
    "selected must be integers": {"selected": [[0.0]] * 2},
    r"selected must be \[B, K\] with B = 2": {"selected": [0, 1]},
    r"lengths must be \[B\]": {"lengths": 8},
    "at most the hot buffer's 2 rows, got 3": {"lengths": [8] * 3, "selected": [[0]] * 3},
    r"requests must be \[B\]": {"requests": [0]},
    r"host_slots must be \[R, max length\] with R = 2": {"host_slots": [range(8)]},
    "hot must be a HotBuffer, got tuple": {"hot": (1, 2, 3)},
    "hot.tokens must be an array of int32, got int16": {"hot": ints(2, 2, 2, dtype=np.int16)},
    r"hot.lru must both be \[R, N\] = \(2, 2\)": {"hot": ints((2, 2), (3, 2, 2), (2, 3))},
    "layer is required, as the cache": {"layer": None},
    "as the hot buffer has 3 layers": {"host": Spec(), "cache": Spec(), "layer": None},
    "no argument has": {"host": Spec(), "cache": Spec(), "hot": ints((2, 2), (2, 2), (2, 3))},
    "layer must be from 0 to 1": {"host": SPEC.but(L=2), "layer": 2},
    "host and cache must have the same format": {"host": Spec(H=2, L=3)},
    "single tokens": dict.fromkeys(["host", "cache"], Spec("int8/block")),
    "cache must be in device memory": {"memory": "pinned_host"},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(**REFUSALS[message])


def test_a_batch_of_2_to_the_31_positions_is_refused():
    hot, rows = sparse.hot_buffer(np.arange(32769)[None]), np.zeros(2**16, int)
    with pytest.raises(ValueError, match=r"fewer than 2\*\*31 positions"):
        sparse.resolve(hot, rows[:, None], rows, [[0]], requests=rows, group_size=32768)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"requests": [-1, 0], "selected": [[-5], [99]]}, None),
        ({"requests": [1, 1]}, "requests must not repeat"),
        ({"requests": [0, 2]}, "requests must be below 2"),
        ({"layer": jnp.int32(3)}, "layer must be below 3"),
        ({"host_slots": [range(1, 9)] * 2}, "host_slots must be below 8"),
        ({"entry_slots": [[0, 1, 2], [8, 4, 5]]}, "hot.slots must be below 8"),
        ({"entry_slots": [[0, 1, 2]] * 2}, "hot.slots must not repeat"),
    ],
)
def test_checkify(given, message):
    error, _ = jax.jit(checkify.checkify(lambda: call(**given)))()
    assert message in error.get() if message else error.get() is None


@pytest.mark.parametrize("lru", [np.int32, np.int16])
@pytest.mark.parametrize("requests", [[-1, 0, 9], [2, -7, 2**31 - 1], [-1, -1, -1]], ids=str)
def test_jax_s_own_index_checks_find_nothing_in_padding(rng, requests, lru):
    def step(kv, hot, requests, lengths):
        hot = kv.reset(hot, requests, lengths)
        resolved = kv.resolve(hot, [[1], [-1], [99]], lengths, table, requests=requests, layer=1)
        return hot, kv.newest_slots(hot, lengths, requests=requests), *resolved

    hot, table = random_hot(rng, 3, 8, 30, layers=2, lru=lru), random_indices(rng, 36, 3, 30)
    args = hot, np.array(requests, np.int32), np.array([30, 5, 0], np.int32)
    checked = checkify.checkify(functools.partial(step, sparse), checkify.index_checks)
    error, results = jax.jit(checked)(*args)
    assert error.get() is None
    assert_same_results(results, step(model, *args))
