"""A model of Llama-3-8B's shape with random weights, and requests for it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from serving.llama import Config, Llama, rotary_frequencies
from serving.scheduler import Limits

from benchmarks.harness.data import normal, size

SHARED = (128, 256, 384, 512, 768, 1024)
"""The lengths of the prefixes, such as system prompts and documents."""


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int


def limits() -> Limits:
    """A pool of 12 GiB in bfloat16, and no host tier, which plain JAX could not match."""
    return size(Limits(6144, 128, 16, 64, (512,)), tiny=Limits(32, 8, 16, 4, (24,)))


def vocabulary() -> int:
    return size(128256, tiny=128)


def requests() -> list[Request]:
    """Each prompt is one of the prefixes and then its own tokens. Lengths are log-normal."""
    rng, (count, shrink) = np.random.default_rng(0), size((200, 1), tiny=(8, 32))

    def length(median: int, sigma: float, most: int) -> int:
        return int(min(rng.lognormal(np.log(median), sigma), most)) // shrink + 2

    def tokens(length: int) -> list[int]:
        return list(rng.integers(vocabulary(), size=length).tolist())

    prefixes = [tokens(length // shrink) for length in SHARED]
    return [
        Request(prefixes[at] + tokens(length(128, 0.8, 800)), length(64, 0.5, 158))
        for at in rng.integers(len(prefixes), size=count)
    ]


@jax.jit
def random_model() -> Llama:
    """Made on the device. Each layer has weights of its own."""
    config = size(Config(32, 32, 8, 128), tiny=Config(2, 4, 2, 16))
    width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    inner, count = width * 7 // 2, config.num_layers
    shapes = {"q": (width, width), "k": (kv_width, width), "v": (kv_width, width)}
    shapes |= {"o": (width, width), "gate": (inner, width), "up": (inner, width)}
    shapes |= {"down": (width, inner)}
    layers = {
        name: normal((count, *shape), seed=seed) * shape[1] ** -0.5
        for seed, (name, shape) in enumerate(shapes.items())
    }
    ones = functools.partial(jnp.ones, dtype=jnp.bfloat16)
    layers |= {name: ones((count, width)) for name in ("attention_norm", "mlp_norm")}
    embedding, head = (normal((vocabulary(), width), seed=seed) for seed in (10, 11))
    frequencies = jnp.asarray(rotary_frequencies(config.head_dim, 5e5), jnp.float32)
    return Llama(config, embedding, layers, ones(width), head, frequencies)
