"""Inputs for a tiny model: a few tokens, and for a vision model an image in whatever form it takes."""

import inspect

import torch
from torch.nn.modules.module import register_module_forward_hook

from support.shrunken_settings import IMAGE, PATCH

_TOKEN_COUNTS = (4, 16, 1, 2, 3, *range(5, 66), 145, 256)


def text_inputs(model):
    ids = torch.randint(10, 100, (1, 12))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(10, 100, (1, 3))
    return inputs


def image_inputs(model):
    """The first form of image, and number of placeholders for it, with which the logits depend on the pixels."""
    takes = inspect.signature(model.forward).parameters
    text, failures, modules_run = text_inputs(model), [], []
    with register_module_forward_hook(lambda *_: modules_run.append(1)):
        for image in _images(model.config, takes):
            for count in _TOKEN_COUNTS:
                inputs = _with_placeholders(text, count, model.config, takes) | image
                modules_run.clear()
                try:
                    _check_sight(model, inputs)
                    return inputs
                except Exception as error:
                    failures.append((len(modules_run), error))
                if count != _TOKEN_COUNTS[0] and str(failures[-1][1]) == str(failures[-2][1]):
                    break  # the number of placeholders is not the trouble
    if not failures:
        raise ValueError("its forward() names no image argument")
    raise max(failures, key=lambda failure: failure[0])[1]  # the attempt that got furthest says the most


def _check_sight(model, inputs):
    name = next(name for name in inputs if "pixel_values" in name or "patches" in name)
    negative = -inputs[name]
    if name == "flattened_patches":  # each starts with its row and column
        negative[..., :2] *= -1
    first, again, other = (model(**inputs | {name: image}).logits for image in (inputs[name], inputs[name], negative))
    if not torch.equal(first, again):
        raise ValueError("its logits differ from call to call")
    if torch.equal(first, other):
        raise ValueError("its logits don't depend on the image")


def _setting(config, *names, default=None):
    return next((value for name in names if (value := getattr(config, name, None)) is not None), default)


def _with_placeholders(text, count, config, takes):
    token = _setting(config, "image_token_id", "image_token_index", "video_token_index", default=100)
    start = _setting(config, "vision_start_token_id", "image_start_token_id", default=101)
    end = _setting(config, "vision_end_token_id", "image_end_token_id", default=102)
    words = text["input_ids"]
    ids = torch.cat([words[:, :2], torch.tensor([[start, *[token] * count, end]]), words[:, 2:]], dim=1)
    is_image, ones = (ids == token).long(), torch.ones_like(ids)
    masks = {
        "mm_token_type_ids": is_image,
        "moe_mm_token_type_ids": is_image,
        "token_type_ids": is_image,
        "image_embeds_position_mask": is_image,
        "image_attention_mask": ones[..., None],
        "cross_attention_mask": ones[..., None, None].repeat(1, 1, 1, 4),
        "qformer_input_ids": words,
        "bbox": torch.rand(*ids.shape, 4),
    }
    if "input_ids" not in takes:  # the image is all that its encoder reads
        return {"decoder_input_ids": text["decoder_input_ids"]}
    return text | {"input_ids": ids, "attention_mask": ones} | {name: masks[name] for name in masks if name in takes}


def _images(config, takes):
    """The forms in which processors hand over one square image, the likeliest for this signature first."""
    vision = _setting(config, "vision_config", default=config)
    side, patch_values = IMAGE // PATCH, 3 * PATCH * PATCH
    frames = _setting(vision, "temporal_patch_size", "patch_temporal", default=1)
    positions = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]
    extras = {
        "image_grid_thw": torch.tensor([[1, side, side]]),
        "image_sizes": torch.tensor([[IMAGE, IMAGE]]),
        "image_grid_hw": torch.tensor([[side, side]]),
        "num_local_patches": [0],
        "patches_grid": torch.tensor([[1, 1]]),
        "image_merge_sizes": torch.tensor([2]),
        "image_position_ids": positions,
        "spatial_shapes": torch.tensor([[side, side]]),
        "target_sizes": torch.tensor([[side, side]]),
        "aspect_ratio_ids": torch.tensor([[6]]),
        "aspect_ratio_mask": torch.ones(1, 1, 4, dtype=torch.long),
        "high_res_pixel_values": torch.randn(1, 3, IMAGE, IMAGE),
    }
    if "spatial_shapes" in takes:
        extras["pixel_attention_mask"] = torch.ones(1, side * side, dtype=torch.long)
    extras = {name: value for name, value in extras.items() if name in takes}
    whole = [(1, 3, IMAGE, IMAGE), *((1, tiles, 3, IMAGE, IMAGE) for tiles in (1, 2)), (1, 1, 4, 3, IMAGE, IMAGE)]
    patches = [
        (side * side, frames * patch_values),
        (side * side, 3, PATCH, PATCH),
        (1, side * side, patch_values),
        (1, side * side, 3, PATCH, PATCH),
        (1, frames, PATCH, PATCH, 3),
        (1, 3, PATCH, side * side * PATCH),
    ]
    if "target_sizes" in takes:  # its forward pass would take other forms too, by dropping all but their first patch
        patches.reverse()
    in_patches = {"image_grid_thw", "image_grid_hw", "image_position_ids", "spatial_shapes", "target_sizes"} & set(
        takes
    )
    if "flattened_patches" in takes:
        yield {"flattened_patches": torch.cat([positions + 1, torch.randn(1, side * side, patch_values)], dim=-1)}
    elif name := next((name for name in ("pixel_values_images", "pixel_values") if name in takes), None):
        for shape in patches + whole if in_patches else whole + patches:
            yield {name: torch.randn(shape)} | extras
        if extras:
            yield {name: torch.randn(whole[0])}
