"""What the formats with integer codes have in common: codes in 32-bit words, and columns assigned to groups."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from spanwise.findings import refusal
from spanwise.kernels.packed.layout import Packed, Packing, join_nibbles, split_nibbles
from spanwise.quantization.formats.base import COLUMNS, ROWS, StoredMatrix, Tensors
from spanwise.utils.indexing import rescaled, take

_SIGN = 128  # formats store 8-bit codes unsigned, as this much more


def integer_packing(bits: int, group: int, scale_dtype: torch.dtype, zeros: bool, reordered: bool = False) -> Packing:
    return Packing("uint4" if bits == 4 else "int8", group, scale_dtype, zeros=zeros, reordered=reordered)


def codes_in(words: Tensor, bits: int) -> Tensor:
    """Unsigned codes that run along the last dimension, lowest bits first, as the bytes of a `Packed`."""
    data = _bytes_as(words, torch.uint8)
    return data if bits == 4 else data ^ _SIGN


def zeros_in(words: Tensor, bits: int) -> Tensor:
    codes = codes_in(words, bits)
    return (split_nibbles(codes) if bits == 4 else codes).view(torch.int8)


def words_of(codes: Tensor, bits: int) -> Tensor:
    """The reverse of `zeros_in`: one byte for each code, to words. The last word is padded."""
    data = torch.nn.functional.pad(codes.view(torch.uint8), (0, -codes.shape[-1] % (32 // bits)))
    return _bytes_as(join_nibbles(data) if bits == 4 else data ^ _SIGN, torch.int32)


def sorted_by_group(stored: StoredMatrix, matrix: Packed, groups: Tensor | None) -> Packed:
    """`groups` has each column's group. With act-order they are scattered, and a kernel needs them side by side."""
    in_order = torch.arange(matrix.columns, device="cpu") // matrix.group
    groups, order = (in_order if groups is None else groups.long()).sort(stable=True)
    is_scattered = bool((order.diff() < 0).any())
    if not torch.equal(groups, in_order) or (is_scattered and not stored.packing.reordered):
        message = f"the g_idx of {stored.name} doesn't agree with the config's group_size and desc_act."
        raise refusal("checkpoint-damaged", message, "use the config.json that was released with these weights")
    if is_scattered:
        codes = matrix.unpacked_codes().index_select(-1, order)
        matrix = matrix._replace(codes=join_nibbles(codes) if matrix.packing.bits == 4 else codes)
    return matrix._replace(order=order.int()) if stored.packing.reordered else matrix


def crop_words(
    in_words: Mapping[str, int], inputs_first: bool, stored: StoredMatrix, tensors: Tensors, dim: int, index: Tensor
) -> Packed | None:
    """A `StoredMatrix.crop`. `in_words` has the dimension along which the codes, and the zero points, are in words."""
    packing, per_word = stored.packing, 32 // stored.packing.bits
    if len(stored.shape) > 2 or (dim == COLUMNS and packing.reordered):
        return None
    if dim == ROWS and not torch.equal(rescaled(index, per_word, per_word), index):
        return None
    parts = {part: tensors[name] for part, name in stored.parts.items()}
    group = packing.block_rows if dim == ROWS else packing.group or stored.shape[dim]
    for part in parts.keys() & {"codes", "scales", "zeros"}:
        together = (1 if part == "codes" else group) * (per_word if in_words.get(part) == dim else 1)
        parts[part] = take(parts[part], ROWS + COLUMNS - dim if inputs_first else dim, rescaled(index, together))
    if dim == COLUMNS and "groups" in parts:  # numbered anew, so that they can still be checked
        parts["groups"] = parts["groups"][index] - index // group + torch.arange(len(index), device="cpu") // group
    shape = (len(index), stored.shape[1]) if dim == ROWS else (stored.shape[0], len(index))
    return stored.decode(replace(stored, shape=shape), parts)


def _bytes_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.flatten().contiguous().view(dtype).view(*tensor.shape[:-1], -1)
