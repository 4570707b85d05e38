"""`convert` gives a new cache with the same tokens."""

import jax
import numpy as np
import pytest
import reference
from helpers import (
    assert_same,
    library_format,
    library_spec,
    make,
    random_twin,
    random_values,
    to_cache,
)
from reference import F32, LAYOUTS, Spec, Twin
from specs import FP4_LAYOUTS

import jaxkv


def filled(rng, spec, num_blocks=3):
    twin = Twin(spec, num_blocks)
    slots = np.arange(twin.num_slots)
    for layer in range(twin.num_layers):
        reference.store(twin, slots, *random_values(rng, spec, slots.shape, F32), layer=layer)
    return twin


@pytest.mark.parametrize("format", ["bf16", "e4m3/head", "int8/token", "e4m3/block", "NVFP4"])
def test_a_new_layout_keeps_every_byte(rng, format):
    cache, twin = make(rng, Spec(format, "HND", L=2, S=16, D=32), 5)
    names = FP4_LAYOUTS if twin.spec.fp4 else LAYOUTS
    layouts = [getattr(jaxkv.layouts, name) for name in names]
    results = jax.jit(lambda c: [jaxkv.convert(c, layout=layout) for layout in layouts])(cache)
    assert_same(cache, twin)
    for name, result in zip(names, results, strict=True):
        twin.spec = twin.spec.but(layout=name)
        assert_same(result, twin)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Spec("bf16"), Spec("f32")),
        (Spec("f32", L=2), Spec("e4m3", "HND", L=2)),
        (Spec("bf16", L=3), Spec("int8/token", "X_PACKED", L=3)),
        (Spec("f16", "KV_FIRST", L=2), Spec("e4m3/block", "PAGE_MAJOR", L=2)),
        (Spec("e4m3/token", "HEAD_MAJOR"), Spec("bf16", "INTERLEAVED")),
        (Spec("int8/block", L=2), Spec("e5m2/token/pow2", L=2)),
        (Spec("bf16", H=1, D=512, value_dim=0, L=2), Spec("DSV4_584", L=2)),
        (Spec("DSV4_584"), Spec("DSV4_528")),
        (Spec("DSV4_528"), Spec("DSV41_528")),
        (Spec("DSV41_288"), Spec("NVFP4", H=1, D=512, value_dim=0)),
        (Spec("bf16", "X_PACKED", L=2), Spec("NVFP4", "HND_INTERLEAVED", L=2)),
        (Spec("NVFP4", "HEAD_MAJOR", D=48), Spec("e4m3/token", "X_PACKED", D=48)),
        (Spec("INDEX_FP8", L=2), Spec("INDEX_FP4", L=2)),
        (Spec("DSV32_656"), Spec("bf16", H=1, D=576, value_dim=0)),
    ],
    ids=str,
)
def test_a_new_format_stores_every_token_again(rng, source, target):
    twin = filled(rng, source)
    layout = None if target.layout == source.layout else getattr(jaxkv.layouts, target.layout)
    convert = jax.jit(
        lambda c: jaxkv.convert(c, format=library_format(target.format), layout=layout)
    )
    assert_same(convert(to_cache(twin)), reference.convert(twin, target))


@pytest.mark.parametrize("source", ["bf16", "e4m3/tensor"])
def test_new_static_scales(rng, source):
    twin = filled(rng, Spec(source, L=2))
    result = jaxkv.convert(to_cache(twin), format=library_format("e4m3/tensor"), scales=(0.5, 3.0))
    assert_same(result, reference.convert(twin, Spec("e4m3/tensor", L=2), scales=(0.5, 3.0)))


@pytest.mark.parametrize("format", ["bf16", "e4m3/head", "int8/token"])
@pytest.mark.parametrize("change", [{"layout": jaxkv.layouts.HND}, {"format": F32}], ids=str)
def test_a_cache_that_a_traced_function_closes_over(rng, format, change):
    twin = filled(rng, Spec(format))
    cache = to_cache(twin)
    traced = jax.jit(lambda: jaxkv.convert(cache, **change))()
    slots = np.arange(twin.num_slots)
    assert all(getattr(traced.spec, name) == value for name, value in change.items())
    assert_same(jaxkv.load(traced, slots, dtype=F32), reference.load(twin, slots, dtype=F32))


def test_a_host_cache(rng):
    twin = filled(rng, Spec(L=2))
    result = jaxkv.convert(to_cache(twin, "pinned_host"), format=library_format("int8/token"))
    assert_same(result, reference.convert(twin, Spec("int8/token", L=2)))


def test_a_new_layout_is_committed_and_has_its_own_scales_beside_its_arrays(rng):
    device, twin = jax.devices("cpu")[3], random_twin(rng, Spec("e4m3/head"), 2)
    arrays = jax.device_put(twin.arrays(), device)
    old = jaxkv.wrap(library_spec(twin.spec), *arrays, scales=(2.0, 3.0))
    new = jaxkv.convert(old, layout=jaxkv.layouts.HND)
    jax.tree.map(lambda x: x.delete(), old)
    assert all(x.committed and x.devices() == {device} for x in jax.tree.leaves(new))
    assert [np.unique(x).tolist() for x in new.scales] == [[2.0], [3.0]]
