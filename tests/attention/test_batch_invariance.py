"""With `batch_invariant`, a token's bytes do not depend on its batch, table or chunk."""

import jax
import numpy as np
import pytest
from attention_helpers import BASE, Batch, assert_close, each_prefill_kernel, make_batch
from helpers import assert_bytes
from reference import BF16, F16, F32


def view(batch, rows, T, width=None):
    """The last `T[i]` query tokens of each of `rows`, as a flat batch. None is an empty row."""
    tables = np.full((len(rows), width or batch.tables.shape[1]), -1, np.int32)
    lengths, query = np.zeros(len(rows), np.int32), []
    for at, (row, count) in enumerate(zip(rows, T)):
        if row is not None:
            tables[at, : batch.tables.shape[1]], lengths[at] = batch.tables[row], batch.lengths[row]
            query.append(batch.query[batch.starts[row + 1] - count : batch.starts[row + 1]])
    return Batch(np.concatenate(query), batch.twin, tables, lengths, np.cumsum([0, *T]))


@pytest.mark.long_context
@each_prefill_kernel
@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [
        ("bf16", BF16, {}),
        ("f16", F16, {"window": 1500, "sinks": np.arange(4, dtype=F32)}),
        ("e4m3/token", BF16, {"soft_cap": 5.0}),
    ],
    ids=["plain", "window", "quantized"],
)
def test_one_token_in_any_company(rng, kernel, format, dtype, options):
    spec = BASE.but(format=format)
    batch = make_batch(rng, spec, [3001, 4096], T=[700, 1], group=2, dtype=dtype)
    batch.query *= 3
    options = options | {"batch_invariant": True, "return_lse": True}

    def last_token(other):
        return jax.tree.map(lambda x: np.asarray(x)[-1], other.run(kernel, **options))

    alone = view(batch, [0], [1])
    expected = last_token(alone)
    assert_close(expected[0], alone.expected(**options)[0][-1])
    for other in (
        view(batch, [None] * 15 + [0], [0] * 15 + [1]),
        view(batch, [1] * 15 + [0], [1] * 16),
        view(batch, [1] * 200 + [0], [1] * 201),
        view(batch, [0], [1], width=2048),
        view(batch, [0], [700]),
        view(batch, [1, 0], [1, 33]),
    ):
        assert_bytes(last_token(other), expected)
    rectangular = Batch(alone.query[None], alone.twin, alone.tables, alone.lengths)
    assert_bytes([x[0] for x in last_token(rectangular)], list(expected))


@pytest.mark.long_context
@each_prefill_kernel
@pytest.mark.parametrize("format", ["bf16", "int8/token"])
@pytest.mark.parametrize("window", [None, 90, 2500])
def test_every_token_of_a_chunk_equals_its_decode(rng, kernel, format, window):
    """The chunk crosses a segment boundary, and later tokens lie beside the decodes' keys."""
    chunk = make_batch(rng, BASE.but(format=format, H=1), [4200], T=[160], group=4)
    chunk.query *= 4
    options = {"batch_invariant": True, "return_lse": True, "window": window}
    lengths = np.arange(4041, 4201, dtype=np.int32)
    decodes = Batch(chunk.query, chunk.twin, chunk.tables.repeat(160, 0), lengths, np.arange(161))
    assert_bytes(decodes.run(kernel, **options), chunk.run(kernel, **options))


@each_prefill_kernel
def test_block_ids_do_not_matter(rng, kernel):
    batch = make_batch(rng, lengths=[2500, 90], T=[3, 90])
    expected = batch.check(kernel, batch_invariant=True)
    order = rng.permutation(batch.twin.num_blocks)
    for codes in batch.twin.codes:
        codes[:, order] = codes.copy()
    batch.tables = np.where(batch.tables < 0, -1, order[batch.tables])
    assert_bytes(batch.run(kernel, batch_invariant=True, return_lse=True), expected)
