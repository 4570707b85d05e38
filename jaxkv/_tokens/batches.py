"""What attention and the indexer both check of a batch that may be flat."""

import jax

from jaxkv._cache import arguments
from jaxkv._cache.arguments import Indices
from jaxkv._xla import checks
from jaxkv._xla.sharding import replicated


def query_starts(given: Indices, num_sequences: int, num_tokens: int) -> jax.Array:
    """As int32 `[B + 1]`."""
    starts = arguments.indices("query_starts", given)
    if starts.shape != (num_sequences + 1,):
        raise ValueError(
            f"query_starts must be [{num_sequences + 1}], a 0 and then where each row of "
            f"block_tables ends, got shape {starts.shape}; repeat the last end for padded rows"
        )
    _check_order(starts, limit=num_tokens)
    return starts


def query_fix(ndim: int, flat: bool) -> str:
    """The advice for a query of the wrong shape."""
    fixes = {
        (3, False): "use query[:, None] for one token each, or pass query_starts",
        (4, True): "merge its first two axes, or leave out query_starts",
    }
    return fixes.get((ndim, flat), "check the cache's spec")


@checks.check
def _check_order(starts: jax.Array, *, limit: int) -> None:
    starts = replicated(starts)
    in_order = (starts[0] == 0) & (starts[:-1] <= starts[1:]).all() & (starts[-1] <= limit)
    message = f"jaxkv: query_starts must go from 0 to at most {limit} and never decrease, got {{}}"
    checks.report(~in_order, message, starts)
