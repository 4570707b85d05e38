"""Attention in float64, from the list of positions that each query token sees."""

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
    return_lse=False,
    batch_invariant=False,
):
    spec, (*shape, Hq, D) = twin.spec, np.shape(query)
    query = np.asarray(query).astype(np.float64).reshape(-1, spec.H, Hq // spec.H, D)
    starts = np.arange(shape[0] + 1) * shape[1] if query_starts is None else query_starts
    sinks = np.full(Hq, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    masks = None if mask is None else np.reshape(mask, (len(query), -1))
    output, lse = np.zeros((len(query), Hq, spec.widths[1])), np.full((len(query), Hq), -np.inf)
    has_layer = spec.L is None or 0 <= layer < spec.L

    for table, length, start, stop in zip(block_tables, lengths, starts, starts[1:]):
        prefix = max(int(length), 0) - int(stop - start)
        tree = masks[start:stop] if mask is not None and stop - start <= masks.shape[1] else None
        slots = slots_of(twin, table) if has_layer else np.zeros(0, int)
        key, value = (
            x.astype(np.float64).transpose(1, 0, 2)  # [H, n, D]
            for x in load(twin, slots[: max(length, 0)], layer=layer, dtype=F32)
        )
        for token in range(max(-prefix, 0), stop - start):
            seen = seen_by(token, prefix, stop - start, tree, window, len(slots))
            seen = seen[slots[seen] >= 0]
            if len(seen) and seen[-1] - seen[0] + 1 == len(seen):
                seen = slice(seen[0], seen[-1] + 1)  # which copies nothing
            logits = query[start + token] @ key[:, seen].transpose(0, 2, 1)  # [H, G, n]
            logits *= D**-0.5 if scale is None else float(scale)
            if soft_cap is not None:
                logits = soft_cap * np.tanh(logits / soft_cap)
            logits = np.concatenate([logits, sinks.reshape(spec.H, -1, 1)], -1)
            top = np.maximum(logits.max(-1, keepdims=True), -1e300)
            weights = np.exp(logits - top)
            total = np.maximum(weights.sum(-1, keepdims=True), 1e-300)
            output[start + token] = (weights[..., :-1] / total @ value[:, seen]).reshape(Hq, -1)
            lse[start + token] = np.where(top == -1e300, -np.inf, top + np.log(total)).ravel()

    output, lse = output.reshape(*shape, Hq, spec.widths[1]), lse.reshape(*shape, Hq)
    return (output, lse) if return_lse else output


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
