"""Loads a checkpoint's MTP head, which `from_pretrained` leaves out."""

from typing import Any

import torch

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.findings import listing, refusal
from spanwise.patches.weight_loading import Lazy
from spanwise.quantization.loading import fill_packed_layers, plain_tensors
from spanwise.quantization.mtp import head_recipe, require_trained


@torch.no_grad()
def read_head(checkpoint: Checkpoint, skeleton: Any, device: torch.device) -> MtpHead:
    """Read the head's weights straight to `device`, with transformers' loader for those that aren't packed.

    `skeleton` is the model's, in the planned dtype.
    """
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    if not (stored := checkpoint.mtp):
        raise refusal("speculation", "its files have no MTP head.")
    stored.source.download(stored.headers.files)
    with torch.device("meta"):
        head = MtpHead(skeleton)
    require_trained(checkpoint, head)
    recipe, tensors = head_recipe(checkpoint, head, checkpoint.options.quantize), stored.open_tensors()
    plain = {head.name_of(name): Lazy(read) for name, read in plain_tensors(recipe, tensors).items()}
    config = LoadStateDictConfig(weight_mapping=head.conversions, device_map={"": device}, dtype=skeleton.dtype)
    convert_and_load_state_dict_in_model(head, plain, config)
    if recipe.layers:  # or it would show an empty progress bar
        fill_packed_layers(head, recipe, tensors, lambda _: device, device)
    if head.rotary_emb is not None:  # its frequencies are computed, not stored
        head.rotary_emb = type(head.rotary_emb)(head.config).to(device)
    if empty := [name for name, weight in (*head.named_parameters(), *head.named_buffers()) if weight.is_meta]:
        raise refusal("speculation", f"its files don't fill the MTP head's {listing(empty)}.")
    return head.requires_grad_(False)
