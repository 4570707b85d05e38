"""Inputs whose results are known. The query is 0 unless a test says otherwise, so a token's
output is the mean of the values that it sees.
"""

import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from attention_helpers import ON_GPU, Batch, each_kernel, each_prefill_kernel, jitted, with_values
from reference import BF16, F16, F32
from specs import CODES, PERS

import jaxkv
from jaxkv._attention import kernels

FORMATS = ["bf16", "f16", "f32", "e4m3", *(f"{x}/{per}" for x, per in zip(CODES * 2, PERS))]


def assert_outputs(output, expected, tolerance=2**-8):
    columns = np.asarray(output, F32).reshape(len(expected), -1).T
    np.testing.assert_allclose(columns, np.broadcast_to(expected, columns.shape), rtol=tolerance)


@each_kernel
def test_a_chunk_beside_a_decode(kernel):
    assert_outputs(with_values([[1, 2, 3, 4, 5], [10, 20]], T=[2, 1]).run(kernel), [2.5, 3, 15])


@each_kernel
def test_empty_rows_and_padding(kernel):
    batch = with_values([[9, 9, 9], [2, 4], [], [7]], T=[0, 1, 0, 1])
    batch.query = np.concatenate([batch.query, np.full_like(batch.query, np.nan)])
    output, lse = batch.run(kernel, return_lse=True, sinks=np.array([-np.inf], F32))
    assert_outputs(output, [3, 7, 0, 0])
    np.testing.assert_allclose(lse.ravel(), [np.log(2), 0, -np.inf, -np.inf], atol=1e-6)


@pytest.mark.long_context
@each_kernel
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("sequences", [1, 64])
def test_a_sink_counts_once_however_the_keys_are_split(kernel, format, sequences):
    batch = with_values([np.ones(4096)], format=format)
    batch.query, batch.tables, batch.lengths = (
        x.repeat(sequences, 0) for x in (batch.query, batch.tables, batch.lengths)
    )
    output, lse = batch.run(kernel, sinks=np.log([4096], dtype=F32), return_lse=True)
    assert_outputs(output, [0.5] * sequences)
    np.testing.assert_allclose(lse, np.log(8192), rtol=1e-6)


@each_kernel
@pytest.mark.parametrize(
    ("length", "sink", "output", "lse"),
    [(0, 8, 0, -np.inf), (4096, -np.inf, 1, np.log(4096)), (4096, 3e38, 0, 3e38)],
)
def test_extreme_sinks(kernel, length, sink, output, lse):
    result = with_values([np.ones(length)]).run(
        kernel, sinks=np.array([sink], F32), return_lse=True
    )
    assert_outputs(result[0], [output])
    np.testing.assert_allclose(result[1], lse, rtol=1e-6)


@each_kernel
def test_with_nothing_to_see_the_lse_is_the_sink(kernel):
    batch = with_values([[5, 6]], T=3)
    batch.tables[...] = -1
    output, lse = batch.run(kernel, sinks=np.array([1.5], F32), return_lse=True)
    assert_outputs(output, [0, 0, 0])
    assert lse.ravel().tolist() == [-np.inf, 1.5, 1.5]  # The first token lies before position 0.


@each_prefill_kernel
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("parents", "window", "expected"),
    [([0, 0, 1], 3, [14 / 3, 28 / 3, 44 / 3, 88 / 3]), ([0, 0, 2], 1, [8, 16, 32, 64])],
)
def test_a_window_counts_depth_in_a_tree(kernel, flat, parents, window, expected):
    mask = np.eye(4, dtype=bool)
    for node, parent in enumerate(parents, 1):
        mask[node] |= mask[parent]
    batch = with_values([[1, 2, 4, 8, 16, 32, 64]], T=[4] if flat else 4)
    assert_outputs(batch.run(kernel, mask=mask if flat else mask[None], window=window), expected)


@each_kernel
def test_a_nan_stays_in_its_sequence(kernel):
    batch = with_values([[2] * 5, [1] * 299 + [np.nan], [3] * 70], T=[5, 300, 70])
    output = np.asarray(batch.run(kernel), F32)
    assert_outputs(np.concatenate([output[:5], output[305:]]), [2] * 5 + [3] * 70)
    assert np.isnan(output[304]).all()


@each_kernel
def test_a_nan_scale_shows(kernel):
    batch = with_values([[1, 2, 3]])
    output = jitted(kernel, static=())(*batch.arguments(), scale=np.float32("nan"))
    assert np.isnan(np.asarray(output, F32)).all()


@each_kernel
@pytest.mark.parametrize("format", ["bf16", "f16", "e4m3/token"])
@pytest.mark.parametrize(("logit", "soft_cap"), [(-786432, None), (12288, 30.0)])
def test_equal_logits_of_any_size_give_the_mean(kernel, format, logit, soft_cap):
    batch = with_values([[1, 2, 4, 8] * 200], format=format)
    batch.query[...] = logit / 4
    assert_outputs(batch.run(kernel, soft_cap=soft_cap), [3.75], tolerance=2**-7)


@each_kernel
@pytest.mark.parametrize("sequences", [1, 600] if ON_GPU else [1])  # Many are not split.
def test_many_faint_keys_count_beside_one_strong(kernel, sequences):
    batch = with_values([np.ones(32)], format="f16", dtype=F16)
    key = np.zeros((32, 1, 16), F32)
    key[0, 0, 0] = 17.5
    reference.store(batch.twin, batch.slots(0), key, np.ones_like(key))
    table = batch.tables[0, [0] + [1] * 8191]
    query, lengths = np.ones((sequences, 1, 1, 16), F16), np.full(sequences, 131072)
    batch = Batch(query, batch.twin, np.tile(table, (sequences, 1)), lengths)
    # Tensor cores drop a term below 2**-25 of its sum. The manual states that bound for keys that
    # are not split, and `batch_invariant` starts a new sum every 2,048 keys.
    bound = 131072 * 2**-25 if sequences > 1 and kernel == "prefill" else 0.002
    assert_outputs(batch.run(kernel, scale=1), [1] * sequences, tolerance=bound)
    assert_outputs(
        batch.run(kernel, scale=1, batch_invariant=True), [1] * sequences, tolerance=0.002
    )


@each_kernel
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_gpt_oss_layers_match_transformers(kernel, dtype):
    """A scan over a sliding layer and a full one: two chunks of a prompt, then a decode."""
    with np.load(pathlib.Path(__file__).parents[1] / "data" / "gpt_oss_attention.npz") as file:
        recorded = {name: file[name].astype(F32) for name in file}

    def project(name):
        x = recorded["hidden"] @ recorded[f"{name}_weight"].mT + recorded[f"{name}_bias"][:, None]
        x = x.reshape(2, 200, -1, 64)
        cos, sin, a, b = recorded["cos"][:, None], recorded["sin"][:, None], *np.split(x, 2, -1)
        rotated = np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
        return (x if name == "v" else rotated).astype(dtype)

    tables, windows = np.arange(13)[None, ::-1], np.array([recorded["window"], 2**30], np.int32)

    @jax.jit
    def step(cache, qkv, lengths, starts):
        def run_layer(cache, inputs):
            layer, window, sinks, (q, k, v) = inputs
            slots = jaxkv.ragged_tokens(tables, lengths, starts, 16, len(q)).slots
            cache = jaxkv.store(cache, slots, k, v, layer=layer)
            options = {"layer": layer, "window": window, "sinks": sinks, "query_starts": starts}
            with kernels.starting_at(kernel):
                return cache, jaxkv.attend(q, cache, tables, lengths, **options)

        return jax.lax.scan(run_layer, cache, (jnp.arange(2), windows, recorded["sinks"], qkv))

    spec = jaxkv.CacheSpec(block_size=16, num_heads=2, head_dim=64, num_layers=2, format=dtype)
    cache, qkv, outputs = jaxkv.allocate(spec, 13), list(map(project, "qkv")), []
    for start, stop in itertools.pairwise([0, 150, 199, 200]):
        padded = [np.roll(x, -start, 1)[:, :160] for x in qkv]
        cache, output = step(cache, padded, np.array([stop]), np.array([0, stop - start]))
        outputs.append(np.asarray(output, F32)[:, : stop - start])
    heads = np.concatenate(outputs, 1).reshape(2, 200, -1)
    actual = heads @ recorded["o_weight"].mT + recorded["o_bias"][:, None]
    np.testing.assert_allclose(actual, recorded["output"], atol=2e-5 if dtype == F32 else 0.03)
