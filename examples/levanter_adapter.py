"""Runs Levanter's `InferenceEngine` on jaxkv's `store` and `attend`.

    engine = InferenceEngine.from_model_with_config(model, tokenizer, config)
    use_jaxkv(engine)
    result = engine.generate(requests)

Levanter keeps its scheduler, allocator, sampler and arrays. This is for one device.
"""

import dataclasses
from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp
from levanter.inference.engine import InferenceEngine
from levanter.inference.page_table import PageBatchInfo
from levanter.inference.utils import INVALID
from levanter.layers import attention
from levanter.layers.kv_cache import ListCache, PageCache

import jaxkv

_levanter_attention = attention.ragged_paged_attention


def use_jaxkv(engine: InferenceEngine) -> None:
    """Changes this engine in place, and copies no page. Other engines run as before."""
    state = engine.gen_state
    if (num_pages := state.decode_state.page_table.num_pages) > INVALID:
        raise ValueError(
            f"Levanter pads its tables with {INVALID}, which is a page in a pool of {num_pages}; "
            "lower max_pages, and raise page_size"
        )
    layers = [JaxkvPages.wrap(layer.kv_pages.array) for layer in state.cache]
    engine.gen_state = dataclasses.replace(state, cache=ListCache(tuple(layers)))
    # Levanter's layers look this function up by name, and offer no other hook.
    attention.ragged_paged_attention = _attend


class JaxkvPages(PageCache):
    """One layer's pages, in place of Levanter's `KvPageCache`."""

    kv_pages: jaxkv.Cache

    @classmethod
    def wrap(cls, array: jax.Array) -> "JaxkvPages":
        _, block_size, rows, head_dim = array.shape  # [P, S, 2H, D]
        spec = jaxkv.CacheSpec(
            block_size=block_size,
            num_heads=rows // 2,
            head_dim=head_dim,
            format=array.dtype,
            layout=jaxkv.layouts.INTERLEAVED,
        )
        return cls(jaxkv.wrap(spec, array))

    def update(self, batch: PageBatchInfo, k: hax.NamedArray, v: hax.NamedArray) -> "JaxkvPages":
        # `batch.new_token_dests` will not do. It pads with 2,000,000, which a larger pool has as a
        # slot: padding would overwrite that token, and masking by value would never store it.
        rows = _rows(batch.page_indices, batch.seq_lens, batch.cu_q_lens, batch.num_seqs)
        slots = jaxkv.ragged_tokens(*rows, batch.page_size, len(k.array)).slots
        return JaxkvPages(jaxkv.store(self.kv_pages, slots, k.array, v.array))

    def copy_page(self, src_page: jax.Array, dst_page: jax.Array) -> "JaxkvPages":
        return JaxkvPages(jaxkv.copy_blocks(self.kv_pages, [src_page], [dst_page]))

    def reset(self) -> "JaxkvPages":
        """Clears nothing, as `attend` ignores whatever lies past a sequence's length."""
        return self


def _rows(
    pages: hax.NamedArray, lengths: hax.NamedArray, starts: hax.NamedArray, num_seqs: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """jaxkv's tables, lengths and query starts. Levanter's starts count padding as a sequence."""
    live = jnp.arange(len(lengths.array)) < num_seqs
    return (
        jnp.where(pages.array == INVALID, -1, pages.array),
        jnp.where(live, lengths.array, 0),
        jnp.minimum(starts.array, starts.array[num_seqs]),
    )


def _attend(
    q: hax.NamedArray,  # [N, H, Hq / H, D]
    kv_pages: Any,
    kv_lens: hax.NamedArray,
    page_indices: hax.NamedArray,
    cu_q_lens: hax.NamedArray,
    num_seqs: jax.Array,
    sm_scale: float = 1.0,
    soft_cap: float | None = None,
) -> hax.NamedArray:
    if not isinstance(kv_pages, jaxkv.Cache):
        return _levanter_attention(
            q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs, sm_scale, soft_cap
        )
    tables, lengths, starts = _rows(page_indices, kv_lens, cu_q_lens, num_seqs)
    query = q.array.reshape(len(q.array), -1, q.array.shape[-1])
    output = jaxkv.attend(
        query, kv_pages, tables, lengths, query_starts=starts, scale=sm_scale, soft_cap=soft_cap
    )
    return hax.named(output.reshape(q.array.shape), q.axes)
