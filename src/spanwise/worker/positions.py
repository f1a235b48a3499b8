"""The positions of a prompt's tokens, which after a picture needn't be their indices, as with multimodal RoPE."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spanwise.engine.batch import Shift
from spanwise.frontend.prompt import Prompt
from spanwise.worker.cache.kv_cache import Unbatchable


@dataclass(frozen=True)
class Positions:
    shifts: Tensor  # (axes, tokens)

    @classmethod
    def of(cls, model: Any, text_shift: Shift, prompt: Prompt) -> "Positions":
        """As `generate()` computes them. Raises `Unbatchable` unless each text between pictures has a single shift."""
        inputs = dict(prompt.inputs)
        if (positions := inputs.get("position_ids")) is None:
            positions = model._prepare_position_ids_for_generation(inputs["input_ids"], inputs)
        shifts = positions.cpu().reshape(-1, prompt.length) - torch.arange(prompt.length)
        edges = [edge for picture in prompt.pictures for edge in (picture.start, picture.stop)]
        first, *others = shifts.tensor_split(edges, dim=1)[::2]
        is_as_text = (torch.tensor(text_shift) == first.T).all()
        if not (is_as_text and all((text == text[:, :1]).all() for text in others)):
            raise Unbatchable("the positions of its text don't follow each other")
        return cls(shifts)

    def shift_at(self, index: int) -> Shift:
        """For the text that begins there, which may be beyond the prompt."""
        return tuple(self.shifts[:, min(index, self.shifts.shape[1] - 1)].tolist())

    def ids(self, start: int, stop: int) -> Tensor:
        ids = self.shifts[:, start:stop] + torch.arange(start, stop)
        return ids if len(ids) == 1 else ids[:, None]
