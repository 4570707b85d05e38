"""An integer that does not fit its cache is refused, in whatever form it comes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv

STORES = {
    "store": lambda cache, rows: jaxkv.store(cache, [0, 1], rows),
    "store_raw": lambda cache, rows: jaxkv.store_raw(cache, [0, 1], (rows, None)),
    "under jit": lambda cache, rows: jax.jit(lambda c: jaxkv.store(c, [0, 1], rows))(cache),
}
# Each makes two rows of one value, 7 and then the given one.
FORMS = {
    "array": lambda x: np.array([[7], [x]], np.int64),
    "list": lambda x: [[7], [x]],
    "list of ranges": lambda x: [range(7, 8), range(x, x + 1)],
    "list of scalars": lambda x: [[np.int64(7)], [np.int64(x)]],
    "list of arrays": lambda x: [np.array([7], np.int64), np.array([x], np.int64)],
    "beside a JAX array": lambda x: [jnp.array([7]), np.array([x], np.int64)],
}
each_store = pytest.mark.parametrize("store", STORES.values(), ids=STORES)


def allocate(dtype):
    return jaxkv.allocate(jaxkv.CacheSpec.latent(block_size=2, width=1, format=dtype), 1)


def stored(cache):
    return np.asarray(cache.arrays[0]).ravel().tolist()


@each_store
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_in_an_int32_cache(store, form):
    for value in (2**31 - 1, -(2**31)):
        assert stored(store(allocate(np.int32), form(value))) == [7, value]
    for value in (2**31 + 5, -(2**31) - 1, 2**32 + 7):
        with pytest.raises(ValueError, match=f"holds {value}, which does not fit int32"):
            store(allocate(np.int32), form(value))


@each_store
def test_in_a_uint32_cache(store):
    rows = np.array([[7], [2**32 - 1]], np.uint64)
    assert stored(store(allocate(np.uint32), rows)) == [7, 2**32 - 1]
    with pytest.raises(ValueError, match="does not fit uint32"):
        store(allocate(np.uint32), rows + 1)


@each_store
@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        (np.int32, [np.array([7], np.int32), np.array([2**31], np.uint32)]),
        (np.int8, [[np.int8(7)], [300]]),
    ],
    ids=["signed beside unsigned", "a Python integer beside int8"],
)
def test_in_a_list_of_unlike_types(store, dtype, rows):
    with pytest.raises(ValueError, match="does not fit"):
        store(allocate(dtype), rows)


@each_store
def test_with_64_bit_types(store):
    rows = FORMS["array"](2**31 + 5)
    with jax.enable_x64(True):
        assert stored(store(allocate(np.int64), rows)) == [7, 2**31 + 5]
        with pytest.raises(TypeError, match=r"must be int32.*got int64"):
            store(allocate(np.int32), rows)
