"""`FreeList`: the blocks of one tier that may be handed out, in the order in which they go."""

from array import array


class FreeList:
    """A doubly linked list over block ids, which starts with all of them.

    An `OrderedDict` would do the same, but now and then rebuilds its table, in time that grows
    with the pool.
    """

    def __init__(self, num_blocks: int) -> None:
        self.size = num_blocks
        self._end = num_blocks  # Closes the ring: it follows the last block and precedes the first.
        self._next = array("i", range(1, num_blocks + 1)) + array("i", [0])
        self._previous = array("i", [num_blocks]) + array("i", range(num_blocks))

    def push_front(self, block: int) -> None:
        self._insert(self._end, block, self._next[self._end])

    def push_back(self, block: int) -> None:
        self._insert(self._previous[self._end], block, self._end)

    def pop_front(self) -> int:
        block = self._next[self._end]
        self.remove(block)
        return block

    def remove(self, block: int) -> None:
        before, after = self._previous[block], self._next[block]
        self._next[before], self._previous[after] = after, before
        self.size -= 1

    def _insert(self, before: int, block: int, after: int) -> None:
        self._previous[block], self._next[block] = before, after
        self._next[before] = self._previous[after] = block
        self.size += 1
