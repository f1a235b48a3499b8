"""Gives sequences their pages and state slots, and shares those among sequences that begin alike.

Steps run in the order in which they are scheduled. So what a step reads may be released, and given out again, as soon
as the whole step has been scheduled.

A recurrent state can't be cut short as keys can. So each draft token borrows a slot, and the state before it stays in
the slot that the sequence had. `rewind` keeps the one at the last accepted token, and copies nothing.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from spanwise.engine.batch import NO_PAGE, PAGE_SIZE, CacheLocation, CacheSize, Group, Swap, Window, pages_for
from spanwise.engine.page_pool import DevicePool, Priority


@dataclass(frozen=True)
class HostCache:
    """The room in host memory for what is evicted from the KV cache."""

    size: CacheSize = field(default_factory=CacheSize)
    may_grow: Callable[[], bool] = lambda: True  # its memory is taken page by page, and others may need that


@dataclass(eq=False)
class Allocation:
    """What one running sequence holds."""

    hashes: list[bytes]  # of each prefix of its tokens
    computed: int  # tokens that are in the cache
    scheduled: int  # those, and the tokens of steps in flight
    tables: dict[Window, list[int]] = field(default_factory=dict)
    state: int | None = None  # the slot with its recurrent state after the scheduled tokens
    before_drafts: dict[int, int] = field(default_factory=dict)  # by length, those with the states it may go back to
    shares_last_page: bool = False  # which is part full, so that it has to be copied before it is written to
    indexed: int = 0  # the tokens whose prefixes have been entered in the prefix cache with these pages
    on_host: dict[Window, dict[int, bytes]] = field(default_factory=dict)  # pages to swap in, by their index in a table


def window_pages(window: int, chunk: int) -> int:
    """The most pages that a sequence holds in a window's group, with `chunk` tokens in flight."""
    return pages_for(window + chunk + 1) + 1


class BlockManager:
    def __init__(self, size: CacheSize, chunk: int, host: HostCache | None = None) -> None:
        """`chunk` is the most tokens of a sequence that are in flight at once, apart from an atomic span."""
        room, self._swaps = host or HostCache(), list[Swap]()

        def pool(group: Group, pages: int, host_pages: int) -> DevicePool:
            return DevicePool(group, pages, host_pages, room.may_grow, self._swaps)

        self.pools = {each: pool(each, pages, room.size.pages.get(each, 0)) for each, pages in size.pages.items()}
        self.states = pool("states", size.states, room.size.states) if size.states else None
        self.needs_snapshots = bool(self.states) or any(self.pools)  # full attention alone can go on from any prefix
        self.prefilled = 0  # the tokens that admitted sequences had to prefill: the clock by which the cache ages
        self._chunk = chunk
        self._sources: list[tuple[DevicePool, int]] = []  # pages and snapshots that the step being scheduled copies

    def longest_prefix(self, hashes: list[bytes], is_allowed: Callable[[int], bool] = bool) -> int:
        """How many tokens every layer has cached, on the host too. Never all: the last one's logits are needed."""
        lengths = range(self.full_attention_hit(hashes) if None in self.pools else len(hashes) - 1, 0, -1)
        return next((length for length in lengths if self._is_cached(hashes, length) and is_allowed(length)), 0)

    def full_attention_hit(self, hashes: list[bytes]) -> int:
        """The longest prefix that the layers with full attention have cached, whatever the others have."""
        cached, length = self.pools.get(None, ()), 0
        while length + PAGE_SIZE < len(hashes) and hashes[length + PAGE_SIZE - 1] in cached:
            length += PAGE_SIZE
        ends = range(length + 1, min(length + PAGE_SIZE, len(hashes)))
        return max((end for end in ends if hashes[end - 1] in cached), default=length)

    def share_prefix(self, hashes: list[bytes], length: int) -> Allocation:
        """It has to be admitted or released next."""
        part = length % PAGE_SIZE
        allocation = Allocation(hashes, length, length, shares_last_page=bool(part), indexed=length - part)
        for window, pool in self.pools.items():
            table = allocation.tables[window] = [NO_PAGE] * pages_for(length)
            for index, prefix in enumerate(_page_hashes(hashes, length, window), _first_page(length, window)):
                if prefix in pool.cached:
                    table[index] = pool.share(pool.cached[prefix])
                else:
                    allocation.on_host.setdefault(window, {})[index] = prefix
        if self.states and length and hashes[length - 1] in self.states.cached:
            allocation.state = self.states.share(self.states.cached[hashes[length - 1]])
        return allocation

    def admit(self, allocation: Allocation) -> None:
        """Swap in the part of its prefix that is on the host. There must be room."""
        self.prefilled += len(allocation.hashes) - allocation.computed
        while allocation.on_host:
            window, prefixes = allocation.on_host.popitem()
            for index, page in zip(prefixes, self.pools[window].swap_in([*prefixes.values()]), strict=True):
                allocation.tables[window][index] = page
        if self.states and allocation.computed and allocation.state is None:
            [allocation.state] = self.states.swap_in([allocation.hashes[allocation.computed - 1]])

    def has_room(self, growth: Iterable[tuple[Allocation, int]]) -> bool:
        """Whether each of these sequences can grow to its length without any being preempted."""
        pages, states = dict.fromkeys(self.pools, 0), 0
        for allocation, length in growth:
            states += self._needs_state(allocation)
            for window, table in allocation.tables.items():
                new = pages_for(length) - len(table) + allocation.shares_last_page
                if window:
                    held = len(table) - _first_page(allocation.computed, window)
                    new = min(new, window_pages(window, self._chunk) - held)
                pages[window] += max(new, 0) + len(allocation.on_host.get(window, ()))
        enough_states = not self.states or states <= self.states.free
        return enough_states and all(pages[window] <= pool.free for window, pool in self.pools.items())

    def room_for_drafts(self, running: Iterable[Allocation], waiting: int = 0) -> int:
        """How many draft tokens can borrow a state slot, once these sequences and `waiting` new ones have theirs.

        They may evict snapshots, but not the better half.
        """
        if not self.states:
            return sys.maxsize
        needed = waiting + sum(map(self._needs_state, running))
        return max(self.states.empty - needed, (self.states.free - needed + 1) // 2, 0)

    def extend(self, allocation: Allocation, count: int, atomic: int = 0, drafts: int = 0) -> CacheLocation | None:
        """Make room for a step that reads `count` more tokens. None, with nothing changed, if there isn't any.

        The last `drafts` of them, which are all or all but one, can be taken back until `rewind` is called.
        If a sequence begins with so many `atomic` tokens, which may be far more than a window, only their end is kept
        there. That step gets room for one token more.
        """
        start, stop = allocation.scheduled, allocation.scheduled + count
        wanted = pages_for(stop + bool(atomic))
        first_new = {
            window: _first_page(atomic, window) if atomic else len(table) for window, table in allocation.tables.items()
        }
        for window, pool in self.pools.items():
            copied = allocation.shares_last_page and pool.users[allocation.tables[window][-1]] > 1
            if wanted - first_new[window] + copied > pool.free:
                return None
        needs_state = drafts < count and self._needs_state(allocation)
        if self.states:
            frees_its_snapshot = allocation.state is not None and self.states.users[allocation.state] == 1
            if drafts + (needs_state and not frees_its_snapshot) > self.states.free:
                return None

        copies = {}
        for window, pool in self.pools.items():
            table = allocation.tables[window]
            if allocation.shares_last_page:
                self._release_source(pool, shared := table.pop(), gets_it_back=pool.free <= wanted - first_new[window])
                table.append(pool.allocate())
                copies[window] = shared, table[-1]
            table += [NO_PAGE] * (first_new[window] - len(table))
            table += [pool.allocate() for _ in range(wanted - len(table))]
        state_from = allocation.state
        if self.states and needs_state:
            if state_from is not None:
                self._release_source(self.states, state_from, gets_it_back=self.states.would_go_first(state_from))
            allocation.state = self.states.allocate()
        for length in range(stop - drafts, stop):
            if self.states and allocation.state is not None:
                allocation.before_drafts[length], allocation.state = allocation.state, self.states.allocate()
        allocation.scheduled, allocation.shares_last_page = stop, False
        tables = {window: table.copy() for window, table in allocation.tables.items()}
        before_drafts = tuple(slot for length, slot in allocation.before_drafts.items() if length > start)
        return CacheLocation(start, tables, copies, state_from or 0, allocation.state, before_drafts)

    def rewind(self, allocation: Allocation, length: int) -> None:
        """Drop the scheduled tokens after `length`, whose keys will be written over, and return the borrowed slots."""
        unused, allocation.before_drafts, allocation.scheduled = allocation.before_drafts, {}, length
        if self.states and allocation.state is not None:
            if length in unused:
                allocation.state, unused[length] = unused[length], allocation.state
            for slot in unused.values():
                self.states.release(slot)

    def end_step(self, prefills: bool = False) -> tuple[Swap, ...]:
        """Returns the step's swaps. One that `prefills` also prepares the evictions of the decode steps after it."""
        while self._sources:
            DevicePool.release(*self._sources.pop())
        for pool in self.pools.values() if prefills else ():
            pool.swap_out_ahead()
        swaps, self._swaps[:] = tuple(self._swaps), []
        return swaps

    def commit(self, allocation: Allocation, count: int) -> None:
        """A step has computed `count` tokens: put them in the prefix cache, and free what has left its window."""
        start, allocation.computed = allocation.computed, allocation.computed + count
        positions, allocation.indexed = range(allocation.indexed, allocation.computed), allocation.computed
        for window, pool in self.pools.items():
            table = allocation.tables[window]
            for position in positions:
                if (page := table[position // PAGE_SIZE]) != NO_PAGE:
                    pool.cache(allocation.hashes[position], page)
            for index in range(_first_page(start, window), _first_page(allocation.computed, window)):
                if table[index] != NO_PAGE:
                    pool.release(table[index])
                    table[index] = NO_PAGE

    def cache_state(self, allocation: Allocation) -> None:
        """Put the recurrent state in the prefix cache. If the sequence goes on, its next step writes another slot."""
        if self.states and allocation.state is not None and allocation.scheduled == allocation.computed:
            self.states.cache(allocation.hashes[allocation.computed - 1], allocation.state)

    def has_snapshot(self, hashes: list[bytes], length: int) -> bool:
        return all(prefix in pool for pool, prefix in self._snapshot(hashes, length))

    def keep_snapshot(self, hashes: list[bytes], length: int, priority: Priority) -> None:
        for pool, prefix in self._snapshot(hashes, length):
            pool.keep(prefix, priority)

    def release(self, allocation: Allocation) -> None:
        for window, table in allocation.tables.items():
            for page in reversed(table):  # so that the end of a prefix is evicted before its start
                if page != NO_PAGE:
                    if not window:  # a window's pages have the priority of their snapshot
                        self.pools[window].prioritize(page, Priority(self.prefilled))
                    self.pools[window].release(page)
        if self.states and allocation.state is not None:
            for slot in (allocation.state, *allocation.before_drafts.values()):
                self.states.release(slot)

    def evict_all(self) -> None:
        """Leave nothing in the KV cache. No sequence may be running."""
        for pool in filter(None, (*self.pools.values(), self.states)):
            pool.evict_all()

    def _release_source(self, pool: DevicePool, page: int, gets_it_back: bool) -> None:
        """Release the source of a copy once the step is scheduled, since another row might overwrite it first."""
        if gets_it_back:
            pool.release(page)
        else:
            self._sources.append((pool, page))

    def _is_cached(self, hashes: list[bytes], length: int) -> bool:
        """`length` is within the full-attention hit, so with full attention only its last page is in doubt."""
        last, states = hashes[length - 1], self.states
        if (states and last not in states) or any(last not in pool for pool in self.pools.values()):
            return False
        return self.has_snapshot(hashes, length)

    def _snapshot(self, hashes: list[bytes], length: int) -> Iterable[tuple[DevicePool, bytes]]:
        """What a sequence needs to go on from `length` tokens, beside the pages of full attention."""
        if self.states:
            yield self.states, hashes[length - 1]
        for window, pool in self.pools.items():
            if window:
                yield from ((pool, prefix) for prefix in _page_hashes(hashes, length, window))

    def _needs_state(self, allocation: Allocation) -> bool:
        return self.states is not None and (allocation.state is None or self.states.is_cached(allocation.state))


def _first_page(length: int, window: Window) -> int:
    """The first page that is still needed after `length` tokens."""
    return max(length - window, 0) // PAGE_SIZE if window else 0


def _page_hashes(hashes: list[bytes], length: int, window: Window) -> Iterable[bytes]:
    """The hashes under which the pages that are needed after `length` tokens are cached."""
    pages = range(_first_page(length, window), pages_for(length))
    return (hashes[min((page + 1) * PAGE_SIZE, length) - 1] for page in pages)
