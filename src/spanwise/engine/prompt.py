"""A request's inputs for the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from spanwise.utils.nested import leaves


@dataclass(eq=False)
class Prompt:
    """The keyword arguments for the model, and how much of the conversation had to be left out of them."""

    inputs: dict[str, Any]
    dropped_turns: int = 0
    dropped_images: int = 0
    image_digest: bytes = b""  # of all its pictures, which their placeholder tokens don't tell apart
    turn_end: int = 0  # the tokens before the template opens the answer, with which a follow-up begins too
    reload: Callable[[], dict[str, Any]] | None = None  # makes `inputs` again from the pictures' files
    _unloaded: bool = False

    @property
    def length(self) -> int:
        return self.inputs["input_ids"].shape[-1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in leaves(self.inputs))

    def unload_pictures(self) -> None:
        """Free the pixels, which can take a thousand times as much as their files."""
        if self.reload:
            self._unloaded = True
            self.inputs = {name: value for name, value in self.inputs.items() if is_per_token(value, self.inputs)}

    def with_pictures(self) -> dict[str, Any]:
        return self.reload() if self.reload and self._unloaded else self.inputs


def is_per_token(value: Any, inputs: dict[str, Any]) -> bool:
    """Whether one of a prompt's inputs has an entry for each token."""
    return isinstance(value, Tensor) and value.shape[:2] == inputs["input_ids"].shape
