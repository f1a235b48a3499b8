"""Each kernel for packed products, against the plain path on the CPU."""

import pytest
import torch

from packings import PACKINGS, random_packed
from spanwise import verify
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.before_ampere import BitsAndBytesGemv
from spanwise.kernels.packed.gpu import TritonProduct

pytestmark = pytest.mark.gpu


def on_card(matrix):
    return matrix.map(lambda tensor: tensor.to("cuda:0"))


def inputs_for(matrix, rows, dtype):
    return torch.randn(rows, matrix.columns).to(getattr(torch, dtype))


def assert_matches(actual, expected):
    assert verify.matches(actual.cpu(), expected, actual.dtype), (actual, expected)


@pytest.mark.parametrize("packing", PACKINGS)
def test_triton(packing, dtype):
    """The sizes end inside a tile."""
    kernel, stack = TritonProduct(), random_packed(PACKINGS[packing], (3, 200, 1100))
    if not kernel.runs(on_card(stack), getattr(torch, dtype)):
        pytest.skip("it needs Triton, and Ampere or newer")
    for rows in (1, 19):
        inputs, experts = inputs_for(stack, rows, dtype), torch.randint(3, (rows,))
        single = kernel.product(inputs.to("cuda:0"), on_card(stack).select(1))
        assert_matches(single, plain.product(inputs.float(), stack.select(1)))
        gathered = kernel.product(inputs.to("cuda:0"), on_card(stack), experts.to("cuda:0"))
        assert_matches(gathered, plain.gathered_product(inputs.float(), stack, experts))


def test_the_plain_path(dtype):
    for packing in PACKINGS.values():
        inputs = inputs_for(matrix := random_packed(packing, (200, 1100)), 70, dtype)
        assert_matches(plain.product(inputs.to("cuda:0"), on_card(matrix)), plain.product(inputs.float(), matrix))


def test_bitsandbytes(dtype):
    kernel = BitsAndBytesGemv()
    for packing in ("4bit", "act-order"):
        inputs = inputs_for(matrix := random_packed(PACKINGS[packing], (1100, 1024)), 3, dtype)
        if not kernel.runs(on_card(matrix), inputs.dtype):
            pytest.skip("it needs bitsandbytes 0.50 or newer")
        actual = kernel.product(inputs.to("cuda:0"), kernel.prepare(on_card(matrix)))
        assert_matches(actual, plain.product(inputs.float(), matrix))
