"""The allocator in loops, in place, on meshes and under transformations, and its refusals."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bytes, assert_same, library_spec, make, row_of, stacked
from jax.experimental import checkify
from mesh_helpers import COLLECTIVES, make_mesh, sharded
from pages_helpers import INT32_MAX, INT32_MIN, ints
from reference import Spec, copy_blocks, zero_blocks

import jaxkv
from jaxkv import pages
from jaxkv._pages import update

P, SPEC = 8, Spec("e4m3/block", S=4, H=4, L=2)


@pytest.fixture(autouse=True, scope="module")
def branches():
    """These small pools take the branches that large ones do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(update, "FIRST_SIZE", 1)
        patch.setattr(update, "COND_BYTES", 0)
        update.update.clear_cache()
        yield
    update.update.clear_cache()


def empty():
    return pages.create(P, 4, 3, 12)


def program(state, cache, counts):
    """All four calls. With `COUNTS`, blocks 0 and 1 are cleared, and block 1 is copied to 2."""
    state, cache, _ = pages.extend(state, cache, counts)
    state = pages.fork(state, counts * 0, counts * 0 + ints(1, -1, -1))
    state, cache, granted = pages.extend(state, cache, ints(1, 1, 99))
    return pages.truncate(pages.drop_before(state, counts), counts), cache, granted


COUNTS = ints(6, -1, 0)
jitted = jax.jit(program)


def assert_result(result, *twins):
    state, cache, granted = result
    assert state.tables.tolist() == [[-1, 2, -1], [0, 1, -1], [-1] * 3]
    assert (state.lengths.tolist(), granted.tolist()) == ([6, 7, 0], [True, True, False])
    for twin in twins:
        if twin.spec.per == "block":
            zero_blocks(twin, [0, 1])
        copy_blocks(twin, [1], [2])
    assert_same(cache, twins if len(twins) > 1 else twins[0])


def test_unlike_caches_share_one_state(rng):
    specs = [SPEC, Spec("bf16", S=2), Spec("DSV4_584", S=1), Spec("int8/block", S=8)]
    memories = ["device", "device", "device", "pinned_host"]
    caches, twins = zip(*(make(rng, spec, P, memory) for spec, memory in zip(specs, memories)))
    assert_result(jitted(empty(), caches, COUNTS), *twins)


def test_a_loop_updates_a_list_of_caches_in_place_and_compiles_once(caplog):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def fill(state, caches):
        def step(carry):
            state, caches, _ = carry
            state = pages.fork(state, [0], [1])
            state, caches, granted = pages.extend(state, caches, [1, 1, 1])
            slots = jaxkv.slots_for(state.tables, state.lengths[:, None] - 1, 16)
            x = jnp.ones((3, 1, 8, 128), jnp.bfloat16)
            caches = [jaxkv.store(cache, slots, x, x, layer=0) for cache in caches]
            return pages.drop_before(state, state.lengths - 16), caches, granted.all()

        return jax.lax.while_loop(lambda carry: carry[2], step, (state, caches, True))

    specs = [Spec(format, S=16, H=8, D=128, L=2) for format in ("bf16", "int8/block")]
    state = pages.create(64, 16, 3, 64)
    caches = [jaxkv.allocate(library_spec(spec), 64) for spec in specs]
    jaxkv.testing.assert_in_place(fill, state, caches)
    memory = fill.lower(state, caches).compile().memory_analysis()
    assert memory.temp_size_in_bytes < caches[1].arrays[0].nbytes / 4
    addresses = [x.unsafe_buffer_pointer() for cache in caches for x in cache.arrays]
    state, caches, _ = fill(state, caches)
    assert [x.unsafe_buffer_pointer() for cache in caches for x in cache.arrays] == addresses
    assert (state.lengths.tolist(), int(state.num_free)) == ([64] * 3, 62)
    state = pages.truncate(state, [0, 0, 0])
    with jax.log_compiles():
        fill(state, caches)
    assert "Compiling" not in caplog.text


def test_eager_calls_take_any_integers_and_compile_once(rng, caplog):
    cache, twin = make(rng, SPEC, P)
    assert_result(program(empty(), cache, COUNTS), twin)
    with jax.log_compiles():
        other = program(empty(), cache, ints(2, 9, 1))
    assert "Compiling" not in caplog.text
    assert other[0].lengths.tolist() == [2, 3, 1]

    def calls(form):
        state, _, granted = pages.extend(empty(), cache, form([9, 2, 1]))
        state = pages.fork(state, form([0, 7, 2]), form([1, 0, 9]))
        return pages.truncate(pages.drop_before(state, form([4, 8, 0])), form([5, 9, 0])), granted

    clean = calls(lambda x: ints(*x))
    assert clean[0].lengths.tolist() == [5, 9, 0]
    forms = [list, tuple, np.array, np.uint8, np.uint64, lambda x: jnp.array(x, jnp.int16)]
    for form in forms:
        assert_bytes(calls(form), clean)

    state, _, granted = pages.extend(clean[0], cache, [2**32 + 1, 1 - 2**32, 0])
    assert granted.tolist() == [False, True, True]
    state = pages.fork(state, [2**32, 0, 0], [1, 2**32 + 1, 1 - 2**32])
    assert_bytes(pages.fork(pages.truncate(state, [2**32] * 3), [], []), clean[0])


def test_types_stay_int32_under_strict_settings(rng):
    arguments = empty(), make(rng, SPEC, P)[0], COUNTS
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        state = jax.eval_shape(program, *arguments)[0]
        assert {x.dtype for x in jax.tree.leaves((state, empty()))} == {np.dtype(np.int32)}


def test_vmap_over_pools(rng):
    (cache, twin), (other, _) = make(rng, SPEC, P), make(rng, SPEC, P)
    arguments = stacked([(empty(), other, ints(1, 12, 12)), (empty(), cache, COUNTS)])
    result = jax.jit(jax.vmap(program))(*arguments)
    assert_result(row_of(result, 1), twin)
    assert result[0].num_free.tolist() == [6, 5]
    assert "cond[" in str(jax.make_jaxpr(jax.vmap(program))(*arguments))  # And not every branch.


def test_a_cache_that_needs_no_clearing_is_copied_only_in_a_branch(rng):
    cache, twin = make(rng, Spec("bf16", S=4), P)
    assert "cond[" in str(jax.make_jaxpr(pages.extend)(empty(), cache, COUNTS))
    assert_result(jitted(empty(), cache, COUNTS), twin)


@pytest.mark.parametrize("mode", ["Auto", "Explicit"])
def test_a_cache_sharded_by_heads(rng, mode):
    mesh, twin = make_mesh(mode), make(rng, SPEC, P)[1]
    with jax.set_mesh(mesh):
        arguments = empty(), sharded(twin, mesh), COUNTS
        assert not COLLECTIVES.search(jitted.lower(*arguments).compile().as_text())
        assert_result(jitted(*arguments), twin)


def test_each_device_has_its_own_pool_inside_shard_map(rng):
    mesh, (cache, twin) = make_mesh("Explicit", (2, 1)), make(rng, SPEC, P)

    def local(*arguments):
        result = program(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], result)

    arguments = stacked([(empty(), cache, ints(1, 12, 12)), (empty(), cache, COUNTS)])
    with jax.set_mesh(mesh):
        arguments = jax.device_put(arguments, jax.P("data"))
        result = jax.jit(jax.shard_map(local, out_specs=jax.P("data")))(*arguments)
    assert_result(row_of(result, 1), twin)


@pytest.mark.parametrize("format", ["bf16", "int8/block"])
def test_a_pool_that_is_made_inside_shard_map(format):
    """It starts the same on each device, and varies once it is written."""

    def local(counts):
        return program(empty(), jaxkv.allocate(library_spec(Spec(format, S=4)), P), counts)[2]

    with jax.set_mesh(make_mesh("Explicit", (2, 1))):
        counts = jax.device_put(ints(6, -1, 0, 12, 0, 0), jax.P("data"))
        granted = jax.jit(jax.shard_map(local, out_specs=jax.P("data")))(counts)
    assert granted.tolist() == [True, True, False, False, False, False]


def test_checkify_reports_only_bad_rows(rng):
    def calls(state, cache, counts, src, dst):
        state = program(state, cache, counts)[0]
        return pages.fork(state, src, dst)

    checked = jax.jit(checkify.checkify(calls, checkify.user_checks | checkify.index_checks))
    arguments = empty(), make(rng, SPEC, P)[0]

    def error(counts, src, dst):
        return checked(*arguments, ints(*counts), ints(*src), ints(*dst))[0].get()

    for counts in [(6, -1, 0), (12, 12, 12), (INT32_MAX, INT32_MIN, 1)]:
        assert error(counts, (0, INT32_MIN), (2, 2)) is None
    assert "src_rows must be below 3" in error(COUNTS, (3, 0), (1, 2))
    assert "dst_rows must not repeat" in error(COUNTS, (0, 1), (2, 2))


def test_export_keeps_the_block_size():
    exported = jax.export.export(jax.jit(pages.truncate))(empty(), COUNTS)
    assert_bytes(jax.export.deserialize(exported.serialize()).call(empty(), COUNTS), empty())


def changed(state, **fields):
    return dataclasses.replace(state, **fields)


def small(num_blocks):
    return jaxkv.allocate(library_spec(SPEC), num_blocks)


REFUSALS = {
    "num_blocks must be from 1": lambda s, c: pages.create(0, 4, 3, 12),
    "max_length must be from 1": lambda s, c: pages.create(8, 4, 3, -1),
    "block_size must be a static integer": lambda s, c: pages.create(8, 4.0, 3, 12),
    "num_sequences must be a static integer": lambda s, c: pages.create(8, 4, s.num_free, 12),
    "pool's slots must be fewer than 2": lambda s, c: pages.create(2**27, 16, 3, 12),
    "row's tokens must be fewer than 2": lambda s, c: pages.create(8, 16, 1, INT32_MAX),
    "entries must be fewer than 2": lambda s, c: pages.create(8, 1, 2**16, 2**15),
    "pages must be a Pages, got Cache": lambda s, c: pages.extend(c, s, COUNTS),
    "cache must be a jaxkv.Cache": lambda s, c: pages.extend(s, None, COUNTS),
    "at least one cache": lambda s, c: pages.extend(s, [], COUNTS),
    "the 8 blocks of pages, got 9": lambda s, c: pages.extend(s, [c, small(9)], COUNTS),
    r"counts must be \[3\].*shape \(\)": lambda s, c: pages.extend(s, c, 1),
    "counts must be integers, got bool": lambda s, c: pages.extend(s, c, s.lengths == 0),
    r"lengths must be \[3\]": lambda s, c: pages.truncate(s, [0, 0]),
    "positions must be integers": lambda s, c: pages.drop_before(s, [0.0] * 3),
    "src_rows and dst_rows must have one shape": lambda s, c: pages.fork(s, [0], [1, 2]),
    "pages.lengths must be an array of int32": lambda s, c: pages.fork(
        changed(s, lengths=[0] * 3), [0], [1]
    ),
    r"tables \[B, M\], lengths \[B\]": lambda s, c: pages.truncate(
        changed(s, lengths=s.lengths[:2]), COUNTS
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_while_tracing(message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: REFUSALS[message](empty(), small(P)))
