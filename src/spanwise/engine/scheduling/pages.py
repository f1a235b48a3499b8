"""A pool of pages, or of state slots, that is also the prefix cache."""

from collections import OrderedDict, defaultdict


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
        self.cached[prefix] = page
        self._hashes[page].append(prefix)

    def is_cached(self, page: int) -> bool:
        return page in self._hashes
