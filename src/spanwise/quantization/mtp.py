"""Whether a checkpoint has an MTP head that can be used, and how that is packed. The head's weights aren't loaded."""

from dataclasses import replace
from typing import Any

import torch

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.mtp.families import counts_a_head, wiring_of
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.checkpoint.weights import WeightMatch, check_fit, holds_codes, match_weights
from spanwise.compat.own_code import is_own_code
from spanwise.findings import SpanwiseError, listing, raise_errors, refusal, summary
from spanwise.quantization.loading import pack_skeleton
from spanwise.quantization.packed import PackedCheckpoint
from spanwise.quantization.recipe import Recipe
from spanwise.quantization.rounding import PACKINGS
from spanwise.quantization.selection import quantization_of, while_loading
from spanwise.utils.versions import at_least, installed

_OLDEST_TRANSFORMERS = "5.27"  # for its masks and its loader


def promises_head(checkpoint: Checkpoint) -> bool:
    """Whether its config or its files speak of a head, be that usable or not."""
    return counts_a_head(checkpoint.text_config) or checkpoint.mtp is not None


def why_no_head(checkpoint: Checkpoint) -> str | None:
    """A clause to follow "because", or None if the head can be used. Without weight files the config decides."""
    config = checkpoint.text_config
    if not promises_head(checkpoint):
        return "it has no MTP head"
    if not wiring_of(config):
        return f"Spanwise doesn't know how the MTP head of {config.model_type} is wired"
    if checkpoint.headers.files and not checkpoint.mtp:
        return "its files have no MTP head" if checkpoint.headers.tensors else "its files couldn't be inspected"
    if is_own_code(checkpoint.model_class):
        return "an MTP head is built from transformers' code, and this model runs its own"
    if not at_least("transformers", _OLDEST_TRANSFORMERS):
        return f"an MTP head needs transformers {_OLDEST_TRANSFORMERS}, and this is {installed('transformers')}"
    try:
        head = _on_meta(checkpoint.skeleton(checkpoint.dtype))
        head_recipe(checkpoint, head, None)
        require_trained(checkpoint, head)
    except SpanwiseError as error:
        return error.findings[0].message.rstrip(".")
    except Exception as error:  # a head must never keep its model from running
        return f"its MTP head can't be built. {summary(error)}".rstrip(".")
    return None


def head_skeleton(checkpoint: Checkpoint, dtype: str, quantize: str | None, attention: str | None = None) -> MtpHead:
    """The head on `meta`, packed as it will be loaded. `attention` is as transformers names it."""
    head = _on_meta(checkpoint.skeleton(dtype, attention))
    pack_skeleton(head, head_recipe(checkpoint, head, quantize))
    return head


def _on_meta(model: Any) -> MtpHead:
    with torch.device("meta"):
        return MtpHead(model)


def head_recipe(checkpoint: Checkpoint, head: MtpHead, quantize: str | None) -> Recipe:
    """Raises if the stored tensors don't fill the head. They say what is packed, whatever the config's lists say."""
    stored = checkpoint.mtp or checkpoint
    quantization = quantization_of(stored, of_head=True)
    blocks = {f"layers.{number}": layer for number, layer in enumerate(head.layers)}
    if isinstance(quantization, PackedCheckpoint):
        raise_errors(quantization.contents.findings)
        recipe, matches = quantization.recipe(stored, head, blocks)
    else:
        matches = match_weights(stored, head, stored.headers.tensors)
        recipe = Recipe({})
        if codes := [each.stored_name for each in matches if len(each.stored.shape) > 1 and holds_codes(each.stored)]:
            raise refusal("speculation", f"its MTP head is quantized in a way that isn't read: {listing(codes)}.")
        if quantize and not quantization_of(checkpoint):
            recipe = while_loading(quantize).recipe(stored, head, blocks | {"projection": head.projection}, matches)
            # All that the head knows comes through this one matrix.
            exact = [replace(part, packing=PACKINGS["8bit"]) for part in recipe.layers.get("projection", ())]
            recipe = replace(recipe, layers={**recipe.layers, "projection": exact}) if exact else recipe
    if checkpoint.mtp:
        _require_filled(stored, head, matches)
    return recipe


def _require_filled(stored: Checkpoint, head: MtpHead, matches: list[WeightMatch]) -> None:
    expected = head.state_dict()
    if missing := sorted(expected.keys() - {name for match in matches for name in match.names}):
        names = listing(head.wiring.stored_name(name, head.layer_index) for name in missing)
        raise refusal("speculation", f"its files lack a part of the MTP head: {names}.")
    raise_errors(check_fit(stored, expected, matches))


def require_trained(checkpoint: Checkpoint, head: MtpHead) -> None:
    """Some tools write zeros for a head that they didn't load. That shows once its files are on this machine."""
    if not (stored := checkpoint.mtp) or not (tensors := stored.open_tensors()):
        return
    # Of a quantized matrix, either the codes or the scales are zeros then. Its zero points may always be.
    matrices = (name for name, each in stored.headers.tensors.items() if len(each.shape) > 1 and "zero" not in name)
    parts = (tensors[name] for name in matrices if head.name_of(name).startswith("projection."))
    values = (each.view(torch.uint8) if each.element_size() == 1 else each for each in parts)  # FP8 has no `any`
    if not all(each[0].any() or each.any() for each in values):
        raise refusal("speculation", "its MTP head is all zeros.")
