"""A Llama-style transformer whose attention goes through a paged cache."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxkv

Attention = Callable[..., tuple[jaxkv.Cache, jax.Array]]
"""Takes the cache, a layer, its `(q, k, v)`, `cos` and `sin`. Rotates, stores and attends."""


@dataclasses.dataclass(frozen=True)
class Config:
    """The model's sizes. The defaults are those of the small random model."""

    num_layers: int = 3
    num_heads: int = 8
    num_kv_heads: int = 4
    head_dim: int = 32
    norm_eps: float = 1e-5
    stop_tokens: tuple[int, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Llama:
    """The weights, as a pytree. Matrices are `[outputs, inputs]`."""

    config: Config = dataclasses.field(metadata={"static": True})
    embedding: jax.Array  # [vocabulary, width]
    layers: dict[str, jax.Array]  # each stacked: [L, ...]
    norm: jax.Array  # [width]
    head: jax.Array  # [vocabulary, width]
    frequencies: jax.Array  # [D / 2], of the rotary embedding

    def cache_spec(self, block_size: int, format: Any = None) -> jaxkv.CacheSpec:
        """A cache for this model, by default in the dtype of its weights."""
        return jaxkv.CacheSpec(
            block_size=block_size,
            num_heads=self.config.num_kv_heads,
            head_dim=self.config.head_dim,
            num_layers=self.config.num_layers,
            format=self.embedding.dtype if format is None else format,
        )

    def forward(
        self,
        cache: jaxkv.Cache,
        tokens: jax.Array,
        positions: jax.Array,
        tables: jax.Array,
        *,
        batch_invariant: bool = False,
    ) -> tuple[jaxkv.Cache, jax.Array]:
        """Appends `tokens` `[B, T]` to the cache and returns their hidden states.

        `positions` `[B, T]` is padded on the left with -1. Padding gets slot -1, which is
        skipped, so one compiled program serves every batch. `tables` `[B, M]` holds block ids.
        """
        slots = jaxkv.slots_for(tables, positions, cache.spec.block_size)
        attention = _paged(slots, tables, positions[:, -1] + 1, batch_invariant=batch_invariant)
        return self.run_layers(cache, tokens, positions, attention)

    def forward_ragged(
        self,
        cache: jaxkv.Cache,
        tokens: jax.Array,
        tables: jax.Array,
        lengths: jax.Array,
        starts: jax.Array,
    ) -> tuple[jaxkv.Cache, jax.Array]:
        """The same for a flat batch `[N]`, where sequence b's last tokens begin at `starts[b]`.

        Prompts, chunks and decodes can then share a step, with no padding between them.
        """
        size = cache.spec.block_size
        _, positions, slots = jaxkv.ragged_tokens(tables, lengths, starts, size, len(tokens))
        attention = _paged(slots, tables, lengths, query_starts=starts)
        return self.run_layers(cache, tokens, positions, attention)

    def run_layers(
        self, cache: jaxkv.Cache, tokens: jax.Array, positions: jax.Array, attention: Attention
    ) -> tuple[jaxkv.Cache, jax.Array]:
        angles = positions[..., None] * self.frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        heads = (*tokens.shape, -1, self.config.head_dim)

        def run_layer(
            carry: tuple[jaxkv.Cache, jax.Array], inputs: tuple[jax.Array, dict[str, jax.Array]]
        ) -> tuple[tuple[jaxkv.Cache, jax.Array], None]:
            (cache, x), (layer, w) = carry, inputs
            h = self._normalize(x, w["attention_norm"])
            qkv = tuple((h @ w[name].T).reshape(heads) for name in "qkv")
            cache, h = attention(cache, layer, qkv, cos, sin)
            x += h.reshape(*tokens.shape, -1) @ w["o"].T
            h = self._normalize(x, w["mlp_norm"])
            x += (jax.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T
            return (cache, x), None

        # The cache is carried whole. As a scanned input and output, it would be copied.
        inputs = (jnp.arange(self.config.num_layers), self.layers)
        (cache, x), _ = jax.lax.scan(run_layer, (cache, self.embedding[tokens]), inputs)
        return cache, x

    def logits(self, hidden: jax.Array) -> jax.Array:
        """`[..., width]` to float32 `[..., vocabulary]`."""
        hidden = self._normalize(hidden, self.norm)
        return jnp.matmul(hidden, self.head.T, preferred_element_type=jnp.float32)

    def _normalize(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
        return (x * jax.lax.rsqrt(mean_square + self.config.norm_eps)).astype(x.dtype) * gain


def _paged(slots: jax.Array, tables: jax.Array, lengths: jax.Array, **options: Any) -> Attention:
    def attention(
        cache: jaxkv.Cache, layer: jax.Array, qkv: Any, cos: jax.Array, sin: jax.Array
    ) -> tuple[jaxkv.Cache, jax.Array]:
        cache, q = jaxkv.rotate_and_store(cache, slots, qkv, cos, sin, layer=layer)
        return cache, jaxkv.attend(q, cache, tables, lengths, layer=layer, **options)

    return attention


def rotary_frequencies(head_dim: int, theta: float) -> np.ndarray:
    return theta ** -(np.arange(0, head_dim, 2) / head_dim)


def random_llama(dtype: DTypeLike) -> Llama:
    """A small untrained model with one token for each byte."""
    config, rng = Config(), np.random.default_rng(0)
    width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def matrix(*shape: int) -> jax.Array:
        return jax.device_put(rng.normal(0, shape[-1] ** -0.5, shape).astype(dtype))

    def gain(*shape: int) -> jax.Array:
        return jax.device_put(rng.uniform(1, 2, shape).astype(dtype))

    outputs = {"q": width, "k": kv_width, "v": kv_width}
    outputs |= dict.fromkeys(["o", "gate", "up", "down"], width)
    layers = {name: matrix(config.num_layers, n, width) for name, n in outputs.items()}
    layers |= {name: gain(config.num_layers, width) for name in ["attention_norm", "mlp_norm"]}
    frequencies = jax.device_put(rotary_frequencies(config.head_dim, 1e4).astype(np.float32))
    return Llama(config, matrix(256, width), layers, gain(width), matrix(256, width), frequencies)
