"""The packed product in CUDA C: its own source on simulated cards, and what NVRTC makes of it."""

import pytest
import torch

import spanwise
from packings import GGUF_PACKINGS, PACKINGS, by_definition, ragged_width, random_packed, stored_bytes
from spanwise import verify
from spanwise.kernels.packed import cuda, plain
from spanwise.kernels.packed.layout import Packing
from spanwise.kernels.packed.routing import Routing
from support.sass import compiled

FLOAT32_CORES, TENSOR_CORES = cuda.ON_FLOAT32_CORES, cuda.ON_TENSOR_CORES
KERNELS = {"P40": FLOAT32_CORES, "V100": TENSOR_CORES, "T4": TENSOR_CORES, "RTX3090": TENSOR_CORES}
ALL_PACKINGS = PACKINGS | {"nvfp4": Packing("fp4", 16, torch.float32)}
half, bfloat16 = torch.float16, torch.bfloat16


def on_gpu(matrix):
    return matrix.cuda() if isinstance(matrix, torch.Tensor) else matrix.map(torch.Tensor.cuda)


@pytest.mark.parametrize(
    ("card", "packing", "dtype", "count"),
    [
        *(("T4", packing, half, 5) for packing in ALL_PACKINGS),
        *(("P40", packing, torch.float32, 3) for packing in ("8bit-groups", "fp8-blocks", "nvfp4")),
        *(("P40", "4bit", half, count) for count in (1, 16, 21)),
        ("T4", "4bit", half, 41),
        ("V100", "4bit", half, 41),
        ("RTX3090", "4bit", bfloat16, 5),
    ],
)
def test_a_product_with_ragged_edges(card, packing, dtype, count):
    matrix = random_packed(ALL_PACKINGS[packing], (139, 1056))
    inputs, bias = torch.randn(1056, count).to(dtype).T, torch.randn(139).to(dtype)
    with spanwise.simulate(card):
        given = on_gpu(matrix)
        assert KERNELS[card].runs(given, dtype)
        output = KERNELS[card].bind(given)(inputs.cuda(), bias.cuda()).cpu()
    assert verify.matches(output, inputs.float() @ by_definition(matrix).T + bias, dtype)


@pytest.mark.parametrize(
    ("card", "name", "dtype"),
    [
        *(("T4", name, half) for name in ("Q5_K", "Q6_K", "IQ4_NL", "NVFP4")),
        *(("P40", name, dtype) for name, dtype in (("Q4_K", half), ("Q5_1", torch.float32), ("IQ4_XS", half))),
    ],
)
def test_gguf_types_in_experts(card, name, dtype):
    stack = random_packed(GGUF_PACKINGS[name], (3, 21, ragged_width(GGUF_PACKINGS[name], 800)))
    inputs, chosen = torch.randn(3, stack.columns).to(dtype), torch.tensor([[2], [1], [2]])
    with spanwise.simulate(card):
        assert KERNELS[card].runs(on_gpu(stack), dtype)
        output = KERNELS[card].experts_product(inputs.cuda(), on_gpu(stack), Routing(chosen.cuda(), 3)).cpu()
    assert verify.matches(output, (by_definition(stack)[chosen[:, 0]] @ inputs.float()[..., None])[..., 0], dtype)


def test_every_plane_is_read_once_by_a_product_and_by_the_expansion():
    matrix, inputs = random_packed(GGUF_PACKINGS["Q5_K"], (256, 1024)), torch.randn(1, 1024).half()
    with spanwise.simulate("T4") as rig:
        given = inputs.cuda(), on_gpu(matrix)
        rig.start_roofline()
        TENSOR_CORES.product(*given)
        assert 1 < rig.bytes_moved[0].total() / stored_bytes(matrix) < 1.3
        weights = cuda.expand(given[1], half).cpu()
        assert 1 <= rig.bytes_moved[0]["expand_packed"] / (stored_bytes(matrix) + weights.nbytes) < 1.05
    assert verify.relative_error(weights, by_definition(matrix)) < torch.finfo(half).eps


def test_small_scales_keep_their_precision_in_float16():
    matrix, inputs = random_packed(PACKINGS["8bit"], (32, 64)), 100 * torch.randn(1, 64).half()
    matrix.scales.mul_(1e-3)
    with spanwise.simulate("T4"):
        output = TENSOR_CORES.product(inputs.cuda(), on_gpu(matrix)).cpu()
    assert verify.matches(output, inputs.float() @ by_definition(matrix).T, half)


@pytest.mark.parametrize(("card", "count"), [("P40", 1), ("T4", 16), ("T4", 33)])
def test_a_small_matrix_fills_the_card_and_its_weights_are_read_once(card, count):
    matrix, inputs = random_packed(PACKINGS["4bit"], (768, 4096)), torch.randn(count, 4096).half()
    with spanwise.simulate(card) as rig:
        given = inputs.cuda(), on_gpu(matrix)
        rig.start_roofline()
        output = KERNELS[card].product(*given)
        moved, launches = rig.bytes_moved[0].total(), rig.kernels[0].total()
        assert verify.matches(output.cpu(), inputs.float() @ by_definition(matrix).T, half)
    assert launches == 2
    assert 1 < moved / (matrix.codes.nbytes + matrix.scales.nbytes) <= (1.3 if count <= 16 else 2)
    assert rig.loads["product", "codes"] == matrix.codes.nbytes * -(-count // 32)


@pytest.mark.parametrize("packing", ["4bit", "act-order", "fp8-blocks"])
def test_a_prefill_expands_in_one_pass(packing, monkeypatch):
    matrix, inputs = random_packed(PACKINGS[packing], (301, 160)), torch.randn(257, 160).half()
    with spanwise.simulate("T4") as rig:
        given = on_gpu(matrix)
        rig.start_roofline()
        weights = cuda.expand(given, half)
        assert rig.bytes_moved[0].total() < 1.05 * (matrix.codes.nbytes + matrix.scales.nbytes + weights.nbytes)
        assert torch.equal(weights.cpu(), matrix.expand(half))
        monkeypatch.setattr(plain, "PIECE", 2**13)
        output = TENSOR_CORES.product(inputs.cuda(), given).cpu()
    assert rig.kernels[0]["expand_packed"] > 2
    assert verify.matches(output, inputs.float() @ by_definition(matrix).T, half)


@pytest.mark.parametrize(
    ("card", "kind", "tokens"),
    [
        ("P40", "4bit", 1),
        ("P40", "4bit", 150),
        ("T4", "act-order", 9),
        ("T4", "fp8-blocks", 9),
        ("T4", "full-size", 9),
        ("T4", "transposed", 9),
        ("P40", "transposed", 9),
    ],
)
def test_experts_take_their_own_tokens_without_a_wait(card, kind, tokens):
    shape = experts, _, columns = 40, 52, 160
    stack = random_packed(PACKINGS[kind], shape) if kind in PACKINGS else torch.randn(shape).half()
    stack = stack.mT.contiguous().mT if kind == "transposed" else stack
    weights, inputs = by_definition(stack) if kind in PACKINGS else stack.float(), torch.randn(tokens, columns).half()
    chosen = torch.cat([torch.full((tokens, 1), 35), torch.randint(0, 34, (tokens, 1))], 1)
    with spanwise.simulate(card) as rig:
        given, routing, waits = (inputs.cuda(), on_gpu(stack)), Routing(chosen.cuda(), experts), rig.syncs
        output = KERNELS[card].experts_product(*given, routing)
        assert rig.syncs == waits
        assert verify.matches(output.cpu(), (weights[chosen] @ inputs.float()[:, None, :, None]).view(-1, 52), half)


def test_each_chosen_expert_is_read_once():
    stack, chosen = random_packed(PACKINGS["4bit"], (16, 256, 1024)), torch.rand(16, 12).topk(2).indices
    with spanwise.simulate("T4") as rig:
        given = torch.randn(16, 1024).half().cuda(), on_gpu(stack), Routing(chosen.cuda(), 16)
        rig.start_roofline()
        TENSOR_CORES.experts_product(*given)
    stored = len(chosen.unique()) * (stack.codes[0].nbytes + stack.scales[0].nbytes)
    assert 1 < rig.bytes_moved[0].total() / stored < 1.3


def test_inputs_of_another_width_are_refused():
    with spanwise.simulate("T4"), pytest.raises(RuntimeError, match="don't suit"):
        TENSOR_CORES.product(torch.ones(1, 32).half().cuda(), on_gpu(random_packed(PACKINGS["4bit"], (8, 64))))


@pytest.mark.parametrize(
    ("packing", "cores", "tokens", "capability", "dtype", "most"),
    [
        ("4bit", "TuringCores", 8, (7, 5), half, 3.3),
        ("4bit", "TuringCores", 8, (12, 0), bfloat16, 5),
        ("4bit", "Float32Cores", 1, (7, 5), half, 5),
        ("4bit", "Float32Cores", 8, (7, 5), half, 13),
        ("Q4_K", "TuringCores", 8, (7, 5), half, 4),
        ("Q6_K", "TuringCores", 8, (7, 5), half, 5),
    ],
)
def test_the_compiled_loop_is_short_and_spills_nothing(packing, cores, tokens, capability, dtype, most):
    weights = cuda.Weights.of(random_packed((PACKINGS | GGUF_PACKINGS)[packing], (8, 256)))
    result = compiled(cuda.product_kernel(weights, dtype, cores, tokens), capability)
    assert not result.spilled
    assert 1 < len(result.loops[0]) / 128 <= most  # a lane's weights in a step
