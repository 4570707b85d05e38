"""Inside `shard_map`, a list may hold a cache that is split by heads beside a replicated one."""

import functools

import jax
import jax.numpy as jnp
import pytest
import reference
from helpers import KEEP_BARRIERS, assert_same, random_twin
from mesh_helpers import COLLECTIVES, make_mesh, sharded
from reference import Spec

import jaxkv

PAIRS = [0, 1, -1], [1, 2, 3]
AXES = "model", None


def both_ways(kv, caches, pools, layer):
    def step(caches):
        return kv.zero_blocks(caches, [0]), None

    return kv.with_transfers(step, caches, pools, offload=PAIRS, restore=PAIRS, layer=layer)[:2]


PROGRAMS = {
    "zero": lambda kv, a, b, _: (kv.zero_blocks(a, [1]), b),
    "copy": lambda kv, a, b, _: (kv.copy_blocks(a, *PAIRS), kv.copy_tokens(b, *PAIRS)),
    "disjoint": lambda kv, a, b, _: (kv.copy_blocks(a, [0], [1], disjoint=True), b),
    "transfer": lambda kv, a, b, _: (a, kv.transfer_blocks(a, b, *PAIRS)),
    "both ways": lambda kv, a, b, _: both_ways(kv, a, b, None),
    "both ways, a traced layer": both_ways,
}


@pytest.fixture(params=[2, 4], ids=["equal heads on a device", "unequal"])
def twins(request, rng):
    """Two lists of a split cache and a replicated one."""
    specs = [Spec(L=2, S=4, H=heads, D=8) for heads in (request.param, 1)]
    return [[random_twin(rng, spec, 4) for spec in specs] for _ in range(2)]


def placed(twins, mesh):
    caches = [sharded(twin, mesh, head_axis=axis) for twin, axis in zip(twins, AXES)]
    return caches, [jaxkv.partition_specs(x, head_axis=axis) for x, axis in zip(caches, AXES)]


@pytest.mark.usefixtures("small_stages", "delayed_forks")
@pytest.mark.parametrize("name", PROGRAMS)
def test_moves(twins, name):
    mesh = make_mesh(shape=(1, 2))
    (a, specs), (b, _) = (placed(x, mesh) for x in twins)
    program = functools.partial(PROGRAMS[name], jaxkv)
    in_specs = specs, specs, jax.P()
    program = jax.shard_map(program, mesh=mesh, in_specs=in_specs, out_specs=in_specs[:2])
    program = jax.jit(program, compiler_options=KEEP_BARRIERS)
    assert not COLLECTIVES.search(program.lower(a, b, 2).compile().as_text())
    assert_same(program(a, b, 2), PROGRAMS[name](reference, *twins, 2))


def test_extend_copies_a_shared_block_in_both(twins):
    mesh = make_mesh(shape=(1, 2))
    caches, specs = placed(twins[0], mesh)
    shared = jaxkv.pages.Pages(jnp.array([[0], [0]]), jnp.array([1, 1]), jnp.array([2, 0, 0, 0]), 4)
    specs = jax.P(), specs, jax.P()
    extend = jax.shard_map(jaxkv.pages.extend, mesh=mesh, in_specs=specs, out_specs=specs)
    state, caches, _ = jax.jit(extend)(shared, caches, jnp.array([0, 1]))
    [[kept], [copy]] = state.tables.tolist()
    assert kept == 0 != copy
    assert_same(caches, reference.copy_blocks(twins[0], [0], [copy]))
