"""GGUF's types, held bit for bit to the `gguf` package."""

import gguf
import pytest
import torch

from ggml_blocks import random_rows, reference
from spanwise.quantization.formats import ggml
from spanwise.quantization.formats.ggml import PACKINGS, read_blocks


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
