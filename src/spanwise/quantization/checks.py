"""Findings about weights that stay full-size though they might have been expected not to, or that are read wrongly."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.unmatched import consequential
from spanwise.checkpoint.weights import WeightMatch, holds_codes
from spanwise.findings import Finding, listing
from spanwise.quantization.packed import PackedCheckpoint
from spanwise.quantization.recipe import Recipe
from spanwise.quantization.scheme import Quantization
from spanwise.quantization.targets import language_blocks
from spanwise.utils.dotted_names import parents_of
from spanwise.utils.units import format_size
from spanwise.utils.versions import installed

_NOTABLE = 1 / 4  # of the blocks' bytes
_BITSANDBYTES_SCALES = re.compile(r"(.+)\.(weight\.absmax|SCB)")
_AT_RUN_TIME = re.compile(r"rotat|hadamard|(spin|flat)_?quant|quarot|transform(?!ers)|online|permut|low_?rank|offset")


def check_recipe(quantization: Quantization, recipe: Recipe, blocks: Mapping[str, Any]) -> Iterator[Finding]:
    if quantization.is_expanded:
        return
    if expanded := [each.name for each in recipe.expanded] + [each.name for each in recipe.assembled if each.expands]:
        names = listing(dict.fromkeys(expanded))
        message = f"this model has no packed form for {names}. They are expanded to full size, and are planned so."
        yield Finding("quantization", message, severity="warning")
    if any(not parents_of([name]).isdisjoint(blocks) for name in recipe.unpacked):  # else only the head
        message = "the adapter changes the experts, so they take their full size, and are planned so."
        yield Finding("quantization", message, "merge it into the original weights, and quantize those", "warning")
    elif recipe.rounds:
        scopes = language_blocks(blocks).items()
        sizes = {name: weight.nbytes for path, block in scopes for name, weight in block.named_parameters(path)}
        left = {name: size for name, size in sizes.items() if parents_of([name]).isdisjoint(recipe.layers)}
        if sum(left.values()) > _NOTABLE * sum(sizes.values()):
            largest = listing(sorted(left, key=lambda name: -left[name]), 2)
            message = f"{format_size(sum(left.values()))} of the blocks' weights have no packed form: {largest}."
            yield Finding("quantization", f"{message} They stay full-size, and are planned so.", severity="warning")


def check_bitsandbytes(checkpoint: Checkpoint, model: Any, matches: Sequence[WeightMatch]) -> Iterator[Finding]:
    """transformers gives bitsandbytes only the matrices of linear layers, each whole and with its scales."""
    scaled = {found[1] for match in matches if (found := _BITSANDBYTES_SCALES.fullmatch(match.stored_name))}
    codes = {
        match.stored_name: match
        for match in matches
        if match.stored_name.endswith(".weight") and len(match.stored.shape) == 2 and holds_codes(match.stored)
    }
    expected = model.state_dict()
    placeless = set(consequential(checkpoint, model, {each.names[0] for each in codes.values()} - expected.keys()))
    if lost := [name for name, match in codes.items() if match.converted or match.names[0] in placeless]:
        message = (
            f"transformers {installed('transformers')} has no linear layers for the bitsandbytes matrices "
            f"{listing(lost, 2)}, as with experts that it keeps in one tensor. They would be random or garbled."
        )
        yield Finding("quantization", message, "use the original weights with --quantize 4bit, which packs experts too")
    elif bare := [
        name
        for name, match in codes.items()
        if name.removesuffix(".weight") not in scaled
        and match.names[0] in expected
        and (match.stored.size == match.stored.numel or match.stored.shape != expected[match.names[0]].shape)
    ]:
        yield Finding("checkpoint-damaged", f"no file has the scales of {listing(bare)}.", "copy the weights again")


def check_settings_of(checkpoint: Checkpoint, stored: PackedCheckpoint) -> Iterator[Finding]:
    """Most settings record the calibration, or a layout that tensors show. A step at run time may need no tensor."""
    settings = stored.format.settings
    names = [name for name, value in settings.items() if value and name not in stored.format.read_settings]
    if unread := list(filter(_AT_RUN_TIME.search, names)):
        message = f"Spanwise doesn't read {listing(unread)} in the quantization_config of this {stored.title} model."
        yield checkpoint.options.unread(message, "use a checkpoint that was quantized without that")
