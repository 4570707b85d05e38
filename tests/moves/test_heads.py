"""Blocks split by heads among tensor-parallel ranks, and put together again."""

import numpy as np
import pytest
from helpers import check, random_twin, wild
from reference import LAYOUTS, Spec, Twin
from specs import odd


def check_heads(rng, spec, ranks, rank_layout=None, memories=None, layer=None, num_blocks=7):
    """Ranks start with different bytes, so a gather from the wrong replica shows."""

    def program(kv, whole, parts, inward, outward, layer):
        whole = kv.gather_heads(parts, whole, *inward, layer=layer)
        return whole, kv.scatter_heads(whole, parts, *outward, layer=layer)

    def pairs(sources, targets):
        dst = wild(rng, targets, targets // 2 + 1)
        return rng.integers(sources + 1, size=dst.shape, dtype=np.int32), dst

    part = spec.but(H=max(1, spec.H // ranks), layout=rank_layout or spec.layout)
    parts = [random_twin(rng, part, num_blocks + 2) for _ in range(ranks)]
    indices = pairs(num_blocks + 2, num_blocks), pairs(num_blocks, num_blocks + 2)
    check(program, [random_twin(rng, spec, num_blocks), parts], *indices, layer, memories=memories)


def scattered(source, ranks, heads_each):
    def program(kv, source, targets):
        return source, kv.scatter_heads(source, targets, [2], [0])

    targets = [Twin(source.spec.but(H=heads_each), 1) for _ in range(ranks)]
    _, caches = check(program, [source, targets])
    return [np.asarray(cache.arrays[0]).ravel().tolist() for cache in caches]


def test_each_rank_gets_its_heads_of_every_token():
    source = Twin(Spec("int32", S=2, H=4, D=1), 3)
    source.codes[0][0, 2].flat = range(8)
    assert scattered(source, 2, heads_each=2) == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_more_ranks_than_heads_hold_replicas():
    source = Twin(Spec("int32", S=1, H=2, D=1), 3)
    source.codes[0][0, 2].flat = [10, 11]
    assert scattered(source, 4, heads_each=1) == [[10], [10], [11], [11]]


@pytest.mark.parametrize("format", ["bf16", "int8/token", "e4m3/block"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(rng, layout, format):
    check_heads(rng, odd(format, layout, H=10), ranks=2)


@pytest.mark.parametrize(("heads", "ranks"), [(3, 1), (6, 3), (6, 6), (2, 4), (3, 9), (1, 2)])
@pytest.mark.parametrize("format", ["bf16", "int8/token", "NVFP4"])
def test_any_number_of_ranks_that_fits(rng, format, heads, ranks):
    check_heads(rng, Spec(format, "HND", H=heads), ranks, "INTERLEAVED")


@pytest.mark.parametrize(
    "spec",
    [Spec("e4m3/head", H=4), Spec("int8/tensor", H=4), Spec(H=4, value_dim=6), Spec("DSV4_584")],
    ids=str,
)
def test_static_scales_unequal_widths_and_latents(rng, spec):
    check_heads(rng, spec, ranks=2)


@pytest.mark.parametrize("memories", [("pinned_host", "device"), ("device", "pinned_host"), None])
@pytest.mark.parametrize(("layout", "ranks"), [("NHD", 8), ("X_PACKED", 2)])
def test_real_sizes(rng, layout, ranks, memories):
    spec = Spec(layout="PAGE_MAJOR", L=2, S=16, H=8, D=128)
    check_heads(rng, spec, ranks, layout, memories, num_blocks=70)


@pytest.mark.parametrize("layer", [1, (2, 0), 3], ids=str)
def test_one_layer(rng, layer):
    check_heads(rng, Spec("int8/token", H=4, L=3), ranks=2, layer=layer)
