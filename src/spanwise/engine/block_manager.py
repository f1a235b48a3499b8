"""Gives sequences their pages and state slots, and shares those among sequences that begin alike.

Steps run in the order in which they are scheduled. So what a step reads may be released, and given out again, as soon
as the whole step has been scheduled.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from spanwise.engine.batch import NO_PAGE, PAGE_SIZE, CacheLocation, CacheSize, Window, pages_for


class PagePool:
    """Counts each page's users. A free page keeps its contents, which can be found by hash until it is given out."""

    def __init__(self, size: int) -> None:
        self.users = [0] * size
        self.cached: dict[bytes, int] = {}  # by a prefix's hash, the page that has its last token
        self._hashes: defaultdict[int, list[bytes]] = defaultdict(list)
        self._free = OrderedDict.fromkeys(range(size))  # the first is the next to be given out

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        """An empty page if there is one, or else the cached one that has been free for longest."""
        page = next(iter(self._free))
        for prefix in self._hashes.pop(page, ()):
            if self.cached.get(prefix) == page:
                del self.cached[prefix]
        return self.share(page)

    def share(self, page: int) -> int:
        self._free.pop(page, None)
        self.users[page] += 1
        return page

    def release(self, page: int) -> None:
        self.users[page] -= 1
        if not self.users[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=self.is_cached(page))

    def cache(self, prefix: bytes, page: int) -> None:
        """An equal page that is in use keeps the entry, since it will be evicted later."""
        if prefix not in self.cached or not self.users[self.cached[prefix]]:
            self.cached[prefix] = page
            self._hashes[page].append(prefix)

    def is_cached(self, page: int) -> bool:
        return page in self._hashes


@dataclass(eq=False)
class Allocation:
    """What one running sequence holds."""

    hashes: list[bytes]  # of each prefix of its tokens
    computed: int  # tokens that are in the cache
    scheduled: int  # those, and the tokens of steps in flight
    tables: dict[Window, list[int]] = field(default_factory=dict)
    state: int | None = None
    shares_last_page: bool = False  # which is part full, so that it has to be copied before it is written to


def window_pages(window: int, chunk: int) -> int:
    """The most pages that a sequence holds in a window's group, with `chunk` tokens in flight."""
    return pages_for(window + chunk + 1) + 1


class BlockManager:
    def __init__(self, size: CacheSize, chunk: int) -> None:
        """`chunk` is the most tokens of a sequence that are in flight at once, apart from a head."""
        self.pools = {window: PagePool(pages) for window, pages in size.pages.items()}
        self.states = PagePool(size.states) if size.states else None
        self._chunk = chunk
        self._sources: list[tuple[PagePool, int]] = []  # pages and snapshots that the step being scheduled copies

    def longest_prefix(self, hashes: list[bytes]) -> int:
        """How many tokens every layer has cached. Never all, since the last one's logits are needed."""
        lengths = range(self.full_attention_hit(hashes) if None in self.pools else len(hashes) - 1, 0, -1)
        return next((length for length in lengths if self._is_cached(hashes, length)), 0)

    def full_attention_hit(self, hashes: list[bytes]) -> int:
        """The longest prefix that the layers with full attention have cached, whatever the others have."""
        cached, length = self.pools[None].cached if None in self.pools else {}, 0
        while length + PAGE_SIZE < len(hashes) and hashes[length + PAGE_SIZE - 1] in cached:
            length += PAGE_SIZE
        ends = range(length + 1, min(length + PAGE_SIZE, len(hashes)))
        return max((end for end in ends if hashes[end - 1] in cached), default=length)

    def share_prefix(self, hashes: list[bytes], length: int) -> Allocation:
        allocation = Allocation(hashes, length, length, shares_last_page=bool(length % PAGE_SIZE))
        for window, pool in self.pools.items():
            pages = [pool.share(pool.cached[prefix]) for prefix in _page_hashes(hashes, length, window)]
            allocation.tables[window] = [NO_PAGE] * _first_page(length, window) + pages
        if self.states and length:
            allocation.state = self.states.share(self.states.cached[hashes[length - 1]])
        return allocation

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
                pages[window] += max(new, 0)
        enough_states = not self.states or states <= self.states.free
        return enough_states and all(pages[window] <= pool.free for window, pool in self.pools.items())

    def extend(self, allocation: Allocation, count: int, head: int = 0) -> CacheLocation | None:
        """Make room for a step that reads `count` more tokens. None, with nothing changed, if there isn't any.

        If they begin with a `head`, which may be far longer than a window, only its end is kept there. That step gets
        room for one token more.
        """
        start, stop = allocation.scheduled, allocation.scheduled + count
        wanted = pages_for(stop + bool(head))
        first_new = {
            window: _first_page(head, window) if head else len(table) for window, table in allocation.tables.items()
        }
        for window, pool in self.pools.items():
            copied = allocation.shares_last_page and pool.users[allocation.tables[window][-1]] > 1
            if wanted - first_new[window] + copied > pool.free:
                return None
        if self.states and self._needs_state(allocation):
            frees_its_snapshot = allocation.state is not None and self.states.users[allocation.state] == 1
            if not (self.states.free or frees_its_snapshot):
                return None

        copies = {}
        for window, pool in self.pools.items():
            table = allocation.tables[window]
            if allocation.shares_last_page:
                self._release_source(pool, shared := table.pop(), needed=wanted - first_new[window] + 1)
                table.append(pool.allocate())
                copies[window] = shared, table[-1]
            table += [NO_PAGE] * (first_new[window] - len(table))
            table += [pool.allocate() for _ in range(wanted - len(table))]
        state_from = allocation.state
        if self.states and self._needs_state(allocation):
            if state_from is not None:
                self._release_source(self.states, state_from, needed=1)
            allocation.state = self.states.allocate()
        allocation.scheduled, allocation.shares_last_page = stop, False
        tables = {window: table.copy() for window, table in allocation.tables.items()}
        return CacheLocation(start, tables, copies, state_from or 0, allocation.state)

    def end_step(self) -> None:
        while self._sources:
            PagePool.release(*self._sources.pop())

    def commit(self, allocation: Allocation, count: int) -> None:
        """A step has computed `count` tokens: put them in the prefix cache, and free what has left its window."""
        start, allocation.computed = allocation.computed, allocation.computed + count
        for window, pool in self.pools.items():
            table = allocation.tables[window]
            for position in range(start, allocation.computed):
                if (page := table[position // PAGE_SIZE]) != NO_PAGE:
                    pool.cache(allocation.hashes[position], page)
            for index in range(_first_page(start, window), _first_page(allocation.computed, window)):
                if table[index] != NO_PAGE:
                    pool.release(table[index])
                    table[index] = NO_PAGE

    def snapshot(self, allocation: Allocation) -> None:
        """Put the recurrent state in the prefix cache. If the sequence goes on, its next step writes another slot."""
        if self.states and allocation.state is not None and allocation.scheduled == allocation.computed:
            self.states.cache(allocation.hashes[allocation.computed - 1], allocation.state)

    def release(self, allocation: Allocation) -> None:
        for window, table in allocation.tables.items():
            for page in reversed(table):  # so that the end of a prefix is evicted before its start
                if page != NO_PAGE:
                    self.pools[window].release(page)
        if self.states and allocation.state is not None:
            self.states.release(allocation.state)

    def _release_source(self, pool: PagePool, page: int, needed: int) -> None:
        """Release the source of a copy once the step is scheduled, since another row might overwrite it first."""
        if pool.free < needed:  # this row gets it back
            pool.release(page)
        else:
            self._sources.append((pool, page))

    def _is_cached(self, hashes: list[bytes], length: int) -> bool:
        """`length` is within the full-attention hit, so with full attention only its last page is in doubt."""
        if self.states and hashes[length - 1] not in self.states.cached:
            return False
        return all(
            prefix in pool.cached
            for window, pool in self.pools.items()
            for prefix in _page_hashes(hashes, length, window or 1, last_first=True)
        )

    def _needs_state(self, allocation: Allocation) -> bool:
        return self.states is not None and (allocation.state is None or self.states.is_cached(allocation.state))


def _first_page(length: int, window: Window) -> int:
    """The first page that is still needed after `length` tokens."""
    return max(length - window, 0) // PAGE_SIZE if window else 0


def _page_hashes(hashes: list[bytes], length: int, window: Window, last_first: bool = False) -> Iterable[bytes]:
    """The hashes under which the pages that are needed after `length` tokens are cached."""
    pages = range(_first_page(length, window), pages_for(length))[:: -1 if last_first else 1]
    return (hashes[min((page + 1) * PAGE_SIZE, length) - 1] for page in pages)
