"""What shapes, dtypes and Python values show to be wrong is refused while tracing."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import library_spec, to_cache
from reference import BF16, E4M3, F32, Spec, Twin

import jaxkv
from jaxkv import formats, layouts

PACKAGE = pathlib.Path(jaxkv.__file__).parent
IDS = np.arange(5, dtype=np.int32)
ROWS = np.zeros((5, 3, 16), BF16)
KEYS = np.zeros((6, 4, 3, 16), BF16)


def spec(**changes):
    return jaxkv.CacheSpec(**{"block_size": 4, "num_heads": 3, "head_dim": 16} | changes)


def cache(format="bf16", **changes):
    return to_cache(Twin(Spec(format, **changes), 6))


def transfer(source, target, **options):
    return jaxkv.transfer_blocks(source, target, IDS, IDS, **options)


def unlike():
    return [cache(), cache("f32")]


def raw(format, **changes):
    return jaxkv.load_raw(cache(format, **changes), IDS)


def idle(cache):
    return cache, None


def refusals(*cases):
    """Each case is the words that the message must hold, then the call."""
    return pytest.mark.parametrize(("words", "call"), cases, ids=[words for words, _ in cases])


def assert_refused(words, call):
    with pytest.raises((ValueError, TypeError)) as caught:
        call()
    assert PACKAGE in caught.traceback[-1].path.parents, "the library must word the error"
    for word in words.split():
        assert word in str(caught.value)


@refusals(
    ("block_size 0", lambda: spec(block_size=0)),
    ("num_heads -1", lambda: spec(num_heads=-1)),
    ("head_dim 1.5", lambda: spec(head_dim=1.5)),
    ("num_layers 0", lambda: spec(num_layers=0)),
    ("value_dim -2", lambda: spec(value_dim=-2)),
    ("format", lambda: spec(format="no such format")),
    ("format complex128", lambda: spec(format=np.complex128)),
    ("layout", lambda: spec(layout=7)),
    ("X_PACKED 12", lambda: spec(layout=layouts.X_PACKED, head_dim=12)),
    ("X_PACKED_ASM block_size", lambda: spec(layout=layouts.X_PACKED_ASM)),
    ("KV_FIRST value_dim", lambda: spec(layout=layouts.KV_FIRST, value_dim=8)),
    ("INTERLEAVED value_dim", lambda: spec(layout=layouts.INTERLEAVED, value_dim=0)),
    ("DSV4_584", lambda: spec(format=formats.DSV4_584)),
    ("NVFP4 head_dim 16 24", lambda: spec(format=formats.NVFP4, head_dim=24)),
    ("NVFP4 value_dim 16 8", lambda: spec(format=formats.NVFP4, value_dim=8)),
    ("NVFP4 X_PACKED NHD", lambda: spec(format=formats.NVFP4, layout=layouts.X_PACKED)),
    ("DSV41_288 latent", lambda: spec(format=formats.DSV41_288)),
    ("128 64", lambda: jaxkv.CacheSpec.latent(block_size=4, format=formats.INDEX_FP8, width=64)),
    ("width", lambda: jaxkv.CacheSpec.latent(block_size=4, format=jnp.bfloat16)),
    ("dtype float16", lambda: formats.Scaled(jnp.float16, "token")),
    ("per channel", lambda: formats.Scaled(jnp.int8, "channel")),
)
def test_specs(words, call):
    assert_refused(words, call)


@refusals(
    ("num_blocks -1", lambda: jaxkv.allocate(spec(), -1)),
    ("2**31", lambda: jaxkv.allocate(spec(), 2**29)),
    ("memory pinned_host disk", lambda: jaxkv.allocate(spec(), 2, memory="disk")),
    ("scales", lambda: jaxkv.allocate(spec(), 2, scales=(1.0, 1.0))),
    ("scales 3", lambda: jaxkv.allocate(cache("int8/head").spec, 2, scales=([1, 2], 1))),
    ("scales", lambda: jaxkv.allocate(cache("int8/head").spec, 2, scales=(1.0,))),
    ("scales positive", lambda: jaxkv.allocate(cache("int8/head").spec, 2, scales=(0.0, 1.0))),
    ("scales 2**-126", lambda: jaxkv.allocate(cache("int8/head").spec, 2, scales=(1e-39, 1.0))),
    ("mesh", lambda: jaxkv.allocate(spec(), 2, head_axis="model")),
    ("2 1", lambda: jaxkv.wrap(spec(), KEYS)),
    ("bfloat16 float32", lambda: jaxkv.wrap(spec(), KEYS, KEYS.astype(F32))),
    ("16 8", lambda: jaxkv.wrap(spec(), KEYS, KEYS[..., :8])),
    ("6 5", lambda: jaxkv.wrap(spec(), KEYS, KEYS[:5])),
    ("NVFP4 scales=", lambda: wrap_fp4(None)),
    (
        "scales[0] float8_e4m3fn[6, 4, 3, 1] uint8",
        lambda: wrap_fp4([np.zeros((6, 4, 3, 1), "u1")] * 2),
    ),
    ("two codes", lambda: wrap_fp4([np.zeros((6, 4, 3, 1), E4M3)] * 2, width=16)),
    ("192 191", lambda: jaxkv.wrap(spec(), *[KEYS.reshape(6, -1)[:, 1:]] * 2)),
    ("192 96", lambda: jaxkv.wrap(spec(), *[KEYS.reshape(6, -1)[:, :96]] * 2)),
    ("layouts.NHD reshape", lambda: jaxkv.wrap(spec(layout=layouts.HND), KEYS, KEYS)),
    ("layouts.HND_INTERLEAVED", lambda: wrap_shape((6, 3, 4, 32))),
    ("[P, 8, 3, 16] whole", lambda: jaxkv.wrap(spec(block_size=8), KEYS, KEYS)),
    ("[P, 2, 3, 16] whole", lambda: jaxkv.wrap(spec(block_size=2), KEYS, KEYS)),
    ("[L, num_layers=2", lambda: wrap_shape((4, 6, 4, 6, 16), num_layers=2)),
    ("one block", lambda: jaxkv.wrap(spec(), *[KEYS.reshape(24, 3, 16)[:0]] * 2)),
    ("scales[0] [6, 4, 3]", lambda: wrap_codes("token", [np.ones((24, 3), F32)] * 2, (24, 3, 16))),
    ("scales", lambda: jaxkv.wrap(library_spec(Spec("e4m3/token")), *[KEYS.astype(E4M3)] * 2)),
)
def test_allocating_and_wrapping(words, call):
    assert_refused(words, call)


@refusals(
    ("key 5 8", lambda: jaxkv.store(cache(), IDS, *np.zeros((2, 8, 3, 16), BF16))),
    ("value 16 8", lambda: jaxkv.store(cache(), IDS, ROWS, ROWS[..., :8])),
    ("key", lambda: jaxkv.store(cache(), IDS, ROWS[:, 0], ROWS[:, 0])),
    ("slots float32", lambda: jaxkv.store(cache(), IDS.astype(F32), ROWS, ROWS)),
    ("slots bool", lambda: jaxkv.load(cache(), IDS > 0)),
    ("slots float", lambda: jaxkv.load(cache(), [0.5])),
    ("value", lambda: jaxkv.store(cache(), IDS, ROWS)),
    ("value", lambda: jaxkv.store(cache(value_dim=0), IDS, ROWS, ROWS)),
    ("key int8 bfloat16", lambda: jaxkv.store(cache("int8"), IDS, ROWS, ROWS)),
    ("key int32", lambda: jaxkv.store(cache("int8/token"), IDS, *[ROWS.astype("int32")] * 2)),
    ("layer", lambda: jaxkv.store(cache(L=2), IDS, ROWS, ROWS)),
    ("layer", lambda: jaxkv.load(cache(L=2), IDS)),
    ("layer", lambda: jaxkv.load_raw(cache(L=2), IDS)),
    ("layer 32", lambda: jaxkv.store(cache(L=32), IDS, ROWS, ROWS, layer=32)),
    ("layer -1", lambda: jaxkv.load(cache(L=2), IDS, layer=-1)),
    ("layer", lambda: jaxkv.load(cache(L=2), IDS, layer=1.0)),
    ("layer", lambda: jaxkv.load(cache(L=2), IDS, layer=IDS)),
    ("dtype int32", lambda: jaxkv.load(cache("e4m3/token"), IDS, dtype=jnp.int32)),
    ("dtype int8 e4m3", lambda: jaxkv.load(cache("int8"), IDS, dtype=E4M3)),
    ("dtype uint8 e5m2", lambda: jaxkv.load(cache("uint8"), IDS, dtype=jnp.float8_e5m2)),
    ("cache", lambda: jaxkv.load(KEYS, IDS)),
    ("block", lambda: jaxkv.store_raw(cache("int8/block"), IDS, *raw("int8/block"))),
    ("int8 e4m3", lambda: jaxkv.store_raw(cache("int8/token"), IDS, *raw("e4m3/token"))),
    ("scales", lambda: jaxkv.store_raw(cache("int8/token"), IDS, *raw("int8/head"))),
    ("scales", lambda: jaxkv.store_raw(cache("INDEX_MXFP8"), IDS, raw("INDEX_FP8"))),
    ("DSV4_528", lambda: jaxkv.convert(cache(), format=formats.DSV4_528)),
    ("block_tables", lambda: jaxkv.slots_for(IDS, IDS[None], 4)),
    ("positions", lambda: jaxkv.slots_for(IDS[None], np.zeros((2, 3), np.int32), 4)),
    ("block_size 0", lambda: jaxkv.slots_for(IDS[None], IDS[None], 0)),
)
def test_stores_and_loads(words, call):
    assert_refused(words, lambda: jax.eval_shape(call))


@refusals(
    ("src_blocks dst_blocks 5 4", lambda: jaxkv.copy_blocks(cache(), IDS, IDS[:4])),
    ("dst_blocks float32", lambda: jaxkv.copy_blocks(cache(), IDS, IDS.astype(F32))),
    ("blocks float32", lambda: jaxkv.zero_blocks(cache(), IDS.astype(F32))),
    ("block", lambda: jaxkv.copy_tokens(cache("int8/block"), IDS, IDS)),
    ("block", lambda: jaxkv.transfer_tokens(cache("int8/block"), cache("int8/block"), IDS, IDS)),
    ("bfloat16 float32", lambda: transfer(cache(), cache("f32"))),
    ("token head", lambda: transfer(cache("int8/token"), cache("int8/head"))),
    ("INDEX_FP8 INDEX_MXFP8", lambda: transfer(cache("INDEX_FP8"), cache("INDEX_MXFP8"))),
    ("head 3 7", lambda: transfer(cache(), cache(H=7))),
    ("16 24", lambda: transfer(cache(), cache(D=24))),
    ("value_dim", lambda: transfer(cache(), cache(value_dim=0))),
    ("block 4 9", lambda: transfer(cache(), cache(S=9))),
    ("layers 2 7", lambda: transfer(cache(L=2), cache(L=7))),
    ("layers 2 7", lambda: transfer([cache(), cache()], cache(L=7))),
    ("layer 2", lambda: transfer(cache(L=3), cache(L=2), layer=(0, 2))),
    ("layer 2", lambda: transfer([cache(), cache()], cache(L=3), layer=2)),
    ("traced float32", lambda: transfer([cache()] * 2, unlike(), layer=jnp.int32(0))),
    ("traced format", lambda: transfer(unlike(), unlike(), layer=(0, jnp.int32(0)))),
    ("traced bfloat16", lambda: transfer(cache(), unlike(), layer=jnp.int32(0))),
    ("target", lambda: transfer(cache(), KEYS)),
    ("6 4", lambda: jaxkv.scatter_heads(cache(H=6), [cache(H=1)] * 4, IDS, IDS)),
    ("6 4", lambda: jaxkv.gather_heads([cache(H=1)] * 4, cache(H=6), IDS, IDS)),
    ("head 3 2", lambda: jaxkv.scatter_heads(cache(H=6), [cache(H=2)] * 2, IDS, IDS)),
    ("num_heads=3 6 [3, 2]", lambda: jaxkv.gather_heads([cache(), cache(H=2)], cache(H=6), [], [])),
    ("[2, 7]", lambda: jaxkv.scatter_heads(cache(H=6, L=2), [cache(L=2), cache(L=7)], IDS, IDS)),
    ("targets list", lambda: jaxkv.scatter_heads(cache(), cache(), IDS, IDS)),
    ("targets", lambda: jaxkv.scatter_heads(cache(), [], IDS, IDS)),
    ("offload", lambda: jaxkv.with_transfers(idle, cache(), cache(), offload=IDS)),
    ("float32", lambda: jaxkv.with_transfers(idle, cache(), cache("f32"), restore=(IDS, IDS))),
    ("step", lambda: jaxkv.with_transfers(lambda c: c, cache(), cache(), offload=(IDS, IDS))),
)
def test_moves(words, call):
    assert_refused(words, lambda: jax.eval_shape(call))


@refusals(
    ("block_tables -1", lambda: jaxkv.slots_for([[0, 1], [2]], [[0], [0]], 4)),
    ("[P, H, Reshape", lambda: jaxkv.wrap(spec(), ROWS, ROWS)),
    ("[L, Reshape", lambda: jaxkv.wrap(spec(num_layers=5), KEYS, KEYS)),
    ("arrays NoneType", lambda: jaxkv.wrap(spec(), KEYS, None)),
    ("scales (k,", lambda: wrap_codes("head", 0.5)),
    ("scales= array", lambda: wrap_codes("token", (1.0, 1.0))),
    ("scales static", lambda: jaxkv.allocate(spec(), 4, scales=0.5)),
    ("mesh Mesh", lambda: jaxkv.allocate(spec(), 4, mesh=jax.devices()[0])),
    ("jitted jax.jit", lambda: jaxkv.testing.assert_in_place(idle, cache())),
    ("format integers int8", lambda: jaxkv.convert(cache("int8"), format=BF16)),
    ("format integers Scaled", lambda: jaxkv.convert(cache(), format=np.int8)),
)
def test_slips_of_form(words, call):
    assert_refused(words, call)


def wrap_codes(per, scales, shape=KEYS.shape):
    codes = np.zeros(shape, E4M3)
    return jaxkv.wrap(spec(format=formats.Scaled(E4M3, per)), codes, codes, scales=scales)


def wrap_fp4(scales, width=8):
    codes = np.zeros((6, 4, 3, width), np.uint8)
    return jaxkv.wrap(spec(format=formats.NVFP4), codes, codes, scales=scales)


def wrap_shape(shape, **changes):
    return jaxkv.wrap(spec(layout=layouts.INTERLEAVED, **changes), np.zeros(shape, BF16))
