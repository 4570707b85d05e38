"""Names for cache formats, and calibration of static scales."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv.formats import NVFP4, Scaled
from serving.llama import Llama

_CODES = {"e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2, "int8": jnp.int8}

KV_FORMATS: dict[str, Any] = {
    "float32": jnp.float32,
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    **{
        f"{code}-{per}": Scaled(dtype, per)
        for code, dtype in _CODES.items()
        for per in ("tensor", "head", "token", "block")
    },
    "nvfp4": NVFP4,
}


def static_scales(
    model: Llama, format: Any, sample: list[int]
) -> tuple[np.ndarray, np.ndarray] | None:
    """K's and V's scales for `jaxkv.allocate`, or None if the format has no static ones.

    In each layer, the largest magnitude that the sample tokens produce gets the largest code.
    """
    if not isinstance(format, Scaled) or format.per not in ("tensor", "head"):
        return None
    info = jnp.iinfo if format.dtype == jnp.int8 else jnp.finfo
    axes = (1, 2, 4) if format.per == "head" else (1, 2, 3, 4)  # of [L, P, S, H, D]
    keys, values = (
        np.abs(np.asarray(array, np.float32)).max(axes) / float(info(format.dtype).max)
        for array in _prefill(model, np.array(sample)).arrays
    )
    return keys, values


@jax.jit
def _prefill(model: Llama, tokens: jax.Array) -> jaxkv.Cache:
    """An unquantized cache of one block that holds all the tokens."""
    cache = jaxkv.allocate(model.cache_spec(block_size=len(tokens)), 1)
    positions, table = jnp.arange(len(tokens)), jnp.zeros(1, jnp.int32)
    return model.forward(cache, tokens[None], positions[None], table[None])[0]
