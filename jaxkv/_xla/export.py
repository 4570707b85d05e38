"""Lets `jax.export` serialize a program that takes or returns caches."""

import json
from fractions import Fraction
from typing import Any

import jax

from jaxkv import formats, layouts
from jaxkv._cache.cache import Cache, Kind
from jaxkv._cache.reshaped import Extent
from jaxkv._cache.spec import CacheSpec


def _serialize(static: tuple[Kind]) -> bytes:
    ((spec, flat, forms),) = static
    format: Any = str(spec.format)
    if isinstance(spec.format, formats.Scaled):
        format = vars(spec.format) | {"dtype": str(spec.format.dtype)}
    fields = vars(spec) | {"format": format, "layout": spec.layout.name}
    return json.dumps([fields, flat, *forms], default=str).encode()


def _deserialize(data: bytes) -> tuple[Kind]:
    fields, flat, *arrays = json.loads(data)
    format, layout = fields.pop("format"), getattr(layouts, fields.pop("layout"))
    if isinstance(format, dict):
        format = formats.Scaled(**format)
    elif format in formats.__all__:
        format = getattr(formats, format)
    forms = tuple(tuple(Extent(of, Fraction(factor)) for of, factor in axes) for axes in arrays)
    return (Kind(CacheSpec(format=format, layout=layout, **fields), flat, forms),)


jax.export.register_pytree_node_serialization(
    Cache,
    serialized_name="jaxkv.Cache",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
    from_children=lambda static, children: Cache(children[0], children[1], *static),
)
