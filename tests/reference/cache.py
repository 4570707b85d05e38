"""A cache held in logical order, which can lay itself out as the library's arrays."""

import dataclasses

import numpy as np

from . import layouts
from .codecs import E4M3, F32
from .formats import FORMATS, Fp4, Packed, Scaled


@dataclasses.dataclass(frozen=True)
class Spec:
    """A cache's description by names. A packed format fixes H and the widths."""

    format: str = "bf16"
    layout: str = "NHD"
    S: int = 4
    H: int = 3
    D: int = 16
    L: int | None = None
    value_dim: int | None = None

    def __post_init__(self):
        if self.packed:
            for name, value in {"H": 1, "D": self.kind.width, "value_dim": 0}.items():
                object.__setattr__(self, name, value)

    def __str__(self):
        layers = "" if self.L is None else f"L{self.L}"
        value = "" if self.value_dim is None else f"V{self.value_dim}"
        return f"{self.format}-{self.layout}-{layers}S{self.S}H{self.H}D{self.D}{value}"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def kind(self):
        return FORMATS[self.format]

    @property
    def packed(self):
        return isinstance(self.kind, Packed)

    @property
    def fp4(self):
        return isinstance(self.kind, Fp4)

    @property
    def per(self):
        """What a scale belongs to, where scales have arrays of their own; otherwise None."""
        if self.fp4:
            return "token"
        return self.kind.per if isinstance(self.kind, Scaled) else None

    @property
    def static(self):
        return self.per in ("tensor", "head")

    @property
    def quantized(self):
        return isinstance(self.kind, Fp4 | Packed | Scaled)

    @property
    def dtype(self):
        return self.kind.dtype if self.quantized else self.kind

    @property
    def widths(self):
        """K's width, then V's if there is a V."""
        return (self.D,) if self.value_dim == 0 else (self.D, self.value_dim or self.D)


class Twin:
    """A zeroed cache. The operations of this package change it in place.

    `codes` has one `[L, P, S, H, width]` array for K and one for V. `scales` has their
    `[L, P, S, H, n]` scales, of length 1 along the axes that share one, or is empty. L is 1 where
    the cache has no layer axis.
    """

    def __init__(self, spec, num_blocks):
        self.spec, self.num_blocks = spec, num_blocks
        self.num_layers, self.num_slots = spec.L or 1, num_blocks * spec.S
        L, P, S, H, kind = self.num_layers, num_blocks, spec.S, spec.H, spec.kind
        widths = [kind.data_bytes] if spec.packed else [x // (1 + spec.fp4) for x in spec.widths]
        self.codes = [np.zeros((L, P, S, H, width), spec.dtype) for width in widths]
        self.scales = []
        if spec.packed and not kind.inline_scales:
            shape = (L, P, S, H, kind.num_scales * kind.scale.itemsize)
            self.scales = [np.zeros(shape, np.uint8).view(kind.scale)]
        elif spec.fp4:
            self.scales = [np.zeros((L, P, S, H, width // 16), E4M3) for width in spec.widths]
        elif spec.per:
            shape = {"tensor": (1, 1, 1), "head": (1, 1, H), "block": (P, 1, H), "token": (P, S, H)}
            self.scales = [np.full((L, *shape[spec.per], 1), spec.static, F32) for _ in widths]

    @property
    def moving(self):
        """The arrays that travel with a token or block: all but static scales."""
        return self.codes if self.spec.static else self.codes + self.scales

    def arrays(self):
        """What `Cache.arrays` holds."""
        spec, layered = self.spec, self.spec.L is not None
        if spec.packed:
            return [layouts.packed_array(self.moving, spec.kind.alignment, layered)]
        return layouts.data_arrays(spec.layout, self.codes, layered)

    def scale_arrays(self):
        """What `Cache.scales` holds."""
        spec, layered = self.spec, self.spec.L is not None
        scales = self.scales if spec.per else []
        return [layouts.scale_array(spec.layout, spec.per, s, layered, spec.fp4) for s in scales]
