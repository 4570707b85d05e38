"""Long runs of a serving step lose no byte and leak no memory."""

import concurrent.futures
import gc
import pathlib
import resource

import jax
import numpy as np
import pytest
import reference
from helpers import (
    assert_same,
    make,
    outputs_of,
    put,
    random_values,
    stacked,
    start_program,
)
from reference import Spec

import jaxkv

SPEC = Spec(L=2, S=4, H=2, D=16)
BLOCKS, ROUND = 16, 250
REQUESTS, ENTRIES, CONTEXT = 2, 8, 32

# Offloads go to the first `BLOCKS` host blocks. Long contexts lie behind them and never change.
HOST_SLOTS = BLOCKS * SPEC.S + np.arange(REQUESTS * CONTEXT, dtype=np.int32).reshape(REQUESTS, -1)


def plan(rng):
    """The inputs of `ROUND` steps."""

    def distinct(limit, *shape):
        return rng.random((ROUND, *shape[:-1], limit)).argsort()[..., : shape[-1]].astype(np.int32)

    return {
        "slots": distinct(BLOCKS * SPEC.S, 2, 6),
        "blocks": distinct(BLOCKS, 6, 3),
        "selected": distinct(CONTEXT - 1, REQUESTS, 5),
        "layer": rng.integers(2, size=ROUND, dtype=np.int32),
        "rows": random_values(rng, SPEC, (ROUND, 6), reference.F32),
    }


def serve(kv, cache, host, x):
    def step(cache):
        cache = kv.store(cache, x["slots"][0], *x["rows"], layer=x["layer"])
        cache = kv.copy_blocks(cache, x["blocks"][0], x["blocks"][1])
        return cache, kv.load(cache, x["slots"][1], layer=x["layer"])

    moves = {"offload": tuple(x["blocks"][2:4]), "restore": tuple(x["blocks"][4:6])}
    cache, host, loaded = kv.with_transfers(step, cache, host, **moves)
    return cache, kv.transfer_tokens(cache, host, *x["slots"]), loaded


def serve_and_swap_in(state, inputs):
    at, cache, host, window, hot = state
    x = jax.tree.map(lambda leaf: leaf[at], inputs)
    cache, host, loaded = serve(jaxkv, cache, host, x)
    lengths = np.full(REQUESTS, CONTEXT)
    window, hot, slots = jaxkv.sparse.swap_in(
        host, window, hot, x["selected"], lengths, HOST_SLOTS, layer=x["layer"]
    )
    swapped = jaxkv.load(window, slots, layer=x["layer"])
    return ((at + 1) % ROUND, cache, host, window, hot), (loaded, swapped)


def expected_round(twin, host, inputs):
    results = []
    for at in range(ROUND):
        x = jax.tree.map(lambda leaf, at=at: leaf[at], inputs)
        loaded = serve(reference, twin, host, x)[2]
        sources = np.take_along_axis(HOST_SLOTS, x["selected"], 1)
        results.append((loaded, reference.load(host, sources, layer=x["layer"])))
    return stacked(results)


def run_rounds(rng, step, rounds):
    """Runs `ROUND` steps at a time without waiting, checks all that they read, and yields."""
    cache, twin = make(rng, SPEC, BLOCKS)
    host_blocks = BLOCKS + HOST_SLOTS.size // SPEC.S
    host, host_twin = make(rng, SPEC.but(layout="PAGE_MAJOR"), host_blocks, "pinned_host")
    entries = np.arange(REQUESTS * (ENTRIES + 1)).reshape(REQUESTS, -1)
    hot = jaxkv.sparse.hot_buffer(entries, num_layers=SPEC.L)
    hot = jaxkv.sparse.reset(hot, np.arange(REQUESTS), np.full(REQUESTS, CONTEXT))
    state = put(np.int32(0)), cache, host, make(rng, SPEC, BLOCKS)[0], put(hot)
    for _ in range(rounds):
        inputs, results = plan(rng), []
        on_device = put(inputs)
        for _ in range(ROUND):
            state, result = step(state, on_device)
            results.append(result)
        expected = expected_round(twin, host_twin, inputs)
        assert_same(stacked(jax.device_get(results)), expected)
        yield
    assert_same(state[1:3], (twin, host_twin))


def memory_in_use():
    """Bytes on the device, and resident on the host."""
    gc.collect()
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return jax.devices()[0].memory_stats()["bytes_in_use"], pages * resource.getpagesize()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("graphs", ["FUSION,CUSTOM_CALL", ""], ids=["graphs", "no graphs"])
def test_10000_steps(rng, graphs):
    options = {"xla_gpu_enable_command_buffer": graphs, "xla_gpu_graph_min_graph_size": 1}
    step = jax.jit(serve_and_swap_in, donate_argnums=0, compiler_options=options)
    rounds = run_rounds(rng, step, 10000 // ROUND)
    early, late = (memory_in_use() for n, _ in enumerate(rounds) if n in (4, 39))
    assert late[0] - early[0] < 2**20
    assert late[1] - early[1] < 2**25


def test_two_threads_with_two_caches(rng):
    step = jax.jit(serve_and_swap_in, donate_argnums=0)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda rng: list(run_rounds(rng, step, 3)), rng.spawn(2)))


@pytest.mark.gpu
@pytest.mark.large
def test_a_pool_that_fills_most_of_the_card():
    assert float(*outputs_of(start_program("full_card"))) > 0.85
