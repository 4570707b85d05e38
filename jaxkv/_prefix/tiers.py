"""`Tiers`: who holds each device and host block, what gives way next, and the moves that follow."""

from jaxkv._prefix.free_list import FreeList
from jaxkv._prefix.index import Node, PrefixIndex

Move = tuple[list[int], list[int]]
"""`(src_blocks, dst_blocks)`."""


class Tiers:
    """Each tier's free list has its unused blocks first, then its cached ones, oldest first.

    Moves are recorded by destination, and run late: all offloads, then all restores. Two rules keep
    that right. A host block that awaits a restore is in no free list, so no offload overwrites it.
    A device block that awaits one is never offloaded, as its bytes are not there yet.
    """

    def __init__(self, index: PrefixIndex, num_blocks: int, num_host_blocks: int) -> None:
        self._index = index
        self.free, self._host_free = FreeList(num_blocks), FreeList(num_host_blocks)
        self._ref_counts = [0] * num_blocks
        self._nodes: list[Node | None] = [None] * num_blocks
        self._host_nodes: list[Node | None] = [None] * num_host_blocks
        self._offloads: dict[int, int] = {}
        self._restores: dict[int, int] = {}

    def allocate(self) -> int:
        """Holds the first free block, of which there must be one."""
        block = self.free.pop_front()
        if node := self._nodes[block]:
            if node.blocks == (block,) and node.host_block is None and self._index.is_valid(node):
                self._offload(node, block)
            self._detach(block)
        self._ref_counts[block] = 1
        return block

    def attach(self, node: Node, block: int) -> None:
        """Records that a held block has the node's KV."""
        self._nodes[block] = node
        node.blocks += (block,)

    def acquire(self, run: list[Node]) -> list[int]:
        """Holds a device block for each node, for as many as there is room."""
        # All of the run leaves the free lists first, or a restore could evict a later part of it.
        room, count, restores = self.free.size, 0, []
        for node in run:
            room -= not (node.blocks and self._ref_counts[node.blocks[0]])
            if room < 0:
                break
            count += 1
            if node.blocks:
                self._hold(node.blocks[0])
            else:
                restores.append((node, self._take_host_block(node)))
        for node, host_block in restores:
            block = self.allocate()
            self._restores[block] = host_block
            self.attach(node, block)
        for node in run[:count]:
            node.served = node.blocks[0]
        return [node.blocks[0] for node in run[:count]]

    def release(self, block: int, keep: bool) -> None:
        """Drops one hold. After the last, the block is the newest cached one, or unused."""
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        node = self._nodes[block]
        if node and keep:
            if node.host_block is not None:
                self._free_host_block(self._take_host_block(node))
            twin = next((x for x in node.blocks if x != block and not self._ref_counts[x]), None)
            if twin is None:
                self.free.push_back(block)
                return
            self.free.remove(twin)  # One cached copy is enough.
            self.free.push_back(twin)
        self._detach(block)
        self.free.push_front(block)

    def take_moves(self) -> tuple[Move, Move]:
        offloads, restores = self._offloads, self._restores
        self._offloads, self._restores = {}, {}
        for host_block in restores.values():
            self._host_free.push_front(host_block)
        return ([*offloads.values()], [*offloads]), ([*restores.values()], [*restores])

    def cancel_unawaited_moves(self) -> None:
        """For when no cached block is valid any more: keeps only the moves that fill held ones."""
        for block in [x for x in self._restores if not self._ref_counts[x]]:
            self._detach(block)
        awaited = set(self._restores.values())
        self._offloads = {dst: src for dst, src in self._offloads.items() if dst in awaited}

    def _hold(self, block: int) -> None:
        if not self._ref_counts[block]:
            self.free.remove(block)
        self._ref_counts[block] += 1

    def _offload(self, node: Node, block: int) -> None:
        """Makes the node the host's newest, unless every host block awaits a restore."""
        host_block = self._restores.pop(block, None)  # If so, the bytes have not left the host.
        if host_block is None:
            if not self._host_free.size:
                return
            host_block = self._host_free.pop_front()
            if oldest := self._host_nodes[host_block]:
                oldest.host_block = None
                self._drop_if_nowhere(oldest)
            self._offloads[host_block] = block
        node.host_block, self._host_nodes[host_block] = host_block, node
        self._host_free.push_back(host_block)

    def _detach(self, block: int) -> None:
        """Forgets what a device block holds, or is to receive."""
        node, self._nodes[block] = self._nodes[block], None
        if node is None:
            return
        if block in self._restores:
            self._free_host_block(self._restores.pop(block))
        at = node.blocks.index(block)
        node.blocks = node.blocks[:at] + node.blocks[at + 1 :]
        if node.served == block:
            node.served = None
        self._drop_if_nowhere(node)

    def _take_host_block(self, node: Node) -> int:
        """Takes the node's host block from the node and from the free list."""
        host_block, node.host_block = node.host_block, None
        assert host_block is not None
        self._host_nodes[host_block] = None
        self._host_free.remove(host_block)
        return host_block

    def _free_host_block(self, host_block: int) -> None:
        self._offloads.pop(host_block, None)
        self._host_free.push_front(host_block)

    def _drop_if_nowhere(self, node: Node) -> None:
        if not node.blocks and node.host_block is None:
            self._index.invalidate(node)
