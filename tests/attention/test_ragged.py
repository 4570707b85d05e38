"""Flat batches: their offsets, their trees, and the tokens' rows, positions and slots."""

import jax
import numpy as np
import pytest
from attention_helpers import (
    BASE,
    assert_close,
    each_kernel,
    each_prefill_kernel,
    jitted,
    make_batch,
    random_trees,
)
from helpers import assert_bytes
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify
from reference import BF16, F32
from reference import attention as model

import jaxkv

INT32 = st.sampled_from([-(2**31), -1, 2**28, 2**30, 2**31 - 1]) | st.integers(0, 100)


@each_kernel
@pytest.mark.parametrize("format", ["bf16", "e4m3/token"])
def test_prompts_chunks_and_decodes_share_one_program(rng, kernel, format):
    """There are several items of each kind for every thread block."""
    lengths = rng.integers(1, 400, 300)
    batch = make_batch(rng, BASE.but(format=format, D=16), lengths, T=[1] * 300, padding=2700)
    batch.query = rng.normal(size=batch.query.shape).astype(BF16)
    programs = jitted(kernel)._cache_size()
    for most in (1, 30, 400):
        counts = np.minimum(rng.integers(0, most + 1, 300) * (rng.random(300) < 0.6), lengths)
        batch.starts = np.cumsum([0, *counts], dtype=np.int32).clip(max=3000)
        batch.check(kernel)
    assert jitted(kernel)._cache_size() == programs + 1


@pytest.mark.parametrize("D", [64, 256])
def test_a_cuda_graph_is_replayed_with_other_mixes_and_buffers(rng, D):
    """The two calls ask for different amounts of shared memory for one kernel."""

    def both(query, cache, tables, lengths, starts):
        flat = jaxkv.attend(query, cache, tables, lengths, query_starts=starts)
        return flat, jaxkv.attend(query[:4, None], cache, tables, lengths)

    graphs = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    step, kept = jax.jit(both, compiler_options=graphs), []
    for T in ([100, 1, 1, 60], [1, 1, 1, 1], [0, 40, 0, 150], [1, 0, 190, 1]):
        batch = make_batch(rng, BASE.but(D=D), [300, 40, 200, 170], T, padding=200 - sum(T))
        kept.append(jax.device_put((*batch.arguments(), batch.starts)))
        step(*kept[-1])
        flat, square = step(*kept[-1])
        assert_close(flat, batch.expected())
        batch.query, batch.starts = batch.query[:4, None], None
        assert_close(square, batch.expected())


@each_prefill_kernel
@pytest.mark.parametrize("width", [1, 33, 128])
@pytest.mark.parametrize("window", [None, 3, 50, 200])
def test_trees_beside_sequences_that_stay_causal(rng, kernel, width, window):
    counts = [width, 0, 1, width + 1, max(width // 2, 1), width]
    lengths = [300, 5, 70, 200, 1000, width // 2]  # The last one starts before position 0.
    batch = make_batch(rng, lengths=lengths, T=counts, window=window)
    mask = random_trees(rng, counts, width)
    batch.check(kernel, mask=mask, window=window)


@each_prefill_kernel
def test_a_mask_may_admit_later_tokens_or_none(rng, kernel):
    batch = make_batch(rng, T=40)
    mask = rng.random((5, 40, 40)) < 0.5
    mask[:, 7], mask[:, 8] = False, True
    batch.check(kernel, mask=mask)
    batch.check(kernel, mask=mask, window=25)


@each_kernel
@given(
    starts=st.lists(INT32, min_size=4, max_size=4),
    lengths=st.lists(INT32, min_size=3, max_size=3),
    blocks=st.lists(INT32, min_size=3, max_size=3),
    window=INT32,
    ordered=st.booleans(),
)
def test_no_index_reaches_outside_a_buffer(kernel, starts, lengths, blocks, window, ordered):
    rng = np.random.default_rng(0)
    batch = make_batch(rng, lengths=[96] * 3, T=[20] * 3)
    batch.tables[:, 2] = [x if x > 100 else ~abs(x) % -(2**31) for x in blocks]
    batch.lengths[...] = lengths
    batch.starts[...] = [0, *np.sort(np.mod(starts[1:], 61))] if ordered else starts
    mask = None if kernel == "decode" else rng.random((60, 25)) < 0.5  # which it would pass on
    options = {"window": np.int32(window), "mask": mask}
    call = jitted(kernel, static=())
    output = call(*batch.arguments(), query_starts=batch.starts, **options)
    assert np.isfinite(np.asarray(output, F32)).all()  # What must not be read is NaN.
    if ordered:
        assert_close(output, batch.expected(**options))
    tokens = jax.jit(jaxkv.ragged_tokens, static_argnums=(3, 4))
    rows = tokens(batch.tables, batch.lengths, batch.starts, 16, 60).rows
    assert -1 <= rows.min() <= rows.max() < 3


@pytest.mark.parametrize("starts", [[1, 2, 3], [0, 3, 2], [0, 2, 5], [0, -1, 2]], ids=str)
def test_checkify_reports_offsets_that_break_the_rule(rng, starts):
    batch = make_batch(rng, lengths=[5, 9], T=[2, 1], padding=1)
    query, cache, tables, lengths = batch.arguments()
    for call in (
        lambda starts: jaxkv.attend(query, cache, tables, lengths, query_starts=starts),
        lambda starts: jaxkv.ragged_tokens(tables, lengths, starts, 16, 4),
    ):
        checked = jax.jit(checkify.checkify(call, checkify.user_checks | checkify.index_checks))
        assert checked(batch.starts)[0].get() is None
        assert "query_starts must go from 0 to at most 4" in checked(np.array(starts))[0].get()


def test_scratch_does_not_grow_with_query_length_times_context():
    def scratch(tokens, context):
        spec = jaxkv.CacheSpec(block_size=16, num_heads=8, head_dim=128)
        cache = jax.eval_shape(lambda: jaxkv.allocate(spec, 64))
        query = jax.ShapeDtypeStruct((tokens, 32, 128), BF16)
        indices = np.zeros((64, context // 16), np.int32), np.zeros(64, np.int32)
        options = {"query_starts": np.zeros(65, np.int32), "batch_invariant": True}
        compiled = jitted().lower(query, cache, *indices, **options).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(32768, 131072) == scratch(1024, 8192) < 56 << 20


def test_ragged_tokens_of_a_worked_batch():
    tables = [[7, 2], [4, 4], [3, -1], [1, 0]]
    rows, positions, slots = jaxkv.ragged_tokens(tables, [5, 8, 5, 1], [0, 2, 2, 4, 6], 4, 7)
    assert rows.tolist() == [0, 0, 2, 2, -1, 3, -1]
    assert positions.tolist() == [3, 4, 3, 4, -1, 0, -1]
    assert slots.tolist() == [31, 8, 15, -1, -1, 4, -1]


@given(
    rows=st.lists(st.tuples(st.integers(-2, 40), st.integers(0, 12)), max_size=6),
    sizes=st.tuples(st.integers(0, 6), st.integers(1, 7), st.integers(0, 3)),
    seed=st.integers(0, 2**32),
)
def test_ragged_tokens_of_random_batches(rows, sizes, seed):
    (width, block_size, padding), (lengths, counts) = sizes, np.array(rows, int).reshape(-1, 2).T
    tables = np.random.default_rng(seed).integers(-2, 50, (len(rows), width))
    starts = np.cumsum([0, *counts])
    arguments = tables, lengths, starts, block_size, int(starts[-1]) + padding
    actual = jax.jit(jaxkv.ragged_tokens, static_argnums=(3, 4))(*arguments)
    assert_bytes(tuple(actual), model.ragged_tokens(*arguments))
