"""Long lists of caches: programs grow in step with them, and scratch does not grow at all."""

import functools

import jax
import jax.extend.core
import numpy as np
import pytest
import reference
from helpers import (
    KEEP_BARRIERS,
    MEMORIES,
    assert_same,
    check,
    library_spec,
    random_twin,
    row_of,
    stacked,
    to_cache,
)
from mesh_helpers import COLLECTIVES, make_mesh, sharded
from reference import Spec

import jaxkv
from jaxkv._moves import execute
from jaxkv.testing import assert_in_place

pytestmark = pytest.mark.usefixtures("delayed_forks")
jit = functools.partial(jax.jit, compiler_options=KEEP_BARRIERS)

ONE, WIDE = Spec("int8/token"), Spec(S=16, H=8, D=128)
UNLIKE = [Spec("DSV32_656"), Spec("INDEX_FP8", L=2), Spec("DSV32_656"), Spec("INDEX_FP8")]
SRC, DST = np.array([0, 5, 2, -1, 6], np.int32), np.array([1, 0, 4, 2, 3], np.int32)


def twins_of(rng, specs):
    """Pools of 5, 6 and 7 blocks, so that some of `SRC` lies in only some of them."""
    return [random_twin(rng, spec, 5 + at % 3) for at, spec in enumerate(specs)]


def caches_of(twins, memory="device"):
    return [to_cache(twin, memory) for twin in twins]


def overlap(kv, caches, pools, layer, src=SRC, dst=DST):
    moves = {"offload": (src, dst), "restore": (dst, src), "layer": layer}
    return kv.with_transfers(lambda c: (kv.zero_blocks(c, [2]), None), caches, pools, **moves)[:2]


def transfer(kv, caches, pools, layer, src=SRC, dst=DST):
    return caches, kv.transfer_blocks(caches, pools, src, dst, layer=layer)


each_call = pytest.mark.parametrize("call", [overlap, transfer])


def check_layers(rng, call, device_specs, host_specs, layers):
    twins = [twins_of(rng, specs) for specs in (device_specs, host_specs)]
    program = jit(functools.partial(call, jaxkv), donate_argnums=(0, 1))
    for layer in layers:
        result = program(*map(caches_of, twins, MEMORIES), layer)
        assert_same(result, call(reference, *twins, layer))


@each_call
def test_every_traced_pair_of_layers(rng, call):
    device, host = [ONE, ONE.but(L=2, layout="HND"), ONE], [ONE.but(L=2), ONE, ONE.but(L=2)]
    check_layers(rng, call, device, host, [(a, b) for a in range(-1, 5) for b in range(-1, 6)])


@each_call
@pytest.mark.parametrize(
    ("device", "host"),
    [(UNLIKE, UNLIKE), ([ONE] * 4, [ONE.but(L=3)]), ([ONE.but(L=2), ONE], [ONE, ONE.but(L=4)])],
    ids=["unlike", "stacked", "cut differently"],
)
def test_every_traced_layer(rng, call, device, host):
    check_layers(rng, call, device, host, range(-1, 7))


@pytest.mark.parametrize("layer", [1, (2, 0)], ids=str)
def test_one_list_as_source_and_target(rng, layer):
    def program(kv, caches, layer):
        return kv.transfer_blocks(caches, caches, SRC, DST, layer=layer)

    twins = twins_of(rng, [ONE] * 3)
    caches = jit(functools.partial(program, jaxkv), donate_argnums=0)(caches_of(twins), layer)
    assert_same(caches, program(reference, twins, layer))


@each_call
@pytest.mark.parametrize("mode", ["Explicit", "Auto"])
def test_a_traced_pair_of_layers_on_a_mesh(rng, mode, call):
    mesh, twins = make_mesh(mode), [twins_of(rng, [ONE.but(H=4)] * 2) for _ in MEMORIES]
    caches = [[sharded(x, mesh, memory) for x in side] for side, memory in zip(twins, MEMORIES)]
    with jax.set_mesh(mesh):
        program = jit(functools.partial(call, jaxkv), donate_argnums=(0, 1))
        compiled = program.lower(*caches, (1, 0)).compile()
        assert_same(compiled(*caches, (1, 0)), call(reference, *twins, (1, 0)))
    assert not COLLECTIVES.search(compiled.as_text())


def test_vmap_over_only_some_of_the_sources(rng):
    def program(kv, first, second, targets, layer):
        return kv.transfer_blocks([first, second], targets, SRC, DST, layer=layer)

    first, *seconds = (random_twin(rng, ONE, 6) for _ in range(3))
    targets = [twins_of(rng, [ONE] * 2) for _ in seconds]
    mapped = stacked(caches_of(seconds)), stacked(list(map(caches_of, targets)))
    batched = jax.vmap(functools.partial(program, jaxkv), (None, 0, 0, None))
    result = jit(batched)(to_cache(first), *mapped, (1, 0))
    for row, twins in enumerate(zip(seconds, targets, strict=True)):
        assert_same(row_of(result, row), program(reference, first, *twins, (1, 0)))


@each_call
@pytest.mark.parametrize("layer", [3, (3, 5)], ids=str)
def test_a_traced_layer_takes_one_layer_s_scratch(call, layer):
    spec, blocks = library_spec(WIDE), np.arange(8, dtype=np.int32)
    pools = [[jaxkv.allocate(spec, 9, memory=memory) for _ in range(12)] for memory in MEMORIES]
    program = jit(functools.partial(call, jaxkv), donate_argnums=(0, 1))
    args = *pools, layer, blocks, blocks
    assert_in_place(program, *args)
    scratch = program.lower(*args).compile().memory_analysis().temp_size_in_bytes
    directions = 2 if call is overlap else 1
    assert scratch < (directions + 1) * len(blocks) * spec.bytes_per_block


def equations(jaxpr):
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from equations(inner)


def traced(program, spec, length, *args):
    """The equations of `program(caches, pools, *args)` on two lists of that length."""
    cache = jax.eval_shape(lambda: jaxkv.allocate(library_spec(spec), 512))
    return list(equations(jax.make_jaxpr(program)([cache] * length, [cache] * length, *args).jaxpr))


def count_operands(equations):
    return sum(len(x.invars) for x in equations)


@each_call
@pytest.mark.parametrize("layer", [3, (3, 5)], ids=str)
def test_a_traced_layer_makes_a_program_linear_in_the_lists(call, layer):
    """With static scales, whose check must be linear too."""
    program = functools.partial(call, jaxkv)
    short, long = (traced(program, Spec("e4m3/head"), n, layer) for n in (8, 32))
    assert len(long) <= 4.2 * len(short)
    assert count_operands(long) <= 4.2 * count_operands(short)


BLOCKS = np.arange(256, dtype=np.int32)  # 16 MiB of `WIDE`, so each cache is a stage of a copy.
ALL_LAYERS = {
    "copy_blocks": lambda kv, a, b, ids: kv.copy_blocks(a, ids, ids + 1),
    "copy_tokens": lambda kv, a, b, ids: kv.copy_tokens(a, ids, ids + 1),
    "disjoint": lambda kv, a, b, ids: kv.copy_blocks(a, ids[:2], ids[2:4], disjoint=True),
    "zero_blocks": lambda kv, a, b, ids: kv.zero_blocks(a, ids),
    "transfer_blocks": lambda kv, a, b, ids: transfer(kv, a, b, None, ids, ids + 1),
    "with_transfers": lambda kv, a, b, ids: overlap(kv, a, b, None, ids, ids + 1),
}


@pytest.mark.parametrize("name", ALL_LAYERS)
def test_a_program_is_linear_in_its_lists_and_no_call_grows_with_them(name):
    """XLA's compile time is worse than quadratic in the arrays that one call updates."""
    program = functools.partial(ALL_LAYERS[name], jaxkv)
    short, long = (traced(program, WIDE, n, BLOCKS) for n in (80, 320))
    assert count_operands(long) <= 4.2 * count_operands(short)
    calls = [x for x in long if "signature" in x.params]
    assert max(len(x.outvars) for x in calls) <= 128


@pytest.mark.parametrize("name", ALL_LAYERS)
def test_a_list_that_takes_several_calls_and_stages(rng, monkeypatch, name):
    monkeypatch.setattr(execute, "MAX_CACHES", 2)
    monkeypatch.setattr(execute, "STAGE_BYTES", 3 * 4 * library_spec(ONE).bytes_per_block)
    caches = [random_twin(rng, ONE.but(L=n), 6) for n in (None, 4, None, None, 2)]
    twins, ids = [caches, random_twin(rng, ONE.but(L=9), 6)], np.array([3, 0, 1, 4], np.int32)
    check(ALL_LAYERS[name], twins, ids, memories=MEMORIES, compiler_options=KEEP_BARRIERS)


@pytest.mark.parametrize("sizes", [[512] * 12, range(512, 524)], ids=["alike", "unlike"])
def test_a_copy_in_a_list_is_in_place_with_one_stage_s_scratch(sizes):
    spec = library_spec(WIDE)
    caches = jax.eval_shape(lambda: [jaxkv.allocate(spec, size) for size in sizes])
    copy, args = jit(jaxkv.copy_blocks, donate_argnums=0), (caches, BLOCKS, BLOCKS)
    assert_in_place(copy, *args)
    assert copy.lower(*args).compile().memory_analysis().temp_size_in_bytes < 2 * 2**24
