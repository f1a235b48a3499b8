"""Builds the largest inputs that a plan has to leave room for."""

from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

import torch
from PIL import Image

from spanwise.checkpoint.model import Checkpoint
from spanwise.compat.families.family import Turn
from spanwise.compat.processor_call import ProcessorCall
from spanwise.planning.tracing.fake_tensors import LARGEST_VALUE
from spanwise.utils.nested import map_leaves

# A photo, scaled down until its tokens fit the context. Squares and oblongs are cut into different numbers of tiles.
PICTURE_SIZES = (((2048, 2048), (2048, 1536)), ((1024, 1024),), ((512, 512),), ((224, 224),))
MAX_TILES = 13
_FILLER = 5  # an ordinary token, in any vocabulary


class DummyInputs:
    def __init__(self, checkpoint: Checkpoint, batch: int, images: int) -> None:
        self._checkpoint, self._batch, self.images = checkpoint, batch, images
        self.family = None if checkpoint.has_damaged_processor else checkpoint.family
        self._prompts: dict[tuple[tuple[int, int], int], dict[str, Any] | None] = {}

    def inputs(self, length: int, dtype: torch.dtype, with_images: bool) -> dict[str, Any] | None:
        """Prompts of `length` tokens. None if pictures are wanted and the processor can't make such a prompt."""
        ones = torch.ones(self._batch, 1, dtype=torch.long)
        start = self._with_images(length) if with_images else {"input_ids": ones * _FILLER, "attention_mask": ones}
        if not with_images and (family := self.family):
            start = {
                name: _repeated(value[:, :1], self._batch)
                for name, value in family.encode(None, [Turn(("Hi",))]).items()
            }
        if start is None:
            return None
        shape = start["input_ids"].shape
        inputs = {}
        for name, value in start.items():
            if isinstance(value, torch.Tensor) and value.shape[:2] == shape:
                value = torch.cat([value, value[:, -1:].repeat_interleave(length - shape[1], dim=1)], dim=1)
            inputs[name] = map_leaves(value, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        inputs["input_ids"][:, shape[1] :] = _FILLER
        pools = self._checkpoint.options.pools  # then several short inputs may take the place of one
        if (self._batch > 1 or pools) and length > 1 and "attention_mask" in inputs:
            inputs["attention_mask"][0, 0] = 0  # a batch is usually padded, and then attention needs a full mask
        if self._checkpoint.config.is_encoder_decoder and not pools:
            inputs["decoder_input_ids"] = torch.full((self._batch, length), _FILLER)
        return inputs

    def picture_length(self, context: int) -> int | None:
        """The tokens of the prompt with pictures, before it is filled up. None if the processor makes none."""
        prompt = self._with_images(context)
        return _length(prompt) if prompt else None

    def marks_pictures(self, context: int) -> bool:
        """Whether a prompt has token types, by which a model lets a picture's tokens attend to each other."""
        return "token_type_ids" in (self._with_images(context) or ())

    def forget_pictures(self) -> None:
        """Free their pixels. They are made again if they are needed."""
        self._prompts.clear()

    def tiles(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        """Pixels for the vision tower alone, where there is no processor to say how a picture is cut up."""
        config = self._checkpoint.config
        vision = config.vision_config if isinstance(config.vision_config, dict) else config.vision_config.to_dict()
        size = getattr(config, "force_image_size", None) or vision["image_size"]
        height, width = size if isinstance(size, list | tuple) else (size, size)
        fitting = max(length // (getattr(config, "image_seq_length", None) or 256), 1)
        count = self._batch * min(self.images * MAX_TILES, fitting)
        return torch.empty(count, 3, height, width, dtype=dtype, device="meta")

    def _with_images(self, length: int) -> dict[str, Any] | None:
        for count, sizes in product(range(self.images, 0, -1), PICTURE_SIZES):
            prompts = [self._prompt(size, count) for size in sizes]
            if fitting := [prompt for prompt in prompts if prompt and _length(prompt) <= length]:
                return max(fitting, key=_length)
        return None

    def _prompt(self, size: tuple[int, int], count: int) -> dict[str, Any] | None:
        if (size, count) not in self._prompts:
            self._prompts[size, count] = None
            family, pictures = self.family, [Image.new("RGB", size, "orange")] * count
            with suppress(Exception):  # the plan then says that the vision tower's share is an estimate
                if family:
                    one = family.encode(None, [Turn((*pictures[: family.max_images], "What is this?"))])
                else:
                    one = self._call(self._call.sample_text(count), pictures)
                if "input_ids" in one and (family or hasattr(self._call.processor, "image_processor")):
                    self._prompts[size, count] = {
                        name: map_leaves(_repeated(value, self._batch), _without_many_values)
                        for name, value in one.items()
                    }
        return self._prompts[size, count]

    @cached_property
    def _call(self) -> ProcessorCall:
        return ProcessorCall.of(self._checkpoint.processor)


def _repeated(value: Any, times: int) -> Any:
    if times == 1:  # copying several large pictures takes a while
        return value
    return torch.cat([value] * times) if isinstance(value, torch.Tensor) else value * times


def _without_many_values(tensor: torch.Tensor) -> torch.Tensor:
    """A trace forgets the values of a tensor this large at once, even in 16 bits."""
    return tensor.to("meta") if tensor.is_floating_point() and 2 * tensor.numel() > LARGEST_VALUE else tensor


def _length(prompt: dict[str, Any]) -> int:
    return prompt["input_ids"].shape[1]
