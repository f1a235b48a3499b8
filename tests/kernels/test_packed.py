"""Each product with a packed matrix, against a matrix that is expanded weight by weight."""

import pytest
import torch

from packings import PACKINGS, by_definition, random_packed
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.cpu import CpuFloat32, CpuInt4, CpuInt8
from spanwise.kernels.packed.layout import Packing
from spanwise.kernels.packed.routing import Routing

each_packing = pytest.mark.parametrize("packing", PACKINGS.values(), ids=PACKINGS)


@each_packing
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_weight_is_rounded_once(packing, dtype):
    stack = random_packed(packing, (3, 70, 200))
    assert torch.equal(plain.expand_whole(stack, dtype), by_definition(stack).to(dtype))


@each_packing
@pytest.mark.parametrize("piece", [plain.PIECE, 1])
def test_products_whole_and_in_pieces(packing, piece, monkeypatch):
    monkeypatch.setattr(plain, "PIECE", piece)
    stack = random_packed(packing, (16, 230, 200))
    weights, inputs, experts = by_definition(stack), torch.randn(5, 200), torch.tensor([3, 15, 0, 3, 7])
    torch.testing.assert_close(plain.product(inputs, stack.select(2)), inputs @ weights[2].T)
    gathered = (inputs[:, None] @ weights[experts].mT)[:, 0]
    torch.testing.assert_close(plain.gathered_product(inputs, stack, Routing(experts[:, None], 16)), gathered)
    gradient = torch.randn(5, 230)
    torch.testing.assert_close(plain.input_gradient(gradient, stack.select(2)), gradient @ weights[2])


@pytest.mark.parametrize(
    ("kernel", "packing"),
    [
        (CpuInt4(), Packing("uint4", 32)),
        (CpuInt4(), Packing("uint4", 128, torch.float16, zeros=True, reordered=True)),
        (CpuInt8(), Packing("int8")),
        (CpuFloat32(), PACKINGS["mxfp4"]),
    ],
)
def test_the_cpu_kernels(kernel, packing, monkeypatch):
    monkeypatch.setattr(plain, "PIECE", 1)
    stack = random_packed(packing, (2, 320, 256))
    if not kernel.runs(stack, torch.bfloat16):
        pytest.skip("this CPU has no such kernel")
    weights, inputs = by_definition(stack), torch.randn(5, 256)
    prepared, expected = kernel.prepare(stack), inputs @ weights[1].T
    assert (kernel.product(inputs, prepared.select(1)) - expected).abs().max() < 0.02 * expected.abs().max()
    torch.testing.assert_close(plain.product(inputs, prepared.select(1)), expected)  # whatever the layout now is
    assert torch.equal(plain.expand_whole(prepared, torch.float32), weights)
