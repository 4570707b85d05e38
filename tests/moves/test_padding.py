"""Moves that are large enough for the kernels that pass over padding, with much of it."""

import numpy as np
import pytest
from helpers import MEMORIES, check, distinct, random_twin
from reference import Spec

SPECS = [
    Spec("bf16", S=16, H=8, D=128, L=2),
    Spec("bf16", "HND", S=16, H=8, D=96, L=3),
    Spec("e4m3/token", S=16, H=8, D=128, L=4),
    Spec("bf16", "X_PACKED", S=16, H=8, D=128, L=2),
]
BLOCKS = 24


def padded(rng, count, places):
    """Distinct blocks at `places`, among indices that are out of range."""
    ids = rng.choice(np.array([-1, BLOCKS, 2**31 - 1, -(2**31)], np.int32), count)
    ids[places] = distinct(rng, BLOCKS, len(places))
    return ids


def every_move(kv, cache, host, src, dst):
    cache, host, _ = kv.with_transfers(
        lambda x: (kv.zero_blocks(x, src), ()), cache, host, offload=(src, dst), restore=(dst, dst)
    )
    cache = kv.transfer_blocks(host, kv.copy_blocks(cache, src, dst), src, src)
    return cache, kv.transfer_blocks(cache, host, dst, src)


@pytest.mark.parametrize("count", [67, 1100])
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_valid_pairs_anywhere_among_padding(rng, spec, count):
    places = np.r_[0, count - 1, 1 + distinct(rng, count - 2, 12)]
    src, dst = padded(rng, count, places[:-2]), padded(rng, count, np.delete(places, [2, 3]))
    twins = [random_twin(rng, x, BLOCKS) for x in (spec, spec.but(layout="NHD"))]
    check(every_move, twins, src, dst, memories=MEMORIES)


def test_a_load_still_gives_zeros_for_its_padding(rng):
    slots = np.where(rng.random(3000) < 0.9, -1, rng.integers(BLOCKS * 16, size=3000))
    twin = random_twin(rng, SPECS[0], BLOCKS)
    check(lambda kv, cache: (cache, kv.load(cache, slots, layer=1)), [twin])
