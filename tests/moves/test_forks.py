"""Nothing touches a background move's buffers between its fork and its join.

Whether such a fault changes any bytes depends on timing and on which buffers XLA happens to reuse,
so these tests read the compiled program too.
"""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import (
    KEEP_BARRIERS,
    MEMORIES,
    assert_same,
    library_spec,
    random_twin,
    random_values,
    to_cache,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_helpers import COLLECTIVES, make_mesh, sharded
from reference import Spec

import jaxkv
from jaxkv._moves import primitives

pytestmark = pytest.mark.usefixtures("delayed_forks")

SPEC = Spec("int8/token", L=2, H=8)
SLOTS = np.arange(2, 10)
INSTRUCTION = re.compile(r"(%\S+) = .+? ([a-z][\w-]*)\((.*?)\)(.*)")


def calls_in(text):
    """`(name, operation, operands, attributes)` in order, with views traced to their buffers."""
    buffers = {}
    for name, operation, operands, rest in INSTRUCTION.findall(text):
        operands = [buffers.get(x, (x, 0)) for x in re.findall(r"%[\w.-]+", operands)]
        if operation in ("bitcast", "opt-barrier"):
            buffers[name] = operands[0]
        elif operation == "tuple":  # Around a barrier, or what is left of one on a GPU.
            buffers |= {(name, at): buffer for at, buffer in enumerate(operands)}
        elif operation == "get-tuple-element":
            element = operands[0][0], int(re.search(r"index=(\d+)", rest)[1])
            buffers[name] = buffers.get(element, element)
        else:
            target = re.search(r'custom_call_target="(\w+)"', rest)
            yield name, target[1] if target else operation, operands, rest


def count_safe_forks(text):
    """Forks share one stream, so they may follow one another, and any join waits for them all."""
    calls = list(calls_in(text))
    forks = [at for at, call in enumerate(calls) if call[1] == "jaxkv_fork"]
    for at in forks:
        (name, _, operands, attributes), *later = calls[at:]
        joins = [call for call in later if call[1] == "jaxkv_join"]
        readers = {x[1] for x in later[: later.index(joins[0])] if name in dict(x[2])}
        assert readers <= {"jaxkv_fork"}, f"{readers} read {name} before a join"
        read = operands[int(re.search(r"in_place = (\d+)", attributes)[1]) :]
        held = {buffer for join in joins for buffer in join[2]}
        assert set(read) <= held, f"XLA may reuse an operand of {name}"
    return len(forks)


def order_of_calls(text):
    return re.findall(r'"jaxkv_(fork|quantize|join)"', text)


def serve(kv, cache, host, values, *, moves, layer=None):
    def step(cache):
        return kv.store(cache, SLOTS, *values, layer=0), None

    blocks = {"offload": ([0, 1], [3, 4]), "restore": ([2, 5], [1, 3])}
    return kv.with_transfers(step, cache, host, layer=layer, **{x: blocks[x] for x in moves})[:2]


def run(rng, place, place_values=lambda values: values, **options):
    """Checks the bytes, and gives the compiled text."""
    twins, values = [random_twin(rng, SPEC, 6) for _ in MEMORIES], random_values(rng, SPEC, (8,))
    arguments = *map(place, twins, MEMORIES), place_values(values)
    program = jax.jit(functools.partial(serve, jaxkv, **options), donate_argnums=(0, 1))
    compiled = program.lower(*arguments).compile(KEEP_BARRIERS)
    assert_same(compiled(*arguments), serve(reference, *twins, values, **options))
    return compiled.as_text()


def split_over(mesh):
    return lambda twin, memory: sharded(twin, mesh, memory)


each_direction = pytest.mark.parametrize(
    "moves", [("offload",), ("restore",), ("offload", "restore")], ids="+".join
)


@pytest.mark.parametrize("fault", ["before a join", "may reuse"])
def test_the_check_finds_a_planted_fault(rng, fault):
    def program(cache, ids):
        rows = primitives.gather([cache], ids, None, blocks=True, background=True)
        if fault == "may reuse":
            return primitives.join(rows, ())
        return primitives.join([-x for x in rows], (cache, ids))

    cache = to_cache(random_twin(rng, SPEC, 6))
    text = (
        jax.jit(program).lower(cache, np.arange(2, dtype=np.int32)).compile(KEEP_BARRIERS).as_text()
    )
    with pytest.raises(AssertionError, match=fault):
        count_safe_forks(text)


def test_the_cpu_s_delay_makes_a_read_before_the_join_see_old_bytes(rng):
    def program(cache, ids, rows):
        (cache,) = primitives.scatter([cache], ids, None, rows, background=True)
        early = primitives.gather([cache], ids, None)
        cache, early = primitives.join((cache, early), (ids, rows))
        return early, primitives.gather([cache], ids, None)

    twin, ids = random_twin(rng, Spec(), 6), np.arange(3, dtype=np.int32)
    old, new = list(reference.load(twin, ids)), list(random_values(rng, twin.spec, ids.shape))
    arrays = jax.device_put(twin.arrays(), jax.devices("cpu")[0])
    cache = jaxkv.wrap(library_spec(twin.spec), *arrays)
    assert_same(jax.jit(program)(cache, ids, new), (old, new))


@each_direction
@pytest.mark.parametrize("layer", [None, 1])
def test_on_one_device(rng, moves, layer):
    text = run(rng, to_cache, moves=moves, layer=layer)
    assert count_safe_forks(text) == len(moves)
    assert order_of_calls(text) == ["fork"] * len(moves) + ["quantize"] + ["join"] * len(moves)


@each_direction
@pytest.mark.parametrize("layer", [None, 1])
def test_one_call_inside_another_overlaps_both(rng, moves, layer):
    def program(kv, cache, outer, inner, values):
        step = functools.partial(serve, kv, moves=moves, layer=layer)
        blocks = {x: ([4, 0], [5, 2]) for x in moves}
        return kv.with_transfers(step, cache, outer, inner, values, **blocks)

    twins, values = [random_twin(rng, SPEC, 6) for _ in range(3)], random_values(rng, SPEC, (8,))
    caches = list(map(to_cache, twins, [*MEMORIES, "pinned_host"]))
    jitted = jax.jit(functools.partial(program, jaxkv), donate_argnums=(0, 1, 2))
    compiled = jitted.lower(*caches, values).compile(KEEP_BARRIERS)
    assert_same(compiled(*caches, values), program(reference, *twins, values))
    forks = count_safe_forks(compiled.as_text())
    assert forks == 2 * len(moves)
    assert order_of_calls(compiled.as_text()) == ["fork"] * forks + ["quantize"] + ["join"] * forks


@pytest.mark.parametrize("layer", [1, (2, 0)], ids=str)
def test_the_forks_of_a_list_share_their_rows_under_a_traced_layer(rng, layer):
    def program(caches, pools, layer):
        blocks = {"offload": ([0, 1], [3, 4]), "restore": ([2, 5], [1, 3])}
        return jaxkv.with_transfers(lambda x: (x, None), caches, pools, layer=layer, **blocks)

    spec = SPEC.but(L=None)
    pools = [[to_cache(random_twin(rng, spec, 6), memory) for _ in range(3)] for memory in MEMORIES]
    compiled = jax.jit(program, donate_argnums=(0, 1)).lower(*pools, layer).compile(KEEP_BARRIERS)
    assert count_safe_forks(compiled.as_text()) == 6


@pytest.mark.parametrize("mesh_is_set", [False, True])
@pytest.mark.parametrize(("mode", "forks"), [("Explicit", 2), ("Auto", 0)])
def test_on_a_mesh(rng, mode, forks, mesh_is_set):
    mesh = make_mesh(mode)
    with jax.set_mesh(mesh) if mesh_is_set else contextlib.nullcontext():
        text = run(rng, split_over(mesh), moves=("offload", "restore"), layer=1)
    assert not COLLECTIVES.search(text)
    assert count_safe_forks(text) == forks


@each_direction
@pytest.mark.parametrize("mode", ["Explicit", "Auto"])
def test_a_host_pool_that_is_split_differently(rng, mode, moves):
    mesh = make_mesh(mode)

    def place(twin, memory):
        return sharded(twin, mesh, memory, head_axis="model" if memory == "device" else None)

    with jax.set_mesh(mesh):
        assert count_safe_forks(run(rng, place, moves=moves)) == 0


def test_values_that_auto_axes_split_more_finely_than_the_caches(rng):
    mesh = make_mesh("Auto", (2, 4))
    finely = NamedSharding(mesh, P(None, ("model", "data")))
    with jax.set_mesh(mesh):
        text = run(rng, split_over(mesh), lambda x: jax.device_put(x, finely), moves=("restore",))
    assert count_safe_forks(text) == 0


def transfer_beside(step, cache, host, *args, moves):
    return jaxkv.with_transfers(step, cache, host, *args, **{x: ([0, 1], [3, 4]) for x in moves})


def weigh(cache, weight):
    keys, _ = jaxkv.load(cache, SLOTS, layer=0, dtype=jnp.float32)
    return cache, jnp.sin(jnp.nan_to_num(keys).clip(-1, 1) * weight).sum()


def compile_with_pools(rng, program, *args):
    caches = [to_cache(random_twin(rng, SPEC, 6), memory) for memory in MEMORIES]
    return jax.jit(program).lower(*caches, *args).compile(KEEP_BARRIERS), caches


@each_direction
@pytest.mark.parametrize("under_cond", [False, True])
def test_a_step_with_an_effect_keeps_no_fork_whose_results_are_dropped(rng, moves, under_cond):
    seen = []

    def step(cache, x):
        jax.debug.callback(seen.append, x)
        return cache, None

    def program(cache, host, x):
        call = functools.partial(transfer_beside, step, cache, host, x, moves=moves)
        if under_cond:
            jax.lax.cond(x > 0, call, lambda: (cache, host, None))
        else:
            call()

    compiled, caches = compile_with_pools(rng, program, 7)
    compiled(*caches, 7)
    jax.effects_barrier()
    assert seen == [7]
    assert "jaxkv_fork" not in compiled.as_text()


@each_direction
def test_the_backward_pass_of_a_checkpoint_repeats_no_fork(rng, moves):
    @jax.checkpoint
    def loss(cache, host, weight):
        *caches, out = transfer_beside(weigh, cache, host, weight, moves=moves)
        return out, caches

    compiled, caches = compile_with_pools(rng, jax.grad(loss, 2, has_aux=True), 0.5)
    assert count_safe_forks(compiled.as_text()) == len(moves)
    expected = jax.grad(lambda weight: weigh(caches[0], weight)[1])(0.5)
    np.testing.assert_allclose(compiled(*caches, 0.5)[0], expected, rtol=1e-4)


@pytest.mark.parametrize("carried", [False, True])
@pytest.mark.parametrize("closure", [False, True])
def test_differentiating_a_scan_keeps_a_constant_restore_with_its_join(rng, carried, closure):
    """JAX then moves whatever is the same in each round out of the loop."""

    def loss(first, host, weights):
        def body(cache, weight):
            step = (lambda cache, _: weigh(cache, weight)) if closure else weigh
            args = cache if carried else first, host, None if closure else weight
            cache, _, out = transfer_beside(step, *args, moves=["restore"])
            return cache, out + weigh(cache, weight)[1]

        return jax.lax.scan(body, first, weights)[1].sum()

    compiled, _ = compile_with_pools(rng, jax.value_and_grad(loss, 2), np.ones(3, np.float32))
    assert sum(map(count_safe_forks, compiled.as_text().split("\n\n"))) == 1


@pytest.mark.parametrize("kept", [0, 1])
def test_offloads_that_share_a_pool_keep_their_joins(rng, kept):
    def program(caches, pools):
        return transfer_beside(lambda x: (x, None), caches, pools, moves=["offload"])[1][kept]

    caches = [to_cache(random_twin(rng, SPEC.but(L=n), 5 + n)) for n in (2, 1)]
    pools = [to_cache(random_twin(rng, SPEC.but(L=n), 6), "pinned_host") for n in (1, 2)]
    assert (
        count_safe_forks(jax.jit(program).lower(caches, pools).compile(KEEP_BARRIERS).as_text())
        == 2
    )


def test_a_fork_and_its_join_are_one_equation(rng):
    """Without `jit`, `checkify` and `jax.checkpoint` run each equation as a program of its own."""
    caches = [to_cache(random_twin(rng, SPEC, 6), memory) for memory in MEMORIES]
    program = functools.partial(serve, jaxkv, moves=("offload", "restore"))
    equations = jax.make_jaxpr(program)(*caches, random_values(rng, SPEC, (8,))).eqns
    assert [x.primitive.name for x in equations] == ["jit"]
