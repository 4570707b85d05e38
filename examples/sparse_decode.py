"""Decodes with DeepSeek-V3.2's sparse attention while the context stays in host memory.

For each layer, one jitted step runs `select` on the indexer's keys, `swap_in` of the chosen latents
from the host, and `sparse.attend`. The keys, a fifth of the latents' size, are all on the device.

Two requests share a batch. One has a context 8 times its hot buffer; the other starts short and
outgrows it. Then the first row goes to a new request. Every step is compared, byte for byte, with
the same step on a cache that is whole on the device. Random numbers stand in for the projections.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv import formats, sparse

LAYERS, ROWS, HEADS, INDEX_HEADS, BLOCK = 2, 2, 16, 64, 64
ENTRIES, TOP_K, MAX_LENGTH, STEPS = 64, 32, 640, 30

LATENTS = jaxkv.CacheSpec.latent(block_size=BLOCK, format=formats.DSV32_656, num_layers=LAYERS)
KEYS = jaxkv.CacheSpec.latent(block_size=BLOCK, format=formats.INDEX_FP8, num_layers=LAYERS)

# An engine's allocators would hand these out. The keys and the latents share the tables.
BLOCKS = ROWS * MAX_LENGTH // BLOCK
TABLES = np.random.default_rng(0).permutation(BLOCKS).astype(np.int32).reshape(ROWS, -1)
SLOTS = (TABLES[:, :, None] * BLOCK + np.arange(BLOCK, dtype=np.int32)).reshape(ROWS, -1)
ENTRY_SLOTS = np.arange(ROWS * (ENTRIES + 1), dtype=np.int32).reshape(ROWS, -1)


class Token(NamedTuple):
    """A layer's projections of each row's new token. A step takes them stacked by layer."""

    query: jax.Array  # [ROWS, 1, HEADS, 576]
    latent: jax.Array  # [ROWS, 576]
    index_query: jax.Array  # [ROWS, 1, INDEX_HEADS, 128]
    index_weights: jax.Array  # [ROWS, 1, INDEX_HEADS]
    key: jax.Array  # [ROWS, 128]


class Offloaded(NamedTuple):
    keys: jaxkv.Cache
    host: jaxkv.Cache  # every latent
    cache: jaxkv.Cache  # those that `hot` lists
    hot: sparse.HotBuffer


class Resident(NamedTuple):
    keys: jaxkv.Cache
    cache: jaxkv.Cache


def last_slots(lengths: jax.Array) -> jax.Array:
    return jaxkv.slots_for(TABLES, lengths - 1, BLOCK)


def select(
    keys: jaxkv.Cache, token: Token, lengths: jax.Array, layer: jax.Array
) -> tuple[jaxkv.Cache, jax.Array]:
    """Stores the new token's key, and chooses `[ROWS, 1, TOP_K]` positions."""
    keys = jaxkv.store(keys, last_slots(lengths), token.key, layer=layer)
    selected = sparse.select(
        token.index_query, token.index_weights, keys, TABLES, lengths[:, None], TOP_K, layer=layer
    )
    return keys, selected


def attend(token: Token, cache: jaxkv.Cache, slots: jax.Array, layer: jax.Array) -> jax.Array:
    """`batch_invariant` promises the same bytes wherever the latents lie, for the comparison."""
    return sparse.attend(
        token.query, cache, slots, layer=layer, scale=0.13523, value_dim=512, batch_invariant=True
    )


@functools.partial(jax.jit, donate_argnums=0)
def decode(
    state: Offloaded, lengths: jax.Array, tokens: Token
) -> tuple[Offloaded, jax.Array, jax.Array]:
    """Adds a token to each row. Also returns each layer's output, and the number of misses."""
    newest = sparse.newest_slots(state.hot, lengths)

    def run_layer(carry: tuple, inputs: tuple[jax.Array, Token]) -> tuple[tuple, jax.Array]:
        (keys, cache, hot), (layer, token) = carry, inputs
        keys, selected = select(keys, token, lengths, layer)
        cache = jaxkv.store(cache, newest, token.latent, layer=layer)
        cache, hot, slots = sparse.swap_in(
            state.host, cache, hot, selected[:, 0], lengths, SLOTS, layer=layer
        )
        return (keys, cache, hot), attend(token, cache, slots[:, None], layer)

    carry = state.keys, state.cache, state.hot
    (keys, cache, hot), outputs = jax.lax.scan(run_layer, carry, (jnp.arange(LAYERS), tokens))
    # The next step overwrites the newest token's entry, so it goes to the host now.
    host = jaxkv.transfer_tokens(cache, state.host, newest, last_slots(lengths))
    return Offloaded(keys, host, cache, hot), outputs, jnp.sum(hot.tokens != state.hot.tokens)


@functools.partial(jax.jit, donate_argnums=0)
def decode_resident(
    state: Resident, lengths: jax.Array, tokens: Token
) -> tuple[Resident, jax.Array]:
    """The same step with every latent on the device: `slots_for` takes the place of `swap_in`."""

    def run_layer(state: Resident, inputs: tuple[jax.Array, Token]) -> tuple[Resident, jax.Array]:
        layer, token = inputs
        keys, selected = select(state.keys, token, lengths, layer)
        cache = jaxkv.store(state.cache, last_slots(lengths), token.latent, layer=layer)
        slots = jaxkv.slots_for(TABLES, selected, BLOCK)
        return Resident(keys, cache), attend(token, cache, slots, layer)

    return jax.lax.scan(run_layer, state, (jnp.arange(LAYERS), tokens))


def store_layers(cache: jaxkv.Cache, slots: np.ndarray, rows: jax.Array) -> jaxkv.Cache:
    """Stores `[LAYERS, length, width]` at the first `length` of the slots."""
    for layer in range(LAYERS):
        cache = jaxkv.store(cache, slots[: rows.shape[1]], rows[layer], layer=layer)
    return cache


@functools.partial(jax.jit, donate_argnums=0, static_argnums=1)
def admit(state: Offloaded, row: int, keys: jax.Array, latents: jax.Array) -> Offloaded:
    """Gives a row to a new request, whose prompt has these keys and latents."""
    length, cache = latents.shape[1], state.cache
    if length <= ENTRIES:
        cache = store_layers(cache, ENTRY_SLOTS[row], latents)
    return Offloaded(
        keys=store_layers(state.keys, SLOTS[row], keys),
        host=store_layers(state.host, SLOTS[row], latents),
        cache=cache,
        hot=sparse.reset(state.hot, [row], [length]),
    )


@functools.partial(jax.jit, donate_argnums=0, static_argnums=1)
def admit_resident(state: Resident, row: int, keys: jax.Array, latents: jax.Array) -> Resident:
    return Resident(*(store_layers(x, SLOTS[row], y) for x, y in zip(state, (keys, latents))))


def main() -> None:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.standard_normal((LAYERS, *shape)).astype(jnp.bfloat16))

    state = Offloaded(
        keys=jaxkv.allocate(KEYS, BLOCKS),
        host=jaxkv.allocate(LATENTS, BLOCKS, memory="pinned_host"),
        cache=jaxkv.allocate(LATENTS, -(-ENTRY_SLOTS.size // BLOCK)),
        hot=sparse.hot_buffer(ENTRY_SLOTS, num_layers=LAYERS),
    )
    resident = Resident(jaxkv.allocate(KEYS, BLOCKS), jaxkv.allocate(LATENTS, BLOCKS))
    lengths = np.zeros(ROWS, np.int32)
    # The indexer's queries vary around a topic, so that steps choose much the same tokens.
    topic, weights = normal(ROWS, 1, INDEX_HEADS, KEYS.head_dim), normal(ROWS, 1, INDEX_HEADS)

    for arrivals in ({0: 8 * ENTRIES, 1: 20}, {0: 9 * ENTRIES}, {0: 20}):
        for row, length in arrivals.items():
            prompt = normal(length, KEYS.head_dim), normal(length, LATENTS.head_dim)
            state, resident = admit(state, row, *prompt), admit_resident(resident, row, *prompt)
            lengths = np.where(np.arange(ROWS) == row, length, lengths)
        copied = chosen = 0
        for _ in range(STEPS):
            lengths = lengths + 1
            tokens = Token(
                query=normal(ROWS, 1, HEADS, LATENTS.head_dim),
                latent=normal(ROWS, LATENTS.head_dim),
                index_query=topic + 0.3 * normal(*topic.shape[1:]),
                index_weights=weights,
                key=normal(ROWS, KEYS.head_dim),
            )
            state, outputs, copies = decode(state, lengths, tokens)
            resident, expected = decode_resident(resident, lengths, tokens)
            if not np.array_equal(outputs, expected):
                raise SystemExit(f"attention differs at lengths {lengths}")
            copied += int(copies)
            chosen += LAYERS * int(np.minimum(lengths, TOP_K).sum())
        print(
            f"lengths {lengths.tolist()}, {ENTRIES} entries each: attention is identical; "
            f"{copied} of {chosen} chosen latents came from the host"
        )


if __name__ == "__main__":
    main()
