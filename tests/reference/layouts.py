"""Where each layout puts the elements of logical `[L, P, S, H, D]` arrays."""

import numpy as np

# The axes of K's array, V's array (None where one array holds both), token and block scales.
# `2` chooses K or V; a small letter is the low digit of its capital, 16 bytes' worth.
LAYOUTS = {
    "NHD": ("LPSHD", "LPSHD", "LPSH", "LPH"),
    "HND": ("LPHSD", "LPHSD", "LPHS", "LPH"),
    "HEAD_MAJOR": ("LHPSD", "LHPSD", "LHPS", "LHP"),
    "INTERLEAVED": ("LPSH2D", None, "LPSH", "LPH"),
    "KV_FIRST": ("L2PSHD", None, "LPSH", "LPH"),
    "BLOCK_FIRST": ("LP2SHD", None, "LPSH", "LPH"),
    "PAGE_MAJOR": ("PL2SHD", None, "LPSH", "LPH"),
    "X_PACKED": ("LPHDSd", "LPHDS", "LHPS", "LHP"),
    "X_PACKED_ASM": ("LPHDSd", "LPHSDs", "LPHS", "LPH"),
    "HND_INTERLEAVED": ("LPHS2D", None, "LPHS", "LPH"),
}


def arrange(array, axes, order, layered):
    """A copy of `array`, whose axes are named `axes`, with its axes in `order`."""
    for low in filter(str.islower, order):
        at, x = axes.index(low.upper()), 16 // array.itemsize
        array = array.reshape(*array.shape[:at], array.shape[at] // x, x, *array.shape[at + 1 :])
        axes = axes[: at + 1] + low + axes[at + 1 :]
    array = array.transpose([axes.index(axis) for axis in order])
    return (array if layered else array.squeeze(order.index("L"))).copy()


def data_arrays(layout, codes, layered):
    key_order, value_order, _, _ = LAYOUTS[layout]
    if value_order:
        orders = (key_order, value_order)[: len(codes)]
        return [arrange(c, "LPSHD", o, layered) for c, o in zip(codes, orders, strict=True)]
    both = arrange(np.stack(codes), "2LPSHD", key_order, layered)
    if layout == "INTERLEAVED":
        both = both.reshape(*both.shape[:-3], -1, both.shape[-1])
    if layout == "HND_INTERLEAVED":
        both = both.reshape(*both.shape[:-2], -1)
    return [both]


def scale_array(layout, per, scales, layered, grouped):
    """`scales` is `[L, P, S, H, n]`, with one entry along each axis that shares a scale."""
    _, _, token_order, block_order = LAYOUTS[layout]
    order = {"tensor": "L", "head": "LH", "token": token_order, "block": block_order}[per]
    order += "D" * grouped
    kept = "".join(axis for axis in "LPSHD" if axis in order)
    shared = tuple(at for at, axis in enumerate("LPSHD") if axis not in order)
    return arrange(scales.squeeze(shared), kept, order, layered)


def packed_array(rows, alignment, layered):
    """Pages of all data rows, then all scale rows, then zeros up to a multiple of `alignment`."""
    pages = np.concatenate([r.view(np.uint8).reshape(*r.shape[:2], -1) for r in rows], -1)
    pages = np.pad(pages, [(0, 0), (0, 0), (0, -pages.shape[-1] % alignment)])
    return pages if layered else pages[0]
