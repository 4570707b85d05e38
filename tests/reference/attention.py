"""Attention in float64, from the list of positions or slots that each query token sees."""

import numpy as np

from .codecs import F32
from .tokens import load


def attend(
    query,
    twin,
    block_tables,
    lengths,
    *,
    layer=None,
    scale=None,
    window=None,
    soft_cap=None,
    query_starts=None,
    sinks=None,
    mask=None,
    value_dim=None,
    return_lse=False,
    batch_invariant=False,
):
    spec, (*shape, Hq, D) = twin.spec, np.shape(query)
    query = np.asarray(query).astype(np.float64).reshape(-1, spec.H, Hq // spec.H, D)
    starts = np.arange(shape[0] + 1) * shape[1] if query_starts is None else query_starts
    V = value_dim or spec.widths[1]
    masks = None if mask is None else np.reshape(mask, (len(query), -1))
    output, lse = np.zeros((len(query), Hq, V)), np.full((len(query), Hq), -np.inf)
    has_layer = spec.L is None or 0 <= layer < spec.L

    for table, length, start, stop in zip(block_tables, lengths, starts, starts[1:]):
        prefix = max(int(length), 0) - int(stop - start)
        tree = masks[start:stop] if mask is not None and stop - start <= masks.shape[1] else None
        slots = slots_of(twin, table) if has_layer else np.zeros(0, int)
        key, value = _keys_and_values(twin, slots[: max(length, 0)], layer, value_dim)
        for token in range(max(-prefix, 0), stop - start):
            seen = seen_by(token, prefix, stop - start, tree, window, len(slots))
            seen = seen[slots[seen] >= 0]
            if len(seen) and seen[-1] - seen[0] + 1 == len(seen):
                seen = slice(seen[0], seen[-1] + 1)  # which copies nothing
            output[start + token], lse[start + token] = _one_token(
                query[start + token], key[:, seen], value[:, seen], scale, soft_cap, sinks
            )

    output, lse = output.reshape(*shape, Hq, V), lse.reshape(*shape, Hq)
    return (output, lse) if return_lse else output


def sparse_attend(
    query,
    twin,
    slots,
    *,
    layer=None,
    scale=None,
    soft_cap=None,
    sinks=None,
    value_dim=None,
    return_lse=False,
    batch_invariant=False,
):
    spec, (*shape, Hq, D) = twin.spec, np.shape(query)
    query = np.asarray(query).astype(np.float64).reshape(*shape, spec.H, Hq // spec.H, D)
    output, lse = np.zeros((*shape, Hq, value_dim or spec.widths[1])), np.zeros((*shape, Hq))
    has_layer = spec.L is None or 0 <= layer < spec.L

    for token in np.ndindex(*shape):
        listed = np.asarray(slots)[token]
        seen = listed[(listed >= 0) & (listed < twin.num_slots) & has_layer]
        key, value = _keys_and_values(twin, seen, layer, value_dim)
        output[token], lse[token] = _one_token(query[token], key, value, scale, soft_cap, sinks)
    return (output, lse) if return_lse else output


def _keys_and_values(twin, slots, layer, value_dim):
    """Each `[H, n, width]`. In a cache without V, a row's first values are V."""
    rows = load(twin, slots, layer=layer, dtype=F32)
    pair = rows if value_dim is None else (rows, rows[..., :value_dim])
    return (x.astype(np.float64).transpose(1, 0, 2) for x in pair)


def _one_token(query, key, value, scale, soft_cap, sinks):
    """The output `[H * G, V]` and the lse `[H * G]` of a query `[H, G, D]`."""
    H, G, D = query.shape
    logits = query @ key.transpose(0, 2, 1) * (D**-0.5 if scale is None else float(scale))
    if soft_cap is not None:
        logits = soft_cap * np.tanh(logits / soft_cap)
    sinks = np.full(H * G, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    logits = np.concatenate([logits, sinks.reshape(H, G, 1)], -1)
    top = np.maximum(logits.max(-1, keepdims=True), -1e300)
    weights = np.exp(logits - top)
    total = np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    lse = np.where(top == -1e300, -np.inf, top + np.log(total))
    return (weights[..., :-1] / total @ value).reshape(H * G, -1), lse.ravel()


def seen_by(token, prefix, count, tree, window, capacity):
    """The positions below `capacity` that one of a sequence's `count` query tokens sees."""
    admitted = np.arange(token + 1) if tree is None else np.flatnonzero(tree[token, :count])
    admitted = (prefix + admitted)[prefix + admitted >= 0]
    first = 0
    if window is not None:
        admitted = admitted[max(len(admitted) - max(int(window), 0), 0) :]
        first = max(prefix - max(int(window) - len(admitted), 0), 0)
    return np.concatenate([np.arange(first, min(prefix, capacity)), admitted[admitted < capacity]])


def slots_of(twin, table):
    """The slot of each position that the table covers, or -1 in a block outside the pool."""
    blocks = np.asarray(table, np.int64)[:, None]
    slots = blocks * twin.spec.S + np.arange(twin.spec.S)
    return np.where((blocks >= 0) & (blocks < twin.num_blocks), slots, -1).ravel()


def ragged_tokens(block_tables, lengths, query_starts, block_size, num_tokens):
    rows, positions, slots = np.full((3, num_tokens), -1, np.int32)
    for b, (table, length) in enumerate(zip(block_tables, lengths)):
        for token in range(query_starts[b], query_starts[b + 1]):
            position = int(length) - int(query_starts[b + 1] - token)
            if position < 0:
                continue
            rows[token], positions[token] = b, position
            entry, offset = divmod(position, block_size)
            if entry < len(table) and table[entry] >= 0:
                slots[token] = table[entry] * block_size + offset
    return rows, positions, slots
