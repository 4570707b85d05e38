"""Every format under a short name: plain dtypes, `Scaled`, `Fp4` and `Packed`."""

import dataclasses

import numpy as np

from . import codecs
from .codecs import BF16, E2M1, E4M3, E5M2, F16, F32, INT8, UE8M0


@dataclasses.dataclass(frozen=True)
class Scaled:
    dtype: np.dtype
    per: str
    power_of_two: bool = False

    def scale_of(self, x, axis=-1):
        return codecs.scale_of(x, self.dtype, 1e-6, self.power_of_two, axis)


class Fp4:
    """Two e2m1 codes to a byte, and an e4m3 scale for each 16 values."""

    dtype, group = np.dtype("uint8"), 16

    def pack(self, x):
        """Values `[..., D]` to bytes `[..., D / 2]` and scales `[..., D / 16]`."""
        codes, scales = codecs.quantize_fp4(x.reshape(*x.shape[:-1], x.shape[-1] // 16, 16))
        return codecs.to_bytes(codes.reshape(x.shape)), scales

    def unpack(self, data, scales, dtype):
        return codecs.dequantize(codecs.from_bytes(data, E2M1), np.repeat(scales, 16, -1), dtype)


@dataclasses.dataclass(frozen=True)
class Packed:
    """The first `coded` values become codes, one scale to a `group`; the rest stay bfloat16."""

    width: int
    coded: int
    code: np.dtype
    group: int
    scale: np.dtype
    floor: float | None  # e4m3 scales have a recipe of their own
    alignment: int = 1
    inline_scales: bool = False

    @property
    def code_bytes(self):
        return self.coded // 2 if self.code == E2M1 else self.coded

    @property
    def num_scales(self):
        return (self.coded if self.inline_scales else self.width) // self.group

    @property
    def data_bytes(self):
        inline = self.num_scales * self.scale.itemsize if self.inline_scales else 0
        return self.code_bytes + inline + 2 * (self.width - self.coded)

    @property
    def dtype(self):
        """What a data row is an array of."""
        return E4M3 if self.data_bytes == self.width else np.dtype("uint8")

    def pack(self, x):
        """Values `[..., width]` to a data row and a scale row (None if the scales are inline)."""
        if self.scale == E4M3:
            return np.concatenate([*map(codecs.to_bytes, Fp4().pack(x))], -1), None
        groups = x[..., : self.num_scales * self.group]
        groups = groups.reshape(*x.shape[:-1], self.num_scales, self.group)
        scales = codecs.scale_of(groups, self.code, self.floor, power_of_two=True)[..., 0]
        each = np.repeat(scales, self.group, -1)[..., : self.coded]
        codes = codecs.quantize(x[..., : self.coded], each, self.code)
        inline = [scales.astype(self.scale)] if self.inline_scales else []
        pieces = [codes, *inline, codecs.cast(x[..., self.coded :], BF16)]
        data = np.concatenate([codecs.to_bytes(piece) for piece in pieces], -1).view(self.dtype)
        return data, None if self.inline_scales else scales.astype(self.scale)

    def unpack(self, data, scales, dtype):
        tail_start = self.data_bytes - 2 * (self.width - self.coded)
        codes, inline, tail = np.split(codecs.to_bytes(data), [self.code_bytes, tail_start], -1)
        if self.inline_scales:
            scales = codecs.from_bytes(inline, self.scale)
        each = np.repeat(scales, self.group, -1)[..., : self.coded]
        values = codecs.dequantize(codecs.from_bytes(codes, self.code), each, dtype)
        return np.concatenate([values, codecs.cast(codecs.from_bytes(tail, BF16), dtype)], -1)


_CODES = {"e4m3": E4M3, "e5m2": E5M2, "int8": INT8}

PLAIN = {"bf16": BF16, "f16": F16, "f32": F32, **_CODES} | {
    name: np.dtype(name) for name in ("uint8", "int16", "int32", "int64", "float64")
}

SCALED = {
    f"{name}/{per}": Scaled(dtype, per)
    for name, dtype in _CODES.items()
    for per in ("tensor", "head", "token", "block")
} | {
    f"{name}/{per}/pow2": Scaled(dtype, per, power_of_two=True)
    for name, dtype in _CODES.items()
    for per in ("token", "block")
}

PACKED = {
    "DSV4_584": Packed(512, 448, E4M3, 64, UE8M0, 1e-4, alignment=576),
    "DSV4_528": Packed(512, 512, E4M3, 32, UE8M0, 1e-4, alignment=512),
    "DSV32_656": Packed(576, 512, E4M3, 128, F32, 0.0448, inline_scales=True),
    "INDEX_FP8": Packed(128, 128, E4M3, 128, F32, 1e-4),
    "INDEX_MXFP8": Packed(128, 128, E4M3, 32, UE8M0, 1e-4),
    "INDEX_FP4": Packed(128, 128, E2M1, 32, UE8M0, 6 * 2.0**-126),
    "DSV41_528": Packed(512, 512, E4M3, 32, UE8M0, 0.0448, inline_scales=True),
    "DSV41_288": Packed(512, 512, E2M1, 16, E4M3, None, inline_scales=True),
}

FORMATS = PLAIN | SCALED | PACKED | {"NVFP4": Fp4()}
