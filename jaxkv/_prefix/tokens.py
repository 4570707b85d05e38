"""Token ids, from whatever form they come in, and the bytes that stand for a block of them."""

import operator
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Tokens = Any
"""Integers of up to 64 bits, signed or not: a list, or a NumPy or JAX array with one axis."""


def as_sequence(tokens: Tokens) -> Any:
    """Something that has a length and slices, made without reading any token."""
    if type(tokens) is list or (isinstance(tokens, Sequence) and not isinstance(tokens, str)):
        return tokens
    array = np.asarray(tokens)
    if array.ndim != 1:
        got = f"shape {array.shape}" if array.ndim else type(tokens).__name__
        raise TypeError(f"tokens must be a list of integers or an array with one axis, got {got}")
    if array.size and array.dtype.kind not in "iuO":
        raise TypeError(f"tokens must be integers, got {array.dtype}")
    return array


def read(tokens: Any, start: int = 0) -> list[int]:
    """What `as_sequence` gave, from `start` on, as checked Python integers."""
    part = tokens[start:]
    try:
        values = list(map(operator.index, part.tolist() if type(part) is np.ndarray else part))
    except TypeError as error:
        raise TypeError(f"tokens must be integers: {error}") from None
    for value in values:
        if not -(2**63) <= value < 2**64:
            raise ValueError(f"tokens must fit in 64 bits, got {value}")
    return values


def pack_blocks(values: list[int], block_size: int) -> Iterator[bytes]:
    """The bytes of each full block, which are equal only where the tokens are."""
    for start in range(0, len(values) - block_size + 1, block_size):
        yield _pack(values[start : start + block_size])


def _pack(values: list[int]) -> bytes:
    try:
        return struct.pack(f"{len(values)}q", *values)
    except struct.error:  # In eight bytes, 2**64 - 1 would pass for -1.
        return b"".join(value.to_bytes(9, "little", signed=True) for value in values)
