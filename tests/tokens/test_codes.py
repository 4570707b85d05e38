"""Rounding and scales: worked values, and every 16-bit input."""

import numpy as np
import pytest
from helpers import check, random_bytes, random_twin
from reference import BF16, F16, F32, PACKED, Spec

INF, NAN = np.inf, np.nan
NAMED = [*PACKED, "NVFP4"]


def store_and_read(kv, cache, values):
    slots = np.arange(len(values))
    cache = kv.store(cache, slots, values)
    return cache, kv.load_raw(cache, slots), kv.load(cache, slots, dtype=values.dtype)


def encoded(rng, format, values, dtype=F32, scale=1.0):
    """The bytes of the codes and the scales of one token, whose other values are zero."""
    spec = Spec(format, H=1, D=16, value_dim=0)
    twin = random_twin(rng, spec, 1)
    if spec.static:
        twin.scales[0][...] = scale
    token = np.zeros((1, 1, spec.D), dtype)
    token[0, 0, : len(values)] = values
    _, (codes, scales), _ = check(store_and_read, [twin], token)
    return np.asarray(codes).tobytes(), None if scales is None else np.asarray(scales).tobytes()


def float_hex(value):
    return np.float32(value).tobytes().hex()


@pytest.mark.parametrize(
    ("format", "scale", "values", "codes"),
    [
        ("e4m3/tensor", 1, [448, 464, 465, 1000, -1000, INF, NAN], "7E 7E 7E 7E FE 7E 7F"),
        ("e4m3", 1, [448, 464, 465, 1000, -1000, INF, NAN], "7E 7E 7E 7E FE 7E 7F"),
        ("e5m2/tensor", 1, [61440, INF, NAN], "7B 7B 7F"),
        ("e5m2", 1, [61440, INF, NAN], "7B 7B 7F"),
        ("e4m3/tensor", 1, [1.0625 + 2**-12], "39"),  # Rounding through float16 gives 38.
        ("e4m3/tensor", 7, [5.46875], "35"),  # Dividing gives 34.
        (
            "int8/tensor",
            1,
            [127, 0.5, 1.5, 2.5, 0.9, -0.9, 126.6, NAN, -INF],
            np.array([127, 0, 2, 2, 1, -1, 127, 0, -127], np.int8).tobytes().hex(),
        ),
        ("INDEX_FP4", 1, [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -5], "07 22 44 66 E8"),
    ],
)
def test_rounding_and_saturation(rng, format, scale, values, codes):
    assert encoded(rng, format, values, scale=scale)[0].startswith(bytes.fromhex(codes))


@pytest.mark.parametrize(
    ("format", "scales"),
    [
        ("DSV4_584", "69" * 8),
        ("DSV4_528", "69" * 16),
        ("INDEX_MXFP8", "69" * 4),
        ("INDEX_FP4", "01" * 4),
        ("INDEX_FP8", float_hex(2**-22)),
        ("e4m3/token", float_hex(np.float32(1e-6) / np.float32(448))),
    ],
)
def test_a_zero_token(rng, format, scales):
    codes, found = encoded(rng, format, [], BF16)
    assert not any(codes)
    assert found == bytes.fromhex(scales)


def test_a_zero_token_with_inline_scales(rng):
    row = bytes(512) + bytes.fromhex(float_hex(2**-13) * 4) + bytes(128)
    assert encoded(rng, "DSV32_656", [], BF16) == (row, None)


@pytest.mark.parametrize(
    ("format", "codes", "scales"),
    [
        ("INDEX_FP8", "48 D0 3A 7C", float_hex(0.25)),
        ("INDEX_MXFP8", "48 D0 3A 7C", "7D 69 69 69"),
        ("INDEX_FP4", "80 50", "84 01 01 01"),
    ],
)
def test_indexer_rows(rng, format, codes, scales):
    row, found = encoded(rng, format, [1, -2, 0.3, 100], BF16)
    assert (row.rstrip(b"\0"), found) == (bytes.fromhex(codes), bytes.fromhex(scales))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_subnormals_are_not_flushed(rng, dtype):
    codes, scales = encoded(rng, "INDEX_FP4", [2**-127], dtype)
    assert (codes[0], scales[0]) == (1, 1)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    "format",
    [
        *("f32", "f16", "bf16", "e4m3", "e5m2"),
        *("e4m3/tensor", "e5m2/head", "int8/tensor"),
        *("e4m3/token", "e5m2/token/pow2", "int8/token", "e4m3/block/pow2", "int8/block"),
        *NAMED,
    ],
)
def test_every_16_bit_pattern(rng, format, dtype):
    """In order, so that each sits among its like, and shuffled, among NaNs and infinities."""
    spec = Spec(format, H=1, D=128, value_dim=0)
    patterns = np.arange(65536, dtype=np.uint16)
    patterns = np.concatenate([patterns, rng.permutation(patterns)])
    count = -(-patterns.size // spec.D)
    values = np.resize(patterns, (count, 1, spec.D)).view(dtype)
    check(store_and_read, [random_twin(rng, spec, count // spec.S + 1)], values)


@pytest.mark.parametrize("format", ["bf16", "f16", "e4m3", "e5m2/tensor", "int8/token", *NAMED])
def test_float32_of_every_magnitude(rng, format):
    """Each token has its own exponent, from subnormal to the largest, and some special values."""
    spec = Spec(format, H=1, D=128, value_dim=0)
    exponents = np.maximum(
        np.arange(255)[:, None, None] - rng.integers(8, size=(255, 1, spec.D)), 0
    )
    bits = random_bytes(rng, exponents.shape, np.uint32) & 0x807FFFFF
    values = (bits | exponents.astype(np.uint32) << 23).view(F32)
    values[::3, 0, 5:9] = [INF, -INF, NAN, -0.0]
    values[100], values[101] = NAN, -INF
    check(store_and_read, [random_twin(rng, spec, 64)], values)


@pytest.mark.parametrize("format", ["e4m3/token", "e5m2/block", "int8/head", *NAMED])
def test_any_stored_bytes_load_in_every_float_dtype(rng, format):
    def program(kv, cache, slots):
        return cache, [kv.load(cache, slots, dtype=dtype) for dtype in (F32, F16, BF16)]

    check(program, [random_twin(rng, Spec(format, H=2, D=64), 128)], np.arange(512))
