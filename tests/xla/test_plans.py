"""Plans pick wide words and few digits, and the handlers refuse one that is not well formed."""

import jax
import numpy as np
import pytest
from helpers import library_spec
from reference import LAYOUTS, Spec

import jaxkv
from jaxkv._cache import view
from jaxkv._moves import plan as move
from jaxkv._tokens import plan as tokens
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
    plan = tokens.quantize(buffers(Spec("int8/token", D=width)), IDS, None, [IDS])
    assert plan.chunked == chunked


def copy_with(version=call.VERSION, in_place=0, rows=4, stride=16, base=0, buffer=1, start=0):
    """Runs a hand-made plan that copies 4 rows of 16 bytes from the operand to the result."""
    side = move.Strides(view.Digit(), (view.Digit(rows, stride),), (), 16)
    pair = move.Pair(view.Address(np.uint32(0), start), view.Address(np.uint32(buffer), base))
    region = move.Region(16, 16, 1, side, side, (pair,))
    plan = move.Move(4, move.select(), move.select(), False, False, False, False, [region])
    source = np.arange(64, dtype=np.uint8)
    return run_move(source, version=version, in_place=in_place, plan=call.attributes(plan, None))


class Hashable(dict):
    """`ffi_call` hashes its attributes."""

    def __hash__(self):
        return hash(repr(self))


def frozen(x):
    return Hashable({name: frozen(x[name]) for name in x}) if isinstance(x, dict) else x


def run_move(source, **attributes):
    copy = jax.ffi.ffi_call("jaxkv_move", jax.ShapeDtypeStruct(source.shape, source.dtype))
    return np.asarray(copy(source, **frozen(attributes)))


def test_a_plan_inside_its_buffers_runs():
    np.testing.assert_array_equal(copy_with(), np.arange(64))


def test_a_result_that_lost_its_alias_starts_as_its_operand():
    np.testing.assert_array_equal(copy_with(rows=1, in_place=1), np.arange(64))


@pytest.mark.parametrize(("start", "base"), [(1, 0), (0, 2), (4, 8), (8, 16)])
def test_words_narrow_to_the_alignment_of_their_buffers(start, base):
    expected = np.arange(64)
    expected[base : base + 48] = start + np.arange(48)
    np.testing.assert_array_equal(copy_with(rows=3, in_place=1, start=start, base=base), expected)


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("outside its buffer", {"rows": 5}),
        ("outside its buffer", {"stride": 32}),
        ("outside its buffer", {"base": 16}),
        ("base is out of range", {"base": -16}),
        ("stride is out of range", {"stride": 2**62}),
        ("buffer is out of range", {"buffer": 2}),
        ("another release", {"version": call.VERSION + 1}),
    ],
    ids=str,
)
def test_a_malformed_plan_is_refused(words, changes):
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        copy_with(**changes)


@pytest.mark.gpu
def test_a_call_is_prepared_before_its_program_starts_but_does_nothing_then(monkeypatch):
    """The call is in a branch that is not taken, so only the initialize stage can read its plan."""

    def skipped(source, **attributes):
        attributes["digest"] = call.digest(attributes)
        copy = jax.ffi.ffi_call("jaxkv_move", jax.typeof(source), input_output_aliases={0: 0})
        program = jax.jit(
            lambda x, taken: jax.lax.cond(
                taken, lambda x: copy(x, **frozen(attributes)), lambda x: x, x
            )
        )
        return np.asarray(program(source, False))

    monkeypatch.setitem(globals(), "run_move", skipped)
    np.testing.assert_array_equal(copy_with(rows=1, base=16), np.arange(64))
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside its buffer"):
        copy_with(rows=5)


def test_a_plan_of_bare_integers_says_to_export_again():
    with pytest.raises(jax.errors.JaxRuntimeError, match="export the program again"):
        run_move(np.zeros(4, np.uint8), plan=np.array([1, 4], np.int64), in_place=np.uint32(0))
