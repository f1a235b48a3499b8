"""InternVL 1.5 to 3: a picture is cut into square tiles, and the prompt has a run of placeholders for each."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image, Resampling

from spanwise.compat.families.family import Family, Turn

_MEAN, _DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # ImageNet's
_START, _CONTEXT, _END = "<img>", "<IMG_CONTEXT>", "</img>"


class InternVl(Family):
    placeholders = (_START, _CONTEXT, _END)

    def __init__(self, model_class: Any, config: Any, tokenizer: Any, max_tiles: int | None) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._new_conversation = sys.modules[model_class.__module__].get_conv_template
        self._side = config.force_image_size or config.vision_config.image_size
        self._tokens_per_tile = int((self._side // config.vision_config.patch_size * config.downsample_ratio) ** 2)
        self.max_tiles = max_tiles or getattr(config, "max_dynamic_patch", 12)
        self.stop = (self._new_conversation(config.template).sep.strip(),)

    def prepare(self, model: Any) -> None:
        model.img_context_token_id = self._tokenizer.convert_tokens_to_ids(_CONTEXT)

    def encode(self, system: str | None, turns: Sequence[Turn]) -> dict[str, Any]:
        conversation = self._new_conversation(self._config.template)
        conversation.system_message = (
            system or getattr(self._config, "system_message", None) or conversation.system_message
        )
        tiles: list[Image] = []

        def as_text(part: str | Image) -> str:
            if isinstance(part, str):
                return part
            tiles.extend(own := self._tiles(part))
            return f"{_START}{_CONTEXT * self._tokens_per_tile * len(own)}{_END}"

        for index, turn in enumerate(turns):
            conversation.append_message(conversation.roles[index % 2], "\n".join(map(as_text, turn.parts)) or " ")
        conversation.append_message(conversation.roles[1], None)
        encoded = self._tokenizer(conversation.get_prompt(), return_tensors="pt")
        inputs = {name: encoded[name] for name in ("input_ids", "attention_mask")}
        if tiles:
            from torchvision.transforms.functional import normalize, to_tensor

            inputs["pixel_values"] = normalize(torch.stack([to_tensor(tile) for tile in tiles]), _MEAN, _DEVIATION)
        return inputs

    def _tiles(self, image: Image) -> list[Image]:
        """A picture's tiles row by row, followed by a thumbnail if there are several."""
        side = self._side
        across, down = tile_grid(*image.size, side, self.max_tiles)
        sheet = image.resize((across * side, down * side), Resampling.BICUBIC)
        corners = [(x * side, y * side) for y in range(down) for x in range(across)]
        tiles = [sheet.crop((left, top, left + side, top + side)) for left, top in corners]
        return tiles + [image.resize((side, side), Resampling.BICUBIC)] * (len(tiles) > 1)


def tile_grid(width: int, height: int, side: int, most: int) -> tuple[int, int]:
    """The grid nearest the picture in aspect ratio. Of several, the largest that it would at least half fill."""
    grids = [(across, down) for across in range(1, most + 1) for down in range(1, most // across + 1)]
    misfit = {grid: abs(width / height - grid[0] / grid[1]) for grid in grids}
    nearest = sorted((grid for grid in grids if misfit[grid] == min(misfit.values())), key=lambda g: g[0] * g[1])
    filled = [grid for grid in nearest if 2 * width * height > side * side * grid[0] * grid[1]]
    return (filled or nearest[:1])[-1]
