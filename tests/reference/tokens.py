"""Stores and loads. They are called as the library's are, but writes happen in place."""

import numpy as np

from . import codecs
from .cache import Twin


def slots_for(block_tables, positions, block_size):
    slots = np.full(np.shape(positions), -1, np.int32)
    for (row, *rest), position in np.ndenumerate(positions):
        entry, offset = divmod(int(position), block_size)
        if 0 <= entry < len(block_tables[row]) and block_tables[row][entry] >= 0:
            slots[row, *rest] = int(block_tables[row][entry]) * block_size + offset
    return slots


def store(twin, slots, key, value=None, *, layer=None):
    spec, kind = twin.spec, twin.spec.kind
    valid, at = _locate(twin, slots, layer)
    for side, x in enumerate([key] if value is None else [key, value]):
        x = np.asarray(x).reshape(*valid.shape, spec.H, spec.widths[side])[valid]
        if spec.packed or spec.fp4:
            _write(twin, side, at, *kind.pack(x))
        elif spec.per == "block":
            _store_per_block(twin, side, at, x)
        elif spec.per == "token":
            scales = kind.scale_of(x)
            _write(twin, side, at, codecs.quantize(x, scales, kind.dtype), scales)
        elif spec.static:
            _write(twin, side, at, codecs.quantize(x, _scales_at(twin, side, at), kind.dtype), None)
        else:
            _write(twin, side, at, codecs.cast(x, kind), None)
    return twin


def store_raw(twin, slots, key, value=None, *, layer=None):
    valid, at = _locate(twin, slots, layer)
    for side, (codes, scales) in enumerate([key] if value is None else [key, value]):
        scales = None if scales is None else np.asarray(scales)[valid]
        _write(twin, side, at, np.asarray(codes)[valid], scales)
    return twin


def load(twin, slots, *, layer=None, dtype=None):
    spec = twin.spec
    valid, at = _locate(twin, slots, layer)
    if dtype is None:
        dtype = codecs.BF16 if spec.quantized else spec.dtype

    def values(side):
        codes, scales = twin.codes[side][at], _scales_at(twin, side, at)
        if spec.packed or spec.fp4:
            return spec.kind.unpack(codes, scales, dtype)
        return codecs.dequantize(codes, scales, dtype) if spec.per else codecs.cast(codes, dtype)

    return _each_side(twin, lambda side: _spread(values(side), valid))


def load_raw(twin, slots, *, layer=None):
    valid, at = _locate(twin, slots, layer)

    def raw(side):
        scales = None if twin.spec.static else _scales_at(twin, side, at)
        codes = _spread(twin.codes[side][at], valid)
        return codes, None if scales is None else _spread(scales, valid)

    return _each_side(twin, raw)


def convert(twin, spec, scales=None):
    """A new twin of `spec` with every token loaded as float32 and stored again."""
    result = Twin(spec, twin.num_blocks)
    for target, scale in zip(result.scales, scales, strict=True) if scales else ():
        target[...] = scale
    slots = np.arange(twin.num_slots)
    for layer in range(twin.num_layers):
        values = load(twin, slots, layer=layer, dtype=codecs.F32 if twin.spec.quantized else None)
        store(result, slots, *(values if isinstance(values, tuple) else [values]), layer=layer)
    return result


def _locate(twin, slots, layer):
    """Which slots are valid, and the layer, block and offset of each of those."""
    slots, layer = np.asarray(slots), 0 if twin.spec.L is None else int(layer)
    valid = (slots >= 0) & (slots < twin.num_slots) & (0 <= layer < twin.num_layers)
    blocks, offsets = np.divmod(slots[valid].astype(np.int64), twin.spec.S)
    return valid, (np.full_like(blocks, layer if valid.any() else 0), blocks, offsets)


def _write(twin, side, at, codes, scales):
    twin.codes[side][at] = codes
    if scales is not None:
        twin.scales[side][at] = scales


def _scales_at(twin, side, at):
    if not twin.scales:
        return None
    scales = twin.scales[side]
    return np.broadcast_to(scales, twin.codes[side].shape[:-1] + scales.shape[-1:])[at]


def _store_per_block(twin, side, at, x):
    kind, (layers, blocks, offsets) = twin.spec.kind, at
    for block in np.unique(blocks):
        here = np.flatnonzero(blocks == block)
        codes, scales = twin.codes[side][layers[0], block], twin.scales[side][layers[0], block]
        old, new = scales.copy(), kind.scale_of(x[here], axis=(0, 2))  # [1, H, 1]
        live = np.isfinite(old) & (old > 0)
        scales[...] = np.where(live & (old >= new), old, new)
        for h in np.flatnonzero(live & (new > old)):
            codes[:, h], scales[0, h] = codecs.grow(codes[:, h], old[0, h, 0], new[0, h, 0])
        codes[offsets[here]] = codecs.quantize(x[here], scales, kind.dtype)


def _spread(rows, valid):
    """The rows at the valid slots, and zero bytes at the others."""
    result = np.zeros((*valid.shape, *rows.shape[1:]), f"u{rows.itemsize}").view(rows.dtype)
    result[valid] = rows
    return result


def _each_side(twin, function):
    return function(0) if len(twin.codes) == 1 else (function(0), function(1))
