"""The Triton kernel for packed products and experts: its own source in the interpreter, and what it reads."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

import spanwise
from packings import ALL_PACKINGS, GGUF_PACKINGS, PACKINGS, by_definition, ragged_width, random_packed, stored_bytes
from spanwise import verify
from spanwise.kernels.packed import cuda, tiling
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.packed.layout import Packing
from spanwise.kernels.packed.routing import Routing

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
KERNEL = TritonProduct()


@pytest.fixture
def rig():
    with spanwise.simulate("RTX3090", real_kernels=True) as rig:
        yield rig


def on_card(matrix):
    return matrix.cuda() if isinstance(matrix, torch.Tensor) else matrix.map(torch.Tensor.cuda)


def assert_product(matrix, count, dtype):
    inputs = torch.randn(count, matrix.columns).to(dtype)
    actual = KERNEL.product(inputs.cuda(), on_card(matrix)).cpu()
    assert actual.dtype == dtype
    assert verify.matches(actual, inputs.float() @ by_definition(matrix).T, dtype)


def assert_experts(stack, weights, chosen, dtype, by_pair=False):
    inputs = torch.randn(chosen.numel() if by_pair else len(chosen), weights.shape[-1]).to(dtype)
    actual = KERNEL.experts_product(inputs.cuda(), on_card(stack), Routing(chosen.cuda(), len(weights))).cpu()
    given = Routing(chosen, len(weights)).for_each_pair(inputs).float()
    assert verify.matches(actual, (weights[chosen.flatten()].float() @ given[..., None])[..., 0], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("packing", PACKINGS)
def test_each_packing_with_sizes_that_end_inside_a_tile(rig, packing, dtype):
    assert_product(random_packed(PACKINGS[packing], (70, 200)), 3, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", GGUF_PACKINGS)
def test_each_gguf_type_in_experts(rig, name, dtype):
    stack = random_packed(GGUF_PACKINGS[name], (2, 20, ragged_width(GGUF_PACKINGS[name], 544)))
    assert_experts(stack, by_definition(stack), torch.tensor([[1]]), dtype)


@pytest.mark.parametrize(("name", "dtype"), [("Q4_K", torch.bfloat16), ("Q6_K", torch.float16)])
def test_k_quants_stay_near_one_rounding(rig, name, dtype):
    """As in a real file, the mins centre the weights. Q6_K's scales are often below float16's normal numbers."""
    matrix = random_packed(GGUF_PACKINGS[name], (16, 256))
    if matrix.packing.mins:
        matrix.scales[:, 1::2], matrix.super_scales[:, 1] = matrix.scales[:, ::2], 7.4 * matrix.super_scales[:, 0]
    else:
        matrix = matrix._replace(super_scales=torch.full((16, 1), 2e-7))
    exact = by_definition(matrix)[:, :128]
    weights = KERNEL.product(torch.eye(128, 256, dtype=dtype).cuda(), on_card(matrix)).cpu().T
    assert (weights - exact).norm() < 1.6 * (exact.to(dtype) - exact).norm()


def test_types_that_stay_in_blocks_are_declined(rig):
    matrix = Packing("blocks", block_type="Q2_K").empty((8, 256), torch.device("cuda"))
    assert not any(kernel.runs(matrix, torch.float16) for kernel in (KERNEL, cuda.ON_TENSOR_CORES))


@pytest.mark.parametrize("packing", ["4bit", "act-order", "mxfp4"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_4_bit_weights_are_the_plain_paths_to_the_bit(rig, packing, dtype):
    matrix = random_packed(PACKINGS[packing], (16, 32))
    if matrix.scales.is_floating_point():
        matrix = matrix._replace(scales=matrix.scales.to(dtype))
    weights = KERNEL.product(torch.eye(32, dtype=dtype).cuda(), on_card(matrix)).cpu().T
    assert torch.equal(weights, by_definition(matrix).to(dtype))


@pytest.mark.parametrize("count", [*KERNEL.proof_rows[1:], 130])
def test_each_tile_with_split_columns(rig, count):
    assert_product(random_packed(PACKINGS["act-order"], (40, 640)), count, torch.bfloat16)
    assert rig.interpreted["add_splits"] == 1


@pytest.mark.parametrize(
    ("packing", "count", "columns"), [("act-order", 1, 2560), ("fp8-blocks", 2, 512), ("Q6_K", 1, 1024)]
)
def test_folded_columns(rig, packing, count, columns):
    tile = tiling.tile_product(count, 20, columns, ALL_PACKINGS[packing].bits, torch.float16, 82).tile
    assert tile.folds > 1
    assert_product(random_packed(ALL_PACKINGS[packing], (20, columns)), count, torch.float16)


@pytest.mark.parametrize(("packing", "tokens"), [("act-order", 1), ("8bit", 2), ("mxfp4", 11), ("fp8-blocks", 40)])
def test_packed_experts_of_which_one_is_crowded_and_some_unused(rig, packing, tokens):
    stack = random_packed(PACKINGS[packing], (9, 50, 544 if tokens <= 2 else 96))
    chosen = torch.stack((torch.full((tokens,), 7), torch.arange(tokens) % 3 * 2), 1)
    assert_experts(stack, by_definition(stack), chosen, torch.float16, by_pair=tokens == 11)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_full_size_experts(rig, dtype, is_transposed):
    stack = torch.randn(3, 72, 70).to(dtype)
    stack = stack.mT if is_transposed else stack
    assert_experts(stack, stack, torch.tensor([[2, 0], [1, 2]]), dtype)


@pytest.mark.parametrize(("tokens", "has_experts", "matrices"), [(64, False, 1), (129, False, 2), (20, True, 4)])
def test_the_simulator_counts_the_weights_that_the_kernel_loads(rig, monkeypatch, tokens, has_experts, matrices):
    """Here the experts' tile has 16 inputs, so each of the two chosen is read twice. No load leaves its tensor."""
    stack, loads = on_card(random_packed(PACKINGS["4bit"], (8, 128, 256))), []
    inputs, routing = torch.randn(tokens, 256).half().cuda(), Routing(torch.tensor([[1, 6]] * tokens).cuda(), 8)
    operands, load = (stack.codes, stack.scales, inputs, *routing.by_expert), interpreter._interpreter.load
    spy = SimpleNamespace(**vars(interpreter._interpreter))
    spy.load = lambda places, mask, *rest: loads.append(places[mask]) or load(places, mask, *rest)
    monkeypatch.setattr(interpreter, "_interpreter", spy)
    rig.start_roofline()
    output = KERNEL.experts_product(inputs, stack, routing) if has_experts else KERNEL.product(inputs, stack.select(7))
    output.cpu()
    places = np.concatenate(loads)
    inside = [((places >= each.data_ptr()) & (places < each.data_ptr() + each.nbytes)).sum() for each in operands]
    assert (inside[0], sum(inside)) == (matrices * stack.codes[0].nbytes, len(places))
    others = inputs.nbytes + output.nbytes + has_experts * sum(each.nbytes for each in routing.by_expert)
    assert rig.bytes_moved[0]["packed_product"] == inside[0] + matrices * stack.scales[0].nbytes + others


@pytest.mark.parametrize(("card", "expands"), [("RTX3090", True), ("H100", False)])
def test_a_long_chunk_goes_to_cublas_where_expanding_takes_a_small_share(card, expands, monkeypatch):
    monkeypatch.setattr("spanwise.kernels.packed.gpu._SMALL", 0)
    with spanwise.simulate(card) as rig:
        for count in (256, 1024):
            rig.start_roofline()
            assert_product(random_packed(PACKINGS["4bit"], (32, 64)), count, torch.bfloat16)
            assert ("expand_packed" in rig.kernels[0]) == (expands and count == 1024)


def test_the_simulator_counts_every_plane(rig):
    matrix, inputs = on_card(random_packed(GGUF_PACKINGS["Q5_K"], (8, 256))), torch.randn(1, 256).half().cuda()
    rig.start_roofline()
    output = KERNEL.product(inputs, matrix).cpu()
    assert rig.bytes_moved[0]["packed_product"] == stored_bytes(matrix) + inputs.nbytes + output.nbytes


def test_inputs_of_another_width_are_refused(rig):
    with pytest.raises(RuntimeError, match="64 columns"):
        KERNEL.product(torch.ones(1, 64).cuda(), on_card(random_packed(PACKINGS["4bit"], (8, 32))))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_proof_takes_every_tile(dtype):
    def tiles(counts, experts):
        return {tiling.tile_product(count, 64, 64, 4, dtype, 82, experts).tile for count in counts}

    every = set(tiling.FLOAT32_TILES if dtype == torch.float32 else tiling.TILES)
    assert tiles(KERNEL.proof_rows, 0) == tiles([2 * tokens for tokens in KERNEL.proof_tokens[1:]], 2) == every


@pytest.mark.parametrize("processors", [28, 82, 132])
@pytest.mark.parametrize("shape", [(1024, 5120), (1024, 4096), (5120, 17408), (17408, 5120)])
def test_decode_fills_the_card_and_reads_the_weights_once(shape, processors):
    for count in range(1, 65):
        of_inputs, of_rows, splits = tiling.tile_product(count, *shape, 4, torch.bfloat16, processors).grid
        assert of_inputs == 1
        assert of_rows * splits >= 0.95 * processors
