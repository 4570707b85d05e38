"""Rounding to codes, and the recipe for scales. All arithmetic is float32."""

import ml_dtypes
import numpy as np

F32, F16, BF16 = np.dtype("float32"), np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
E2M1, UE8M0 = np.dtype(ml_dtypes.float4_e2m1fn), np.dtype(ml_dtypes.float8_e8m0fnu)
INT8 = np.dtype("int8")

QMAX = {E4M3: 448, E5M2: 57344, INT8: 127, E2M1: 6}

# Overflow, underflow and NaN are ordinary cases here.
quiet = np.errstate(all="ignore")


@quiet
def encode(x, dtype):
    """Nearest, ties to even, saturating."""
    clipped = np.clip(x.astype(F32), -QMAX[dtype], QMAX[dtype])
    codes = (np.rint(clipped) if dtype == INT8 else clipped).astype(dtype)
    codes.view(np.uint8)[np.isnan(clipped)] = 0x7F if dtype in (E4M3, E5M2) else 0
    return codes


@quiet
def cast(x, dtype):
    """Values keep their bits in their own dtype. Otherwise FP8 saturates, and NaN is all ones."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if dtype in (E4M3, E5M2):
        return encode(x, dtype)
    return round_to(x.astype(F32), dtype)


@quiet
def round_to(x, dtype):
    result = x.astype(dtype)
    result.view(f"i{result.itemsize}")[np.isnan(x)] = 2 ** (8 * result.itemsize - 1) - 1
    return result


@quiet
def scale_of(x, dtype, floor, power_of_two, axis=-1):
    """The scale of each group of values along `axis`, which is kept."""
    x = x.astype(F32)
    amax = np.where(np.isfinite(x), np.abs(x), 0).max(axis, keepdims=True)
    scale = np.maximum(amax, np.float32(floor)) / np.float32(QMAX[dtype])
    if power_of_two:
        return ((scale.view(np.uint32) + 0x7FFFFF) & 0x7F800000).view(F32)
    return scale


@quiet
def quantize(x, scale, dtype):
    return encode(x.astype(F32) * (np.float32(1) / scale), dtype)


@quiet
def quantize_fp4(groups):
    """The e2m1 codes of groups of values along the last axis, and each group's e4m3 scale."""
    x = groups.astype(F32)
    amax = np.where(np.isfinite(x), np.abs(x), 0).max(-1, keepdims=True)
    scales = np.clip(amax / np.float32(6), np.float32(2**-9), np.float32(448)).astype(E4M3)
    return encode(x / scales.astype(F32), E2M1), scales[..., 0]


@quiet
def dequantize(codes, scale, dtype):
    return round_to(codes.astype(F32) * scale.astype(F32), dtype)


@quiet
def grow(codes, old, new):
    """The codes and the scale after doubling `old` until it reaches `new`."""
    doublings = next(k for k in range(300) if float(old) * 2.0**k >= new)
    return encode(np.ldexp(codes.astype(F32), -doublings), codes.dtype), np.ldexp(old, doublings)


def to_bytes(codes):
    """The bytes of the last axis. Two e2m1 codes share one, the even element in the low nibble."""
    raw = np.ascontiguousarray(codes).view(np.uint8)
    return raw[..., 0::2] | (raw[..., 1::2] << 4) if codes.dtype == E2M1 else raw


def from_bytes(raw, dtype):
    if dtype == E2M1:
        raw = np.stack([raw & 15, raw >> 4], -1).reshape(*raw.shape[:-1], 2 * raw.shape[-1])
    return np.ascontiguousarray(raw).view(dtype)
