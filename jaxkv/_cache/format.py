"""The one record that a plain dtype, a `Scaled` format and a named format all turn into."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkv.formats import Grouped, Packed, Scaled

VALUES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
"""The types that kernels encode from and decode to."""
PLAIN_FLOATS = (*VALUES, np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2))
"""The plain formats that kernels cast to and from."""


class Format(NamedTuple):
    """What a cache's bytes mean.

    Attributes:
        code: The type of a stored value.
        scale: The type of a stored scale, if there are any.
        per: What a scale belongs to, where scales have arrays of their own.
        floor: The least magnitude for which a scale is computed.
        group: Values that share a scale, or 0 for the whole row.
        tail: Values at the end of a row that stay bfloat16.
        page: How the rows of a packed format lie in its uint8 pages.
    """

    code: np.dtype
    scale: np.dtype | None = None
    per: str | None = None
    power_of_two: bool = False
    floor: float = 1e-6
    group: int = 0
    tail: int = 0
    page: "Page | None" = None

    @property
    def static(self) -> bool:
        """Whether the user gives the scales."""
        return self.per in ("tensor", "head")

    @property
    def codes_per_element(self) -> int:
        """Two 4-bit codes share a uint8."""
        return 2 if self.code == jnp.float4_e2m1fn else 1

    @property
    def qmax(self) -> float:
        """The largest code."""
        is_integer = jnp.issubdtype(self.code, jnp.integer)
        return float((jnp.iinfo if is_integer else jnp.finfo)(self.code).max)


class Page(NamedTuple):
    """Data rows, then scale rows, then padding. A data row is codes, inline scales, the tail."""

    code_bytes: int
    row_bytes: int
    scale_bytes: int  # of one token
    inline: bool  # whether scales lie inside the data rows
    alignment: int

    def nbytes(self, block_size: int) -> int:
        used = block_size * (self.row_bytes + self.scale_bytes * (not self.inline))
        return used + -used % self.alignment


@functools.lru_cache(maxsize=None, typed=True)  # NumPy finds `int8` equal to `Scaled(int8, ...)`.
def describe(format: Any) -> Format:
    if isinstance(format, Scaled):
        return Format(format.dtype, np.dtype(np.float32), format.per, format.power_of_two)
    if not isinstance(format, Grouped | Packed):
        return Format(format)
    code, scale = np.dtype(format._code), np.dtype(format._scale)
    if isinstance(format, Grouped):
        return Format(code, scale, "token", False, format._floor, format._group)
    code_bytes = (format.width - format._tail) * jnp.finfo(code).bits // 8
    scale_bytes = format.width // format._group * scale.itemsize
    row_bytes = code_bytes + scale_bytes * format._inline + 2 * format._tail
    page = Page(code_bytes, row_bytes, scale_bytes, format._inline, format._alignment)
    power_of_two = scale != jnp.float8_e4m3fn
    return Format(code, scale, None, power_of_two, format._floor, format._group, format._tail, page)
