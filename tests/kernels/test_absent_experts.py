"""A rank's shard of a layer's experts, whose tokens also choose experts that other ranks have."""

import pytest
import torch

import spanwise
from ggml_blocks import random_rows
from packings import PACKINGS, random_packed
from spanwise import verify
from spanwise.kernels.packed import cuda, plain
from spanwise.kernels.packed.blocks import CpuBlocks, CudaBlocks
from spanwise.kernels.packed.cpu_product import CpuProduct
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.packed.routing import Routing
from spanwise.quantization.formats.ggml import read_blocks

EXPERTS = ABSENT = 3
each_count = pytest.mark.parametrize("tokens", [1, 3], ids=["unsorted", "sorted"])


def stack_of(kind):
    if kind in PACKINGS:
        return random_packed(PACKINGS[kind], (EXPERTS, 64, 256))
    return read_blocks(kind, random_rows(kind, (EXPERTS, 64, 256)))


def assert_own_pairs_are_right(product, stack, tokens, dtype, device="cpu"):
    inputs, chosen = torch.randn(tokens, 256).to(dtype), torch.tensor([[ABSENT, 2], [0, ABSENT], [ABSENT] * 2])[:tokens]
    routing = Routing(chosen.to(device), EXPERTS, is_shard=True)
    actual = product(inputs.to(device), stack.map(lambda each: each.to(device)), routing).cpu()
    token, choice = (chosen != ABSENT).nonzero().T
    expected = plain.expand_whole(stack, torch.float32)[chosen[token, choice]] @ inputs[token, :, None].float()
    assert verify.matches(actual[2 * token + choice], expected[..., 0], dtype)


@each_count
@pytest.mark.parametrize(
    ("product", "kind"),
    [
        (plain.experts_product, "4bit"),
        (plain.gathered_product, "act-order"),
        (CpuProduct(torch.bfloat16).experts_product, "4bit"),
        (CpuBlocks().experts_product, "IQ3_S"),
    ],
    ids=["plain", "gathered", "C", "blocks"],
)
def test_on_the_cpu(product, kind, tokens):
    assert_own_pairs_are_right(product, stack_of(kind), tokens, torch.bfloat16)


@each_count
@pytest.mark.parametrize(
    ("card", "kernel", "kind", "dtype"),
    [
        ("RTX3090", TritonProduct(), "4bit", torch.float16),
        ("T4", cuda.ON_TENSOR_CORES, "4bit", torch.float16),
        ("P40", CudaBlocks(), "IQ3_S", torch.float32),
    ],
    ids=["Triton", "CUDA C", "blocks"],
)
def test_a_gpu_reads_nothing_for_them(card, kernel, kind, dtype, tokens):
    stack = stack_of(kind)
    with spanwise.simulate(card, real_kernels=True) as rig:
        assert_own_pairs_are_right(kernel.experts_product, stack, tokens, dtype, "cuda")
        routing = Routing(torch.full((tokens, 2), ABSENT).cuda(), EXPERTS, is_shard=True)
        given = torch.randn(tokens, 256).to(dtype).cuda(), stack.map(torch.Tensor.cuda), routing
        rig.start_roofline()
        kernel.experts_product(*given)
    assert rig.bytes_moved[0].total() < stack.codes[0].nbytes
