"""QK norm and RoPE in float64.

Without norms, and with 16-bit values and angles, float32 rounds only the sum of two exact products.
The library must then give these very bytes.
"""

import numpy as np

from . import codecs
from .tokens import store


@codecs.quiet
def rotate(x, cos, sin, interleaved=False, weight=None, eps=1e-6):
    """Heads `[..., H, D]` by angles `[..., R / 2]`, not rounded."""
    x, cos, sin = (np.array(each, np.float64) for each in (x, cos, sin))
    if weight is not None:
        x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps) * np.array(weight, np.float64)
    pairs = cos.shape[-1]
    for i in range(pairs):
        first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)
        a, b, c, s = x[..., first], x[..., second], cos[..., None, i], sin[..., None, i]
        x[..., first], x[..., second] = a * c - b * s, a * s + b * c
    return x


def rotate_and_store(
    twin, slots, qkv, cos, sin, *, layer=None, interleaved=False, norms=None, eps=1e-6
):
    if not isinstance(qkv, tuple):
        qkv = np.split(qkv, [-2 * twin.spec.H, -twin.spec.H], axis=-2)
    query, key = (
        codecs.round_to(rotate(x, cos, sin, interleaved, weight, eps).astype(codecs.F32), x.dtype)
        for x, weight in zip(qkv, norms or (None, None))
    )
    return store(twin, slots, key, qkv[2], layer=layer), query
