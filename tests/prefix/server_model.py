"""A server around a `BlockPool`, with plain lists for both tiers. It knows no pool internals."""

import collections
import dataclasses
import itertools
from typing import NamedTuple

from jaxkv.prefix import BlockPool


class Kv(NamedTuple):
    """Stands for one token's bytes."""

    context: tuple  # all that they depend on: the weights, the salt and the tokens so far
    writers: frozenset  # the request that wrote them, and those whose bytes it read to do so


@dataclasses.dataclass
class Request:
    tokens: list
    salt: object
    weights: int
    length: int  # tokens that were hit or written
    table: list
    failed_before: frozenset

    def context(self, position):
        return self.weights, self.salt, *self.tokens[: position + 1]


class Server:
    """Each method makes calls that a scheduler may make, and checks their results."""

    def __init__(self, num_blocks, block_size, num_host_blocks):
        self.pool = BlockPool(num_blocks, block_size, num_host_blocks=num_host_blocks)
        self.size = block_size
        self.device = [[None] * block_size for _ in range(num_blocks)]
        self.host = [[None] * block_size for _ in range(num_host_blocks)]
        self.running, self.failed, self.weights = {}, set(), 0
        self.names = itertools.count()
        self.seen = collections.Counter()

    def holders(self):
        return collections.Counter(x for request in self.running.values() for x in request.table)

    def admit(self, tokens, salt):
        name, found = next(self.names), self.pool.match(tokens, salt=salt)
        length = self.pool.admit(name, tokens, salt=salt)
        table = self.pool.table(name)
        assert length == len(table) * self.size <= found <= max(len(tokens) - 1, 0)
        assert length == found or self.pool.num_free == 0
        failed = frozenset(self.failed)
        self.running[name] = Request(list(tokens), salt, self.weights, length, table, failed)
        self.seen.update(hits=len(table), cut_runs=length < found)
        return name

    def reserve(self, name, length):
        request, held = self.running[name], self.holders()
        needed = max(-(-length // self.size) - len(request.table), 0)
        granted = self.pool.reserve(name, length)
        assert granted == (needed <= len(self.device) - len(held))
        table, old = self.pool.table(name), len(request.table)
        assert table[:old] == request.table and len(table) == old + needed * granted
        assert not held.keys() & table[old:]
        request.table = table
        self.seen.update(refusals=not granted)
        return granted

    def step(self, work, overlapped=False):
        """Runs the moves, and writes up to `work[name]` tokens of each request that has room.

        With `overlapped`, restores land after the step, as they do in `with_transfers`.
        """
        offload, restore = self.pool.take_moves()
        assert self.pool.take_moves() == (([], []), ([], []))
        for request in self.running.values():  # No restore goes to a block that awaits new tokens.
            assert not set(restore[1]) & set(request.table[request.length // self.size :])
        self._move(self.device, self.host, *offload)
        if not overlapped:
            self._move(self.host, self.device, *restore)
        for name, count in work.items():
            if not overlapped or not set(restore[1]) & set(self.running[name].table):
                self._write(name, count)
        if overlapped:
            self._move(self.host, self.device, *restore)
        for request in self.running.values():
            self._read(request)
        self.seen.update(offloads=len(offload[0]), restores=len(restore[0]))

    def release(self, name, keep=True):
        self.pool.release(name, keep=keep)
        if not keep:
            self.failed.add(name)
        return self.running.pop(name)

    def clear(self):
        self.pool.clear()
        self.weights += 1

    def check_tables(self):
        for name, request in self.running.items():
            assert self.pool.table(name) == request.table
            assert len(set(request.table)) == len(request.table)
        held = self.holders()
        assert all(0 <= block < len(self.device) for block in held)
        assert self.pool.num_free == len(self.device) - len(held)

    def check_nothing_is_lost(self):
        """Ends every request. New prompts must then find room in every block of both tiers."""
        self.step({})
        for name in list(self.running):
            self.release(name)
        prompts = [[-1 - at] * self.size for at in range(len(self.device) + len(self.host))]
        for prompt in prompts:
            name = self.admit(prompt, None)
            assert self.reserve(name, self.size)
            self.step({name: self.size})
            self.release(name)
        assert all(self.pool.match([*prompt, 0]) == self.size for prompt in prompts)
        assert self.reserve(self.admit([], None), len(self.device) * self.size)
        self.check_tables()

    def _move(self, source, target, src, dst):
        assert len(set(dst)) == len(dst) and min(src + dst, default=0) >= 0
        for a, b in zip(src, dst, strict=True):
            target[b] = list(source[a])

    def _read(self, request):
        """Checks the request's bytes, and returns all who had a part in them."""
        writers = set()
        for position in range(request.length):
            kv = self.device[request.table[position // self.size]][position % self.size]
            assert kv and kv.context == request.context(position)
            writers |= kv.writers
        assert not writers & request.failed_before
        return writers

    def _write(self, name, count):
        request, holders = self.running[name], self.holders()
        writers = frozenset({name, *self._read(request)})
        room = len(request.table) * self.size
        end = min(request.length + count, room)
        request.tokens += [0] * (end - len(request.tokens))
        for position in range(request.length, room):  # The spare room gets rejected draft tokens.
            block = request.table[position // self.size]
            assert holders[block] == 1
            kv = Kv(request.context(position), writers) if position < end else None
            self.device[block][position % self.size] = kv
        request.length = end
        self.pool.commit(name, request.tokens[:end])
