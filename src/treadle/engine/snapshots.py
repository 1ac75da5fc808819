"""Allocates sliding windows and recurrent states, and keeps snapshots of them. It handles integers.

Neither can be rewound, so a cached prefix is of use only where a snapshot was kept. A snapshot lies
at the end of a block, under that block's hash. It is a copy of the state, or the window's blocks.
"""

import heapq
from collections.abc import Iterable
from itertools import count

from treadle.backends.base import MAX_LOGGED_DRAFTS, Snapshot, StatePlan
from treadle.engine.block_pool import BlockPool
from treadle.engine.sequence import Sequence

FREED = 0  # stands in a window table for a block that has been given back
MIN_SAVED_TOKENS = 64  # by a snapshot that is worth taking on the chance that it will be used

_Entry = tuple[float, int, int]  # a priority, an order, and a block


class SnapshotPool(BlockPool):
    """A BlockPool that evicts the least useful block first, much as GreedyDual does.

    A block's priority is the tokens that it would save, plus a floor as it stood at its latest use.
    Evictions raise the floor. So those that save much outlast the others, and unused ones age out.
    """

    def __init__(self, num_blocks: int) -> None:
        super().__init__(num_blocks)
        self._saved_tokens: dict[int, int] = {}
        self._continuations: dict[int, list[bytes]] = {}
        self._floor = 0.0
        self._order = count()
        self._entries: dict[int, _Entry] = {}  # each block's latest one in the heap
        self._heap: list[_Entry] = []

    def set_saved_tokens(self, block_hash: bytes, num_tokens: int) -> None:
        """Say what the block with this hash would save, if it is cached. That counts as a use.

        The most that has been said holds, until 0 is.
        """
        for block in self.find_prefix([block_hash]):
            earlier = self._saved_tokens.get(block, 0)
            self._saved_tokens[block] = num_tokens and max(num_tokens, earlier)
            if block in self._evictable:
                self._make_evictable(block)

    def set_continuation(self, block_hash: bytes, block_hashes: list[bytes]) -> None:
        """Remember the hashes of the latest sequence to pass the block with this hash."""
        self._continuations |= dict.fromkeys(self.find_prefix([block_hash]), block_hashes)

    def continuation(self, block_hash: bytes) -> list[bytes]:
        """Return what `set_continuation` was given, or nothing if the block has been evicted."""
        return self._continuations.get(self._block_by_hash.get(block_hash, -1), [])

    def admits(self, num_tokens: int) -> bool:
        """Return whether a block that saves this many tokens is worth what it would evict."""
        if self.num_free > len(self._evictable):
            return True
        return bool(self._evictable) and self._least_useful()[0] <= self._floor + num_tokens

    def age(self, num_tokens: int) -> None:
        """Spread the cost of losing a block that would save this many tokens over all of them."""
        self._floor += num_tokens / self.num_blocks

    def discard(self, block_hash: bytes) -> None:
        """Evict the block with this hash now, unless it is in use."""
        for block in self.find_prefix([block_hash]):
            if block in self._evictable:
                self._empty.append(self._evict(block))

    def _make_evictable(self, block: int) -> None:
        super()._make_evictable(block)
        entry = self._floor + self._saved_tokens[block], next(self._order), block
        self._entries[block] = entry
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries):
            self._heap = sorted(self._entries.values())

    def _choose_victim(self) -> int:
        *_, block = self._least_useful()
        self.age(self._saved_tokens[block])
        return block

    def _least_useful(self) -> _Entry:
        """Return the entry of the block to evict next, after dropping outdated ones."""
        while True:
            *_, block = entry = self._heap[0]
            if block in self._evictable and entry is self._entries[block]:
                return entry
            heapq.heappop(self._heap)

    def _evict(self, block: int) -> int:
        del self._saved_tokens[block]
        self._continuations.pop(block, None)
        return super()._evict(block)


class SnapshotManager:
    """Gives running sequences their window blocks and state slots, and keeps snapshots in the rest.

    `window` is in tokens, and 0 for a model without one. `num_states` is 0 for one without states.
    Snapshots are placed by the number of blocks before them.
    """

    def __init__(
        self, block_size: int, window: int, num_window_blocks: int, num_states: int
    ) -> None:
        self.windows, self.states = SnapshotPool(num_window_blocks), SnapshotPool(num_states)
        self._block_size, self._window = block_size, window
        self._main_pool = self.states if num_states else self.windows

    def window_range(self, num_blocks: int) -> range:
        """Return the indices of the window blocks in a snapshot after this many blocks."""
        if not self._window:
            return range(0)
        size = self._block_size
        return range(max(num_blocks * size - self._window + 1, 0) // size, num_blocks)

    def find(self, block_hashes: list[bytes], num_blocks: int) -> int:
        """Return the most blocks, up to this many, that a snapshot follows. It is thread-safe."""
        while num_blocks:
            if self.states.num_blocks and not self.states.is_cached(block_hashes[num_blocks - 1]):
                num_blocks -= 1
                continue
            for index in reversed(self.window_range(num_blocks)):
                if not self.windows.is_cached(block_hashes[index]):
                    num_blocks = index
                    break
            else:
                break
        return num_blocks

    def locate(self, block_hashes: list[bytes], num_blocks: int) -> Snapshot | None:
        """Return the snapshot after this many blocks, if it is cached."""
        indices = self.window_range(num_blocks)
        windows = self.windows.find_prefix(block_hashes[indices.start : indices.stop])
        slots = self.states.find_prefix(block_hashes[:num_blocks][-1:])
        is_whole = len(windows) == len(indices) and (slots or not self.states.num_blocks)
        return Snapshot(windows, slots) if is_whole else None

    def acquire(self, snapshot: Snapshot) -> None:
        """Protect a cached snapshot from eviction, until `release`."""
        self.windows.acquire(snapshot.window_blocks)
        self.states.acquire(snapshot.state_slots)

    def release(self, snapshot: Snapshot) -> None:
        self.windows.release(snapshot.window_blocks)
        self.states.release(snapshot.state_slots)

    def has_room(self, num_blocks: int) -> bool:
        """Return whether a sequence can start after this many blocks."""
        has_slots = not self.states.num_blocks or self.states.num_free > bool(num_blocks)
        return has_slots and self.windows.num_free >= len(self.window_range(num_blocks))

    def start(self, sequence: Sequence, num_blocks: int, is_imported: bool) -> None:
        """Start a sequence from the snapshot after this many blocks, or from room to import one."""
        hashes, indices = sequence.block_hashes, self.window_range(num_blocks)
        if is_imported:
            slots = [self.states.allocate()] if self.states.num_blocks else []
            snapshot = Snapshot([self.windows.allocate() for _ in indices], slots)
        else:
            snapshot = self.locate(hashes, num_blocks) or Snapshot([], [])
            self.acquire(snapshot)
        sequence.window_blocks = [FREED] * indices.start + snapshot.window_blocks
        sequence.num_freed_blocks = indices.start
        if self.states.num_blocks:
            [source], position = snapshot.state_slots or [-1], num_blocks * self._block_size
            sequence.state = StatePlan(source, position, self.states.allocate(), position)
        # Earlier snapshots on its way are worth little now, but for those where prompts branch.
        # If it takes a conversation further, so are those on the way that was not taken.
        outdated, points = hashes[:num_blocks], sequence.branch_points
        if num_blocks and num_blocks not in points:
            if earlier := self._main_pool.continuation(outdated[-1]):
                outdated += earlier[num_blocks:]
            else:
                points.add(num_blocks)
        for block_hash in outdated:
            self.windows.set_saved_tokens(block_hash, 0)
            self.states.set_saved_tokens(block_hash, 0)
        points -= {p for p in points if p < num_blocks and not self.locate(hashes, p)}
        for point in sorted(points):
            if 0 < point <= num_blocks:
                self._mark_useful(sequence, point)

    def imported_snapshot(self, sequence: Sequence) -> Snapshot:
        """Return where the snapshot must be written that a sequence has been started to import."""
        slots = [sequence.state.source] if self.states.num_blocks else []
        indices = self.window_range(sequence.num_computed // self._block_size)
        return Snapshot(sequence.window_blocks[indices.start : indices.stop], slots)

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Give a sequence window blocks up to position `end`, and return how far they reach."""
        if not self._window:
            return end
        blocks = sequence.window_blocks
        while len(blocks) * self._block_size < end and self.windows.num_free:
            blocks.append(self.windows.allocate())
        return min(len(blocks) * self._block_size, end)

    def reserve_drafts(self, sequence: Sequence, end: int, num_drafts: int) -> int:
        """Make room for draft tokens from position `end` on, and return how many fit."""
        if self.states.num_blocks:
            num_drafts = min(num_drafts, MAX_LOGGED_DRAFTS)
        return max(self.reserve(sequence, end + num_drafts) - end, 0)

    def plan_states(self, sequence: Sequence, end: int) -> None:
        """Plan for a step to take a sequence's states to position `end`.

        They are copied at each branch point on the way, and at the last block's end. That copy
        replaces the one before, so that the answer's end, or a preemption, is never far past one.
        """
        if not self.states.num_blocks:
            return
        size, plan, block_hashes = self._block_size, sequence.state, sequence.block_hashes
        snapshots = []
        first, last = plan.start // size + 1, min(end // size, len(block_hashes))
        if not (sequence.is_awaited or sequence.kv_export):
            first = max(first, -(-MIN_SAVED_TOKENS // size))
        if first <= last:
            self.states.discard(sequence.latest_snapshot)
            exported = sequence.request.num_transferable_blocks(size) if sequence.kv_export else 0
            for point in sorted(p for p in sequence.branch_points | {last} if first <= p <= last):
                num_saved = self._saved_tokens(sequence, point)
                if self.states.is_cached(block_hashes[point - 1]):
                    self._mark_useful(sequence, point)
                elif self.states.num_free > (point < exported <= last) and (
                    point == exported or self.states.admits(num_saved)
                ):
                    snapshots.append((point * size, self.states.allocate()))
                    if point not in sequence.branch_points:
                        sequence.latest_snapshot = block_hashes[point - 1]
                elif point in sequence.branch_points:
                    sequence.branch_points.remove(point)
                    self.states.age(num_saved)
        sequence.state = plan._replace(end=end, snapshots=tuple(snapshots))

    def mark_computed(self, sequence: Sequence, start: int) -> None:
        """Cache the snapshots that a step from `start` has made, and free what is left behind."""
        size, plan, end = self._block_size, sequence.state, sequence.num_computed
        block_hashes = sequence.block_hashes  # none without prefix caching
        if plan.start == plan.end:  # nothing has run yet: its first snapshot has been imported
            if plan.source >= 0 and block_hashes:
                source = self._cache_state(plan.source, sequence, end // size)
                sequence.state = plan._replace(source=source)
        else:
            for position, slot in plan.snapshots:
                self.states.release([self._cache_state(slot, sequence, position // size)])
            self.states.release([] if plan.source in (-1, plan.slot) else [plan.source])
            sequence.state = StatePlan(plan.slot, plan.end, plan.slot, plan.end)
        if not self._window:
            return
        for point in sorted(sequence.branch_points):
            is_new = start <= point * size <= end and point <= len(block_hashes)
            if is_new and (indices := self.window_range(point)).start >= sequence.num_freed_blocks:
                self._cache_windows(sequence, indices, point)
        blocks = sequence.window_blocks
        while (len(blocks) - 1) * size >= len(sequence.tokens):  # only rejected drafts needed it
            self.windows.release([blocks.pop()])
        for index in range(sequence.num_freed_blocks, self.window_range((end - 1) // size).start):
            self.windows.release([blocks[index]])
            blocks[index], sequence.num_freed_blocks = FREED, index + 1

    def free(self, sequence: Sequence) -> None:
        """Take back what a sequence holds. The full blocks of its window stay cached."""
        first, plan, hashes = sequence.num_freed_blocks, sequence.state, sequence.block_hashes
        end = min(sequence.num_computed // self._block_size, len(hashes))
        if self._window and not sequence.imported_blocks:
            self._cache_windows(sequence, range(first, end), end)
        for point in sequence.request.branch_points(self._block_size) | {end}:
            if 0 < point <= end:
                self._main_pool.set_continuation(hashes[point - 1], hashes)
        self.windows.release(sequence.window_blocks[first:])
        self.states.release(
            [*{plan.source, plan.slot} - {-1}, *(slot for _, slot in plan.snapshots)]
        )
        sequence.window_blocks, sequence.num_freed_blocks, sequence.state = [], 0, StatePlan()

    def _saved_tokens(self, sequence: Sequence, num_blocks: int) -> int:
        """Return what a sequence's snapshot after this many blocks saves over the one before."""
        before = max((point for point in sequence.branch_points if point < num_blocks), default=0)
        return (num_blocks - before) * self._block_size

    def _cache_state(self, slot: int, sequence: Sequence, num_blocks: int) -> int:
        """Cache a slot as the snapshot after this many blocks, and return the slot to hold."""
        block_hash = sequence.block_hashes[num_blocks - 1]
        slot = self.states.cache_block(slot, block_hash)
        self.states.set_saved_tokens(block_hash, self._saved_tokens(sequence, num_blocks))
        return slot

    def _cache_windows(self, sequence: Sequence, indices: Iterable[int], num_blocks: int) -> None:
        """Cache these of a sequence's window blocks, as the snapshot after `num_blocks`."""
        blocks, hashes = sequence.window_blocks, sequence.block_hashes
        num_tokens = self._saved_tokens(sequence, num_blocks)
        for index in indices:
            blocks[index] = self.windows.cache_block(blocks[index], hashes[index])
            self.windows.set_saved_tokens(hashes[index], num_tokens)

    def _mark_useful(self, sequence: Sequence, num_blocks: int) -> None:
        """Record a use of the snapshot after this many blocks, as far as it is cached."""
        block_hashes, num_tokens = sequence.block_hashes, self._saved_tokens(sequence, num_blocks)
        self.states.set_saved_tokens(block_hashes[num_blocks - 1], num_tokens)
        for index in reversed(self.window_range(num_blocks)):
            self.windows.set_saved_tokens(block_hashes[index], num_tokens)
