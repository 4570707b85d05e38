"""Drawn sequences of operations on drawn caches equal the reference.

`--hypothesis-profile=long` draws many more.
"""

import numpy as np
import pytest
from helpers import MEMORIES, check, random_twin, random_values
from hypothesis import given
from hypothesis import strategies as st
from reference import BF16, F16, F32, LAYOUTS, PACKED, SCALED, Spec
from specs import FP4_LAYOUTS, fit

FAMILIES = {
    "float": ["bf16", "f16", "f32", "e4m3", "e5m2"],
    "integer": ["uint8", "int16", "int32"],
    "static": [name for name, kind in SCALED.items() if kind.per in ("tensor", "head")],
    "token": [name for name, kind in SCALED.items() if kind.per == "token"],
    "block": [name for name, kind in SCALED.items() if kind.per == "block"],
    "packed": list(PACKED),
    "fp4": ["NVFP4"],
}

# Each takes the module, then two caches; it gives the first one's new value and any other result.
OPERATIONS = {
    "store": lambda kv, a, b, x: (kv.store(a, x["slots"][1], *x["rows"], layer=x["layer"]), None),
    "load": lambda kv, a, b, x: (a, kv.load(a, x["slots"][0], layer=x["layer"])),
    "load_raw": lambda kv, a, b, x: (a, kv.load_raw(a, x["slots"][0], layer=x["layer"])),
    "zero_blocks": lambda kv, a, b, x: (kv.zero_blocks(a, x["blocks"][1]), None),
    "copy_blocks": lambda kv, a, b, x: (kv.copy_blocks(a, *x["blocks"]), None),
    "transfer_blocks": lambda kv, a, b, x: (kv.transfer_blocks(b, a, *x["blocks"]), None),
    "transfer_layer": lambda kv, a, b, x: (
        kv.transfer_blocks(b, a, *x["blocks"], layer=x["layer"]),
        None,
    ),
    "copy_tokens": lambda kv, a, b, x: (kv.copy_tokens(a, *x["slots"]), None),
    "transfer_tokens": lambda kv, a, b, x: (kv.transfer_tokens(b, a, *x["slots"]), None),
}


@st.composite
def spec_pairs(draw, formats):
    """Two specs that differ at most in their layouts."""
    spec = Spec(
        draw(st.sampled_from(formats)),
        S=draw(st.sampled_from([4, 1, 3, 16, 33])),
        H=draw(st.integers(1, 5)),
        D=draw(st.sampled_from([16, 64, 80, 128]) | st.integers(1, 20)),
        L=draw(st.none() | st.integers(1, 3)),
    )
    if spec.packed:
        return spec, spec
    layouts = [draw(st.sampled_from(FP4_LAYOUTS if spec.fp4 else list(LAYOUTS))) for _ in range(2)]
    if all(LAYOUTS[layout][1] for layout in layouts):
        spec = spec.but(value_dim=draw(st.sampled_from([None, 0, 48 if spec.fp4 else 5, 32])))
    for layout in layouts:
        spec = fit(spec.but(layout=layout))
    return tuple(spec.but(layout=layout) for layout in layouts)


@st.composite
def index_pairs(draw, limit):
    """Sources, which may repeat, and destinations. Either may be far out of range."""
    index = st.integers(0, limit) | st.integers(-2, limit + 2) | st.integers(-(2**31), 2**31 - 1)
    pairs = draw(st.lists(st.tuples(index, index), max_size=40, unique_by=lambda pair: pair[1]))
    return tuple(np.array(pairs, np.int32).reshape(-1, 2).T)


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
def test_sequences_of_operations(family, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32), label="seed"))
    specs = data.draw(spec_pairs(FAMILIES[family]), label="specs")
    twins = [random_twin(rng, spec, data.draw(st.integers(1, 9), label="blocks")) for spec in specs]
    memories = [data.draw(st.sampled_from(MEMORIES), label="memory") for _ in twins]
    names = [name for name in OPERATIONS if family != "block" or "tokens" not in name]
    step = st.tuples(st.sampled_from(names), st.integers(0, 1))
    steps = data.draw(st.lists(step, min_size=4, max_size=10), label="steps")

    def arguments(twin):
        slots = data.draw(index_pairs(twin.num_slots), label="slots")
        dtype = None if family == "integer" else data.draw(st.sampled_from([BF16, F16, F32]))
        return {
            "slots": slots,
            "blocks": data.draw(index_pairs(twin.num_blocks), label="blocks"),
            "layer": twin.spec.L and data.draw(st.integers(-1, twin.spec.L), label="layer"),
            "rows": random_values(rng, twin.spec, slots[1].shape, dtype),
        }

    def program(kv, first, second, inputs):
        caches, results = [first, second], []
        for (name, side), x in zip(steps, inputs, strict=True):
            caches[side], result = OPERATIONS[name](kv, caches[side], caches[1 - side], x)
            results.append(result)
        return caches, results

    check(program, twins, [arguments(twins[side]) for _, side in steps], memories=memories)
