"""The one table that chooses attention's GPU kernel. The manual's table and the warning show it."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxkv._cache.kv_view import KvView
from jaxkv._cache.view import alignment


class Request(NamedTuple):
    """What the choice depends on."""

    dtype: np.dtype  # of the query
    tokens: int | None  # of each sequence; None in a flat batch
    masked: bool
    batch_invariant: bool
    views: list[KvView]  # of K and any V
    value_dim: int
    work: int  # query tokens times heads, rounded up to 16, times the keys that each may see


class Need(NamedTuple):
    text: str
    holds: Callable[[Request], bool]


def _of_rows(text: str, holds: Callable[[KvView], bool]) -> Need:
    return Need(text, lambda request: all(map(holds, request.views)))


def _alignment(kv: KvView) -> int:
    return alignment(kv.codes.address.base, kv.codes.layer, kv.codes.head, *kv.codes.slot)


_CONTIGUOUS = (
    _of_rows("a cache whose `format` is not float32", lambda x: x.code.itemsize < 4),
    _of_rows(
        "a `layout` other than the x-packed ones",
        lambda x: [digit.stride for digit in x.codes.column] == [x.code.itemsize],
    ),
)
_WITH_V = (
    Need("a cache with V", lambda x: len(x.views) == 2),
    Need("a `query` in bfloat16 or float16", lambda x: x.dtype.itemsize == 2),
    *_CONTIGUOUS,
    _of_rows(
        "a `head_dim` and a `value_dim` that are multiples of 8, up to 256",
        lambda x: x.width % 8 == 0 and x.width <= 256,
    ),
    _of_rows(
        "padded `arrays` whose pages are a multiple of 8 elements",
        lambda x: _alignment(x) >= 8 * x.code.itemsize,
    ),
)
_LATENT = (
    Need("a cache without V", lambda x: len(x.views) == 1),
    Need(
        "a `query` in bfloat16, or in float16 if the cache is",
        lambda x: x.dtype.name == ("float16" if x.views[0].code == np.float16 else "bfloat16"),
    ),
    *_CONTIGUOUS,
    _of_rows(
        "rows whose `width` is a multiple of 64, up to 640",
        lambda x: x.width % 64 == 0 and x.width <= 640,
    ),
    Need(
        "a `value_dim` that is a multiple of 8, up to 512",
        lambda x: x.value_dim % 8 == 0 and x.value_dim <= 512,
    ),
    _of_rows(
        "a `block_size` and padding that make pages of whole 16-byte words",
        lambda x: _alignment(x) == 16,
    ),
)
_FEW_TOKENS = (
    Need("a `[B, T, Hq, D]` query with T up to 8, or a flat one", lambda x: (x.tokens or 1) <= 8),
    Need("no `mask` and no `batch_invariant`", lambda x: not (x.masked or x.batch_invariant)),
)
_WHOLE_WORDS = _of_rows(
    "a `head_dim`, a `value_dim` and pages that each fill whole 16-byte words",
    lambda x: x.codes.column[0].size * x.code.itemsize % 16 == 0 and _alignment(x) == 16,
)
_SMALL = (
    *_FEW_TOKENS,
    Need(
        "query tokens times heads times a table row's tokens of at most `2**18`",
        lambda x: x.work <= 2**18,
    ),
)

KERNELS: dict[str, tuple[Need, ...]] = {
    "decode": (*_WITH_V, *_FEW_TOKENS, _WHOLE_WORDS),
    "prefill": _WITH_V,
    "prefill_sm80": _WITH_V,  # what "prefill" runs on any GPU but Hopper
    "latent_small": _LATENT + _SMALL,  # "latent_sm80", which starts sooner than Hopper's kernel
    "latent": _LATENT,
    "latent_sm80": _LATENT,  # what "latent" runs on any GPU but Hopper
    "generic": (),
}
"""`Kernel` in cc/attention/params.h. The first whose needs are met serves a call."""

first_choice = contextvars.ContextVar("first_choice", default="decode")


@contextlib.contextmanager
def starting_at(name: str) -> Iterator[None]:
    """For tests and benchmarks: calls that are traced inside pass over the earlier kernels."""
    token = first_choice.set(name)
    try:
        yield
    finally:
        first_choice.reset(token)


def choose(request: Request, first: str) -> str:
    names = list(KERNELS)
    return next(x for x in names[names.index(first) :] if not _unmet(KERNELS[x], request))


def are_decodes(request: Request) -> bool:
    """Whether the call's sequences, or the short ones of a flat batch, need no schedule."""
    return not _unmet(_FEW_TOKENS, request)


def why_slow(request: Request) -> str | None:
    """The warning for a call that only the generic kernel serves, or decodes that miss theirs."""
    if unmet := _unmet(_WITH_V if len(request.views) == 2 else _LATENT, request):
        return (
            "jaxkv has no tensor-core kernel for this attention, so it runs several times slower. "
            f"Those kernels need {', and '.join(unmet)}"
        )
    if _unmet(KERNELS["decode"], request) == [_WHOLE_WORDS.text]:
        return (
            "jaxkv runs this attention's decodes in its kernel for prompts, at half their speed or "
            f"less. The kernel for decodes needs {_WHOLE_WORDS.text}"
        )
    return None


def _unmet(needs: tuple[Need, ...], request: Request) -> list[str]:
    return [need.text for need in needs if not need.holds(request)]
