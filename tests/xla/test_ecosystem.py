"""jaxkv with the rest of JAX: several processes, cached and exported programs, and Flax."""

import functools
import socket

import jax
import numpy as np
import pytest
import reference
from helpers import (
    assert_bytes,
    assert_same,
    make,
    outputs_of,
    random_twin,
    random_values,
    start_program,
    wild,
)
from mesh_helpers import make_mesh, sharded
from reference import Spec
from specs import KINDS

import jaxkv


def test_two_processes_share_a_sharded_cache():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    first, second = outputs_of(*(start_program("two_processes", n, port) for n in range(2)))
    assert "first heads 0 2" in first
    assert "first heads 4 6" in second


def test_a_new_process_runs_a_step_from_the_compilation_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    cold, warm = (int(*outputs_of(start_program("cached_compile", tmp_path))) for _ in range(2))
    assert cold == 0
    assert warm > 0


@pytest.mark.parametrize(("mode", "option"), [("Explicit", False), ("Auto", True)])
def test_the_compilation_cache_on_a_mesh(tmp_path, monkeypatch, mode, option):
    """With Auto axes, the key holds an address in the process unless an option leaves it out."""
    monkeypatch.setenv("JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY", str(option))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    runs = [int(*outputs_of(start_program("cached_on_a_mesh", tmp_path, mode))) for _ in range(2)]
    assert runs == [0, 1]


@pytest.mark.parametrize("mode", ["Explicit", "shard_map", "Auto"])
def test_export_on_a_mesh_works_but_for_auto_axes(rng, mode):
    mesh, twin = make_mesh(mode), random_twin(rng, Spec(H=4), 5)
    cache, step = sharded(twin, mesh), functools.partial(jaxkv.zero_blocks, blocks=[1])
    if mode == "shard_map":
        specs = jaxkv.partition_specs(cache, head_axis="model")
        step = jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=specs)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxkv_move")]
    export = jax.export.export(jax.jit(step), platforms=["cpu"], disabled_checks=allowed)
    with jax.set_mesh(mesh):
        if mode == "Auto":
            with pytest.raises(NotImplementedError, match="host_callbacks"):
                export(cache)
        else:
            assert_same(jax.jit(export(cache).call)(cache), reference.zero_blocks(twin, [1]))


@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_an_exported_step(rng, spec):
    def step(kv, cache, other, slots, values):
        def write(cache):
            cache = kv.copy_blocks(kv.store(cache, slots, *values, layer=1), [0, 1], [1, 2])
            return kv.zero_blocks(cache, [3]), None

        cache, other, _ = kv.with_transfers(write, cache, other, offload=([0], [4]))
        return cache, other, kv.load(cache, slots, layer=1)

    (cache, twin), (other, other_twin) = make(rng, spec, 5), make(rng, spec, 5)
    slots = wild(rng, 20, 6)
    values = random_values(rng, spec, slots.shape)
    targets = map(jax.export.DisabledSafetyCheck.custom_call, jaxkv.build_info()["ffi_targets"])
    export = jax.export.export(jax.jit(lambda *a: step(jaxkv, *a)), disabled_checks=list(targets))
    pytest.importorskip("flatbuffers")
    program = jax.export.deserialize(export(cache, other, slots, values).serialize())
    result = program.call(cache, other, slots, values)
    assert_same(result, step(reference, twin, other_twin, slots, values))


STRICT_MODES = {
    "checks": lambda: jax.enable_checks(True),
    "leaks": jax.checking_leaks,
    "ranks": lambda: jax.numpy_rank_promotion("raise"),
    "dtypes": lambda: jax.numpy_dtype_promotion("strict"),
}


@pytest.mark.parametrize("mode", STRICT_MODES)
def test_strict_modes_of_jax_change_nothing(rng, mode):
    def step(cache, host, tables, lengths, x):
        cache = jaxkv.store(cache, jaxkv.slots_for(tables, lengths[:, None] - 1, 4), x, x, layer=1)
        cache = jaxkv.copy_blocks(jaxkv.zero_blocks(cache, [5]), [0], [4], disjoint=True)
        hot = jaxkv.sparse.hot_buffer([[20, 21, 22]], num_layers=2)
        hot = jaxkv.sparse.reset(hot, [0], [9])
        cache, *rest = jaxkv.sparse.swap_in(host, cache, hot, [[1]], [9], [range(9)], layer=0)
        rest += jaxkv.sparse.newest_slots(hot, [9]), jaxkv.convert(cache, format=np.float32)
        return cache, (rest, jaxkv.attend(x, cache, tables, lengths, layer=1, soft_cap=2.0))

    def program(cache, host, *args):
        return jaxkv.with_transfers(step, cache, host, host, *args, offload=([0], [1]))

    spec = Spec("e4m3/head", L=2)
    args = *(make(rng, spec, 6)[0] for _ in range(2)), np.array([[0, 1]]), np.array([6])
    args += (random_values(rng, spec, (1, 1))[0],)
    with STRICT_MODES[mode]():
        result = jax.jit(program)(*args)
    assert_bytes(result, jax.device_get(jax.jit(program)(*args)))


def test_a_flax_module_holds_a_cache(rng):
    # Flax uses JAX's private modules, so it may not import with the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Layer(nnx.Module):
        def __init__(self, cache):
            self.cache = nnx.Cache(cache)

        def __call__(self, slots, key, value):
            self.cache.set_value(jaxkv.store(self.cache.get_value(), slots, key, value))
            return jaxkv.load(self.cache.get_value(), slots)

    cache, twin = make(rng, Spec("int8/token"), 5)
    layer, step = Layer(cache), nnx.jit(Layer.__call__, donate_argnums=0)
    for slots in np.arange(6).reshape(2, 3):
        values = random_values(rng, twin.spec, slots.shape)
        reference.store(twin, slots, *values)
        assert_same(step(layer, slots, *values), reference.load(twin, slots))
    assert_same(layer.cache.get_value(), twin)


def test_an_exported_program_with_a_hot_buffer():
    pytest.importorskip("flatbuffers")
    hot, host_slots = jaxkv.sparse.hot_buffer([[4, 5, 6]]), np.arange(8)[None]
    resolve = jax.jit(lambda hot: jaxkv.sparse.resolve(hot, [[1, 3]], [8], host_slots))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxkv_resolve")]
    exported = jax.export.export(resolve, disabled_checks=allowed)(hot)
    assert jax.export.deserialize(exported.serialize()).call(hot).slots.tolist() == [[5, 4]]
