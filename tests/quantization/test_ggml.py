"""GGUF's types, held bit for bit to the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch

from spanwise.quantization.formats import ggml
from spanwise.quantization.formats.ggml import PACKINGS, read_blocks

NEWER = {"Q1_0": (128, 18), "Q2_0": (64, 18), "F8_E4M3": (1, 1)}  # than the package, with their columns and bytes


def reference(kind, data):
    if kind == "F8_E4M3":
        return data.view(torch.float8_e4m3fn).float()
    if kind in NEWER:
        blocks, bits = data.unflatten(-1, (-1, 18)), int(kind[1])
        codes = (blocks[..., 2:, None] >> torch.arange(0, 8, bits) & 2**bits - 1).flatten(-2)
        return ((codes * (3 - bits) - 1) * blocks[..., :2].contiguous().view(torch.float16).float()).flatten(-2)
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


def random_rows(kind, shape):
    """Random bytes for weights of this shape, but for blocks whose weights are huge, tiny or no numbers."""
    columns, size = NEWER.get(kind) or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    count = np.prod(shape) // columns
    blocks = torch.randint(256, (8 * count, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    largest = reference(kind, blocks).abs().amax(1)
    return blocks[(largest < 1e4) & (largest > 1e-30)][:count].view(*shape[:-1], -1)


@pytest.mark.parametrize("kind", PACKINGS)
def test_a_type_has_the_packages_weights_at_its_stored_size(kind, monkeypatch):
    monkeypatch.setattr(ggml, "_PIECE", 5000)
    data = random_rows(kind, (2, 9, 1536))
    stack, expected = read_blocks(kind, data), reference(kind, data)
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(stack.expand(dtype), expected.to(dtype))
    assert torch.equal(read_blocks(kind, data[1, 1::2]).narrow(1, 3).expand(torch.float32), expected[1, 3:7:2])
    assert sum(plane.nbytes for plane in stack.planes if plane is not None) <= 1.03 * data.nbytes
    room = PACKINGS[kind].empty(expected.shape, torch.device("meta"))
    assert room.map(lambda each: (each.shape, each.dtype)) == stack.map(lambda each: (each.shape, each.dtype))
    assert room.expand(torch.float16).shape == expected.shape


def test_every_quantized_type_of_the_package_has_a_reader():
    quantized = {kind.name for kind, (columns, _) in gguf.GGML_QUANT_SIZES.items() if columns > 1}
    assert quantized - PACKINGS.keys() == {"Q8_1", "Q8_K"}  # which only hold activations
