"""Stores and loads in every layout and format, against the reference."""

import itertools

import jax
import numpy as np
import pytest
import reference
from helpers import check, distinct, random_bytes, random_twin, random_values, wild
from reference import BF16, F16, F32, PACKED, Spec
from specs import KINDS, REALISTIC, SMALL_POOLS, odd


def store_then_load(kv, cache, writes, reads, values, layer=None):
    cache = kv.store(cache, writes, *values, layer=layer)
    return cache, kv.load(cache, reads, layer=layer), kv.load_raw(cache, reads, layer=layer)


@pytest.mark.parametrize(("spec", "num_blocks"), SMALL_POOLS, ids=str)
def test_every_layout_and_format(rng, spec, num_blocks):
    twin = random_twin(rng, spec, num_blocks)
    writes = wild(rng, twin.num_slots, twin.num_slots // 2)
    reads = wild(rng, twin.num_slots, twin.num_slots)
    values = random_values(rng, spec, writes.shape)
    check(store_then_load, [twin], writes, reads, values, 1 if spec.L else None)


@pytest.mark.parametrize("spec", REALISTIC, ids=str)
def test_prompts_and_scattered_tokens_at_real_sizes(rng, spec):
    """Whole blocks, a prompt that starts and ends inside one, then random slots."""
    twin = random_twin(rng, spec, 1536 // spec.S)
    blocks = rng.permutation(twin.num_blocks)
    in_order = (blocks[:, None] * spec.S + np.arange(spec.S)).ravel()
    scattered = rng.permutation([*rng.permutation(in_order[700:])[:330], -1, 1536, 2**31 - 1])
    slots = np.concatenate([in_order[:512], in_order[515:700], scattered]).astype(np.int32)
    check(store_then_load, [twin], slots, slots, random_values(rng, spec, slots.shape))


@pytest.mark.parametrize("count", [1, 64])
@pytest.mark.parametrize("format", ["bf16", "e4m3/head", "int8/token", "e4m3/block", "DSV4_528"])
def test_decode_sized_batches(rng, format, count):
    spec = Spec(format, S=16, H=8, D=128, L=2)
    slots = distinct(rng, 128, count)
    values = random_values(rng, spec, slots.shape)
    check(store_then_load, [random_twin(rng, spec, 8)], slots, slots, values, 1)


@pytest.mark.large
@pytest.mark.parametrize(
    "spec",
    [
        *(Spec(name, S=64) for name in PACKED),
        *(
            Spec(name, S=64, H=2, D=32)
            for name in ("e5m2/head", "e4m3/token", "int8/block", "NVFP4")
        ),
    ],
    ids=str,
)
def test_65536_tokens_in_2333_blocks(rng, spec):
    twin = random_twin(rng, spec, 2333)
    slots = distinct(rng, twin.num_slots, 65536)
    choice = rng.integers(1021, size=65536)
    values = tuple(rows[choice] for rows in random_values(rng, spec, (1021,)))
    check(store_then_load, [twin], slots, slots[::7], values)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    list(zip([*PACKED, "e4m3/token/pow2", "e4m3/block/pow2"], itertools.cycle([BF16, F16, F32]))),
)
def test_a_load_in_which_threads_take_several_rows(rng, name, dtype):
    """As they do from 2,048 to 4,096 chunks of 16 values for each multiprocessor."""
    spec = Spec(name, S=64, L=2, H=1, D=80, value_dim=0)
    twin = random_twin(rng, spec, 5)
    count = 2500 * 16 * jax.devices()[0].core_count // spec.widths[0] | 1
    slots = rng.integers(-9, twin.num_slots + 9, count, np.int32)
    check(lambda kv, cache: (cache, kv.load(cache, slots, layer=1, dtype=dtype)), [twin])


@pytest.mark.parametrize("layout", ["NHD", "X_PACKED"])
@pytest.mark.parametrize("format", ["f32", "f16", "bf16", "e4m3", "e5m2", "int8/token"])
def test_float_inputs_and_outputs_of_any_width(rng, format, layout):
    spec = Spec(format, layout, L=3, D=32)

    def program(kv, cache, slots, inputs):
        for layer, values in enumerate(inputs):
            cache = kv.store(cache, slots, *values, layer=layer)
        everything = np.arange(-1, 21)
        return cache, [kv.load(cache, everything, layer=0, dtype=d) for d in (F32, F16, BF16)]

    inputs = [list(random_bytes(rng, (2, 9, 3, 32), dtype)) for dtype in (F32, F16, BF16)]
    check(program, [random_twin(rng, spec, 5)], wild(rng, 20, 4), inputs)


@pytest.mark.parametrize("format", ["bf16", "e4m3/token"])
def test_key_and_value_may_differ_in_dtype(rng, format):
    spec, slots = Spec(format), distinct(rng, 20, 6)
    values = random_values(rng, spec, (6,), F32)[0], random_values(rng, spec, (6,), F16)[1]
    check(store_then_load, [random_twin(rng, spec, 5)], slots, slots, values)


@pytest.mark.parametrize("layout", ["NHD", "X_PACKED_ASM"])
@pytest.mark.parametrize("format", ["int8", "int16", "int32", "int64", "float64"])
def test_plain_dtypes_of_one_to_eight_bytes(rng, format, layout):
    spec = odd(format, layout, L=None)
    twin = random_twin(rng, spec, 7)
    slots = wild(rng, twin.num_slots, 9)
    with jax.enable_x64(True):
        check(store_then_load, [twin], slots, slots, random_values(rng, spec, slots.shape))


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 4), (0,), (3, 0)], ids=str)
@pytest.mark.parametrize("format", ["bf16", "int8/block", "INDEX_FP4"])
def test_slots_of_any_shape(rng, format, shape):
    spec = Spec(format)
    slots = distinct(rng, 20, int(np.prod(shape))).reshape(shape)
    values = random_values(rng, spec, shape)
    check(store_then_load, [random_twin(rng, spec, 5)], slots, slots, values)


@pytest.mark.parametrize("format", ["bf16", "e4m3/token", "DSV32_656"])
def test_a_single_head_needs_no_axis(rng, format):
    spec, slots = Spec(format, H=1), distinct(rng, 20, 6).reshape(2, 3)
    values = [x[..., 0, :] for x in random_values(rng, spec, slots.shape)]
    check(store_then_load, [random_twin(rng, spec, 5)], slots, slots, values)


@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_a_host_cache_is_stored_to_and_loaded_from(rng, spec):
    twin, slots = random_twin(rng, spec, 5), wild(rng, 20, 9)
    values = random_values(rng, spec, slots.shape)
    check(store_then_load, [twin], slots, slots, values, 2, memories=["pinned_host"])


@pytest.mark.parametrize(
    "spec",
    [
        odd("bf16", "X_PACKED"),
        odd("e4m3/head", "HND"),
        odd("int8/token", "HEAD_MAJOR"),
        odd("e5m2/token", "X_PACKED_ASM"),
        odd("e4m3/token", "PAGE_MAJOR"),
        odd("NVFP4", "HND_INTERLEAVED"),
        *(odd(name) for name in PACKED),
        Spec("e4m3/token", S=16, H=8, D=128, L=2),
        Spec("DSV4_584", S=64, L=2),
    ],
    ids=str,
)
def test_store_raw_keeps_the_bytes_it_is_given(rng, spec):
    def program(kv, cache, slots, raw):
        return kv.store_raw(cache, slots, *raw, layer=1)

    twin, other = random_twin(rng, spec, 7), random_twin(rng, spec, 7)
    slots = wild(rng, twin.num_slots, twin.num_slots // 2)
    raw = reference.load_raw(other, rng.integers(twin.num_slots, size=slots.shape), layer=0)
    check(program, [twin], slots, [raw] if spec.value_dim == 0 else raw)
