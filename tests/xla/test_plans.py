"""Plans pick wide words and few digits, and the handlers refuse one that leaves its buffers."""

import jax
import numpy as np
import pytest
from helpers import library_spec
from reference import LAYOUTS, Spec

import jaxkv
from jaxkv._cache import view
from jaxkv._moves import plan as move
from jaxkv._tokens import plan as coding
from jaxkv._xla import call

SPEC = Spec(S=16, H=8, D=128, L=2)
IDS = call.Buffer((4,), np.dtype(np.int32))


def buffers(spec):
    cache = jax.eval_shape(lambda: jaxkv.allocate(library_spec(spec), 8))
    return jax.tree.map(lambda x: call.Buffer(x.shape, x.dtype), cache)


def store_regions(spec):
    rows = view.dense(call.Buffer((4, spec.H, spec.D), np.dtype(spec.dtype)))
    pairs = [(rows, x) for x in view.moving(buffers(spec))]
    return move.move(pairs, 4, move.select(), move.select(IDS, IDS), blocks=False).regions


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if not name.startswith("X_")])
def test_keys_and_values_share_one_region_of_16_byte_words(layout):
    (region,) = store_regions(SPEC.but(layout=layout))
    assert (region.word, region.grain, len(region.pairs)) == (16, 16, 2)
    assert max(len(region.target.row), len(region.target.word)) <= 2


def test_transposed_values_move_in_squares():
    keys, values = store_regions(SPEC.but(layout="X_PACKED"))
    assert (keys.word, keys.grain, keys.span) == (16, 16, 8)
    assert (values.word, values.grain, values.span) == (16, 2, 16)


def test_a_page_major_block_is_one_run_for_each_layer_and_side():
    pairs = zip(*(view.moving(buffers(SPEC.but(layout=x))) for x in ("NHD", "PAGE_MAJOR")))
    (region,) = move.regions(pairs, blocks=True, all_layers=True)
    assert region.target.word == ((2048, 16), (2, 65536))


@pytest.mark.parametrize(("width", "chunked"), [(80, True), (576, True), (24, False)])
def test_rows_split_into_chunks_where_they_can(width, chunked):
    assert coding.is_chunked(buffers(Spec("int8/token", D=width))) == chunked


def copy_with(**changes):
    """Runs a hand-made plan that copies 4 rows of 16 bytes from operand 0 to the result."""
    given = {"version": call.VERSION, "rows": 4, "stride": 16, "base": 0, "buffer": 1} | changes
    side = move.Strides(view.Digit(), (view.Digit(given["rows"], given["stride"]),), (), 16)
    pair = move.Pair(view.Address(0, 0), view.Address(given["buffer"], given["base"]))
    region = move.Region(16, 16, 1, side, side, (pair,))
    plan = move.Move(4, move.select(), move.select(), False, 0, [region])
    fields = np.array([given["version"], *call.fields(plan)], np.int64)[: changes.get("cut")]
    source = np.arange(64, dtype=np.uint8)
    copy = jax.ffi.ffi_call("jaxkv_move", jax.ShapeDtypeStruct(source.shape, source.dtype))
    return np.asarray(copy(source, plan=fields, in_place=np.uint32(changes.get("in_place", 0))))


def test_a_plan_inside_its_buffers_runs():
    np.testing.assert_array_equal(copy_with(), np.arange(64))


def test_a_result_that_lost_its_alias_starts_as_its_operand():
    np.testing.assert_array_equal(copy_with(rows=1, in_place=1), np.arange(64))


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("outside its buffer", {"rows": 5}),
        ("outside its buffer", {"stride": 32}),
        ("outside its buffer", {"base": 16}),
        ("out of range", {"base": -16}),
        ("out of range", {"stride": 2**62}),
        ("out of range", {"buffer": 2}),
        ("ends early", {"cut": -1}),
        ("another release", {"version": call.VERSION + 1}),
    ],
    ids=str,
)
def test_a_malformed_plan_is_refused(words, changes):
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        copy_with(**changes)
