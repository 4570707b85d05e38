"""`rotate_and_store` under JAX's transformations, on meshes, and with bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import (
    assert_same,
    check,
    distinct,
    library_spec,
    make,
    random_twin,
    row_of,
    stacked,
    to_cache,
    wild,
)
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_helpers import COLLECTIVES, make_mesh, sharded
from reference import BF16, F32, Spec
from rotate_helpers import angles, fuse, projection

import jaxkv
from jaxkv.testing import assert_in_place

SPEC = Spec(L=3, S=16, H=4, D=32)
FORMATS = ["e4m3/head", "int8/block"]  # One kernel, and several.
HEADS = P(None, "model")


def inputs(rng, spec, slots):
    return slots, fuse(projection(rng, spec, slots.shape)), *angles(rng, slots.shape, spec.D)


def call(kv, cache, *arguments):
    return kv.rotate_and_store(cache, *arguments, layer=1)


@pytest.mark.parametrize("format", ["bf16", *FORMATS])
def test_a_scan_over_layers_is_in_place(rng, format):
    """Its first and last layers are out of range."""
    spec, layers = SPEC.but(format=format), np.array([-1, 2, 0, 3], np.int32)
    (cache, twin), xs = (
        make(rng, spec, 64),
        [inputs(rng, spec, wild(rng, 1024, 11)) for _ in layers],
    )

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, xs):
        return jax.lax.scan(lambda c, x: jaxkv.rotate_and_store(c, *x[1], layer=x[0]), cache, xs)

    assert_in_place(step, cache, (layers, stacked(xs)))
    actual = step(cache, (layers, stacked(xs)))
    queries = [reference.rotate_and_store(twin, *x, layer=n)[1] for n, x in zip(layers, xs)]
    assert_same(actual, (twin, np.stack(queries)))


@pytest.mark.parametrize("format", FORMATS)
def test_vmap_over_caches(rng, format):
    spec = SPEC.but(format=format)
    caches, twins = zip(*(make(rng, spec, 2) for _ in range(2)))
    xs = [inputs(rng, spec, wild(rng, 32, 3)) for _ in twins]
    actual = jax.jit(jax.vmap(functools.partial(call, jaxkv)))(stacked(caches), *stacked(xs))
    for at, (twin, x) in enumerate(zip(twins, xs)):
        assert_same(row_of(actual, at), call(reference, twin, *x))
    with pytest.raises(ValueError, match="one shared cache"):
        jax.vmap(functools.partial(call, jaxkv, caches[0]))(*stacked(xs))


@pytest.mark.parametrize("shape", [(0,), (2, 0), ()], ids=str)
def test_no_token_or_one_outside_jit(rng, shape):
    check(call, [random_twin(rng, SPEC, 2)], *inputs(rng, SPEC, np.full(shape, 5)), jit=False)


def test_a_host_pool(rng):
    arguments = inputs(rng, SPEC, wild(rng, 32, 9))
    check(call, [random_twin(rng, SPEC, 2)], *arguments, memories=["pinned_host"])


def test_arrays_that_are_wrapped_in_another_shape(rng):
    spec = SPEC.but(layout="HND_INTERLEAVED")
    twin, arguments = random_twin(rng, spec, 2), inputs(rng, spec, wild(rng, 32, 9))
    cache = jaxkv.wrap(
        library_spec(spec), jnp.asarray(twin.arrays()[0].reshape(3, 2, 4, 16, 2, 32))
    )
    cache, query = jax.jit(functools.partial(call, jaxkv))(cache, *arguments)
    twin, expected = call(reference, twin, *arguments)
    assert_same((cache.arrays[0], query), (twin.arrays()[0].reshape(3, 2, 4, 16, 2, 32), expected))


def test_v_of_another_type(rng):
    slots, _, cos, sin = inputs(rng, SPEC, wild(rng, 32, 9))
    qkv = *projection(rng, SPEC, slots.shape)[:2], projection(rng, SPEC, slots.shape, F32)[2]
    check(call, [random_twin(rng, SPEC.but(format="f32"), 2)], slots, qkv, cos, sin)


def test_checkify(rng):
    step = jax.jit(checkify.checkify(jaxkv.rotate_and_store))
    cache, (_, *arguments) = make(rng, SPEC, 2)[0], inputs(rng, SPEC, np.arange(2))

    def error(slots, layer):
        return step(cache, np.array(slots), *arguments, layer=layer)[0].get()

    assert error([-1, 31], 2) is None
    assert "slots must be below 32" in error([0, 32], 2)
    assert "must not repeat" in error([4, 4], 2)
    assert "layer must be below 3" in error([0, 1], 3)


@pytest.mark.parametrize("mode", ["shard_map", "Explicit", "Auto"])
@pytest.mark.parametrize("heads", [4, 1])
@pytest.mark.parametrize("format", FORMATS)
def test_heads_are_sharded_with_no_collective(rng, format, heads, mode):
    """Every device holds a lone KV head, and its own share of the query's."""
    spec, mesh, slots = SPEC.but(format=format, H=heads), make_mesh(mode), wild(rng, 144, 9)
    twin, qkv = random_twin(rng, spec, 9), projection(rng, spec, slots.shape, group=8)
    axis, (cos, sin) = "model" if heads > 1 else None, angles(rng, slots.shape, 32)
    cache = sharded(twin, mesh, head_axis=axis)
    specs = HEADS, P(None, axis), P(None, axis)
    placed = jax.device_put(qkv, tuple(NamedSharding(mesh, x) for x in specs))

    def step(cache, qkv):
        return call(jaxkv, cache, slots, qkv, cos, sin)

    if mode == "shard_map":
        own = jaxkv.partition_specs(cache, head_axis=axis)
        step = jax.shard_map(step, mesh=mesh, in_specs=(own, specs), out_specs=(own, HEADS))
    with jax.set_mesh(mesh):
        step = jax.jit(step, donate_argnums=0)
        assert not COLLECTIVES.search(step.lower(cache, placed).compile().as_text())
        assert_in_place(step, cache, placed)
        actual = step(cache, placed)
    assert_same(actual, call(reference, twin, slots, qkv, cos, sin))
    assert actual[1].sharding.shard_shape(actual[1].shape)[1] == 2 * heads


def test_each_device_may_fuse_its_own_heads_inside_shard_map(rng):
    mesh, twin, slots = make_mesh(), random_twin(rng, SPEC, 2), distinct(rng, 32, 5)
    qkv, tables = projection(rng, SPEC, slots.shape), angles(rng, slots.shape, 32)
    by_device = fuse([fuse(x) for x in zip(*(np.split(x, 4, 1) for x in qkv))])
    specs = jaxkv.partition_specs(to_cache(twin), head_axis="model"), HEADS

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs)
    def step(cache, qkv):
        return call(jaxkv, cache, slots, qkv, *tables)

    assert_same(step(sharded(twin, mesh), by_device), call(reference, twin, slots, qkv, *tables))


@pytest.mark.parametrize(("mode", "devices"), [("Auto", 4), ("Explicit", 1), ("Explicit", 4)])
def test_a_fused_projection_on_a_mesh(rng, mode, devices):
    """Only Explicit axes show while tracing that the heads are split."""
    mesh, twin = make_mesh(mode, (1, devices)), random_twin(rng, SPEC, 2)
    arguments, step = (
        inputs(rng, SPEC, distinct(rng, 32, 5)),
        jax.jit(functools.partial(call, jaxkv)),
    )
    with jax.set_mesh(mesh):
        if (mode, devices) == ("Explicit", 4):
            with pytest.raises(ValueError, match=r"pass \(q, k, v\)"):
                step(sharded(twin, mesh), *arguments)
        else:
            assert_same(step(sharded(twin, mesh), *arguments), call(reference, twin, *arguments))


@pytest.mark.parametrize("format", FORMATS)
def test_an_explicit_mesh_may_split_the_tokens_of_each_sequence(rng, format):
    spec, mesh = SPEC.but(format=format), make_mesh("Explicit", (2, 2))
    twin, slots = random_twin(rng, spec, 2), distinct(rng, 32, 8).reshape(2, 4)
    arguments = slots, projection(rng, spec, slots.shape), *angles(rng, slots.shape, 32)

    def step(kv, cache, slots, qkv, cos, sin):
        cache, query = call(kv, cache, slots, qkv, cos, sin)
        cache = kv.store(cache, slots, *qkv[1:], layer=2)
        return cache, query, kv.load(cache, slots, layer=1)

    with jax.set_mesh(mesh):
        placed = sharded(twin, mesh), *jax.device_put(arguments, P(None, "data"))
        actual = jax.jit(functools.partial(step, jaxkv))(*placed)
    assert_same(actual, step(reference, twin, *arguments))


def ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


Q, K = ones(2, 8, 32), ones(2, 4, 32)
NO_TOKENS = {"slots": [], "qkv": ones(0, 16, 32), "cos": ones(0, 16), "sin": ones(0, 16)}
REFUSALS = [
    ({"spec": SPEC.but(value_dim=0)}, ValueError, "no V.*jaxkv.store"),
    ({"spec": SPEC.but(value_dim=16)}, ValueError, r"widths 32 and 16; pass qkv as \(q, k, v\)"),
    ({"spec": SPEC.but(format="uint8")}, TypeError, "use formats.Scaled"),
    ({"cache": []}, TypeError, "must be a jaxkv.Cache"),
    ({"layer": None}, ValueError, "layer is required"),
    ({"qkv": ones(2, 16 * 32)}, ValueError, r"\[2, Hq \+ 8, 32\].*axis of their own"),
    ({"qkv": ones(2, 8, 32)}, ValueError, "multiple of the cache's 4 heads"),
    ({"qkv": ones(2, 13, 32)}, ValueError, "multiple of the cache's 4 heads"),
    ({"qkv": ones(3, 16, 32)}, ValueError, r"slots of shape \(2,\)"),
    ({"qkv": ones(2, 16, 32, dtype=np.int32)}, TypeError, "float32, bfloat16 or float16"),
    ({"qkv": (Q, K)}, ValueError, "got 2 items"),
    ({"qkv": (Q[..., :16], K, K)}, ValueError, r"q must be \[2, Hq, 32\]"),
    ({"qkv": (Q, Q, K)}, ValueError, "k must be"),
    ({"qkv": (Q, K, K[:1])}, ValueError, "v must be"),
    ({"qkv": (Q, K.astype(F32), K)}, TypeError, "one dtype"),
    ({"cos": ones(2, 32), "sin": ones(2, 32)}, ValueError, "at most 16.*each angle once"),
    ({"cos": ones(99, 16), "sin": ones(99, 16)}, ValueError, r"table\[positions\]"),
    ({"sin": ones(2, 8)}, ValueError, "cos and sin must be"),
    ({"sin": ones(2, 16, dtype=np.int32)}, TypeError, "must be floats"),
    ({"norms": ones(32)}, TypeError, r"\(q_weight, k_weight\)"),
    ({"norms": (ones(32), None)}, TypeError, r"\(q_weight, k_weight\)"),
    ({"norms": (ones(32), ones(4, 32))}, ValueError, r"each be \[32\]"),
    ({"qkv": (Q, K, None)}, TypeError, "pass all three"),
    ({"cos": None, "sin": None}, TypeError, r"rotate nothing, pass jnp.zeros\(\(2, 0\)\)"),
    ({"interleaved": "False"}, TypeError, "interleaved must be True or False"),
    ({"eps": (1e-6, 1e-5)}, TypeError, "eps must be one number"),
    ({"eps": None}, TypeError, "eps must be one number"),
    ({"spec": SPEC.but(format="uint8"), **NO_TOKENS}, TypeError, "use formats.Scaled"),
    ({"eps": -1.0}, ValueError, "eps must be 0 or more"),
    ({"eps": np.nan}, ValueError, "eps must be 0 or more"),
]


@pytest.mark.parametrize(("changes", "error", "message"), REFUSALS)
def test_refusals(rng, changes, error, message):
    given = {"slots": [0, 1], "qkv": ones(2, 16, 32), "cos": ones(2, 16), "sin": ones(2, 16)}
    given |= {"layer": 0} | changes
    given = {"cache": make(rng, given.pop("spec", SPEC), 1)[0]} | given
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jaxkv.rotate_and_store(**given))


@pytest.mark.parametrize("name", ["eps", "interleaved"])
def test_traced_options_are_refused(rng, name):
    arguments = make(rng, SPEC.but(L=None), 1)[0], *inputs(rng, SPEC, np.arange(2))
    with pytest.raises(TypeError, match=f"{name} must be a Python value"):
        jax.jit(jaxkv.rotate_and_store)(*arguments, **{name: jnp.ones(())})
