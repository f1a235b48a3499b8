from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from PIL import Image

import tiny
from spanwise.checkpoint.pictures import limit_pictures
from spanwise.compat.families import family_of
from spanwise.compat.families.family import Turn
from spanwise.compat.families.internvl import tile_grid
from spanwise.config import LoadOptions


@pytest.mark.parametrize(
    ("size", "most", "grid"),
    [
        ((300, 300), 12, (1, 1)),
        ((800, 800), 12, (2, 2)),
        ((4000, 3000), 12, (4, 3)),
        ((4000, 3000), 6, (3, 2)),
        ((10, 900), 12, (1, 12)),
    ],
)
def test_the_grid_of_tiles(size, most, grid):
    assert tile_grid(*size, 448, most) == grid


@dataclass
class Conversation:
    system_message: str = "Default."
    roles: tuple = ("U:", "A:")
    sep: str = "<|im_end|>\n"
    lines: list = field(default_factory=list)

    def append_message(self, role, text):
        self.lines.append(role + (text or ""))

    def get_prompt(self):
        return "|".join([self.system_message, *self.lines])


def get_conv_template(name):
    return Conversation()


class TilingModel:
    extract_feature = None


def test_each_tile_has_its_run_of_placeholders():
    tokenizer = tiny.byte_tokenizer(additional_special_tokens=["<img>", "</img>", "<IMG_CONTEXT>"])
    vision = SimpleNamespace(patch_size=14)
    config = SimpleNamespace(template="any", force_image_size=56, downsample_ratio=0.5, vision_config=vision)
    family = family_of(TilingModel, config, tokenizer, max_tiles=2)
    inputs = family.encode(
        None, [Turn(("Hi",)), Turn(("Hello",)), Turn((Image.new("RGB", (900, 300), "white"), "This?"))]
    )
    assert inputs["pixel_values"].shape == (3, 3, 56, 56)
    assert inputs["pixel_values"][0, 0, 0, 0].item() == pytest.approx((1 - 0.485) / 0.229)
    assert (
        tokenizer.decode(inputs["input_ids"][0])
        == f"Default.|U:Hi|A:Hello|U:<img>{'<IMG_CONTEXT>' * 12}</img>\nThis?|A:"
    )
    assert family.stop == ("<|im_end|>",)


def test_max_pixels_lowers_the_number_of_tiles():
    tokenizer = tiny.byte_tokenizer(additional_special_tokens=["<img>", "</img>", "<IMG_CONTEXT>"])
    vision = SimpleNamespace(patch_size=14)
    config = SimpleNamespace(template="any", force_image_size=112, downsample_ratio=0.5, vision_config=vision)
    family = family_of(TilingModel, config, tokenizer, max_tiles=None)
    assert limit_pictures(family, LoadOptions(max_pixels=5 * 112**2)) == []
    inputs = family.encode(None, [Turn((Image.new("RGB", (900, 900)), "This?"))])
    assert (family.max_tiles, inputs["pixel_values"].shape) == (4, (5, 3, 112, 112))
