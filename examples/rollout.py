"""Samples a group of answers for each prompt, as RL does, without returning to Python.

Each prompt runs once, and its group shares its blocks through `jaxkv.pages.fork`. One `while_loop`
then samples every answer, takes blocks as they grow, and frees those of the ones that end.
"""

import argparse
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from serving.checkpoint import add_model_arguments, model_from_arguments
from serving.llama import Llama
from serving.options import default_dtype, encode_prompts, positive

import jaxkv
from jaxkv import pages

BLOCK_SIZE = 16
PROMPTS = [
    "A baker sells 12 loaves a day for a week. How many loaves is that?",
    "Name an animal that lives in the desert, and say how it stays cool.",
]


class Samples(NamedTuple):
    """Prompt r's answers are rows `r * group` up to `(r + 1) * group`."""

    tokens: jax.Array  # [B, max_tokens], padded with -1
    log_probs: jax.Array  # of those tokens
    peak_blocks: jax.Array  # the most blocks in use at once
    peak_unshared: jax.Array  # the same, were each row's blocks its own


class Loop(NamedTuple):
    step: jax.Array
    state: pages.Pages
    cache: jaxkv.Cache
    hidden: jax.Array  # [B, width]: of each row's last token
    running: jax.Array  # [B]
    samples: Samples


def with_usage(samples: Samples, state: pages.Pages) -> Samples:
    return samples._replace(
        peak_blocks=jnp.maximum(samples.peak_blocks, len(state.holders) - state.num_free),
        peak_unshared=jnp.maximum(samples.peak_unshared, state.holders.sum(dtype=jnp.int32)),
    )


@functools.partial(jax.jit, donate_argnums=0, static_argnames=("group", "max_tokens"))
def rollout(
    cache: jaxkv.Cache,
    model: Llama,
    prompts: jax.Array,
    key: jax.Array,
    *,
    group: int,
    max_tokens: int,
) -> tuple[jaxkv.Cache, Samples]:
    """Samples answers to `prompts` `[R, T]`, which are padded on the left with -1.

    An answer ends at a stop token, at `max_tokens`, or when the pool has no block for it.
    """
    forward = functools.partial(model.forward, batch_invariant=True)
    rows = jnp.arange(len(prompts) * group)
    prompt_of, leaders = rows // group, rows // group * group
    size, max_length = cache.spec.block_size, prompts.shape[1] + max_tokens
    state = pages.create(cache.num_blocks, size, len(rows), max_length)

    # The first row of each group runs the prompt, and the others share its blocks.
    positions = (prompts >= 0).cumsum(axis=1) - 1
    counts = jnp.where(rows == leaders, positions[prompt_of, -1] + 1, 0)
    state, cache, granted = pages.extend(state, cache, counts)
    cache, hidden = forward(cache, prompts, positions, state.tables[::group])
    state = pages.fork(state, leaders, rows)

    def advance(loop: Loop) -> Loop:
        step, state, cache, hidden, running, samples = loop
        log_probs = jax.nn.log_softmax(model.logits(hidden))
        tokens = jax.random.categorical(jax.random.fold_in(key, step), log_probs)
        samples = samples._replace(
            tokens=samples.tokens.at[:, step].set(jnp.where(running, tokens, -1)),
            log_probs=samples.log_probs.at[:, step].set(running * log_probs[rows, tokens]),
        )
        running &= ~jnp.isin(tokens, jnp.array(model.config.stop_tokens)) & (step + 1 < max_tokens)

        # Rows that ended give their blocks back. In the first step, `extend` gives each of the
        # others its own copy of the prompt's last, partly filled block.
        state = pages.truncate(state, jnp.where(running, -1, 0))
        state, cache, granted = pages.extend(state, cache, running.astype(jnp.int32))
        running &= granted
        positions = jnp.where(running, state.lengths - 1, -1)
        cache, hidden = forward(cache, tokens[:, None], positions[:, None], state.tables)
        return Loop(step + 1, state, cache, hidden[:, 0], running, with_usage(samples, state))

    shape, zero = (len(rows), max_tokens), jnp.int32(0)
    samples = Samples(jnp.full(shape, -1), jnp.zeros(shape, jnp.float32), zero, zero)
    hidden = hidden[prompt_of, -1]
    loop = Loop(zero, state, cache, hidden, granted[leaders], with_usage(samples, state))
    loop = jax.lax.while_loop(lambda loop: loop.running.any(), advance, loop)
    return loop.cache, loop.samples


def left_padded(prompts: list[list[int]]) -> np.ndarray:
    width = max(map(len, prompts))
    return np.array([[-1] * (width - len(prompt)) + prompt for prompt in prompts], np.int32)


def blocks_needed(prompts: list[list[int]], group: int, max_tokens: int) -> int:
    """For answers that all run to `max_tokens`. A group holds its prompt's full blocks once."""
    shared = sum(len(prompt) // BLOCK_SIZE for prompt in prompts)
    whole = sum(math.ceil((len(prompt) + max_tokens) / BLOCK_SIZE) for prompt in prompts)
    return shared + group * (whole - shared)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--prompt", action="append", help="repeat it for several prompts")
    parser.add_argument(
        "--group", type=positive, default=4, help="answers to each prompt (default: %(default)s)"
    )
    parser.add_argument(
        "--max-tokens", type=positive, default=24, help="in each answer (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    texts, group, max_tokens = args.prompt or PROMPTS, args.group, args.max_tokens
    model, tokenizer = model_from_arguments(args, jnp.dtype(default_dtype()))
    prompts = encode_prompts(tokenizer, texts)

    cache = jaxkv.allocate(model.cache_spec(BLOCK_SIZE), blocks_needed(prompts, group, max_tokens))
    key = jax.random.key(args.seed)
    _, samples = rollout(
        cache, model, left_padded(prompts), key, group=group, max_tokens=max_tokens
    )

    samples = jax.device_get(samples)
    for row, (tokens, log_probs) in enumerate(zip(samples.tokens, samples.log_probs)):
        if row % group == 0:
            print(f"\n> {texts[row // group]}")
        print(f"{log_probs.sum():8.1f}  {tokenizer.decode(tokens[tokens >= 0].tolist())!r}")
    print(
        f"\nMost blocks of {BLOCK_SIZE} tokens in use: {samples.peak_blocks} with sharing, "
        f"{samples.peak_unshared} without"
    )


if __name__ == "__main__":
    main()
