"""DeepSeek's indexer in float64, a token at a time."""

import numpy as np

from .codecs import F32
from .tokens import load


def top_k(scores, k):
    with np.errstate(invalid="ignore"):  # signalling NaNs
        scores = np.asarray(scores).astype(np.float64)
    positions = np.full((*scores.shape[:-1], k), -1, np.int32)
    for row in np.ndindex(scores.shape[:-1]):
        (eligible,) = np.nonzero(scores[row] > -np.inf)
        best = eligible[np.argsort(-scores[row][eligible], kind="stable")[:k]]
        positions[row][: len(best)] = np.sort(best)
    return positions


def scores(query, weights, twin, block_tables, counts, *, layer=None, query_starts=None):
    """`counts.shape + (M * S,)`, with -inf for the entries that a token may not choose."""
    query, weights = (np.asarray(x).astype(np.float64) for x in (query, weights))
    tables, counts, size = np.asarray(block_tables, np.int64), np.asarray(counts), twin.spec.S
    result = np.full((*counts.shape, tables.shape[1] * size), -np.inf)
    if not 0 <= (layer or 0) < twin.num_layers:
        return result
    for b, table in enumerate(tables):
        slots = (table[:, None] * size + np.arange(size)).ravel()
        (held,) = np.nonzero((slots >= 0) & (slots < twin.num_slots))
        keys = load(twin, slots[held], layer=layer, dtype=F32)[:, 0].astype(np.float64)
        if query_starts is None:
            tokens = [(b, t) for t in range(counts.shape[1])]
        else:
            tokens = range(query_starts[b], query_starts[b + 1])
        for token in tokens:
            seen = held < counts[token]
            result[token][held[seen]] = weights[token] @ np.maximum(query[token] @ keys[seen].T, 0)
    return result


def select(query, weights, twin, block_tables, counts, k, **options):
    return top_k(scores(query, weights, twin, block_tables, counts, **options), k)
