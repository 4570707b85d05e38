"""Sparse attention's hot buffer: a long context stays in host memory, its recent picks on the GPU.

Each of R requests owns N + 1 slots of a device cache: N entries under LRU, and entry N for the
newest token. A decode step is:

    cache = jaxkv.store(cache, sparse.newest_slots(hot, lengths), latents)
    cache, hot, slots = sparse.swap_in(host, cache, hot, selected, lengths, host_slots)
    tokens = jaxkv.load(cache, slots)

The caller also keeps every token but the newest in the host cache.
"""

from jaxkv._attention.sparse import attend
from jaxkv._sparse.hot import HotBuffer
from jaxkv._sparse.indexer import select, top_k
from jaxkv._sparse.requests import hot_buffer, newest_slots, reset
from jaxkv._sparse.swap import Resolved, SwappedIn, resolve, swap_in

__all__ = [
    "HotBuffer",
    "Resolved",
    "SwappedIn",
    "attend",
    "hot_buffer",
    "newest_slots",
    "reset",
    "resolve",
    "select",
    "swap_in",
    "top_k",
]
