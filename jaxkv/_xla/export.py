"""Lets `jax.export` serialize a program that takes or returns caches."""

import json
from typing import Any

import jax

from jaxkv import formats, layouts
from jaxkv._cache.cache import Cache, Kind
from jaxkv._cache.spec import CacheSpec


def _serialize(static: tuple[Kind]) -> bytes:
    ((spec, flat),) = static
    format: Any = str(spec.format)
    if isinstance(spec.format, formats.Scaled):
        format = vars(spec.format) | {"dtype": str(spec.format.dtype)}
    return json.dumps([vars(spec) | {"format": format, "layout": spec.layout.name}, flat]).encode()


def _deserialize(data: bytes) -> tuple[Kind]:
    fields, flat = json.loads(data)
    format, layout = fields.pop("format"), getattr(layouts, fields.pop("layout"))
    if isinstance(format, dict):
        format = formats.Scaled(**format)
    elif format in formats.__all__:
        format = getattr(formats, format)
    return (Kind(CacheSpec(format=format, layout=layout, **fields), flat),)


jax.export.register_pytree_node_serialization(
    Cache,
    serialized_name="jaxkv.Cache",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
    from_children=lambda static, children: Cache(children[0], children[1], *static),
)
