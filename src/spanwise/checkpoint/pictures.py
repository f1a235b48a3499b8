"""Holds a processor to `--max-pixels` and `--max-tiles`, by trying what makes it give the model fewer pixels.

There are two ways. A picture can be scaled down before the processor sees it, which suits every model. A processor that
scales it up again, or tiles it by its shape alone, also needs one of its own settings lowered. Each is tried in turn.
"""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from spanwise.compat.families.family import Family, Turn
from spanwise.compat.processor_call import ProcessorCall
from spanwise.config import LoadOptions
from spanwise.findings import Finding
from spanwise.utils.nested import leaves, map_leaves
from spanwise.utils.override import Override

Size = tuple[int, int]
Array = np.ndarray | torch.Tensor
Picture = Image.Image | Array

_LEAST_SIDE = 32  # some processors refuse less
_SPECKS = ((_LEAST_SIDE, _LEAST_SIDE), (48 * _LEAST_SIDE, _LEAST_SIDE))  # the second fills any row of tiles
_PHOTOS = ((2048, 2048), (2048, 1536))
_LEAST_TILE = 128 * 128  # pixels
_OVERSAMPLING = 4  # a processor that scales a picture down by itself gets this many times the pixels that it keeps
_STEPS = 16  # in which a large setting is lowered
_PROPORTION = 1.4  # how far the tokens for a pixel may change with a setting, since padding may get none


class _Cost(NamedTuple):
    """What the model is given for one picture."""

    pixels: int
    tokens: int  # its placeholders, which are the prompt's commonest token
    shape: tuple[int, ...]  # of the largest tensor of pixels

    @property
    def tiles(self) -> int:
        """With the thumbnail. A tile is (channels, height, width), or (patches, values). A patch alone isn't one."""
        count = math.prod(self.shape[:-3] if len(self.shape) > 3 or self.shape[0] == 3 else self.shape[:-2])
        return count if self.pixels >= count * _LEAST_TILE else 1

    def is_less_of(self, other: "_Cost") -> bool:
        """Whether it has fewer of the same tiles or patches, and fewer tokens to match.

        Any model can take that. Another size of tile or patch would have to agree with its weights.
        """
        counted = next(axis for axis, size in enumerate(other.shape) if size > 1)
        has_same_parts = self.shape[counted + 1 :] == other.shape[counted + 1 :] != ()
        is_less = self.pixels < other.pixels and self.tokens < other.tokens
        return has_same_parts and is_less and self.tokens * other.pixels <= _PROPORTION * self.pixels * other.tokens


@dataclass(frozen=True)
class Pictures:
    """How pictures become a model's inputs: through a processor, or through a family's own code."""

    owner: Any  # of the settings: the image processor, or the family
    encode: Callable[[list[Image.Image]], Mapping[str, Any]]  # a prompt with these pictures

    @classmethod
    def of(cls, builder: Any) -> "Pictures":
        if isinstance(builder, Family):
            return cls(builder, lambda pictures: builder.encode(None, [Turn((*pictures, "What is this?"))]))
        call = ProcessorCall.of(builder)
        return cls(builder.image_processor, lambda pictures: call(call.sample_text(len(pictures)), pictures))

    def most_pixels(self) -> int | None:
        """Those that the model is given of a large photo. None if that can't be found out."""
        return cost.pixels if (cost := self._cost(_PHOTOS)) else None

    def limit(self, options: LoadOptions) -> list[Finding]:
        findings, most = [], options.max_pixels
        if (tiles := options.max_tiles) and getattr(
            self.owner, "max_tiles", None
        ) != tiles:  # a family is built with it
            if hasattr(self.owner, "max_patches"):
                self.owner.max_patches = tiles
            elif (cost := self._cost(_PHOTOS)) and cost.tiles > 1:
                in_tiles = (tiles + (tiles > 1)) * cost.pixels // cost.tiles  # several come with a thumbnail
                most = min(most or in_tiles, in_tiles)
            else:
                message = "--max-tiles is ignored: this model doesn't cut pictures into tiles."
                findings.append(Finding("image", message, "limit their size with --max-pixels", "warning"))
        if most:
            findings += self._limit_pixels(most, "--max-pixels" if most == options.max_pixels else "--max-tiles")
        return findings

    def _limit_pixels(self, most: int, flag: str) -> Iterator[Finding]:
        if hasattr(self.owner, "size"):
            self.owner.size = copy(self.owner.size)  # it may be its class's
        self._lower_settings(_SPECKS, most)
        if hasattr(self.owner, "preprocess"):
            _scale_down_for(self.owner, most)
        self._lower_settings(_PHOTOS, most)  # for code that gets round `preprocess`
        if (pixels := self.most_pixels()) is None:
            yield Finding("image", f"{flag} may not hold: the processor took no trial picture.", severity="warning")
        elif pixels > most:
            message = f"{flag} asks for at most {most:,} pixels, but this model is given no fewer than {pixels:,}."
            yield Finding("image", message, f"--max-pixels {pixels}", "warning")

    def _lower_settings(self, sizes: tuple[Size, ...], most: int) -> None:
        """Lower whichever settings make pictures of these sizes cheaper, each no further than it takes."""
        cost = self._cost(sizes)
        for holder, name in _whole_numbers(self.owner):
            if cost is None or cost.pixels <= most:
                return
            cost = self._lower(holder, name, sizes, most, cost)

    def _lower(self, holder: Any, name: str, sizes: tuple[Size, ...], most: int, before: _Cost) -> _Cost:
        def cost_at(value: int) -> _Cost | None:
            _set(holder, name, value)
            cost = self._cost(sizes)
            return cost if cost and cost.is_less_of(before) else None

        original = _get(holder, name)
        best, least = original, before
        if cost_at(original // 2) or cost_at(max(original // 8, 1)):
            steps = range(1, original) if original <= 4 * _STEPS else (original * n // _STEPS for n in range(1, _STEPS))
            for value in steps:  # upwards, since the small ones are quick to try
                if cost := cost_at(value):
                    if cost.pixels > max(most, least.pixels):
                        break
                    best, least = value, cost
        _set(holder, name, best)
        return least

    def _cost(self, sizes: tuple[Size, ...]) -> _Cost | None:
        """That of the dearest of these pictures. None if the processor fails on them all."""
        costs = []
        for size in sizes:
            with suppress(Exception):  # it may refuse a shape or a setting in any way
                inputs = self.encode([Image.new("RGB", size, "orange")])
                tokens = int(inputs["input_ids"].unique(return_counts=True)[1].max())
                largest = max(_pixel_tensors(inputs), key=torch.numel)
                costs.append(_Cost(_pixels(self.owner, inputs), tokens, tuple(largest.shape)))
        return max(costs, default=None)


def limit_pictures(builder: Any, options: LoadOptions) -> list[Finding]:
    """Set a processor or a family up for the options' limits. Returns a finding for each that doesn't hold."""
    return Pictures.of(builder).limit(options) if any(options.picture_limits) else []


def _pixel_tensors(inputs: Mapping[str, Any]) -> list[torch.Tensor]:
    arrays = leaves([value for name, value in inputs.items() if "mask" not in name], cast(type, Array))
    return [tensor for tensor in map(torch.as_tensor, arrays) if tensor.is_floating_point()]


def _pixels(owner: Any, inputs: Mapping[str, Any]) -> int:
    """Padding counts, since the vision tower computes it. Copies that stand for a video's frames don't."""
    return sum(map(torch.numel, _pixel_tensors(inputs))) // (3 * (getattr(owner, "temporal_patch_size", None) or 1))


def _whole_numbers(owner: Any) -> list[tuple[Any, str]]:
    """The settings that could be lowered, as (holder, name): the owner's own, and those in its `size`."""
    size = getattr(owner, "size", None)
    in_size = size if isinstance(size, Mapping) else getattr(size, "__dict__", ())
    settings = [*((owner, name) for name in vars(owner) if not name.startswith("_")), *((size, n) for n in in_size)]
    return [(holder, name) for holder, name in settings if type(value := _get(holder, name)) is int and value > 1]


def _get(holder: Any, name: str) -> Any:
    return holder[name] if isinstance(holder, Mapping) else getattr(holder, name)


def _set(holder: Any, name: str, value: int) -> None:
    (holder if isinstance(holder, MutableMapping) else vars(holder))[name] = value


def _scale_down_for(image_processor: Any, most: int) -> None:
    """From now on it gets each picture at a size of which it makes at most so many pixels."""
    _ScalingDown(image_processor, most)
    _WithoutOverrides(image_processor, "to_dict")


class _ScalingDown(Override):
    def __init__(self, image_processor: Any, most: int) -> None:
        super().__init__(image_processor, "preprocess")
        self.most = most

    def __call__(self, /, images: Any = None, *args: Any, **kwargs: Any) -> Any:
        def pixels_of(picture: Picture) -> int:
            return _pixels(self.module, self.__wrapped__([picture], *args, **kwargs))

        distinct = {id(each): each for each in leaves(images, cast(type, Picture))}  # a plan repeats one picture
        fitted = {key: _fitted(each, self.most, pixels_of) for key, each in distinct.items()}
        return self.__wrapped__(map_leaves(images, lambda each: fitted[id(each)], cast(type, Picture)), *args, **kwargs)


class _WithoutOverrides(Override):
    """Around `to_dict`, which would take overrides for settings, and is what `repr` and `save_pretrained` write."""

    def __call__(self, /) -> dict[str, Any]:
        return {name: value for name, value in self.__wrapped__().items() if not isinstance(value, Override)}


def _fitted(picture: Picture, most: int, pixels_of: Callable[[Picture], int]) -> Picture:
    """The picture, scaled down until `pixels_of` it are at most `most`, or as few as any size gives."""
    with suppress(Exception):  # the processor will say what it can't take
        width, height = _size_of(picture)
        least = min(_LEAST_SIDE / min(width, height), 1)
        most = max(most, pixels_of(_scaled(picture, least)))
        scale = min(math.sqrt(_OVERSAMPLING * most / (width * height)), 1)
        while (pixels := pixels_of(scaled := _scaled(picture, scale))) > most and scale > least:
            scale = max(scale * min(math.sqrt(most / pixels), 0.97), least)
        return scaled
    return picture


def _size_of(picture: Picture) -> Size:
    if isinstance(picture, Image.Image):
        return picture.size
    height, width = picture.shape[-3:-1] if _has_channels_last(picture) else picture.shape[-2:]
    return width, height


def _has_channels_last(picture: Array) -> bool:
    return picture.ndim > 2 and picture.shape[-3] not in (1, 3)


def _scaled(picture: Picture, scale: float) -> Picture:
    if scale == 1:
        return picture
    width, height = (max(round(side * scale), 1) for side in _size_of(picture))
    if isinstance(picture, Image.Image):
        return picture.resize((width, height), Image.Resampling.BICUBIC)
    tensor, channels = torch.as_tensor(picture), -1 if _has_channels_last(picture) else -3
    planes = tensor.movedim(channels, -3)
    scaled = torch.nn.functional.adaptive_avg_pool2d(planes.float(), (height, width)).movedim(-3, channels)
    scaled = (scaled if tensor.is_floating_point() else scaled.round()).to(tensor.dtype)
    return scaled.numpy() if isinstance(picture, np.ndarray) else scaled
