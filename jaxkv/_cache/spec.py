"""`CacheSpec`: what a cache holds, and the arrays that follow from it."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv import layouts
from jaxkv._cache import arguments
from jaxkv._cache.format import Format, describe
from jaxkv.formats import Grouped, Packed, Scaled

MAX_BLOCK_BYTES = 2**31 - 1


class ArraySpec(NamedTuple):
    """One array of a cache. Each axis is one or more named factors; see `layouts`."""

    axes: tuple[tuple[str, ...], ...]
    sizes: dict[str, int]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[name] for name in axis) for axis in self.axes)

    @property
    def names(self) -> str:
        return f"[{', '.join('*'.join(axis) for axis in self.axes)}]"

    def position(self, name: str) -> int | None:
        return next((at for at, axis in enumerate(self.axes) if name in axis), None)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CacheSpec:
    """Everything about a cache but its number of blocks. Frozen and hashable.

    Attributes:
        block_size: Tokens in a block.
        num_heads: KV heads.
        head_dim: K's width.
        num_layers: None for arrays without a layer axis.
        format: A dtype of 1 to 8 bytes, or one of `jaxkv.formats`.
        layout: One of `jaxkv.layouts`.
        value_dim: V's width where it differs from K's, or 0 for a cache without V.
    """

    block_size: int
    num_heads: int
    head_dim: int
    num_layers: int | None = None
    format: Any = jnp.bfloat16
    layout: layouts.Layout = layouts.NHD
    value_dim: int | None = None

    def __post_init__(self) -> None:
        clean: dict[str, Any] = {"format": _clean_format(self.format)}
        for name in ("block_size", "num_heads", "head_dim"):
            clean[name] = arguments.count(name, getattr(self, name))
        if self.num_layers is not None:
            clean["num_layers"] = arguments.count("num_layers", self.num_layers)
        if self.value_dim is not None:
            width = arguments.count("value_dim", self.value_dim, least=0)
            clean["value_dim"] = None if width == self.head_dim else width
        for name, value in clean.items():
            object.__setattr__(self, name, value)
        _check_fit(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CacheSpec) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[Any, ...]:
        """The format's type comes first, as NumPy finds `int8` equal to `Scaled(int8, ...)`."""
        return type(self.format), *vars(self).values()

    @classmethod
    def latent(
        cls,
        *,
        block_size: int,
        format: Any,
        width: int | None = None,
        num_layers: int | None = None,
    ) -> "CacheSpec":
        """One head and no V: MLA latents or indexer keys. A packed format implies its width."""
        if width is None and not isinstance(format, Packed):
            raise ValueError("width is required, as only a packed format implies it")
        return cls(
            block_size=block_size,
            num_heads=1,
            head_dim=format.width if width is None else arguments.count("width", width),
            num_layers=num_layers,
            format=format,
            value_dim=0,
        )

    @property
    def bytes_per_block(self) -> int:
        """In all layers, with per-token and per-block scales."""
        arrays = self._arrays(1) + (() if self._static else self._scales(1))
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    @property
    def _widths(self) -> tuple[int, ...]:
        """Of K and, where there is one, V."""
        if self.value_dim == 0:
            return (self.head_dim,)
        return self.head_dim, self.value_dim or self.head_dim

    @property
    def _columns(self) -> tuple[int, ...]:
        """The elements that a row of K, and of any V, takes in a layout's arrays."""
        return tuple(width // self._format.codes_per_element for width in self._widths)

    @property
    def _format(self) -> Format:
        return describe(self.format)

    @property
    def _dtype(self) -> np.dtype:
        """Of the arrays."""
        format = self._format
        return np.dtype(np.uint8) if format.page or format.codes_per_element > 1 else format.code

    @property
    def _plain(self) -> bool:
        """Whether values are stored as they are."""
        return self._format.scale is None

    @property
    def _per(self) -> str | None:
        return self._format.per

    @property
    def _static(self) -> bool:
        return self._format.static

    def _arrays(self, num_blocks: int) -> tuple[ArraySpec, ...]:
        if page := self._format.page:
            return (self._array("L P D", num_blocks, page.nbytes(self.block_size), self._dtype),)
        pairs = zip(self.layout._arrays, self._columns)
        return tuple(self._array(axes, num_blocks, width, self._dtype) for axes, width in pairs)

    def _scales(self, num_blocks: int) -> tuple[ArraySpec, ...]:
        if self._per is None:
            return ()
        axes = {
            "tensor": "L",
            "head": "L H",
            "token": self.layout._token_scales,
            "block": self.layout._block_scales,
        }[self._per]
        group, dtype = self._format.group, np.dtype(self._format.scale)
        if group:
            return tuple(
                self._array(f"{axes} D", num_blocks, x // group, dtype) for x in self._widths
            )
        return (self._array(axes, num_blocks, 1, dtype),) * len(self._widths)

    def _array(self, axes: str, num_blocks: int, width: int, dtype: np.dtype) -> ArraySpec:
        sizes = {"L": self.num_layers or 1, "P": num_blocks, "H": self.num_heads, "2": 2}
        x = 16 // dtype.itemsize
        for name, size in {"S": self.block_size, "D": width}.items():
            sizes |= {name: size, f"{name}/x": size // x, f"{name}%x": x}
        kept = (axis for axis in axes.split() if axis != "L" or self.num_layers)
        return ArraySpec(tuple(tuple(axis.split("*")) for axis in kept), sizes, dtype)


def _clean_format(format: Any) -> Any:
    if isinstance(format, Scaled | Grouped | Packed):
        return format
    expected = "format must be a dtype of 1 to 8 bytes or one of jaxkv.formats"
    try:
        dtype = np.dtype(format)
        bits = jax.dtypes.itemsize_bits(dtype)
    except (TypeError, ValueError):
        raise TypeError(f"{expected}, got {format!r}") from None
    if format is None or bits not in (8, 16, 32, 64) or not jnp.isdtype(dtype, ("bool", "numeric")):
        raise ValueError(f"{expected}, got {format and dtype}")
    return dtype


def _check_fit(spec: CacheSpec) -> None:
    """Refuses a layout or format that does not fit the shape."""
    layout, format = spec.layout, spec.format
    if not isinstance(layout, layouts.Layout):
        raise TypeError(f"layout must be one of jaxkv.layouts, such as layouts.NHD, got {layout!r}")
    if isinstance(format, Packed):
        given = spec.num_heads, spec.head_dim, spec.value_dim, layout
        if given != (1, format.width, 0, layouts.NHD):
            raise ValueError(
                f"{format} needs (num_heads, head_dim, value_dim, layout) = (1, {format.width}, 0, "
                f"NHD), got {given}; use CacheSpec.latent(block_size=..., format=formats.{format})"
            )
    if isinstance(format, Grouped):
        for name, width in zip(("head_dim", "value_dim"), spec._widths):
            if width % format._group:
                raise ValueError(
                    f"{format} needs a {name} that is a multiple of {format._group}, got {width}; "
                    "pad each head with zeros, or use formats.Scaled"
                )
        if "D/x" in layout._arrays[0]:
            raise ValueError(
                f"{format} needs each head's values side by side, which they are not in {layout}; "
                "use another layout, such as NHD"
            )
    if len(layout._arrays) == 1 and spec.value_dim is not None:
        raise ValueError(
            f"{layout} keeps K and V in one array, so value_dim must be head_dim={spec.head_dim}, "
            f"got {spec.value_dim}; use a layout with an array for each, such as NHD"
        )
    for array in spec._arrays(1):
        for axis, name in (("D", "head_dim"), ("S", "block_size")):
            size, x = array.sizes[axis], array.sizes[f"{axis}%x"]
            if array.position(f"{axis}/x") is not None and size % x:
                raise ValueError(
                    f"{layout} needs a {name} that is a multiple of {x} (16 bytes of "
                    f"{array.dtype}), got {size}; use another layout, such as NHD"
                )
    if spec.bytes_per_block > MAX_BLOCK_BYTES:
        raise ValueError(
            f"a block must take under 2 GiB in all layers, got {spec.bytes_per_block} bytes; "
            "use a smaller block_size"
        )
