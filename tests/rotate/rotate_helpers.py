"""Projections and angles."""

import numpy as np
from helpers import random_values
from reference import BF16


def projection(rng, spec, shape, dtype=BF16, group=2):
    """`(q, k, v)`, with magnitudes that differ by head."""
    query = random_values(rng, spec.but(H=group * spec.H), shape, dtype)[0]
    return query, *random_values(rng, spec, shape, dtype)


def fuse(qkv):
    return np.concatenate(qkv, -2)


def angles(rng, shape, rotated, dtype=BF16):
    """`(cos, sin)`. With the default type, results have the reference's bytes."""
    theta = rng.uniform(-np.pi, np.pi, (*shape, rotated // 2))
    return np.cos(theta).astype(dtype), np.sin(theta).astype(dtype)
