"""`PrefixIndex`: a trie of token sequences with a block to an edge, kept in hash tables."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable

Key = tuple[Hashable, bytes]
"""The parent's id, and the block's own tokens. A look-up compares both in full."""

NODES_PER_TABLE = 1024
"""A dict rebuilds itself as entries come and go, so none is allowed to grow with the pool."""


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """One block of tokens after one prefix, and the places that hold its KV.

    Attributes:
        id: Is never used again, so a node that leaves the index takes its descendants out of reach.
        epoch: The index's when the node's root was made, or -1 once it is invalidated.
        blocks: Device blocks; several if requests computed it side by side. The first serves hits.
        served: The one of `blocks` that has served a hit, if any has.
    """

    key: Key
    id: Hashable
    epoch: int
    blocks: tuple[int, ...] = ()
    host_block: int | None = None
    served: int | None = None


class PrefixIndex:
    """Finds nodes by their tokens. One that is out of reach stays until its blocks are reused."""

    def __init__(self, capacity: int) -> None:
        self._tables: list[dict[Key, Node]] = [{} for _ in range(capacity // NODES_PER_TABLE + 1)]
        self._ids = itertools.count()
        self._epoch = 0

    def root(self, salt: Hashable) -> Node:
        """The empty prefix. It is not stored, so a salt costs nothing once its blocks are gone."""
        return Node((None, b""), (self._epoch, salt), self._epoch)

    def longest_run(self, parent: Node, blocks: Iterable[bytes]) -> list[Node]:
        run = []
        for tokens in blocks:
            key = parent.id, tokens
            node = self._table(key).get(key)
            if node is None:
                break
            run.append(node)
            parent = node
        return run

    def child(self, parent: Node, tokens: bytes) -> Node:
        """The node for these tokens after `parent`, which is added if it is new."""
        key = parent.id, tokens
        table = self._table(key)
        node = table.get(key)
        if node is None:
            node = Node(key, next(self._ids), parent.epoch)
            if node.epoch >= 0:  # `invalidate` would never take any other out again.
                table[key] = node
        return node

    def is_valid(self, node: Node) -> bool:
        return node.epoch == self._epoch

    def invalidate(self, node: Node) -> None:
        if node.epoch >= 0:
            del self._table(node.key)[node.key]
            node.epoch = -1

    def invalidate_all(self) -> None:
        self._epoch += 1

    def _table(self, key: Key) -> dict[Key, Node]:
        return self._tables[hash(key) % len(self._tables)]
