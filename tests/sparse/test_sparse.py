"""The hot buffer equals a sequential model, data included."""

import functools
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from helpers import assert_bytes, assert_same, make, random_values, row_of, stacked
from hypothesis import given
from hypothesis import strategies as st
from reference import Spec
from reference import sparse as model
from sparse_helpers import assert_same_results, check_swap_in, random_hot, random_indices
from specs import ODD, REALISTIC

import jaxkv
from jaxkv import sparse


def check_resolve(rng, entries, width, group_size=1, lru=np.int32):
    length = 2 * entries + 3
    hot = random_hot(rng, 4, entries, length, lru=lru)
    host_slots = random_indices(rng, 10**6, 4, length)
    lengths = rng.permutation([length, length - 1, rng.integers(entries + 2), length])
    requests = rng.permutation([3, 0, 1, 4])
    resolve = jax.jit(functools.partial(sparse.resolve, group_size=group_size))
    for _ in range(2):
        args = hot, random_indices(rng, length // group_size + 1, 4, width), lengths, host_slots
        result = resolve(*args, requests=requests)
        assert_same_results(result, model.resolve(*args, requests=requests, group_size=group_size))
        hot = result.hot


# Each side of every size at which the GPU changes kernel, or moves its table out of shared memory.
@pytest.mark.parametrize(
    ("entries", "width", "group_size", "lru"),
    [
        (1, 1, 1, np.int32),
        (31, 31, 1, np.int16),
        (33, 11, 3, np.int32),
        (1025, 1025, 1, np.int32),
        (4096, 2048, 1, np.int32),
        (4096, 2049, 1, np.int16),
        (4097, 16, 128, np.int32),
        (8192, 4096, 1, np.int32),
        (8192, 4097, 1, np.int32),
        (8193, 4096, 1, np.int16),
        (32768, 5, 1, np.int32),
        (32768, 32768, 1, np.int16),
    ],
)
def test_sizes(rng, entries, width, group_size, lru):
    check_resolve(rng, entries, width, group_size, lru)


@given(st.data(), st.integers(1, 300), st.sampled_from([np.int16, np.int32]), st.integers(0, 999))
def test_any_size(data, entries, lru, seed):
    group_size = data.draw(st.integers(1, min(entries, 7)))
    width = data.draw(st.integers(1, entries // group_size))
    check_resolve(np.random.default_rng(seed), entries, width, group_size, lru)


@pytest.mark.parametrize(
    "spec", [s for s in ODD[::3] + REALISTIC[::4] if s.per != "block"], ids=str
)
def test_formats_and_layouts(rng, spec):
    check_swap_in(rng, spec)


@pytest.mark.parametrize(
    ("spec", "changes"),
    [
        (Spec(L=3), {"layout": "PAGE_MAJOR", "S": 7}),
        (Spec("int8/token", "X_PACKED_ASM", S=16, L=2), {"layout": "NHD", "S": 1}),
        (Spec("bf16", "HND"), {"layout": "X_PACKED", "L": 2}),
        (Spec("DSV4_584", S=64), {"S": 3}),
    ],
    ids=str,
)
def test_a_host_cache_of_another_shape(rng, spec, changes):
    check_swap_in(rng, spec, spec.but(**changes), group_size=2)


def test_more_misses_than_warps(rng):
    check_swap_in(rng, Spec(S=16, H=1, D=8, value_dim=0), entries=4097, width=4000)


def test_more_rows_than_a_gpu_runs_at_once(rng):
    spec, rows = Spec(S=16, H=1, D=8, value_dim=0), 1500
    (cache, twin), (host, host_twin) = make(rng, spec, rows), make(rng, spec, 9, "pinned_host")
    hot, host_slots = random_hot(rng, rows, 15, 40), random_indices(rng, 144, rows, 40)
    args = hot, random_indices(rng, 40, rows, 9), rng.integers(41, size=rows), host_slots
    assert_same_results(sparse.swap_in(host, cache, *args), model.swap_in(host_twin, twin, *args))


def test_1000_steps_of_growing_and_recycled_rows(rng):
    """Each step stores a token for each row, swaps in, and reads what it selected."""
    spec, rows, entries, limit = Spec("int8/token", H=2), 3, 12, 60
    (cache, twin), (host, host_twin) = make(rng, spec, 10), make(rng, spec, 45, "pinned_host")
    host_slots = rng.permutation(rows * limit).reshape(rows, -1).astype(np.int32)
    entry_slots = rng.permutation(40)[:39].reshape(rows, -1).astype(np.int32)

    def step(kv, hot_kv, state, x):
        host, cache, hot = state
        hot = hot_kv.reset(hot, x["recycled"], x["lengths"])
        host = kv.store(host, x["prompt_on_host"], *x["prompt"])
        cache = kv.store(cache, x["prompt_on_device"], *x["prompt"])
        newest = hot_kv.newest_slots(hot, x["lengths"], requests=x["requests"])
        cache = kv.store(cache, newest, *x["token"])
        cache, hot, slots = hot_kv.swap_in(
            host, cache, hot, x["selected"], x["lengths"], host_slots, requests=x["requests"]
        )
        host = kv.transfer_tokens(cache, host, newest, x["token_on_host"])
        return (host, cache, hot), (slots, kv.load_raw(cache, slots))

    jitted = jax.jit(functools.partial(step, jaxkv, sparse), donate_argnums=0)
    state = host, cache, sparse.hot_buffer(entry_slots)
    expected_state = host_twin, twin, model.hot_buffer(entry_slots)
    lengths, positions, results, expected = np.full(rows, limit), np.arange(20), [], []
    for _ in range(1000):
        requests = rng.permutation(rows)
        active = rng.random(rows) < 0.9
        recycled = active & (lengths[requests] >= rng.integers(30, limit, rows))
        lengths[requests[recycled]] = rng.integers(20, size=recycled.sum())
        lengths[requests[active]] += 1
        now, table = lengths[requests], host_slots[requests]
        in_prompt = recycled[:, None] & (positions < now[:, None] - 1)
        on_device = entry_slots[requests][:, positions % entries]
        selected = rng.integers(-1, now[:, None] + 1, (rows, 7))
        x = {
            "requests": np.where(active, requests, -1),
            "recycled": np.where(recycled, requests, -1),
            "lengths": now,
            "selected": selected,
            "prompt": random_values(rng, spec, in_prompt.shape),
            "prompt_on_host": np.where(in_prompt, table[:, :20], -1),
            "prompt_on_device": np.where(in_prompt & (now[:, None] <= entries), on_device, -1),
            "token": random_values(rng, spec, (rows,)),
            "token_on_host": np.where(active, table[range(rows), now - 1], -1),
        }
        state, result = jitted(state, x)
        expected_state, (slots, _) = step(reference, model, expected_state, x)
        # The host holds the truth, so a stale entry or the last request's data would show.
        truth = np.where(slots >= 0, np.take_along_axis(table, selected % limit, 1), -1)
        results.append(result)
        expected.append((slots, reference.load_raw(host_twin, truth)))
    assert_bytes(stacked(jax.device_get(results)), stacked(expected))
    assert_same_results(state, expected_state)


def test_layers_share_a_selection_through_resolve(rng):
    spec = Spec("e4m3/token", L=3)
    (cache, twin), (host, host_twin) = make(rng, spec, 6), make(rng, spec, 9, "pinned_host")
    hot = random_hot(rng, 2, 8, 30)
    args = random_indices(rng, 30, 2, 6), [30, 20], random_indices(rng, 36, 2, 30)
    result = sparse.resolve(hot, *args)
    cache = jaxkv.transfer_tokens(host, cache, result.src_slots, result.dst_slots)
    assert_same(cache, reference.transfer_tokens(host_twin, twin, *model.resolve(hot, *args)[2:]))


@pytest.mark.parametrize(("entries", "width"), [(33, 33), (4096, 2048), (9000, 5000)])
@pytest.mark.parametrize("fault", ["wild", "repeated"])
def test_garbage_in_one_request_disturbs_no_other(rng, entries, width, fault):
    spec, length = Spec(S=16, H=1, D=4, value_dim=0), 2 * entries
    cache, twin = make(rng, spec, 3 * entries // 16 + 2)
    host, host_twin = make(rng, spec, length // 16 + 1, "pinned_host")
    hot = random_hot(rng, 3, entries, length)
    selected = random_indices(rng, length, 3, width)
    args = selected, [length] * 3, random_indices(rng, length, 3, length)
    twin, expected_hot, expected = model.swap_in(host_twin, twin, hot, *args, requests=[0, -1, 2])

    own, garbage = hot.slots[1].copy(), rng.integers(-(2**31), 2**31, (2, entries))
    garbage = garbage if fault == "wild" else [rng.choice(selected[1, :3], entries), garbage[1] % 5]
    for array, values in zip(hot, [*garbage, own | rng.choice([-(2**31), 2**30], own.shape)]):
        array[1] = np.where(rng.random(len(values)) < 0.8, values, array[1])
    cache, hot, slots = sparse.swap_in(host, cache, hot, *args)
    for row in (0, 2):
        assert_bytes(row_of((*hot, slots), row), row_of((*expected_hot, expected), row))
    others = np.setdiff1d(np.arange(twin.num_slots), own)
    assert_bytes(jaxkv.load(cache, others), reference.load(twin, others))


@pytest.mark.long_context
def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/sparse_decode.py"))["main"]()
    reports = re.findall(r"attention is identical; (\d+) of (\d+)", capsys.readouterr().out)
    assert len(reports) == 3
    assert all(0 < int(misses) < int(chosen) / 4 for misses, chosen in reports)
