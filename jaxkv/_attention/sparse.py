"""`sparse.attend`: each query token is a sequence of its own, whose table lists slots."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv._attention import shared
from jaxkv._cache import arguments
from jaxkv._cache.arguments import Indices, Layer
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._xla import checks
from jaxkv._xla.sharding import replicated


def attend(
    query: jax.Array | np.ndarray,
    cache: Cache,
    slots: Indices,
    *,
    layer: Layer | None = None,
    scale: float | jax.Array | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    value_dim: int | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Attention of each query token to its own slots, in a latent or a K/V cache.

        slots = jaxkv.slots_for(tables, sparse.select(...), block_size)
        output = sparse.attend(q, cache, slots, layer=layer, scale=scale, value_dim=512)

    Args:
        query: `[..., Hq, D]`. Hq is a multiple of the cache's heads.
        slots: `[..., K]`, in any order. One outside the cache is masked, and a repeated one counts
            twice.

    The keywords and the result are those of `jaxkv.attend`.
    """
    spec = expect_cache("cache", cache).spec
    query, slots = shared.as_query(query), arguments.indices("slots", slots)
    if query.ndim < 2 or query.shape[-2] % spec.num_heads or query.shape[-1] != spec.head_dim:
        raise ValueError(
            f"query must be [..., Hq, {spec.head_dim}] with Hq a multiple of the cache's "
            f"{spec.num_heads} heads, got shape {query.shape}; check the cache's spec"
        )
    tokens = query.shape[:-2]
    if not slots.ndim or slots.shape[:-1] != tokens:
        raise ValueError(
            f"slots must be [{', '.join([*map(str, tokens), 'K'])}], a list for each token of "
            f"query, got shape {slots.shape}; all heads share a list, and -1 pads a short one"
        )
    checks.below(slots, name="slots", limit=cache.num_blocks * spec.block_size)
    count = math.prod(tokens)
    # With split heads, JAX 0.10 cannot merge axes and add one in the same reshape.
    results = shared.run(
        jnp.expand_dims(replicated(query, axes=len(tokens)).reshape(count, *query.shape[-2:]), 1),
        cache,
        replicated(slots).reshape(count, slots.shape[-1]),
        layer=layer,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        value_dim=value_dim,
        return_lse=return_lse,
        batch_invariant=batch_invariant,
    )
    return jax.tree.map(lambda x: x.squeeze(1).reshape(tokens + x.shape[2:]), results)
