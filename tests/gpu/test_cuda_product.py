"""Packed products and experts in CUDA C, against the plain path on the CPU and against the roofline."""

import pytest
import torch

from gpu.products import assert_experts_match, assert_matches, assert_skips_absent_experts, on_card, random_rows
from packings import ALL_PACKINGS, PACKINGS, ragged_width, random_packed, stored_bytes
from spanwise.kernels.packed import cuda, plain
from spanwise.kernels.packed.routing import Routing

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["tensor cores", "float32 cores"])
def kernel(request, best_dtype):
    kernel = cuda.ON_TENSOR_CORES if request.param == "tensor cores" else cuda.ON_FLOAT32_CORES
    if not kernel.runs(on_card(random_packed(PACKINGS["4bit"], (8, 32))), getattr(torch, best_dtype)):
        pytest.skip("the card has no tensor cores")
    return kernel


@pytest.mark.parametrize("packing", ALL_PACKINGS)
def test_each_packing(kernel, packing, best_dtype, simulated):
    """The sizes end inside a tile."""
    if simulated and packing not in (*PACKINGS, "Q4_K"):
        pytest.skip("each variant takes the simulator a second to compile, and tests/kernels has the others")
    stack = random_packed(
        ALL_PACKINGS[packing], (4, 21 if simulated else 203, ragged_width(ALL_PACKINGS[packing], 1056))
    )
    matrix = stack.select(1)
    for count in kernel.proof_rows[-1:] if simulated else kernel.proof_rows:
        inputs = random_rows(count, stack.columns, best_dtype)
        assert_matches(kernel.product(on_card(inputs), on_card(matrix)), plain.product(inputs.float(), matrix))
        assert_experts_match(kernel, stack, stack, inputs)
    assert_matches(cuda.expand(on_card(matrix), inputs.dtype), matrix.expand(torch.float32))


@pytest.mark.parametrize("tokens", [1, 19])
def test_experts_that_another_rank_has_are_skipped(kernel, best_dtype, tokens):
    stack, inputs = random_packed(PACKINGS["4bit"], (4, 21, 1056)), random_rows(tokens, 1056, best_dtype)
    assert_skips_absent_experts(kernel, stack, inputs)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_full_size_experts(kernel, is_transposed, best_dtype):
    stack = random_rows(4 * 72, 136, best_dtype).view(4, 72, 136)
    stack = stack.mT if is_transposed else stack
    for count in (1, 35):
        assert_experts_match(kernel, stack, stack.float(), random_rows(count, stack.shape[-1], best_dtype))


@pytest.mark.parametrize("count", [1, 4, 16, 64, 256, 512])
@pytest.mark.parametrize(("packing", "rows"), [("4bit", 1024), ("4bit", 17408), ("8bit", 17408), ("Q4_K", 17408)])
def test_the_speed_of_a_layer(kernel, against_roofline, simulated, best_dtype, packing, rows, count):
    rows, columns = (rows // 512, ALL_PACKINGS[packing].super_group or 64) if simulated else (rows, 5120)
    matrix = on_card(random_packed(ALL_PACKINGS[packing], (rows, columns)))
    inputs = on_card(random_rows(count, columns, best_dtype))
    assert_matches(kernel.product(inputs, matrix), plain.product(inputs, matrix))
    moved = stored_bytes(matrix) + 2 * count * (rows + columns)
    title = f"{kernel.name}, {packing}, {count} by {columns} by {rows}"
    against_roofline(title, lambda: kernel.product(inputs, matrix), moved, 2 * count * rows * columns, best_dtype)


@pytest.mark.parametrize("tokens", [1, 16, 256])
def test_the_speed_of_4_bit_experts(kernel, against_roofline, simulated, best_dtype, tokens):
    experts, rows, columns = (16, 32, 64) if simulated else (128, 1536, 2048)
    stack = on_card(random_packed(PACKINGS["4bit"], (experts, rows, columns)))
    inputs, chosen = on_card(random_rows(tokens, columns, best_dtype)), torch.rand(tokens, experts).topk(8).indices
    stored = (stack.codes.nbytes + stack.scales.nbytes) * len(chosen.unique()) // experts
    routing, flops = Routing(on_card(chosen), experts), 2 * chosen.numel() * rows * columns
    assert_matches(kernel.experts_product(inputs, stack, routing), plain.experts_product(inputs, stack, routing))
    title = f"{kernel.name}, 4bit, 8 of {experts} experts, {tokens} by {columns} by {rows}"
    moved = stored + 2 * tokens * (8 * rows + columns)
    against_roofline(title, lambda: kernel.experts_product(inputs, stack, routing), moved, flops, best_dtype)
