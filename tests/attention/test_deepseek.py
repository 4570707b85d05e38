"""DeepSeek's attention layers through jaxkv's caches, against what `transformers` recorded.

Each runs two chunks of a prompt and then four decodes, as flat batches of one sequence.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from deepseek_layers import V3, V4, WINDOW
from helpers import library_format
from reference import BF16, F32

import jaxkv
from jaxkv import sparse

S, CHUNK, STOPS = 16, 200, [0, 200, 396, 397, 398, 399, 400]
TABLES = np.random.default_rng(0).permutation(25)[None].astype(np.int32)


def choose(layer, caches, x, counts, starts):
    """The indexer's choice, and the positions to attend to.

    Below float32, near ties fall either way, so attention then gets the recorded choice.
    """
    arguments = x["index_query"], x["weights"], caches["index_keys"], TABLES, counts
    selected = sparse.select(*arguments, layer.selected.shape[1], query_starts=starts)
    return selected, jnp.where(counts[:, None] > 0, x.get("selected", selected), -1)


def store(caches, x, slots, *names):
    return caches | {name: jaxkv.store(caches[name], slots, x[name]) for name in names if name in x}


def v3_step(layer, caches, x, lengths, starts):
    rows, positions, slots = jaxkv.ragged_tokens(TABLES, lengths, starts, S, len(x["query"]))
    caches = store(caches, x, slots, "rows", "index_keys")
    attention, options = (x["query"], caches["rows"]), {"value_dim": 512, "scale": layer.scale}
    if layer.selected is None:
        output = jaxkv.attend(*attention, TABLES, lengths, query_starts=starts, **options)
        return caches, output, None
    selected, seen = choose(layer, caches, x, positions + 1, starts)
    slots = jaxkv.slots_for(jnp.asarray(TABLES)[rows], seen, S)
    return caches, sparse.attend(*attention, slots, **options), selected


def v4_step(layer, caches, x, lengths, starts):
    rows, positions, slots = jaxkv.ragged_tokens(TABLES, lengths, starts, S, len(x["query"]))
    tables, (counts, rest) = jnp.asarray(TABLES)[rows], jnp.divmod(positions + 1, layer.ratio)
    completed = jaxkv.slots_for(tables, jnp.where(rest == 0, counts - 1, -1), S)
    caches = store(store(caches, x, slots, "rows"), x, completed, "entries", "index_keys")
    if layer.selected is None:
        entries = jnp.arange(STOPS[-1] // layer.ratio)
        selected, seen = None, jnp.where(entries < counts[:, None], entries, -1)
    else:
        selected, seen = choose(layer, caches, x, counts, starts)

    options = {"value_dim": 512, "scale": layer.scale, "return_lse": True}
    recent = {"window": WINDOW, "sinks": layer.recorded["sinks"], "query_starts": starts}
    near = jaxkv.attend(x["query"], caches["rows"], TABLES, lengths, **recent, **options)
    far = sparse.attend(x["query"], caches["entries"], jaxkv.slots_for(tables, seen, S), **options)
    return caches, jaxkv.merge_attention(near, far)[0], selected


def run(name, format, index_format):
    """The layer, its output for every token, and the indexer's choices."""
    layer, step = (V4(name), v4_step) if name.startswith("v4") else (V3(name), v3_step)
    step, dtype = jax.jit(functools.partial(step, layer)), F32 if format == "f32" else BF16
    inputs = {key: x.astype(F32 if key == "weights" else dtype) for key, x in layer.inputs.items()}
    if layer.selected is not None and dtype != F32:
        inputs["selected"] = layer.selected.astype(np.int32)

    def allocate(key, format):
        width, format = inputs[key].shape[-1], library_format(format)
        spec = jaxkv.CacheSpec.latent(block_size=S, format=format, width=width)
        return jaxkv.allocate(spec, TABLES.size)

    formats = {"rows": format, "entries": format, "index_keys": index_format}
    caches = {key: allocate(key, format) for key, format in formats.items() if key in inputs}
    outputs, choices = [], []
    for start, stop in itertools.pairwise(STOPS):
        count = stop - start
        x = {key: x[start : start + (CHUNK if count > 1 else 1)] for key, x in inputs.items()}
        caches, *results = step(caches, x, np.array([stop]), np.array([0, count]))
        output, selected = jax.device_get(results)
        assert not output[count:].any()
        outputs.append(output[:count].astype(np.float64))
        choices += [] if selected is None else list(selected[:count])
    return layer, layer.finish(np.concatenate(outputs)), np.array(choices)


def worst_error(output, layer):
    """Of any token, relative to a typical token's size."""
    expected = layer.recorded["output"]
    sizes = np.linalg.norm(expected, axis=-1)
    return np.max(np.linalg.norm(output - expected, axis=-1) / np.maximum(sizes, sizes.mean()))


@pytest.mark.parametrize("name", ["v3", "v32", "v4_r4", "v4_r128"])
def test_float32_matches_in_outputs_and_in_every_choice(name):
    with jax.default_device(jax.devices("cpu")[0]):  # Models do not run in float32 on a GPU.
        layer, output, choices = run(name, "f32", "f32")
    if layer.selected is not None:
        np.testing.assert_array_equal(choices, layer.selected)
    assert worst_error(output, layer) < 1e-4


@pytest.mark.parametrize(
    ("name", "format", "index_format"),
    [
        ("v3", "bf16", None),
        ("v32", "bf16", "bf16"),
        ("v32", "DSV32_656", "INDEX_FP8"),
        ("v4_r4", "bf16", "bf16"),
        ("v4_r4", "DSV4_584", "INDEX_MXFP8"),
        ("v4_r128", "bf16", None),
        ("v4_r128", "DSV4_528", None),
    ],
)
def test_narrow_formats_match_within_their_rounding(name, format, index_format):
    layer, output, choices = run(name, format, index_format)
    assert worst_error(output, layer) < (0.02 if format == "bf16" else 0.15)
    if layer.selected is not None:
        np.testing.assert_array_equal(choices < 0, layer.selected < 0)
        missed = [len(set(ours) - set(theirs)) for ours, theirs in zip(choices, layer.selected)]
        assert max(missed) <= (2 if format == "bf16" else 5)
