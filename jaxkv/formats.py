"""Quantized formats. Pass one as `CacheSpec(format=...)`, where a plain dtype also does."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

__all__ = [
    "DSV4_528",
    "DSV4_584",
    "DSV32_656",
    "DSV41_288",
    "DSV41_528",
    "INDEX_FP4",
    "INDEX_FP8",
    "INDEX_MXFP8",
    "NVFP4",
    "Scaled",
]


@dataclasses.dataclass(frozen=True, repr=False)
class Scaled:
    """One-byte codes with float32 scales, in any layout.

    Attributes:
        dtype: `float8_e4m3fn`, `float8_e5m2` or `int8`.
        per: `"tensor"` and `"head"` scales are static: you give them to `allocate`. `"token"` and
            `"block"` scales are computed by `store`, one for each head.
        power_of_two: Raises computed scales to a power of two.
    """

    dtype: Any
    per: Literal["tensor", "head", "token", "block"]
    power_of_two: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        dtype = np.dtype(self.dtype)
        if dtype not in (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8):
            raise ValueError(f"dtype must be float8_e4m3fn, float8_e5m2 or int8, got {dtype}")
        if self.per not in ("tensor", "head", "token", "block"):
            raise ValueError(f"per must be 'tensor', 'head', 'token' or 'block', got {self.per!r}")
        object.__setattr__(self, "dtype", dtype)

    def __repr__(self) -> str:
        return f"Scaled({self.dtype}, {self.per!r}{', power_of_two=True' * self.power_of_two})"


@dataclasses.dataclass(frozen=True, repr=False)
class Grouped:
    """The type of `NVFP4`: two codes to a byte in a layout's arrays, and arrays of scales.

    Each token and head has one scale for each group of values.
    """

    name: str
    _group: int
    _scale: Any
    _code: Any
    _floor: float

    def __repr__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True, repr=False)
class Packed:
    """The type of the presets below: uint8 pages of data rows, then scale rows, then padding.

    A data row holds codes, then its scales if they are inline, then the tail.
    """

    name: str
    width: int  # values in a row
    _group: int  # values that share a scale
    _scale: Any = jnp.float8_e8m0fnu
    _code: Any = jnp.float8_e4m3fn
    _tail: int = 0  # values at the end of a row that stay bfloat16
    _inline: bool = False
    _floor: float = 1e-4
    _alignment: int = 1

    def __repr__(self) -> str:
        return self.name


# With this floor, no scale is below e4m3's least positive value.
_FP4: dict[str, Any] = {
    "_group": 16,
    "_scale": jnp.float8_e4m3fn,
    "_code": jnp.float4_e2m1fn,
    "_floor": 6 * 2.0**-9,
}

NVFP4 = Grouped("NVFP4", **_FP4)
DSV41_288 = Packed("DSV41_288", 512, _inline=True, **_FP4)
DSV41_528 = Packed("DSV41_528", 512, _group=32, _inline=True, _floor=0.0448)
DSV4_584 = Packed("DSV4_584", 512, _group=64, _tail=64, _alignment=576)
DSV4_528 = Packed("DSV4_528", 512, _group=32, _alignment=512)
DSV32_656 = Packed(
    "DSV32_656", 576, _group=128, _scale=jnp.float32, _tail=64, _inline=True, _floor=0.0448
)
INDEX_FP8 = Packed("INDEX_FP8", 128, _group=128, _scale=jnp.float32)
INDEX_MXFP8 = Packed("INDEX_MXFP8", 128, _group=32)
INDEX_FP4 = Packed("INDEX_FP4", 128, _group=32, _code=jnp.float4_e2m1fn, _floor=6 * 2.0**-126)
