"""Comparisons of `Pages` with the reference allocator."""

import numpy as np

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def ints(*values):
    return np.array(values, np.int32)


def assert_matches(state, model):
    """The tables are the model's under a one-to-one naming of its blocks, which is returned."""
    tables, holders = np.asarray(state.tables), np.asarray(state.holders)
    assert state.lengths.tolist() == model.lengths
    ids = {}
    for table, row in zip(tables.tolist(), model.rows, strict=True):
        for entry, block in zip(table, row + [None] * (model.width - len(row)), strict=True):
            assert entry == (-1 if block is None else ids.setdefault(block, entry))
    assert len(set(ids.values())) == len(ids), "one id serves two blocks"
    assert all(0 <= x < model.num_blocks for x in ids.values())
    expected = np.zeros(model.num_blocks, np.int32)
    for block, count in model.holders().items():
        expected[ids[block]] = count
    np.testing.assert_array_equal(holders, expected, strict=True)
    assert int(state.num_free) == model.num_blocks - len(ids)
    return ids
