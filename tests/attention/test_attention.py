"""`attend` against float64 attention, over caches whose unwritten bytes are all 0xFF."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_bytes, to_cache
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import BF16, F16, F32, LAYOUTS, Spec, Twin
from reference.attention import attend, visible_slots
from specs import CODES, PERS, fit, scaled

import jaxkv

BASE = Spec("bf16", S=16, H=2, D=32)
LENGTHS = (0, 1, 37, 64, 150)

jitted = jax.jit(jaxkv.attend, static_argnames=("scale", "window", "soft_cap"))


@dataclasses.dataclass
class Batch:
    """Sequences in scattered blocks, with -1 in the unused part of each table."""

    query: np.ndarray
    twin: Twin
    tables: np.ndarray
    lengths: np.ndarray

    def arguments(self):
        return self.query, to_cache(self.twin), self.tables, self.lengths

    def expected(self, **options):
        return attend(self.query, self.twin, self.tables, self.lengths, **options)

    def check(self, layer=None, **options):
        actual = jitted(*self.arguments(), layer=layer, **options)
        assert actual.dtype == self.query.dtype
        assert_close(actual, self.expected(layer=layer, **options))
        return actual


def make_batch(rng, spec=BASE, lengths=LENGTHS, T=1, group=3, dtype=BF16, window=None, gain=1):
    """Only the tokens that some query sees are written. `gain` multiplies V."""
    counts = [-(-length // spec.S) for length in lengths]
    twin = Twin(spec, sum(counts) + 2)
    for array in twin.moving:
        array.view(np.uint8)[...] = 0xFF
    for scales, size in zip(twin.scales if spec.static else (), (1, gain)):
        scales[...] = rng.uniform(0.04, 0.1, scales.shape) * size
    free = iter(rng.permutation(twin.num_blocks))
    tables = np.full((len(lengths), max(counts) + 1), -1, np.int32)
    for table, count, length in zip(tables, counts, lengths):
        table[:count] = list(itertools.islice(free, count))
        slots = visible_slots(twin, table, length - T + 1 - window if window else 0, length)
        for layer in range(twin.num_layers):
            sizes = np.exp2(rng.uniform(-2, 0.5, (2, len(slots), spec.H, 1)))
            key, value = (
                s * rng.normal(size=(*s.shape[:2], w)) for s, w in zip(sizes, spec.widths)
            )
            reference.store(twin, slots, key.astype(F32), (value * gain).astype(F32), layer=layer)
    query = rng.normal(size=(len(lengths), T, spec.H * group, spec.D)).astype(dtype)
    return Batch(query, twin, tables, np.array(lengths, np.int32))


def assert_close(actual, expected):
    """Each head of each token is within rounding, and exactly zero where it should be."""
    assert actual.shape == expected.shape
    tolerance = 1e-5 if actual.dtype == F32 else 1e-2
    error = np.linalg.norm(np.asarray(actual).astype(np.float64) - expected, axis=-1)
    np.testing.assert_array_less(error, tolerance * np.linalg.norm(expected, axis=-1) + 1e-300)


def sampled(cases):
    """A third of them on the CPU, where `load` hides the differences that they are about."""
    return list(cases)[:: 1 if jax.default_backend() == "gpu" else 3]


def sized(pairs):
    """With each of the kernel's three widths in turn, filled and not."""
    sizes = itertools.cycle([(16, 128), (3, 48), (32, 256), (1, 64), (129, 80), (16, 192), (5, 16)])
    return [fit(Spec(*pair, S=S, H=2, D=D)) for pair, (S, D) in zip(pairs, sizes)]


SPECS = [
    *sized(zip(itertools.cycle(["bf16", "f16"]), LAYOUTS)),
    *sized(list(scaled(PERS))[::3]),
    *sized(list(scaled(["token"]))),
    *sized([("e4m3", "NHD"), ("f32", "HND"), ("e4m3/token/pow2", "NHD"), ("int8/head", "HND")]),
    BASE.but(D=192, value_dim=128),
    BASE.but(format="int8/token", layout="HND", D=32, value_dim=144),
    BASE.but(D=11, value_dim=6),
    BASE.but(D=272),
]


@pytest.mark.parametrize("spec", sampled(SPECS), ids=str)
def test_formats_layouts_and_sizes(rng, spec):
    make_batch(rng, spec, T=2).check()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "f16", *(f"{code}/token" for code in CODES)])
@pytest.mark.parametrize(("D", "T"), [(64, 1), (64, 5), (128, 1), (112, 5), (256, 5)])
def test_every_instance_of_the_kernel(rng, format, D, T):
    make_batch(rng, BASE.but(format=format, D=D), lengths=[0, 3, 1300], T=T).check()


@pytest.mark.parametrize(("T", "group"), [(1, 1), (1, 8), (1, 71), (3, 5), (8, 4), (9, 2), (70, 1)])
def test_query_tokens_and_groups(rng, T, group):
    make_batch(rng, BASE.but(H=3), T=T, group=group).check()


@pytest.mark.parametrize("T", [1, 9])
def test_a_window_longer_than_one_chunk_of_the_loop(rng, T):
    make_batch(rng, lengths=[1500, 520, 3], T=T, window=700).check(window=700)


@pytest.mark.parametrize("format", ["bf16", "f16", "e4m3/token"])
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_query_dtypes(rng, format, dtype):
    make_batch(rng, BASE.but(format=format), dtype=dtype).check()


@pytest.mark.parametrize(("T", "window"), [(1, 1), (1, 100), (4, 1), (4, 7), (12, 7), (4, 2**40)])
def test_window_never_reads_what_it_has_left(rng, T, window):
    make_batch(rng, T=T, window=window).check(window=window)


@pytest.mark.parametrize("format", sampled(["bf16", "int8/block"]))
@pytest.mark.parametrize(("scale", "soft_cap"), [(0.3, 1e9), (None, 0.5), (-0.2, 30), (0, None)])
def test_scale_and_soft_cap(rng, format, scale, soft_cap):
    make_batch(rng, BASE.but(format=format), T=2).check(scale=scale, soft_cap=soft_cap)


@pytest.mark.parametrize("T", sampled([1, 8]))
@pytest.mark.parametrize("format", sampled(["f16", "e4m3/token"]))
def test_logits_that_rise_or_fall_along_the_sequence(rng, format, T):
    batch = make_batch(rng, BASE.but(format=format), lengths=[5000], T=T, dtype=F16)
    key, value = rng.normal(size=(2, 5000, BASE.H, BASE.D)).astype(F32)
    key[..., 0] = np.linspace(-8, 8, 5000)[:, None]
    reference.store(batch.twin, visible_slots(batch.twin, batch.tables[0], 0, 5000), key, value)
    batch.query[..., 0] = [60, -60, 0, 5, 200, -1]
    batch.check()


@pytest.mark.parametrize("code", sampled(CODES))
def test_every_finite_code_is_read_exactly(code):
    twin = Twin(Spec(f"{code}/tensor", S=1, H=1, D=256), 1)
    codes = np.arange(256, dtype=np.uint8).view(twin.spec.dtype)
    codes[~np.isfinite(codes.astype(F32))] = 0
    twin.moving[1][...] = codes
    actual = jaxkv.attend(np.ones((1, 1, 1, 256), F16), to_cache(twin), [[0]], [1])
    np.testing.assert_array_equal(np.asarray(actual, F32).ravel(), codes.astype(F32))


@pytest.mark.parametrize("code", sampled(CODES))
@pytest.mark.parametrize("gain", [2.0**-17, 2.0**40])
def test_magnitudes_outside_float16(rng, code, gain):
    batch = make_batch(rng, BASE.but(format=f"{code}/token"), gain=gain)
    batch.query = (batch.query.astype(F32) * gain).astype(BF16)
    batch.check(scale=0.2 / gain)


@pytest.mark.parametrize(
    "lengths",
    [[9000], [3, 2500, 0, 700], [*range(90), 1500], [2] * 1100, [300, 290, 280]],
    ids=["one", "uneven", "many", "short", "even"],
)
@pytest.mark.parametrize(("format", "group"), sampled([("bf16", 2), ("e4m3/token", 11)]))
def test_any_split_of_the_work_is_right_and_repeatable(rng, format, group, lengths):
    batch = make_batch(rng, BASE.but(format=format, H=4, D=16), lengths, group=group)
    assert_bytes(batch.check(), batch.check())


@pytest.mark.parametrize("T", [2, 9])
@pytest.mark.parametrize("format", ["bf16", "e5m2/token", "int8/block"])
def test_unwritten_bytes_do_not_change_the_result(rng, format, T):
    batch = make_batch(rng, BASE.but(format=format), T=T)
    before = batch.check()
    for array in batch.twin.moving:
        rows = array.view(np.uint8)
        rows[(rows == 0xFF).all(-1)] = 0
    assert_bytes(batch.check(), before)


@pytest.mark.parametrize("T", [2, 9])
def test_wild_tables_and_lengths(rng, T):
    batch = make_batch(rng, lengths=[96] * 8, T=T)
    batch.tables[0, 1:5] = [-1, batch.twin.num_blocks, 2**31 - 1, -(2**31)]
    batch.tables[1, :] = -1
    batch.tables[2, 0] = 2**28  # Its slots wrap to 0 in 32 bits.
    batch.tables[3, :4] = batch.tables[4, :4]  # A shared prefix.
    batch.tables = batch.tables[:, :6]
    batch.lengths[4:] = [97, 2**31 - 1, -1, -(2**31)]
    batch.check()
    batch.check(window=20)


@pytest.mark.parametrize("padding", [24, 3])
def test_padded_pages(rng, padding):
    batch = make_batch(rng)
    query, cache, tables, lengths = batch.arguments()
    pages = (x.reshape(len(x), -1) for x in cache.arrays)
    padded = (jnp.pad(x, [(0, 0), (0, padding)], constant_values=jnp.nan) for x in pages)
    assert_close(jitted(query, jaxkv.wrap(cache.spec, *padded), tables, lengths), batch.expected())


@pytest.mark.gpu
@pytest.mark.large
def test_blocks_past_4_gib(rng):
    batch = make_batch(rng, BASE.but(layout="KV_FIRST"))
    query, small, tables, lengths = batch.arguments()
    first, blocks = 2**20, np.arange(small.num_blocks)  # K and V take 2 GiB each before them.
    transfer = jax.jit(jaxkv.transfer_blocks, donate_argnums=1)
    cache = transfer(small, jaxkv.allocate_like(small, first + len(blocks)), blocks, first + blocks)
    tables = np.where(tables < 0, -1, first + tables)
    assert_close(jitted(query, cache, tables, lengths), batch.expected())


def test_indices_of_any_integer_type(rng):
    batch = make_batch(rng)
    query, cache, tables, lengths = batch.arguments()
    assert_close(jaxkv.attend(query, cache, tables.tolist(), lengths.tolist()), batch.expected())
    batch.tables = tables.astype(np.int64)
    batch.tables[4, 2] += 2**32
    actual = jaxkv.attend(query, cache, batch.tables, lengths.astype(np.uint8))
    assert_close(actual, batch.expected())


@pytest.mark.parametrize(("B", "T", "M"), [(0, 1, 3), (2, 0, 3), (2, 1, 0)])
def test_empty_calls(rng, B, T, M):
    query, cache, tables, lengths = make_batch(rng).arguments()
    actual = jaxkv.attend(query[:B, :T], cache, tables[:B, :M], lengths[:B])
    assert_bytes(actual, np.zeros_like(query[:B, :T]))


@pytest.mark.parametrize("layout", ["NHD", "PAGE_MAJOR"])
def test_traced_layers_under_scan_and_vmap(rng, layout):
    batch = make_batch(rng, BASE.but(format="e4m3/head", layout=layout, L=3))
    layers = np.array([2, -1, 0, 3, 1], np.int32)
    expected = np.stack([batch.expected(layer=layer) for layer in layers])
    for over in (jax.lax.map, lambda f, xs: jax.vmap(f)(xs)):

        def program(layers, *arguments, over=over):
            return over(lambda layer: jaxkv.attend(*arguments, layer=layer), layers)

        assert_close(jax.jit(program)(layers, *batch.arguments()), expected)


def test_vmap_over_queries_shares_the_cache(rng):
    batch = make_batch(rng, lengths=[5, 40, 0, 77, 16, 1])
    query, cache, tables, lengths = batch.arguments()
    query, tables, lengths = (x.reshape(3, 2, *x.shape[1:]) for x in (query, tables, lengths))
    mapped = jax.jit(jax.vmap(jaxkv.attend, (0, None, 0, 0)))
    assert_close(mapped(query, cache, tables, lengths).reshape(batch.query.shape), batch.expected())
    jaxkv.testing.assert_in_place(mapped, query, cache, tables, lengths)


@pytest.mark.parametrize("mode", ["explicit", "auto", "shard_map"])
@pytest.mark.parametrize("format", ["int8/head", "e4m3/token"])
def test_head_sharded_caches_need_no_collective(rng, mode, format):
    batch = make_batch(rng, BASE.but(format=format, H=4, L=2), lengths=[0, 37, 600])
    query, cache, tables, lengths = batch.arguments()
    devices = jax.devices()[:2] if len(jax.devices()) > 1 else jax.devices()
    kind = AxisType.Auto if mode == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((len(devices),), ("heads",), (kind,), devices=devices)
    specs = (P(None, None, "heads"), jaxkv.partition_specs(cache, head_axis="heads"), P(), P())
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    arguments = jax.device_put((query, cache, tables, lengths), shardings)
    function = functools.partial(jaxkv.attend, layer=1)
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0])
    compiled = jax.jit(function).lower(*arguments).compile()
    actual = compiled(*arguments)
    assert_close(actual, batch.expected(layer=1))
    assert actual.sharding.is_equivalent_to(shardings[0], 4)
    assert not any(name in compiled.as_text() for name in ("all-", "collective-"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_more_devices_than_kv_heads(rng, kind):
    """The cache is replicated, while projections split the queries and cut K's heads in two."""
    batch = make_batch(rng, lengths=[5, 37], group=4)
    query, cache, tables, lengths = batch.arguments()
    slots, key = np.asarray(jaxkv.slots_for(tables, lengths[:, None] - 1, 16)), query[:, :, :2]
    reference.store(batch.twin, slots, key, key)

    def step(cache, query, flat):
        rows = flat.reshape(key.shape)
        return jaxkv.attend(query, jaxkv.store(cache, slots, rows, rows), tables, lengths)

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4])):
        split = P(None, None, "x")
        specs = P(), split, split if kind == AxisType.Auto else P()
        arguments = jax.device_get(cache), query, key.reshape(2, 1, -1)
        assert_close(jax.jit(step)(*jax.device_put(arguments, specs)), batch.expected())


def test_each_device_attends_to_its_own_blocks(rng):
    devices = jax.devices()[:2]
    batches = [make_batch(rng, lengths=[600, 7][:: (-1) ** at]) for at in range(len(devices))]
    arguments = jax.tree.map(lambda *xs: np.concatenate(xs), *(x.arguments() for x in batches))
    mesh = jax.make_mesh((len(devices),), ("rows",), (AxisType.Auto,), devices=devices)
    function = jax.shard_map(jaxkv.attend, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    assert_close(jax.jit(function)(*arguments), np.concatenate([x.expected() for x in batches]))


@pytest.mark.parametrize("T", [1, 9])
def test_a_cache_in_host_memory(rng, T):
    batch = make_batch(rng, BASE.but(format="int8/token"), lengths=[600, 7], T=T)
    cache = to_cache(batch.twin, memory="pinned_host")
    assert_close(jaxkv.attend(batch.query, cache, batch.tables, batch.lengths), batch.expected())


def test_checkify_reports_what_is_too_large(rng):
    batch = make_batch(rng, BASE.but(L=2))
    query, cache, tables, lengths = batch.arguments()
    checked = jax.jit(checkify.checkify(jaxkv.attend))
    error, actual = checked(query, cache, tables, lengths, layer=1)
    assert error.get() is None
    assert_close(actual, batch.expected(layer=1))
    assert "block_tables" in checked(query, cache, tables + 3, lengths, layer=1)[0].get()
    assert "lengths" in checked(query, cache, tables, lengths + 99, layer=1)[0].get()
    assert "layer" in checked(query, cache, tables, lengths, layer=2)[0].get()


@pytest.mark.parametrize(
    ("spec", "changes", "in_place"),
    [
        (BASE, {}, True),
        (BASE.but(format="int8/block", layout="INTERLEAVED", S=3, D=256), {"T": 8}, True),
        (BASE.but(format="e4m3", layout="PAGE_MAJOR", H=1, S=1), {"dtype": F16}, True),
        (BASE, {"T": 9}, False),
        (BASE, {"dtype": F32}, False),
        (BASE.but(format="f32"), {}, False),
        (BASE.but(layout="X_PACKED"), {}, False),
        (BASE.but(D=24), {}, False),
        (BASE.but(value_dim=272), {}, False),
    ],
    ids=str,
)
def test_which_calls_take_the_kernel(rng, monkeypatch, spec, changes, in_place):
    monkeypatch.setattr("jaxkv._xla.native.require_cuda", lambda devices: None)  # Nothing is run.
    traced = jax.jit(jaxkv.attend).trace(*make_batch(rng, spec, **changes).arguments())
    assert ("@jaxkv_attend" in traced.lower(lowering_platforms=("cuda",)).as_text()) == in_place


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"query": np.zeros((5, 6, 32), BF16)}, ValueError, "query"),
        ({"query": np.zeros((5, 1, 5, 32), BF16)}, ValueError, "multiple"),
        ({"query": np.zeros((5, 1, 6, 16), BF16)}, ValueError, "query"),
        ({"query": np.zeros((5, 1, 6, 32), np.int32)}, TypeError, "query"),
        ({"block_tables": np.zeros((4, 3), np.int32)}, ValueError, "block_tables"),
        ({"block_tables": np.zeros((5, 3))}, TypeError, "block_tables"),
        ({"lengths": np.zeros((5, 1), np.int32)}, ValueError, "lengths"),
        ({"window": 0}, ValueError, "window"),
        ({"window": 1.5}, TypeError, "window"),
        ({"soft_cap": 0}, ValueError, "soft_cap"),
        ({"scale": float("nan")}, ValueError, "scale"),
        ({"scale": np.ones(2)}, TypeError, "scale"),
        ({"cache": BASE.but(L=2)}, ValueError, "layer"),
        ({"cache": BASE.but(value_dim=0)}, ValueError, "no V"),
        ({"cache": BASE.but(format="uint8")}, TypeError, "uint8"),
    ],
)
def test_refusals(rng, changes, error, words):
    names = ("query", "cache", "block_tables", "lengths")
    arguments = dict(zip(names, make_batch(rng).arguments())) | changes
    if "cache" in changes:
        arguments["cache"] = to_cache(Twin(changes["cache"], 2))
    with pytest.raises(error, match=words):
        jaxkv.attend(**arguments)


@pytest.mark.parametrize("T", [1, 9])
def test_gradients_are_refused(rng, T):
    query, *rest = make_batch(rng, T=T).arguments()
    with pytest.raises(Exception, match="stop_gradient"):
        jax.grad(lambda q: jaxkv.attend(q, *rest).astype(jnp.float32).sum())(query)


@given(
    format=st.sampled_from(["bf16", "f16", *map("/".join, itertools.product(CODES, PERS))]),
    layout=st.sampled_from(list(LAYOUTS)),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 5), st.integers(1, 16)),
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=6),
    T=st.integers(1, 9),
    group=st.integers(1, 9),
    window=st.none() | st.integers(1, 200),
    seed=st.integers(0, 2**32),
)
def test_random_calls(format, layout, sizes, lengths, T, group, window, seed):
    S, H, steps = sizes
    spec = fit(Spec(format, layout, S=S, H=H, D=16 * steps))
    batch = make_batch(np.random.default_rng(seed), spec, lengths, T, group, window=window)
    batch.check(window=window)
