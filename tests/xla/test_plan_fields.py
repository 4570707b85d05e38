"""Every handler reads each field of its plan by name, and refuses one too few or too many."""

import jax
import numpy as np
import pytest
from helpers import assert_bytes, make
from reference import BF16, Spec

import jaxkv
from jaxkv import sparse
from jaxkv._xla import call, primitive

ROWS = np.linspace(-1, 1, 96).astype(BF16).reshape(2, 3, 16)
MANY = np.r_[1, 0, [-1] * 255]
LATENTS, MLA = np.tile(ROWS, 32), {"value_dim": 448, "scale": 0.1}


def swap_in(cache):
    hot = sparse.hot_buffer([[0, 1, 2]])
    return sparse.swap_in(cache, cache, hot, [[3]], [5], [[4, 5, 6, 7, 3]])


def select(cache):
    return sparse.select(ROWS.repeat(8, -1)[None], ROWS[None, ..., 0], cache, [[1, 0]], [[5, 6]], 2)


def rotate(cache):
    angles, weight = ROWS[:, 0, :8], ROWS[0, 0]
    return jaxkv.rotate_and_store(cache, [1, 0], (ROWS,) * 3, angles, angles, norms=(weight,) * 2)


PROGRAMS = {
    "move": ("bf16", lambda cache: jaxkv.load(cache, [1, 0])),
    "quantize": ("int8/token", lambda cache: jaxkv.store(cache, [1, 0], ROWS, ROWS)),
    "rescale": ("int8/block", lambda cache: jaxkv.store(cache, [1, 0], ROWS, ROWS)),
    "index_blocks": ("int8/block", lambda cache: jaxkv.store(cache, MANY, *[ROWS[MANY]] * 2)),
    "rotate": ("int8/token", rotate),
    "swap_in": ("bf16", swap_in),
    "top_k": ("bf16", lambda _: sparse.top_k(ROWS, 2)),
    "select": ("INDEX_FP8", select),
    "attend": ("int8/block", lambda cache: jaxkv.attend(ROWS[None], cache, [[1, 0]], [6])),
    "latent": ("DSV4_584", lambda cache: jaxkv.attend(LATENTS[None], cache, [[1, 0]], [6], **MLA)),
    "sparse.attend": ("int8/token", lambda cache: sparse.attend(ROWS, cache, [[1, 0], [5, -1]])),
}


@pytest.fixture(params=PROGRAMS)
def run(request, rng, monkeypatch):
    """Runs a program after `edit(type, fields)` has changed each named tuple's dictionary."""
    format, program = PROGRAMS[request.param]
    cache, _ = make(rng, Spec(format), 2)
    original = call.attributes

    def run(edit):
        def edited(plan, place):
            fields = original(plan, place)
            return edit(type(plan), fields) if hasattr(plan, "_fields") else fields

        for module in (call, primitive):
            monkeypatch.setattr(module, "attributes", edited)
        return jax.block_until_ready(jax.jit(lambda x: program(x))(cache))

    return run


def types_in(run):
    types = {}
    run(lambda kind, fields: types.setdefault(kind, kind) and fields)
    assert types
    return list(types)


def test_the_order_of_fields_does_not_matter(run):
    swapped = run(lambda _, fields: dict(reversed(fields.items())))
    assert_bytes(swapped, run(lambda _, fields: fields))


def test_a_surplus_field_is_refused(run):
    for kind in types_in(run):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"spare.* is surplus"):
            run(lambda x, fields, kind=kind: fields | {"spare": 0} if x is kind else fields)


def test_a_missing_field_is_named(run):
    for kind in types_in(run):
        for name in kind._fields:

            def drop(x, fields, kind=kind, name=name):
                return {key: fields[key] for key in fields if (x, key) != (kind, name)}

            with pytest.raises(jax.errors.JaxRuntimeError, match=f"{name} is missing"):
                run(drop)
