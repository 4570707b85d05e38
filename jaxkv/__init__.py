"""A paged KV cache for JAX on NVIDIA GPUs."""

import pkgutil

# In a checkout, this folder would hide the installed one, which holds the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxkv import formats, layouts, pages, prefix, sparse, testing
from jaxkv._attention.attend import attend
from jaxkv._attention.merge import merge_attention
from jaxkv._attention.ragged import ragged_tokens
from jaxkv._cache.allocate import allocate, allocate_like
from jaxkv._cache.cache import Cache, partition_specs
from jaxkv._cache.spec import CacheSpec
from jaxkv._cache.wrap import wrap
from jaxkv._moves.copies import (
    copy_blocks,
    copy_tokens,
    transfer_blocks,
    transfer_tokens,
    zero_blocks,
)
from jaxkv._moves.files import load_blocks, save_blocks
from jaxkv._moves.heads import gather_heads, scatter_heads
from jaxkv._moves.overlap import with_transfers
from jaxkv._rotate.rotate import rotate_and_store
from jaxkv._tokens.convert import convert
from jaxkv._tokens.raw import load_raw, store_raw
from jaxkv._tokens.values import load, slots_for, store
from jaxkv._xla import export as _export  # noqa: F401 (registers serialization)
from jaxkv._xla.call import SlowPathWarning
from jaxkv._xla.native import __version__, build_info

__all__ = [
    "Cache",
    "CacheSpec",
    "SlowPathWarning",
    "__version__",
    "allocate",
    "allocate_like",
    "attend",
    "build_info",
    "convert",
    "copy_blocks",
    "copy_tokens",
    "formats",
    "gather_heads",
    "layouts",
    "load",
    "load_blocks",
    "load_raw",
    "merge_attention",
    "pages",
    "partition_specs",
    "prefix",
    "ragged_tokens",
    "rotate_and_store",
    "save_blocks",
    "scatter_heads",
    "slots_for",
    "sparse",
    "store",
    "store_raw",
    "testing",
    "transfer_blocks",
    "transfer_tokens",
    "with_transfers",
    "wrap",
    "zero_blocks",
]
