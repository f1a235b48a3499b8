"""The Triton kernel for packed products and experts, against the plain path on the CPU and against the roofline."""

import pytest
import torch

from gpu.products import assert_experts_match, assert_matches, assert_skips_absent_experts, on_card, random_rows
from packings import ALL_PACKINGS, GGUF_PACKINGS, PACKINGS, ragged_width, random_packed, stored_bytes
from spanwise.kernels.packed import plain
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.packed.routing import Routing

pytestmark = pytest.mark.gpu


@pytest.fixture
def kernel():
    if not TritonProduct().runs(on_card(random_packed(PACKINGS["4bit"], (8, 32))), torch.float16):
        pytest.skip("it needs Triton, and Ampere or newer")
    return TritonProduct()


@pytest.mark.parametrize("packing", PACKINGS)
def test_triton(kernel, packing, dtype):
    """The sizes end inside a tile."""
    stack = random_packed(PACKINGS[packing], (8, 200, 1100))
    for count in (1, 70):
        inputs = random_rows(count, 1100, dtype)
        actual = kernel.product(on_card(inputs), on_card(stack).select(1))
        assert_matches(actual, plain.product(inputs.float(), stack.select(1)))
    assert_experts_match(kernel, stack, stack, inputs[:19])


@pytest.mark.parametrize("packing", GGUF_PACKINGS)
def test_gguf_types(kernel, packing, dtype, simulated):
    """One input takes a folded tile where the columns allow it, and most sizes end inside a tile."""
    columns = ragged_width(GGUF_PACKINGS[packing], 288 if simulated else 1100)
    stack = random_packed(GGUF_PACKINGS[packing], (8, 20 if simulated else 200, columns))
    for count in (1,) if simulated else (1, 70):
        inputs = random_rows(count, columns, dtype)
        actual = kernel.product(on_card(inputs), on_card(stack).select(1))
        assert_matches(actual, plain.product(inputs.float(), stack.select(1)))
    assert_experts_match(kernel, stack, stack, inputs[:19])


@pytest.mark.parametrize("tokens", [1, 19])
def test_experts_that_another_rank_has_are_skipped(kernel, dtype, tokens):
    stack, inputs = random_packed(PACKINGS["4bit"], (8, 200, 1100)), random_rows(tokens, 1100, dtype)
    assert_skips_absent_experts(kernel, stack, inputs)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_full_size_experts(kernel, is_transposed, dtype):
    stack = random_rows(8 * 208, 320, dtype).view(8, 208, 320)
    stack = stack.mT if is_transposed else stack
    for count in (1, 70):
        assert_experts_match(kernel, stack, stack.float(), random_rows(count, stack.shape[-1], dtype))


@pytest.mark.parametrize("count", [1, 16, 32, 64, 256, 1024])
@pytest.mark.parametrize("rows", [1024, 5120, 17408])
def test_the_speed_of_a_4_bit_layer(kernel, against_roofline, simulated, best_dtype, rows, count):
    rows, columns = (rows // 128, 512) if simulated else (rows, 5120)
    matrix = on_card(random_packed(PACKINGS["4bit"], (rows, columns)))
    inputs = on_card(random_rows(count, columns, best_dtype))
    assert_matches(kernel.product(inputs, matrix), plain.product(inputs, matrix).cpu())
    moved, flops = stored_bytes(matrix) + 2 * count * (rows + columns), 2 * count * rows * columns
    title = f"Triton, 4 bits, {count} by {columns} by {rows}"
    against_roofline(title, lambda: kernel.product(inputs, matrix), moved, flops, best_dtype)


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize("packing", ["Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q8_0", "mxfp4"])
def test_the_speed_of_gguf_types(kernel, against_roofline, simulated, best_dtype, packing, count):
    rows, columns = (8, 256) if simulated else (17408, 5120)
    matrix = on_card(random_packed(ALL_PACKINGS[packing], (rows, columns)))
    inputs = on_card(random_rows(count, columns, best_dtype))
    assert_matches(kernel.product(inputs, matrix), plain.product(inputs, matrix).cpu())
    moved, flops = stored_bytes(matrix) + 2 * count * (rows + columns), 2 * count * rows * columns
    title = f"Triton, {packing}, {count} by {columns} by {rows}"
    against_roofline(title, lambda: kernel.product(inputs, matrix), moved, flops, best_dtype)


@pytest.mark.parametrize("tokens", [1, 256])
def test_the_speed_of_4_bit_experts(kernel, against_roofline, simulated, best_dtype, tokens):
    experts, rows, columns = (16, 32, 64) if simulated else (128, 1536, 2048)
    stack = on_card(random_packed(PACKINGS["4bit"], (experts, rows, columns)))
    inputs, chosen = on_card(random_rows(tokens, columns, best_dtype)), torch.rand(tokens, experts).topk(8).indices
    moved = stored_bytes(stack) * len(chosen.unique()) // experts + 2 * tokens * (8 * rows + columns)
    routing, flops = Routing(on_card(chosen), experts), 2 * chosen.numel() * rows * columns
    assert_matches(kernel.experts_product(inputs, stack, routing), plain.experts_product(inputs, stack, routing).cpu())
    title = f"Triton, 4 bits, 8 of {experts} experts, {tokens} by {columns} by {rows}"
    against_roofline(title, lambda: kernel.experts_product(inputs, stack, routing), moved, flops, best_dtype)


def test_the_plain_path(dtype):
    for packing in PACKINGS.values():
        inputs, matrix = random_rows(70, 1100, dtype), random_packed(packing, (200, 1100))
        assert_matches(plain.product(on_card(inputs), on_card(matrix)), plain.product(inputs.float(), matrix))
