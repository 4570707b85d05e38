"""Transfers between caches: any memories, layouts, pool sizes and lists."""

import itertools

import jax
import numpy as np
import pytest
import reference
from helpers import MEMORIES, assert_same, check, make, random_twin, wild
from reference import LAYOUTS, PACKED, Spec
from specs import KINDS

import jaxkv

DIRECTIONS = list(itertools.product(MEMORIES, repeat=2))


def check_transfers(rng, source, target, memories=MEMORIES, layer=None):
    """Blocks one way, then tokens the other way, where the specs allow each."""
    a, b = (jax.tree.leaves(twins)[0] for twins in (source, target))

    def pairs(sources, targets):
        dst = wild(rng, targets, targets // 2 + 1)
        return rng.integers(-1, sources + 1, dst.shape, np.int32), dst

    def program(kv, source, target, blocks, tokens, layer):
        back = layer[::-1] if isinstance(layer, tuple) else layer
        if a.spec.S == b.spec.S:
            target = kv.transfer_blocks(source, target, *blocks, layer=layer)
        if a.spec.per != "block":
            source = kv.transfer_tokens(target, source, *tokens, layer=back)
        return source, target

    blocks, tokens = pairs(a.num_blocks, b.num_blocks), pairs(b.num_slots, a.num_slots)
    return check(program, [source, target], blocks, tokens, layer, memories=memories)


def twins(rng, specs, num_blocks):
    return jax.tree.map(lambda spec: random_twin(rng, spec, num_blocks), specs)


@pytest.mark.parametrize("memories", DIRECTIONS, ids="-to-".join)
@pytest.mark.parametrize("layout", ["KV_FIRST", "BLOCK_FIRST"])
def test_blocks_between_pools_of_different_sizes(rng, layout, memories):
    def program(kv, source, target):
        return source, kv.transfer_blocks(source, target, [1, 2, 2, 3, 5], [0, 3, 2, 1, 4])

    spec = Spec(layout=layout, L=2)
    caches = check(program, [twins(rng, spec, 6), twins(rng, spec, 9)], memories=memories)
    if jax.default_backend() == "gpu":
        assert tuple(cache.arrays[0].sharding.memory_kind for cache in caches) == memories


def layout_pairs(formats):
    """All 81 pairs of layouts; formats and directions take turns."""
    pairs = itertools.product(LAYOUTS, repeat=2)
    for n, (first, second) in enumerate(pairs):
        memories = DIRECTIONS[(n + n // 4) % 4]
        label = "-".join([first, second, formats[n % len(formats)], *memories])
        yield pytest.param(first, second, formats[n % len(formats)], memories, id=label)


@pytest.mark.parametrize(
    ("first", "second", "format", "memories"),
    list(layout_pairs(["bf16", "int8/token", "bf16", "e4m3/block", "f32"])),
)
def test_every_pair_of_layouts(rng, first, second, format, memories):
    spec = Spec(format, L=2, S=16, H=3, D=80)
    source, target = twins(rng, spec.but(layout=first), 7), twins(rng, spec.but(layout=second), 9)
    check_transfers(rng, source, target, memories)


@pytest.mark.parametrize("memories", DIRECTIONS[:3], ids="-to-".join)
@pytest.mark.parametrize(
    ("format", "first", "second"),
    [
        ("bf16", "NHD", "NHD"),
        ("bf16", "HND", "PAGE_MAJOR"),
        ("bf16", "X_PACKED", "PAGE_MAJOR"),
        ("e4m3/token", "X_PACKED_ASM", "NHD"),
        ("int8/block", "HEAD_MAJOR", "BLOCK_FIRST"),
        ("NVFP4", "HND", "PAGE_MAJOR"),
    ],
)
def test_real_sizes(rng, format, first, second, memories):
    spec = Spec(format, L=2, S=16, H=8, D=128)
    source, target = spec.but(layout=first), spec.but(layout=second)
    check_transfers(rng, twins(rng, source, 130), twins(rng, target, 100), memories)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Spec(S=3, D=5), Spec(layout="HND", S=3, D=5)),
        (Spec("uint8", "HEAD_MAJOR", S=3, D=7), Spec("uint8", "INTERLEAVED", S=3, D=7)),
        (Spec(value_dim=6), Spec(layout="X_PACKED", value_dim=6)),
        (Spec(H=1, D=576, value_dim=0), Spec(H=1, D=576, value_dim=0)),
        (Spec(S=1), Spec(layout="X_PACKED_ASM", S=16)),
        (Spec(layout="X_PACKED_ASM", S=24), Spec(layout="X_PACKED_ASM", S=16)),
        (Spec("int8/token", "HND", S=3, L=2), Spec("int8/token", "PAGE_MAJOR", S=129, L=2)),
        (Spec("NVFP4", "HEAD_MAJOR", S=3, D=80), Spec("NVFP4", "INTERLEAVED", S=16, D=80)),
        *((Spec(name, S=64, L=2), Spec(name, S=64, L=2)) for name in PACKED),
        *((Spec(name, S=3), Spec(name, S=64)) for name in PACKED),
    ],
    ids=str,
)
def test_odd_rows_packed_formats_and_unequal_block_sizes(rng, source, target):
    check_transfers(rng, twins(rng, source, 7), twins(rng, target, 9))


@pytest.mark.parametrize("layer", [None, 1, (2, 0)], ids=str)
@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_all_layers_or_one(rng, spec, layer):
    target = spec if spec.packed else spec.but(layout="PAGE_MAJOR")
    check_transfers(rng, twins(rng, spec, 7), twins(rng, target, 9), layer=layer)


ONE, TOKEN = Spec(), Spec("int8/token", H=1, D=4)
UNLIKE = [Spec("DSV32_656"), Spec("INDEX_FP8"), Spec("bf16", "HND"), Spec("DSV32_656")]
LISTS = {
    "list to list": ([ONE] * 3, [ONE.but(layout="HND")] * 3, None),
    "list to stacked": ([ONE] * 3, ONE.but(L=3, layout="PAGE_MAJOR"), None),
    "stacks cut differently": ([ONE.but(L=2), ONE, ONE.but(L=2)], [ONE, ONE.but(L=4)], None),
    "unlike layers": (UNLIKE, UNLIKE, None),
    "128 layers to stacked": ([TOKEN] * 128, TOKEN.but(L=128, layout="PAGE_MAJOR"), None),
    "128 layers to 128": ([ONE] * 128, [ONE] * 128, None),
    "one layer of a list": ([ONE.but(L=2), ONE, ONE.but(L=2)], ONE.but(L=5), 3),
    "one layer of two lists": ([ONE] * 3, [ONE, ONE.but(L=4)], (2, 3)),
    "one of unlike layers": (UNLIKE, UNLIKE, 1),
    "a layer past a list's end": ([ONE] * 3, ONE.but(L=3), 3),
    "no layer axis to stacked": (ONE, ONE.but(L=3), 2),
    "stacks of different depths": (ONE.but(L=2), ONE.but(L=5), (1, 4)),
}


@pytest.mark.parametrize("case", LISTS)
def test_lists_count_as_their_layers_end_to_end(rng, case):
    source, target, layer = LISTS[case]
    check_transfers(rng, twins(rng, source, 7), twins(rng, target, 9), layer=layer)


def test_static_scales_stay_with_their_cache(rng):
    source, target = (twins(rng, Spec("e4m3/head"), 7) for _ in MEMORIES)
    target.scales[0] *= 2
    check_transfers(rng, source, target)


def test_one_cache_as_both_arguments_of_an_inner_jit(rng):
    """Only XLA can see that source and target are one buffer."""
    cache, twin = make(rng, Spec(S=16, H=8, D=128), 1024)
    src, dst = np.arange(1024), np.roll(np.arange(1024), 512)
    inner = jax.jit(jaxkv.transfer_blocks)
    cache = jax.jit(lambda cache: inner(cache, cache, src, dst), donate_argnums=0)(cache)
    assert_same(cache, reference.transfer_blocks(twin, twin, src, dst))


@pytest.mark.parametrize("layer", [None, (0, 2)], ids=str)
@pytest.mark.parametrize("donated", [(), 0], ids=["kept", "donated"])
def test_one_cache_as_source_and_target(rng, donated, layer):
    """The source is the cache's old value, also where a destination is a source."""
    cache, twin = make(rng, Spec("int8/token", L=3), 5)

    def shift(kv, cache):
        return kv.transfer_blocks(cache, cache, [0, 1, 2, 3], [1, 2, 3, 0], layer=layer)

    cache = jax.jit(lambda cache: shift(jaxkv, cache), donate_argnums=donated)(cache)
    assert_same(cache, shift(reference, twin))
