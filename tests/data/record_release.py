"""Records a release's public interface and stored bytes, which every later release must keep.

    python tests/data/record_release.py > tests/data/release_NAME.txt

Run it with that release installed, and never again: a later release gets a file of its own. Each
line is one promise, so a release that only adds to the interface still has all the old lines.
"""

import hashlib
import inspect
import itertools

import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv import formats, layouts


def promises(name, value):
    """A name, its public members, and each argument's place and default."""
    yield name
    for member in value.__all__ if inspect.ismodule(value) else ():
        yield from promises(f"{name}.{member}", getattr(value, member))
    for member in (x for x in vars(value) if x[0] != "_") if inspect.isclass(value) else ():
        method = getattr(value, member)
        yield from promises(f"{name}.{member}", method if inspect.isroutine(method) else None)
    if callable(value) and value is not jaxkv.Cache and not _is_warning(value):
        parameters = inspect.signature(value).parameters.values()
        required = [x.name for x in parameters if x.default is x.empty]
        yield f"{name} requires ({', '.join(required)})"
        for at, x in enumerate(parameters):
            place = "by keyword" if x.kind is x.KEYWORD_ONLY else f"at {at}"
            default = "" if x.default is x.empty else f"={x.default}"
            yield f"{name} takes {x.name}{default} {place}"


def _is_warning(value):
    return inspect.isclass(value) and issubclass(value, Warning)


def specs():
    """Every layout and format of the first release, in pairs."""
    names = "BLOCK_FIRST HEAD_MAJOR HND INTERLEAVED KV_FIRST NHD PAGE_MAJOR X_PACKED X_PACKED_ASM"
    codes = itertools.cycle([jnp.float8_e4m3fn, jnp.int8, jnp.float8_e5m2, jnp.int8])
    plain = itertools.cycle([jnp.bfloat16, jnp.float8_e4m3fn, jnp.float16, jnp.float32])
    for at, layout in enumerate(getattr(layouts, x) for x in names.split()):
        pers = "token", "block", ("tensor", "head")[at % 2]
        scaled = [formats.Scaled(next(codes), x, power_of_two=at % 3 == 0) for x in pers]
        for format in (next(plain), *scaled):
            shape = {"block_size": 16, "num_heads": 3, "head_dim": 32, "num_layers": 2}
            yield jaxkv.CacheSpec(format=format, layout=layout, **shape)
    for name in ("DSV4_528", "DSV4_584", "DSV32_656", "INDEX_FP4", "INDEX_FP8", "INDEX_MXFP8"):
        yield jaxkv.CacheSpec.latent(block_size=16, format=getattr(formats, name), num_layers=2)


def stored(spec):
    """The shapes and a digest of a new cache after one store."""
    slots = np.arange(20) * 7 % 48
    steps = np.arange(2 * 20 * spec.num_heads * spec.head_dim)
    values = np.ldexp(steps * 37 % 509 - 254, steps // 23 % 7 - 9).astype(np.float32)
    rows = values.reshape(2, 20, spec.num_heads, -1)[: 1 if spec.value_dim == 0 else 2]
    cache = jaxkv.store(jaxkv.allocate(spec, 3), slots, *rows, layer=1)
    arrays = [np.asarray(x) for x in (*cache.arrays, *cache.scales)]
    digest = hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()[:16]
    shapes = " ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
    return f"{spec.layout} {spec.format}: {shapes} {digest}"


def lines():
    return [*promises("jaxkv", jaxkv), *map(stored, specs())]


if __name__ == "__main__":
    print(*lines(), sep="\n")
