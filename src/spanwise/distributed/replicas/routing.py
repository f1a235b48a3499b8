"""Chooses a request's replica: the one that has its prefix cached, unless that one is much busier.

There is no tokenizer in this process, so prompts are compared as they were written. Requests that begin with the same
text begin with nearly the same tokens. A wrong guess costs only a prefill, since the prefix cache checks for itself.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spanwise.engine.request import AnyRequest, Media, Request

_CHARACTERS_A_TOKEN = 4
_PICTURE = 1024  # the characters that a picture counts as
_BLOCK = 64  # characters, or about a page of the KV cache
_GROWTH = 16  # later blocks are this part of what is before them, so that the longest text has under 200
_MOST_BLOCKS = 32_768  # that are remembered for a replica, in about 4 MiB
# A replica is much busier if it has this many more requests than the least busy one, and half as many again.
_MUCH_BUSIER = 4, 0.5


class Block(NamedTuple):
    key: int  # the hash of the whole prefix that ends with it, and of the cache salt
    end: int  # that prefix's length, in characters


def blocks_of(request: AnyRequest) -> list[Block]:
    """Its prompt, cut at the end of each message and within long ones. Only generation has a prefix cache."""
    if not isinstance(request, Request):
        return []
    blocks, key, end = [], hash(request.cache_salt), 0
    for piece in _pieces(request):
        width = 1 if isinstance(piece, str) else _CHARACTERS_A_TOKEN
        start = 0
        while start < len(piece):
            block = piece[start : start + max(_BLOCK, end // _GROWTH) // width]
            key, start, end = hash((key, block)), start + len(block), end + width * len(block)
            blocks.append(Block(key, end))
    return blocks


def _pieces(request: Request) -> Iterator[str | tuple[int, ...]]:
    """Texts or token ids, in about the order in which a chat template writes them."""
    if not isinstance(request.prompt, tuple):
        yield request.prompt if isinstance(request.prompt, str) else tuple(request.prompt)
        return
    yield repr(request.template_arguments.get("tools") or "")
    for message in request.prompt:
        parts = (str(hash(part.data)).ljust(_PICTURE) if isinstance(part, Media) else part for part in message.parts)
        yield "".join([message.role, *parts, repr(message.extras) if message.extras else ""])


class PrefixIndex:
    """The prefixes that one replica was sent most recently."""

    def __init__(self) -> None:
        self._branches: OrderedDict[int, int] = OrderedDict()  # by key: how many prompts have matched just that far

    def match(self, blocks: Sequence[Block]) -> tuple[int, int]:
        """The length of the longest known prefix, and how many prompts have branched off there."""
        last = self._last_known(blocks)
        return (last.end, self._branches[last.key]) if last else (0, 0)

    def add(self, blocks: Sequence[Block]) -> None:
        """A prompt's end is forgotten before its start, as in the prefix cache."""
        if last := self._last_known(blocks):
            self._branches[last.key] += 1
        for key, _ in reversed(blocks):
            self._branches[key] = self._branches.pop(key, 0)
        while len(self._branches) > _MOST_BLOCKS:
            self._branches.popitem(last=False)

    def _last_known(self, blocks: Sequence[Block]) -> Block | None:
        return next((block for block in reversed(blocks) if block.key in self._branches), None)


def choose(blocks: Sequence[Block], indices: Sequence[PrefixIndex], loads: Sequence[float]) -> int:
    """The position of the best replica. A load is its requests, with this one, divided by its speed.

    Each block that a replica would save over the least busy one is worth one more request there, up to "much busier".
    That is divided among the prompts that branch off at the same place. So a conversation stays with its replica, while
    a system prompt that many share is soon cached on all.
    """
    matches = [index.match(blocks) for index in indices]
    least = min(range(len(loads)), key=loads.__getitem__)

    def is_worth_it(at: int) -> bool:
        length, branches = matches[at]
        worth = min((length - matches[least][0]) / _BLOCK, _MUCH_BUSIER[0] + _MUCH_BUSIER[1] * loads[least])
        return loads[at] - loads[least] <= worth / (1 + branches)

    return min(filter(is_worth_it, range(len(loads))), key=lambda at: (-matches[at][0], loads[at]))


def is_much_busier(load: float, other: float) -> bool:
    return load - other > _MUCH_BUSIER[0] + _MUCH_BUSIER[1] * other
