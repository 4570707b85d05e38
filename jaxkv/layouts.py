"""Where a cache's elements lie in its arrays. Pass one of these as `CacheSpec(layout=...)`.

Axes are layers `L`, blocks `P`, tokens in a block `S`, heads `H`, the head dimension `D`, and `2`
for K and V. `D/x` and `D%x` split an axis into pieces of 16 bytes; `H*2` is two axes in one. A
cache without layers has no `L`.
"""

import dataclasses

__all__ = [
    "BLOCK_FIRST",
    "HEAD_MAJOR",
    "HND",
    "HND_INTERLEAVED",
    "INTERLEAVED",
    "KV_FIRST",
    "NHD",
    "PAGE_MAJOR",
    "X_PACKED",
    "X_PACKED_ASM",
]


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    """The type of the layouts below: the axes of each array, and of the scales."""

    name: str
    _arrays: tuple[str, ...]  # K's and V's, or one for both
    _token_scales: str = "L P S H"
    _block_scales: str = "L P H"

    def __repr__(self) -> str:
        return self.name


NHD = Layout("NHD", ("L P S H D",) * 2)
HND = Layout("HND", ("L P H S D",) * 2, "L P H S")
HEAD_MAJOR = Layout("HEAD_MAJOR", ("L H P S D",) * 2, "L H P S", "L H P")
INTERLEAVED = Layout("INTERLEAVED", ("L P S H*2 D",))
HND_INTERLEAVED = Layout("HND_INTERLEAVED", ("L P H S 2*D",), "L P H S")
KV_FIRST = Layout("KV_FIRST", ("L 2 P S H D",))
BLOCK_FIRST = Layout("BLOCK_FIRST", ("L P 2 S H D",))
PAGE_MAJOR = Layout("PAGE_MAJOR", ("P L 2 S H D",))
X_PACKED = Layout("X_PACKED", ("L P H D/x S D%x", "L P H D S"), "L H P S", "L H P")
X_PACKED_ASM = Layout("X_PACKED_ASM", ("L P H D/x S D%x", "L P H S/x D S%x"), "L P H S")
