"""A slow, readable NumPy model of a paged KV cache. It shares no code with the library."""

from .cache import Spec, Twin
from .codecs import BF16, E4M3, E5M2, F16, F32, INT8, UE8M0, cast
from .formats import FORMATS, PACKED, SCALED, Packed, Scaled
from .layouts import LAYOUTS
from .moves import (
    copy_blocks,
    copy_tokens,
    gather_heads,
    scatter_heads,
    transfer_blocks,
    transfer_tokens,
    with_transfers,
    zero_blocks,
)
from .rotate import rotate_and_store
from .tokens import convert, load, load_raw, slots_for, store, store_raw

__all__ = [
    "BF16",
    "E4M3",
    "E5M2",
    "F16",
    "F32",
    "FORMATS",
    "INT8",
    "LAYOUTS",
    "PACKED",
    "SCALED",
    "UE8M0",
    "Packed",
    "Scaled",
    "Spec",
    "Twin",
    "cast",
    "convert",
    "copy_blocks",
    "copy_tokens",
    "gather_heads",
    "load",
    "load_raw",
    "rotate_and_store",
    "scatter_heads",
    "slots_for",
    "store",
    "store_raw",
    "transfer_blocks",
    "transfer_tokens",
    "with_transfers",
    "zero_blocks",
]
