"""The interface of a family: a kind of vision model that has no processor, so that Spanwise must build its prompts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image


@dataclass(frozen=True)
class Turn:
    parts: tuple[str | Image, ...]

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if not isinstance(part, str)]


class Family(ABC):
    max_images: int | None = None
    stop: tuple[str, ...] = ()
    placeholders: tuple[str, ...] = ()  # text that stands for a picture

    @abstractmethod
    def encode(self, system: str | None, turns: Sequence[Turn]) -> dict[str, Any]:
        """Build the arguments of the model's `generate`. Turns alternate, starting and ending with the user's."""

    def prepare(self, model: Any) -> None:  # noqa: B027 (most families need nothing)
        """Do to the model whatever its own `chat` does before it calls `generate`."""
