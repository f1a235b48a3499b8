"""The memory that a run takes beside the weights, block by block, and its sum on one GPU."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

from spanwise.config import DEFAULT_CONTEXT
from spanwise.utils.torch_internals import allocation_size

SPARE_STATES = 8  # of a hybrid, for answers beside the planned ones and for snapshots
_PAGE = 16  # tokens
_HEAD_INPUTS = 4  # times a hidden state: that and an embedding once they are normed, and the two joined
_POSITION_BYTES = 24  # that an MTP head keeps for a token, on up to three axes
_SLACK = 16 * 1024  # a few dozen tiny tensors, at the allocator's smallest size


@dataclass(frozen=True)
class MemoryUse:
    """In bytes, for one block or for all the non-block code."""

    cache: int = 0  # its KV cache, or other state that it keeps from token to token
    held: int = 0  # other results that outlast the next block, such as hidden states that are collected
    working: int = 0  # the peak while it runs, with its input
    on_main_gpu: int = 0  # what the non-block code holds on the main GPU meanwhile
    shared: int = 0  # the inputs that blocks share, of which each GPU gets a copy
    input_copy: int = 0  # the copy of a hidden state from the non-block code, which lasts as long as the original
    state: int = 0  # the part of the cache that is a recurrent state
    per_token: int = 0  # the keys and values of one token
    window: int = 0  # the most tokens that it attends to, if that is known and limited


class BlockCache(NamedTuple):
    """What a block keeps for one sequence. The sizes are in bytes, as they are stored."""

    per_token: int
    window: int  # 0 for all tokens
    state: int


class HiddenStates(NamedTuple):
    """What the engine keeps for a drafter that reads the model's hidden states. The sizes are one token's, in bytes."""

    computed: int
    stored: int  # in the KV cache's pages
    has_layer: bool  # the drafter is an MTP head, with keys and values of its own


@dataclass(frozen=True)
class Footprint:
    non_block: MemoryUse
    blocks: tuple[MemoryUse | None, ...]  # None for a block that didn't run
    in_order: bool = False  # the blocks ran in their order, so each ran before the later ones had any cache
    caveats: tuple[str, ...] = ()  # why it is only an estimate
    chunk: int = 0  # the tokens of the engine's prefill chunk. 0 if the whole prompt is read in one piece
    picture_tokens: int = 0  # of the one picture that the engine has room for beside its chunks
    is_step: bool = False  # of the engine, whose graphs keep their memory meanwhile

    @classmethod
    def from_fields(cls, non_block: Any, blocks: Any, in_order: bool, caveats: Any, *rest: Any) -> "Footprint":
        """The inverse of `astuple`."""
        uses = tuple(use and MemoryUse(*use) for use in blocks)
        return cls(MemoryUse(*non_block), uses, in_order, tuple(caveats), *rest)

    def combined(self, other: "Footprint", how: Callable[[int, int], int] = max) -> "Footprint":
        def both(first: MemoryUse | None, second: MemoryUse | None) -> MemoryUse | None:
            return MemoryUse(*map(how, astuple(first), astuple(second))) if first and second else first or second

        return Footprint(
            both(self.non_block, other.non_block) or MemoryUse(),
            tuple(map(both, self.blocks, other.blocks)),
            self.in_order and other.in_order,
            (*self.caveats, *other.caveats),
            max(self.chunk, other.chunk),
            max(self.picture_tokens, other.picture_tokens),
            self.is_step or other.is_step,
        )

    def mapped(self, change: Callable[[MemoryUse], MemoryUse]) -> "Footprint":
        return replace(self, non_block=change(self.non_block), blocks=tuple(use and change(use) for use in self.blocks))

    def with_margins(self, sampling: int, held: int = 0) -> "Footprint":
        """With what a trace doesn't show: the sampling, further `held` bytes, and the hooks' tiny tensors."""
        own = self.non_block
        blocks = tuple(
            use and replace(use, held=use.held + allocation_size(4), shared=use.shared + _SLACK) for use in self.blocks
        )
        non_block = replace(own, working=own.working + sampling, held=own.held + held + _SLACK)
        return replace(self, non_block=non_block, blocks=blocks)

    def in_one_step(self, batch: int) -> "Footprint":
        """As the engine reads a whole prompt: the KV cache is there before, and a block copies its part into it."""
        if self.is_step:
            return self
        blocks = tuple(
            use and replace(use, working=use.working + use.cache, cache=use.cache + use.state // batch * SPARE_STATES)
            for use in self.blocks
        )
        return replace(self, blocks=blocks, in_order=False, is_step=True)

    def with_hidden_states(self, states: HiddenStates, context: int, batch: int) -> "Footprint":
        """A hybrid keeps one with each recurrent state, and any other model one for each token.

        An MTP head is taken to be one more layer like the model's last with full attention, on the main device.
        """
        keeping = [use for use in self.blocks if use and use.per_token]
        layer = min(reversed(keeping), key=lambda use: bool(use.window), default=MemoryUse())
        tokens, is_hybrid = layer.cache // max(layer.per_token, 1), any(use and use.state for use in self.blocks)
        cache = (batch + SPARE_STATES) * states.computed if is_hybrid else tokens * states.stored
        cache += (layer.cache + tokens * _POSITION_BYTES) * states.has_layer
        step, own = states.computed * (max(self.chunk, self.picture_tokens) or context), self.non_block
        working = max(own.working, (layer.working + layer.on_main_gpu + _HEAD_INPUTS * step) * states.has_layer)
        # A step holds its hidden states and its input embeddings until the head has run.
        return replace(self, non_block=replace(own, cache=own.cache + cache, held=own.held + 2 * step, working=working))

    def with_chunk(self, tokens: int) -> "Footprint":
        """Scaled for a longer chunk, whose keys a sliding window holds too. The worker measures what really fits."""
        if not 0 < self.chunk < tokens:
            return self
        scale = max(tokens / max(self.chunk, self.picture_tokens), 1)

        def scaled(use: MemoryUse) -> MemoryUse:
            cache = use.cache + bool(use.window) * use.per_token * (tokens - self.chunk + _PAGE)
            return replace(use, cache=cache, working=int(use.working * scale)) if use.cache else use

        return self.mapped(scaled)

    def noting(self, caveat: str) -> "Footprint":
        return replace(self, caveats=(*self.caveats, caveat))


class GpuUsage:
    """The KV cache and the peak activations of one GPU, as blocks are added to it in order."""

    def __init__(self, footprint: Footprint, is_main: bool, blocks: Sequence[int] = ()) -> None:
        self.footprint, self.is_main = footprint, is_main
        non_block = footprint.non_block if is_main else MemoryUse()
        self.cache, self._held = non_block.cache, non_block.held
        self._last_working = non_block.working  # what may come when the cache is complete
        self._peak = self.largest_cache = self.largest_state = 0
        self.largest_read = 0  # the keys and values that a block attends to, in a context of the default length
        self.is_empty = not is_main
        for block in blocks:
            self.add(block)

    def add(self, block: int) -> None:
        self.is_empty = False
        if use := self.footprint.blocks[block]:
            self.cache, self.largest_cache = self.cache + use.cache, max(self.largest_cache, use.cache)
            read = use.per_token * min(use.window or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
            self.largest_read = max(self.largest_read, min(read, use.cache))
            self.largest_state = max(self.largest_state, use.state)
            self._held += use.held + (0 if self.is_main else use.input_copy)
            working = use.working + (use.on_main_gpu if self.is_main else use.shared)
            self._peak = max(self._peak, self.cache + self._held + working)
            if not self.footprint.in_order:
                self._last_working = max(self._last_working, working)

    @property
    def activations(self) -> int:
        return max(self._peak - self.cache, self._held + self._last_working)
