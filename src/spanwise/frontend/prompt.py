"""A request's inputs for the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from spanwise.runtime.recording import is_per_token
from spanwise.utils.nested import leaves

ReasoningState = Literal["possible", "open", "over"]


@dataclass(frozen=True)
class Picture:
    """One picture of a prompt, with its tokens from its first placeholder to its last."""

    start: int
    stop: int
    digest: bytes
    process: Callable[[], dict[str, Any]] | None = None  # makes its own inputs. An only picture has the prompt's


@dataclass(eq=False)
class Prompt:
    """The keyword arguments for the model, and how much of the conversation had to be left out of them."""

    inputs: dict[str, Any]
    dropped_turns: int = 0
    dropped_images: int = 0
    image_digest: bytes = b""  # of all its pictures, which their placeholder tokens don't tell apart
    pictures: tuple[Picture, ...] = ()  # if each one's tokens and inputs can be told from the others'
    cache_salt: str = ""  # its request's
    turn_end: int = 0  # the tokens before the template opens the answer, with which a follow-up begins too
    boundaries: list[int] = field(default_factory=list)  # where a special token follows text, as at a message's end
    text: str = ""  # as the chat template has rendered it
    reasoning: ReasoningState = "possible"  # of the answer, at the prompt's end
    reload: Callable[[], dict[str, Any]] | None = None  # makes `inputs` again from the pictures' files

    def __post_init__(self) -> None:
        self._unloaded = False
        others = leaves([value for name, value in self.inputs.items() if not is_per_token(name)])
        # Another input that is as long as the prompt may or may not have to be cut with it.
        self.can_be_cut = not any(tensor.shape[:2] == (1, self.length) for tensor in others)

    @property
    def length(self) -> int:
        return self.inputs["input_ids"].shape[-1]

    @property
    def tokens(self) -> list[int]:
        """A new list."""
        return self.inputs["input_ids"][0].tolist()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in leaves(self.inputs))

    def unload_pictures(self) -> None:
        """Free the pixels, which can take a thousand times as much as their files."""
        if self.reload:
            self._unloaded = True
            self.inputs = {name: value for name, value in self.inputs.items() if is_per_token(name) or _is_table(value)}

    def with_pictures(self) -> dict[str, Any]:
        return self.reload() if self.reload and self._unloaded else self.inputs

    def inputs_of(self, picture: Picture) -> dict[str, Any]:
        """Its pixels, and whatever describes them."""
        inputs = picture.process() if picture.process else self.with_pictures()
        return {name: value for name, value in inputs.items() if not is_per_token(name)}


def locate_pictures(ids: Tensor, placeholder: int, counts: Sequence[int]) -> list[tuple[int, int]]:
    """The start and stop of each picture that has so many placeholders. None at all, unless those are the prompt's."""
    places = (ids == placeholder).nonzero()[:, 0].tolist()
    if len(places) != sum(counts) or not all(counts):
        return []
    return [(places[first], places[stop - 1] + 1) for first, stop in pairwise(accumulate(counts, initial=0))]


def _is_table(value: Any) -> bool:
    """Such as the pictures' sizes, from which some models compute the positions of the text."""
    return isinstance(value, Tensor) and value.dim() <= 2 and value.dtype in (torch.int32, torch.int64)
