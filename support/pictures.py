"""Prompts with several pictures for a tiny model, which has no processor."""

import hashlib

import torch

from spanwise.frontend.prompt import Picture, Prompt, locate_pictures
from spanwise.runtime.recording import is_per_token, trial_tokens
from spanwise.utils.nested import leaves, map_leaves


def pixels_of(inputs):
    return {name: value for name, value in inputs.items() if not is_per_token(name)}


def digest_of(inputs):
    return b"".join(hashlib.sha256(each.numpy().tobytes()).digest() for each in leaves(pixels_of(inputs)))


def other_picture(inputs):
    """The same tokens, with other pixels."""
    return {name: map_leaves(value, torch.neg) if "pixel_values" in name else value for name, value in inputs.items()}


def illustrated(placeholder, *parts):
    """A part is a list of tokens, or the inputs of a prompt whose picture is taken, with the token on either side."""
    pictures, tokens = [part for part in parts if isinstance(part, dict)], []
    counts = [int((each["input_ids"] == placeholder).sum()) for each in pictures]
    for part in parts:
        if isinstance(part, dict):
            places = (part["input_ids"][0] == placeholder).nonzero()
            part = part["input_ids"][0, places.min() - 1 : places.max() + 2].tolist()
        tokens += part
    ids = torch.tensor([tokens])
    inputs = {name: (ids == placeholder).long() for name in pictures[0] if name.endswith("token_type_ids")}
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for name, value in pixels_of(pictures[0]).items():
        values = [each[name] for each in pictures]
        if isinstance(value, list):
            inputs[name] = [item for each in values for item in each]
        elif value.dim() == 2 and "image_position_ids" in pictures[0]:  # a row of patches for each picture
            inputs[name] = torch.stack(values)
        else:  # without their sizes, the tiles of all of a prompt's pictures are in one row
            inputs[name] = torch.cat(values, dim=int(value.dim() == 5 and "image_sizes" not in pictures[0]))
    located = zip(locate_pictures(ids[0], placeholder, counts), pictures, strict=True)
    return Prompt(inputs, pictures=tuple(Picture(*span, digest_of(each), each.copy) for span, each in located))


def trial_prompt(inputs, placeholder, count):
    """What `InputProcessor.trial_prompt` makes with a processor."""
    text = trial_tokens(3)
    return illustrated(placeholder, *[text, inputs, text, other_picture(inputs)][: 2 * count], text)
