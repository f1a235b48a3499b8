"""The memory that a run takes beside the weights, block by block, and what that comes to on one GPU."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace


@dataclass(frozen=True)
class Use:
    """In bytes, for one block or for the glue."""

    cache: int = 0  # what it keeps from token to token
    held: int = 0  # other results that outlast the next block, such as hidden states that are collected
    working: int = 0  # the peak while it runs, with its input
    at_home: int = 0  # what the glue holds meanwhile
    shared: int = 0  # the inputs that blocks share, of which each GPU gets a copy
    from_glue: int = 0  # its hidden state, if the glue made it: a copy of that lasts as long as the original


@dataclass(frozen=True)
class Footprint:
    glue: Use
    blocks: tuple[Use | None, ...]  # None for a block that didn't run
    in_order: bool = False  # the blocks ran in their order, so each ran before the later ones had any cache
    caveats: tuple[str, ...] = ()  # why it is only an estimate

    def combined(self, other: "Footprint", how: Callable[[int, int], int] = max) -> "Footprint":
        def both(first: Use | None, second: Use | None) -> Use | None:
            return Use(*map(how, astuple(first), astuple(second))) if first and second else first or second

        in_order = self.in_order and other.in_order
        blocks = tuple(map(both, self.blocks, other.blocks))
        return Footprint(both(self.glue, other.glue) or Use(), blocks, in_order, (*self.caveats, *other.caveats))

    def noting(self, caveat: str) -> "Footprint":
        return replace(self, caveats=(*self.caveats, caveat))


class Tally:
    """The cache and the peak activations of one GPU, as blocks are added to it in order."""

    def __init__(self, footprint: Footprint, home: bool, blocks: Sequence[int] = ()) -> None:
        self._footprint, self._home = footprint, home
        glue = footprint.glue if home else Use()
        self.cache, self._held = glue.cache, glue.held
        self._last_working = glue.working  # what may come when the cache is complete
        self._peak = 0
        for block in blocks:
            self.add(block)

    def add(self, block: int) -> None:
        if use := self._footprint.blocks[block]:
            self.cache += use.cache
            self._held += use.held + (0 if self._home else use.from_glue)
            working = use.working + (use.at_home if self._home else use.shared)
            self._peak = max(self._peak, self.cache + self._held + working)
            if not self._footprint.in_order:
                self._last_working = max(self._last_working, working)

    @property
    def activations(self) -> int:
        return max(self._peak - self.cache, self._held + self._last_working)
