"""A block allocator that serves one row at a time. Blocks are objects, and have no ids.

A block keeps its own tokens in a reference cache of one block for each spec, so what a row must
read back does not depend on any choice of the library's.
"""

import collections
import copy

from . import tokens
from .cache import Twin


class Block:
    def __init__(self, specs):
        self.twins = [Twin(spec, 1) for spec in specs]


class Allocator:
    """Its calls are the library's, but change it in place. A dropped block is None in `rows`."""

    def __init__(self, num_blocks, block_size, num_sequences, max_length, specs=()):
        self.num_blocks, self.size, self.specs = num_blocks, block_size, specs
        self.width = self.blocks_for(max_length)
        self.rows = [[] for _ in range(num_sequences)]
        self.lengths = [0] * num_sequences
        self.events = collections.Counter()

    def blocks_for(self, length):
        return (length + self.size - 1) // self.size

    def holders(self):
        return collections.Counter(x for row in self.rows for x in row if x is not None)

    def extend(self, counts):
        granted, holders, short = [], self.holders(), False
        free = self.num_blocks - len(holders)
        for b, (row, length, count) in enumerate(zip(self.rows, self.lengths, counts, strict=True)):
            partial = length % self.size > 0
            if count <= 0:
                event = "idle"
            elif length + count > self.width * self.size:
                event = "refused: too long"
            elif partial and row[-1] is None:
                event = "refused: dropped"
            else:
                shared = partial and holders[row[-1]] > 1
                fresh = self.blocks_for(length + count) - len(row)
                if fresh + shared > (0 if short else free):
                    event, short = "refused: no block", True
                else:
                    event = "grown after a shortage" if short else "copied" if shared else "grown"
                    if shared:
                        holders[row[-1]] -= 1
                        row[-1] = copy.deepcopy(row[-1])
                    row += [Block(self.specs) for _ in range(fresh)]
                    free -= fresh + shared
                    self.lengths[b] += count
            self.events[event] += 1
            granted.append(not event.startswith("refused"))
        return granted

    def fork(self, src_rows, dst_rows):
        rows, lengths, valid = list(self.rows), list(self.lengths), range(len(self.rows))
        for src, dst in zip(src_rows, dst_rows, strict=True):
            if src in valid and dst in valid:
                self.rows[dst], self.lengths[dst] = list(rows[src]), lengths[src]

    def truncate(self, lengths):
        for b, length in enumerate(lengths):
            if 0 <= length < self.lengths[b]:
                self.rows[b], self.lengths[b] = self.rows[b][: self.blocks_for(length)], length

    def drop_before(self, positions):
        for row, length, position in zip(self.rows, self.lengths, positions, strict=True):
            for entry in range(len(row)):
                if (entry + 1) * self.size <= min(length, position):
                    row[entry] = None

    def store(self, member, b, positions, *values):
        """Writes row b's tokens at those positions; `values` hold one for every position."""
        for entry in {position // self.size for position in positions}:
            block, here = self.rows[b][entry], [x for x in positions if x // self.size == entry]
            assert self.holders()[block] == 1, "a shared block would be written"
            slots = [position % self.size for position in here]
            tokens.store(block.twins[member], slots, *(x[here] for x in values))
