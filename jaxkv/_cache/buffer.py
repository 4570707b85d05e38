"""`Buffer`: what a plan knows of an array."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for an operand or a result while a call is planned."""

    shape: tuple[int, ...]
    dtype: np.dtype
    host: bool = False
    by_head: bool = False  # a new result of shape `[..., H, n]`, split as the cache's heads are

    def __repr__(self) -> str:
        return f"{'host ' * self.host}{self.dtype}{list(self.shape)}"
