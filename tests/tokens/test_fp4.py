"""FP4 with e4m3 scales, and DeepSeek-V4.1's rows: worked values, and every rounding boundary."""

import numpy as np
import pytest
from helpers import check, make, random_twin
from reference import BF16, E4M3, F16, F32, Spec

import jaxkv

SCALES = np.arange(1, 127, dtype=np.uint8).view(E4M3).astype(F32)
MIDPOINTS = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], F32)


def stored(rng, format, values):
    """`load_raw` and `load` of values that fill tokens in order, and end in zeros."""

    def program(kv, cache, rows):
        slots = np.arange(len(rows))
        cache = kv.store(cache, slots, rows)
        return cache, kv.load_raw(cache, slots), kv.load(cache, slots, dtype=F32)

    spec = Spec(format, H=1, D=64, value_dim=0)
    rows = np.pad(values.ravel(), (0, -values.size % spec.D)).reshape(-1, 1, spec.D)
    return check(program, [random_twin(rng, spec, len(rows) // spec.S + 1)], rows)[1:]


def with_neighbours(x, dtype):
    """Along a new last axis: positive `x`, and the two values of `dtype` on each side of it."""
    bits = x.astype(dtype).view(f"i{dtype.itemsize}")
    return (bits[..., None] + np.arange(-2, 3, dtype=bits.dtype)).view(dtype)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_worked_groups(rng, dtype):
    values = np.repeat([6, 96, 0, 3000], 16).astype(dtype)
    codes, scales = bytes.fromhex("77" * 16 + "00" * 8 + "77" * 8), bytes.fromhex("38 58 01 7E")
    raw, loaded = stored(rng, "NVFP4", values)
    assert [np.asarray(x).tobytes() for x in raw] == [codes, scales]
    assert loaded[0, 0, ::16].tolist() == [6, 96, 0, 2688]
    (row, apart), _ = stored(rng, "DSV41_288", values)
    assert (np.asarray(row).tobytes(), apart) == (codes + bytes(224) + scales + b"\1" * 28, None)


def test_a_row_of_528_bytes_ends_in_its_scales(rng):
    (row, apart), _ = stored(rng, "DSV41_528", np.array([1, -2, 0.3, 100], BF16))
    codes, scales = bytes.fromhex("48 D0 3A 7C") + bytes(508), bytes.fromhex("7D" + "72" * 15)
    assert (np.asarray(row).tobytes(), apart) == (codes + scales, None)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("format", ["NVFP4", "DSV41_288"])
def test_values_at_and_beside_every_midpoint_of_codes_under_every_scale(rng, format, dtype):
    """Multiplying by `1 / scale` rounds some of these the other way."""
    near = with_neighbours(SCALES[:, None] * MIDPOINTS, dtype)
    others = np.broadcast_to(np.array([np.inf, -np.inf, np.nan, -np.nan, -0.0], dtype), near.shape)
    largest = np.broadcast_to(6 * SCALES[:, None, None], (*near.shape[:2], 1)).astype(dtype)
    stored(rng, format, np.concatenate([largest, near, -near, others], -1))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_maxima_at_and_beside_every_midpoint_of_scales(rng, dtype):
    largest = with_neighbours(3 * (SCALES[:-1] + SCALES[1:]), dtype)
    stored(rng, "NVFP4", np.repeat(largest, 16))


@pytest.mark.parametrize(
    ("columns", "dtype", "error", "message"),
    [
        (32, E4M3, ValueError, r"codes must be slots.shape \+ \(H, 16\)"),
        (16, np.uint8, TypeError, r"scales must be float8_e4m3fn.*\.view\(\)"),
        (16, F32, TypeError, r"scales must be float8_e4m3fn.*\.astype\(\)"),
    ],
)
def test_store_raw_names_the_fix(rng, columns, dtype, error, message):
    raw = np.zeros((2, columns), np.uint8), np.zeros((2, 2), dtype)
    with pytest.raises(error, match=message):
        jaxkv.store_raw(make(rng, Spec("NVFP4", H=2, D=32), 1)[0], 0, raw, raw)
