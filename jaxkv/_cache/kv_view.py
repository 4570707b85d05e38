"""K or V of a cache as kernels that decode it see it: where its bytes lie, and what they mean."""

from typing import NamedTuple

import numpy as np

from jaxkv._cache import view
from jaxkv._cache.cache import Cache
from jaxkv._cache.view import Address, Axis, Digit, View, merge


class SlotView(NamedTuple):
    """`View` in cc/core/address.h."""

    layer: Digit
    head: Digit
    slot: Axis
    column: Axis
    address: Address


class KvView(NamedTuple):
    """`KvView` in cc/core/format.h."""

    code: np.dtype
    scale: np.dtype | None
    computed: bool
    power_of_two: bool
    floor: float
    qmax: float
    width: int
    coded: int
    tail: int
    group: int
    codes: SlotView
    scales: SlotView | None


def kv_views(cache: Cache) -> list[KvView]:
    """Of K and any V."""
    format = cache.spec._format
    return [
        KvView(
            code=format.code,
            scale=format.scale,
            computed=format.scale is not None and not format.static,
            power_of_two=format.power_of_two,
            floor=format.floor,
            qmax=format.qmax,
            width=width,
            coded=width - format.tail,
            tail=format.page.row_bytes - 2 * format.tail if format.page else 0,
            group=format.group or width,
            codes=_by_slot(codes),
            scales=_by_slot(scales) if scales else None,
        )
        for (codes, scales), width in zip(view.parts(cache), cache.spec._widths)
    ]


def _by_slot(x: View) -> SlotView:
    return SlotView(x.layer, x.head, x.slot, merge(x.column), x.address)
