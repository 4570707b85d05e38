"""`BlockPool`: requests, their block tables, and the checks of what a scheduler passes in."""

import dataclasses
import itertools
import operator
from collections.abc import Hashable

from jaxkv._cache import arguments
from jaxkv._prefix.index import Node, PrefixIndex
from jaxkv._prefix.tiers import Move, Tiers
from jaxkv._prefix.tokens import Tokens, as_sequence, pack_blocks, read


@dataclasses.dataclass(slots=True)
class Request:
    table: list[int]
    root: Node
    nodes: list[Node]  # of the table's full blocks
    num_hits: int  # the leading blocks, which it did not write
    length: int  # tokens that were hit or committed
    tail: list[int]  # those of them that fill no block yet


class Requests(dict[Hashable, Request]):
    def __missing__(self, request: Hashable) -> Request:
        raise KeyError(f"request {request!r} is not running; admit it first")


class BlockPool:
    """Hands out the blocks of a cache, and keeps finished requests' full blocks for reuse.

    It deals only in block ids: the caller runs the steps, and the moves that `take_moves` lists.
    A request is any hashable name. A call that raises changes nothing. It is not thread-safe.

        cached = pool.admit(request, tokens)
        if pool.reserve(request, len(tokens)):
            offload, restore = pool.take_moves()
            ...  # Run both moves, then a step on tokens[cached:] with pool.table(request).
            pool.commit(request, tokens)
        pool.release(request)

    Args:
        num_blocks: Of the device cache.
        block_size: Tokens in a block.
        num_host_blocks: Of the host pool, to which cached blocks move when the device needs room.
    """

    def __init__(self, num_blocks: int, block_size: int, *, num_host_blocks: int = 0) -> None:
        num_blocks = arguments.count("num_blocks", num_blocks)
        num_host_blocks = arguments.count("num_host_blocks", num_host_blocks, least=0)
        self._block_size = arguments.count("block_size", block_size)
        self._index = PrefixIndex(num_blocks + num_host_blocks)
        self._tiers = Tiers(self._index, num_blocks, num_host_blocks)
        self._requests = Requests()

    @property
    def num_free(self) -> int:
        """Device blocks that no request holds, cached ones included."""
        return self._tiers.free.size

    def admit(self, request: Hashable, tokens: Tokens, *, salt: Hashable = None) -> int:
        """Starts a request with the cached blocks that its prompt begins with, from either tier.

        Returns how many tokens those hold, which leaves at least one to compute. The run ends at a
        host block for which the device has no room. Only requests with an equal `salt` share.
        """
        if request in self._requests:
            raise ValueError(f"request {request!r} is already running; release it first")
        root, run = self._find(tokens, salt)
        table = self._tiers.acquire(run)
        hits, length = len(table), len(table) * self._block_size
        self._requests[request] = Request(table, root, run[:hits], hits, length, [])
        return length

    def match(self, tokens: Tokens, *, salt: Hashable = None) -> int:
        """How many tokens `admit` would find, given room. It changes nothing."""
        return len(self._find(tokens, salt)[1]) * self._block_size

    def reserve(self, request: Hashable, length: int) -> bool:
        """Makes the request's table cover `length` tokens, or returns False and changes nothing.

        Unused blocks go first; then the cached block that was released longest ago, which moves to
        the host. With a per-block format, clear the new blocks after the offload.
        """
        table = self._requests[request].table
        try:
            length = operator.index(length)
        except TypeError:
            raise TypeError(f"length must be an integer, got {length!r}") from None
        if length < 0:
            raise ValueError(f"length must not be negative, got {length}")
        needed = -(-length // self._block_size) - len(table)
        if needed > 0:
            if needed > self.num_free:
                return False
            table += [self._tiers.allocate() for _ in range(needed)]
        return True

    def commit(self, request: Hashable, tokens: Tokens) -> None:
        """Says that a step that has been launched writes the KV of `tokens`, from position 0.

        Their full blocks can then be hit. They extend what was hit or committed before, which is
        not read again; so leave out draft tokens until they are accepted.
        """
        state, size = self._requests[request], self._block_size
        tokens = as_sequence(tokens)
        if len(tokens) > len(state.table) * size:
            raise ValueError(
                f"request {request!r} commits {len(tokens)} tokens, but its table covers "
                f"{len(state.table) * size}; reserve them first"
            )
        new = read(tokens, state.length)
        state.length += len(new)
        state.tail += new
        if len(state.tail) < size:
            return
        nodes = state.nodes
        for packed in pack_blocks(state.tail, size):
            node = self._index.child(nodes[-1] if nodes else state.root, packed)
            self._tiers.attach(node, state.table[len(nodes)])
            nodes.append(node)
        del state.tail[: len(state.tail) // size * size]

    def release(self, request: Hashable, *, keep: bool = True) -> None:
        """Ends a request. A preempted one is released, and admitted again later.

        Args:
            keep: If False, as after a failed step, no later request hits a block that this one
                wrote, or one that another request computed from such a block.
        """
        state = self._requests[request]
        kept = state.nodes if keep else state.nodes[: state.num_hits]
        del self._requests[request]
        for at in range(len(kept), len(state.nodes)):
            # An equal block of another request stays, unless descendants may rest on this one.
            if state.nodes[at].served == state.table[at]:
                self._index.invalidate(state.nodes[at])
        reachable = len(list(itertools.takewhile(self._index.is_valid, kept)))
        for at in reversed(range(len(state.table))):  # A block gives way before its prefix.
            self._tiers.release(state.table[at], keep=at < reachable)

    def table(self, request: Hashable) -> list[int]:
        """The request's device block ids, as a new list."""
        return self._requests[request].table.copy()

    def take_moves(self) -> tuple[Move, Move]:
        """Returns `(offload, restore)`, each `(src_blocks, dst_blocks)`, and forgets them.

        Run the offload, then the restore, before the next step that uses the tables.
        `with_transfers` serves too, if requests that hold a block being restored wait one step.
        """
        return self._tiers.take_moves()

    def clear(self) -> None:
        """Forgets all cached blocks, as after a weight update.

        Running requests go on, with the moves that they await, but nothing of theirs is hit or
        kept.
        """
        self._index.invalidate_all()
        self._tiers.cancel_unawaited_moves()

    def _find(self, tokens: Tokens, salt: Hashable) -> tuple[Node, list[Node]]:
        """The salt's root, and the cached run of blocks before the prompt's last token."""
        try:
            hash(salt)
        except TypeError:
            raise TypeError(f"salt must be hashable, such as a string, got {salt!r}") from None
        root, values = self._index.root(salt), read(as_sequence(tokens))[:-1]
        return root, self._index.longest_run(root, pack_blocks(values, self._block_size))
