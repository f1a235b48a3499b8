"""The pages of one group of layers: who uses them, which prefixes they hold, and which are evicted next, and to where.

A slot for a recurrent state counts as a page here.
"""

import itertools
from array import array
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from spanwise.engine.batch import Group, Swap


class Priority(NamedTuple):
    rank: int  # the lowest is evicted first, and among equals the one that has been free for longest
    swaps_out: bool = True  # it is worth a copy to the host


LOWEST = Priority(-1, swaps_out=False)  # what has left its window, and a snapshot that later ones have made needless


@dataclass
class _Contents:
    prefixes: list[bytes] = field(default_factory=list)  # the hashes of those that end in the page
    priority: Priority = LOWEST
    freed_at: int = 0


class PagePool:
    """Counts each page's users. A free page keeps its contents, which can be found by hash until it is given out."""

    def __init__(self, size: int) -> None:
        self.users = [0] * size
        self.cached: dict[bytes, int] = {}  # by a prefix's hash, the page that has its last token
        self._contents: dict[int, _Contents] = {}
        self._empty = array("i", reversed(range(size)))
        self._evictable: list[tuple[int, int, int]] = []  # rank, time and page of the other free ones, sorted
        self._time = itertools.count()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def empty(self) -> int:
        """The free pages that can be given out without an eviction."""
        return len(self._empty)

    def allocate(self) -> int:
        page = self._empty.pop() if self._empty else self._evict()
        self.users[page] = 1
        return page

    def replace(self, rank: int, may_grow: Callable[[], bool]) -> int | None:
        """Allocate a page, unless that would evict contents of a higher rank. Only with `may_grow()` an empty one."""
        if self._empty and may_grow():
            return self.allocate()
        if not self._evictable or self._evictable[0][0] > rank:
            return None
        self.users[page := self._evict()] = 1
        return page

    def share(self, page: int) -> int:
        """The page must be cached."""
        if not self.users[page]:
            contents = self._contents[page]
            del self._evictable[bisect_left(self._evictable, (contents.priority.rank, contents.freed_at, page))]
        self.users[page] += 1
        return page

    def release(self, page: int) -> None:
        self.users[page] -= 1
        if self.users[page]:
            return
        if contents := self._contents.get(page):
            contents.freed_at = next(self._time)
            insort(self._evictable, (contents.priority.rank, contents.freed_at, page))
        else:
            self._empty.append(page)

    def cache(self, prefix: bytes, page: int) -> None:
        """The page must be in use. An equal page that is in use too keeps the entry, since it will be evicted later."""
        equal = self.cached.get(prefix)
        if equal is None or not self.users[equal]:
            contents = self._contents.setdefault(page, _Contents())
            contents.prefixes.append(prefix)
            self.cached[prefix] = page
            if equal is not None:
                contents.priority = max(contents.priority, self.priority(equal))

    def is_cached(self, page: int) -> bool:
        return page in self._contents

    def prefixes(self, page: int) -> list[bytes]:
        return [prefix for prefix in self._contents[page].prefixes if self.cached.get(prefix) == page]

    def priority(self, page: int) -> Priority:
        return self._contents[page].priority

    def prioritize(self, page: int, priority: Priority) -> None:
        """Raise a cached page's priority, or lower it to `LOWEST`."""
        if contents := self._contents.get(page):
            self.share(page)
            contents.priority = LOWEST if priority == LOWEST else max(priority, contents.priority)
            self.release(page)

    def would_go_first(self, page: int) -> bool:
        """Whether this cached page, which is in use, has one user, whose release makes it the next to be given out."""
        is_lowest = not self._evictable or self.priority(page).rank < self._evictable[0][0]
        return self.users[page] == 1 and not self._empty and is_lowest

    def _evict(self) -> int:
        *_, page = self._evictable.pop(0)
        for prefix in self.prefixes(page):
            self.cached.pop(prefix, None)
        del self._contents[page]
        return page


_SWAPPED_AHEAD = 64  # pages


class DevicePool(PagePool):
    """The pages that steps use. What is evicted from them goes to a second pool, in host memory, if it is worth that.

    Each copy is added to `swaps`, which the worker carries out before the step that is being scheduled.
    """

    def __init__(
        self, group: Group, size: int, host_size: int, host_may_grow: Callable[[], bool], swaps: list[Swap]
    ) -> None:
        super().__init__(size)
        self.host, self._host_may_grow = PagePool(host_size), host_may_grow
        self._group, self._swaps = group, swaps

    def __contains__(self, prefix: bytes) -> bool:
        return prefix in self.cached or prefix in self.host.cached

    def keep(self, prefix: bytes, priority: Priority) -> None:
        """Prioritize the page that has this prefix, wherever it is."""
        for pool in (self, self.host):
            if prefix in pool.cached:
                pool.prioritize(pool.cached[prefix], priority)

    def swap_in(self, prefixes: list[bytes]) -> list[int]:
        """Allocate pages for prefixes that are on the host. It keeps its copies, so they needn't be made again."""
        sources = [self.host.share(self.host.cached[prefix]) for prefix in prefixes]  # so that none is replaced
        pages = [self.allocate() for _ in sources]
        for page, source in zip(pages, sources, strict=True):
            self._add_swap(page, source, to_host=False)
            if self._group != "states":  # a state that isn't cached is updated in place, which saves a slot
                _copy_entries(self.host, source, self, page)
        for source in reversed(sources):
            self.host.release(source)
        return pages

    def swap_out_ahead(self) -> None:
        """Copy the next pages to be evicted, so that the steps which evict them, one by one, have nothing to copy."""
        count = 0 if self._group == "states" else min(_SWAPPED_AHEAD, len(self.host.users) // 4)
        for *_, page in self._evictable[: max(count - len(self._empty), 0)]:
            self._swap_out(page)

    def evict_all(self) -> None:
        """No page may be in use."""
        for _ in range(len(self._evictable) - len(self.host.users)):  # the host would only drop these for the others
            self._empty.append(super()._evict())
        while self._evictable:
            self._swap_out(self._evictable[0][-1])
            self._empty.append(super()._evict())

    def _evict(self) -> int:
        is_unprepared = self._swap_out(self._evictable[0][-1])
        page = super()._evict()
        if is_unprepared:
            self.swap_out_ahead()
        return page

    def _swap_out(self, page: int) -> bool:
        """Returns whether that takes a copy."""
        priority, host = self.priority(page), self.host
        if not (priority.swaps_out and host.users):
            return False
        copies = {host.cached.get(prefix, -1) for prefix in self.prefixes(page)}
        if -1 not in copies:
            for copy in copies:
                host.prioritize(copy, priority)
        elif (target := host.replace(priority.rank, self._host_may_grow)) is not None:
            _copy_entries(self, page, host, target)
            host.release(target)
            self._add_swap(page, target, to_host=True)
            return True
        return False

    def _add_swap(self, page: int, host_page: int, to_host: bool) -> None:
        swaps = self._swaps
        if not swaps or (swaps[-1].group, swaps[-1].to_host) != (self._group, to_host):
            swaps.append(Swap(self._group, to_host))
        swaps[-1].pages.append(page)
        swaps[-1].host_pages.append(host_page)


def _copy_entries(source_pool: PagePool, source: int, target_pool: PagePool, target: int) -> None:
    for prefix in source_pool.prefixes(source):
        target_pool.cache(prefix, target)
    target_pool.prioritize(target, source_pool.priority(source))
