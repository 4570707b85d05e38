"""Caches to test with. Each list covers pairs of choices, as the full product compiles too long."""

import itertools

from reference import LAYOUTS, PACKED, Spec

PERS = ("tensor", "head", "token", "block")
CODES = ("e4m3", "int8", "e5m2")


FP4_LAYOUTS = [name for name in LAYOUTS if not name.startswith("X_PACKED")]


def fit(spec):
    """Stretches D and S where the layout splits them into 16-byte pieces, or NVFP4 into groups."""
    if spec.fp4 and spec.D % 16:
        return spec.but(D=spec.D * 16)
    x = 16 // spec.dtype.itemsize
    if spec.layout.startswith("X_PACKED") and spec.D % x:
        spec = spec.but(D=spec.D * x)
    if spec.layout == "X_PACKED_ASM" and spec.S % x:
        spec = spec.but(S=spec.S * x)
    return spec


def scaled(pers):
    """Every layout with each of `pers`, and the code types in turn."""
    for (i, layout), (j, per) in itertools.product(enumerate(LAYOUTS), enumerate(pers)):
        yield f"{CODES[(i + j) % 3]}/{per}", layout


def plain(formats):
    return itertools.product(formats, LAYOUTS)


def odd(format, layout="NHD", **changes):
    """With 7 blocks, no two dimensions are equal, so swapped strides show."""
    return fit(Spec(format, layout, **{"L": 4, "S": 3, "H": 5, "D": 11} | changes))


def twos(format, layout):
    """With 2 blocks, all dimensions are equal, so an axis found by its size shows."""
    return fit(Spec(format, layout, L=2, S=2, H=2, D=2))


def realistic(pairs):
    """Sizes of real models, which take the kernels' wide paths."""
    shapes = itertools.cycle([(8, 128), (8, 80), (4, 96), (1, 576), (8, 64)])
    return [Spec(*pair, S=16, H=H, D=D) for pair, (H, D) in zip(pairs, shapes, strict=False)]


ODD = [
    *(odd(*pair) for pair in plain(["bf16", "uint8"])),
    *(odd(*pair) for pair in scaled(PERS)),
    *(odd("f32", layout, L=None) for layout in LAYOUTS),
    odd("e4m3/token/pow2", "PAGE_MAJOR", L=None),
    odd("int8/block/pow2", "X_PACKED", L=None),
    odd("e5m2/head", "INTERLEAVED", L=None),
    odd("e4m3/tensor", "HND", L=None),
    odd("f16", "NHD", value_dim=6),
    odd("bf16", "X_PACKED_ASM", value_dim=6),
    odd("int8/token", "HND", value_dim=19),
    odd("e4m3/block", "X_PACKED", value_dim=6),
    odd("bf16", "HEAD_MAJOR", value_dim=0),
    odd("e4m3/token", "NHD", value_dim=0, H=1),
    odd("int8/block", "HND", value_dim=0),
    *(odd("NVFP4", layout) for layout in FP4_LAYOUTS),
    odd("NVFP4", "HND", D=16, L=None, value_dim=96),
    *(odd(name) for name in PACKED),
    *(Spec(name, S=size) for name, size in zip(PACKED, itertools.cycle([1, 129]))),
]

TWOS = [twos(*pair) for pair in (*plain(["bf16"]), *scaled(["token", "block"]))]

REALISTIC = [
    *(Spec("bf16", layout, S=16, H=8, D=128) for layout in LAYOUTS),
    *realistic(plain(["e4m3"])),
    *realistic(zip(itertools.cycle(["f16", "f32"]), LAYOUTS)),
    *realistic(scaled(["head", "token", "block"])),
    Spec("e4m3/tensor", S=16, H=8, D=128),
    Spec("e4m3/tensor", S=16, H=1, D=576, value_dim=0),
    Spec("int8/token", "HEAD_MAJOR", S=3, H=3, D=48),
    Spec("e4m3/token/pow2", S=32, H=2, D=256),
    Spec("e4m3/token/pow2", S=16, H=1, D=80, value_dim=0),
    Spec("e4m3/block/pow2", S=16, H=1, D=576, value_dim=0),
    Spec("int8/block", S=64, H=8, D=128),
    Spec("bf16", S=16, H=4, D=192, value_dim=128),
    Spec("int8/token", S=16, H=4, D=192, value_dim=128),
    Spec("bf16", S=64, H=1, D=576, value_dim=0),
    Spec("bf16", S=1, H=8, D=128),
    *(Spec(name, S=64) for name in PACKED),
    *realistic(zip(itertools.repeat("NVFP4"), FP4_LAYOUTS)),
    Spec("NVFP4", S=16, H=4, D=192, value_dim=128),
    Spec("e4m3/token", S=16, H=8, D=72),
    Spec("int8/head", "HND", S=16, H=3, D=72),
    Spec("e5m2/token/pow2", "INTERLEAVED", S=3, H=1, D=8),
    Spec("e4m3/token/pow2", S=16, H=1, D=504, value_dim=0),
    Spec("e4m3", S=16, H=2, D=120),
]

# (spec, number of blocks)
SMALL_POOLS = [(spec, 7) for spec in ODD] + [(spec, 2) for spec in TWOS]

# One of each kind of format, for what does not depend on the layout.
KINDS = [
    Spec("bf16", L=3),
    Spec("e4m3/head", "HND", L=3),
    Spec("int8/token", "BLOCK_FIRST", L=3),
    Spec("e4m3/block", "HEAD_MAJOR", L=3),
    Spec("DSV4_584", L=3),
    Spec("NVFP4", "INTERLEAVED", L=3, D=32),
]
