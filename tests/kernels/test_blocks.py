"""The kernels for the GGUF types that stay in their blocks, on the CPU and on a simulated card."""

import pytest
import torch

import spanwise
from ggml_blocks import random_rows, reference
from spanwise import verify
from spanwise.kernels.packed.blocks import CpuBlocks, CudaBlocks, cuda_kernel
from spanwise.kernels.packed.blocks_decoders import BLOCK_TYPES
from spanwise.kernels.packed.routing import Routing
from spanwise.quantization.formats.ggml import read_blocks
from spanwise.worker.graphs.cpu import CpuGraphPool
from support.sass import compiled

# Both devices compile the same decoders, and the CPU's compiler is slow. Two of these use all that a decoder can.
CASES = [*(("cpu", kind) for kind in ("Q3_K", "IQ3_S", "BF16")), *(("cuda", kind) for kind in BLOCK_TYPES)]


@pytest.fixture(params=["cpu", "cuda"])
def where(request):
    """A kernel and its device."""
    if request.param == "cpu":
        yield CpuBlocks(), "cpu"
    else:
        with spanwise.simulate("P40"):
            yield CudaBlocks(), "cuda"


def stored(kind, shape, device):
    data = random_rows(kind, shape)
    return read_blocks(kind, data).map(lambda tensor: tensor.to(device)), reference(kind, data)


@pytest.mark.parametrize(("where", "kind"), CASES, indirect=["where"])
def test_one_pass_gives_the_packages_weights(where, kind):
    kernel, device = where
    stack, expected = stored(kind, (2, 9, 768), device)
    assert torch.equal(kernel.expand(stack, torch.float32).cpu(), expected)


@pytest.mark.parametrize("count", [1, 11, 33])
def test_a_product(where, count):
    kernel, device = where
    (matrix, weights), order, inputs = stored("IQ3_S", (19, 512), device), torch.randperm(512), torch.randn(count, 512)
    output = kernel.product(inputs.to(device), matrix._replace(order=order.int().to(device)))
    assert verify.matches(output.cpu(), inputs[:, order] @ weights.T, torch.float32)


@pytest.mark.parametrize("count", [1, 11])
def test_a_product_with_floats_of_an_odd_number_of_blocks(where, count):
    kernel, device = where
    (matrix, weights), inputs = stored("BF16", (19, 96), device), torch.randn(count, 96)
    assert verify.matches(kernel.product(inputs.to(device), matrix).cpu(), inputs @ weights.T, torch.float32)


@pytest.mark.parametrize(("tokens", "rows"), [(1, 1), (1, 2), (21, 21), (21, 42), (65, 65)])
def test_experts(where, tokens, rows):
    kernel, device = where
    (stack, weights), inputs = stored("IQ3_S", (5, 19, 256), device), torch.randn(rows, 256)
    chosen = torch.tensor([0, 2, 3, 4])[torch.rand(tokens, 4).argsort()[:, :2]]
    output = kernel.experts_product(inputs.to(device), stack, Routing(chosen.to(device), 5))
    expected = weights[chosen.flatten()] @ inputs.repeat_interleave(2 * tokens // rows, 0)[..., None]
    assert verify.matches(output.cpu(), expected[..., 0], torch.float32)


@pytest.mark.parametrize(("kind", "tokens"), [("Q3_K", 1), ("Q3_K", 8), ("F32", 8)])
def test_nvrtc_keeps_the_largest_blocks_in_registers(kind, tokens):
    assert not compiled(cuda_kernel("product", kind, torch.bfloat16, tokens), (8, 6)).spilled


def test_a_graph_on_the_cpu_holds_a_lookup_and_the_experts():
    (table, _), (stack, _) = stored("IQ2_S", (7, 256), "cpu"), stored("IQ3_S", (5, 19, 256), "cpu")

    def step(ids, chosen):
        return CpuBlocks().experts_product(table.take(ids).expand(torch.float32), stack, Routing(chosen, 5))

    program = CpuGraphPool().record(step, [torch.tensor([0, 1]), torch.tensor([[0, 1], [1, 2]])])
    later = torch.tensor([6, 3]), torch.tensor([[4, 3], [0, 4]])
    assert torch.equal(program(*later), step(*later))
