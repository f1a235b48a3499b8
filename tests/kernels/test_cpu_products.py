"""The products in C, for this processor, for one with only AVX2, and for one with neither."""

import copy
import platform

import pytest
import torch
from torch import nn

from packings import GGUF_PACKINGS, PACKINGS, by_definition, random_packed
from spanwise import verify
from spanwise.kernels.packed import cpu, cpu_product
from spanwise.kernels.packed.cpu_product import CpuProduct
from spanwise.kernels.packed.layout import Packing
from spanwise.kernels.packed.routing import Routing
from spanwise.quantization.layers.fast_paths import enable_fast_paths, kernels_in_use

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
KERNEL = CpuProduct(BF16, FP16, FP32)
HAS_AVX2 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT"
EXPERTS, ROWS, COLUMNS = 3, 101, 1190  # no size is a multiple of a vector, a panel or a group
FP8_BLOCKS = Packing("fp8", 128, FP32, block_rows=48)


@pytest.fixture
def processor(request, monkeypatch):
    if request.param and not HAS_AVX2:
        pytest.skip("this isn't an x86 with AVX2")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", request.param)
    cpu_product._compiled.cache_clear()
    yield
    cpu_product._compiled.cache_clear()


def assert_products(stack, weights, dtype, tolerance):
    """`weights` is what the stack means. The counts take every variant, and more than one batch and round."""
    is_packed, bias = not torch.is_tensor(stack), torch.randn(ROWS).to(dtype)
    for count in (1, 2, 3, 7, 16, 41, 530):
        inputs, chosen = torch.randn(count, weights.shape[-1]).to(dtype), torch.randint(EXPERTS, (count, 2))
        expected = torch.einsum("tc,erc->ter", inputs.float(), weights)
        routed = KERNEL.experts_product(inputs, stack, Routing(chosen, EXPERTS))
        assert verify.relative_error(routed, expected[torch.arange(count)[:, None], chosen].flatten(0, 1)) < tolerance
        if is_packed:
            actual = KERNEL.bind(stack.select(2))(inputs[None], bias)
        else:
            actual = cpu_product.full_size_linear(inputs[None], stack[2], bias)
        assert verify.relative_error(actual, expected[None, :, 2] + bias) < tolerance


@pytest.mark.parametrize(
    ("processor", "packing", "dtype"),
    [
        ("", PACKINGS["4bit"], BF16),
        ("", PACKINGS["8bit-groups"], FP16),
        ("", FP8_BLOCKS, FP32),
        ("avx2", PACKINGS["act-order"], FP16),
        ("avx2", PACKINGS["mxfp4"], BF16),
        ("avx2", PACKINGS["8bit"], BF16),
        ("default", Packing("uint4", 16, FP16), FP32),
        ("", GGUF_PACKINGS["Q5_K"], BF16),
        ("", GGUF_PACKINGS["NVFP4"], BF16),
        ("avx2", GGUF_PACKINGS["Q6_K"], BF16),
        ("avx2", GGUF_PACKINGS["IQ4_XS"], BF16),
        ("default", GGUF_PACKINGS["Q5_1"], FP32),
    ],
    indirect=["processor"],
)
def test_packed_weights(processor, packing, dtype):
    block = packing.super_group or (32 if packing in GGUF_PACKINGS.values() else 1)
    stack = random_packed(packing, (EXPERTS, ROWS, COLUMNS // block * block))
    assert KERNEL.runs(stack, dtype)
    assert_products(stack, by_definition(stack), dtype, 1e-5 if dtype == FP32 else 0.015)


@pytest.mark.parametrize(
    ("processor", "dtype", "is_transposed"), [("", BF16, False), ("avx2", FP16, True)], indirect=["processor"]
)
def test_full_size_weights(processor, dtype, is_transposed):
    stack = torch.randn(EXPERTS, ROWS, COLUMNS).to(dtype)
    stack = stack.mT.contiguous().mT if is_transposed else stack
    assert_products(stack, stack.float(), dtype, torch.finfo(dtype).eps)


@pytest.mark.parametrize("count", [3, 20])
def test_a_token_is_rounded_by_itself_and_keeps_its_nan(count):
    matrix, inputs = random_packed(PACKINGS["4bit"], (ROWS, COLUMNS)), torch.randn(count, COLUMNS).bfloat16()
    before = KERNEL.product(inputs, matrix)
    inputs[0] *= 1e6
    inputs[1, -1] = torch.nan
    after = KERNEL.product(inputs, matrix)
    assert torch.equal(after[2:], before[2:])
    assert after[1].isnan().all()


def test_wrong_shapes_and_experts_are_refused():
    stack, inputs = random_packed(PACKINGS["4bit"], (EXPERTS, ROWS, COLUMNS)), torch.randn(1, COLUMNS).bfloat16()
    with pytest.raises(RuntimeError, match="can't be multiplied"):
        KERNEL.product(inputs[:, 1:], stack.select(0))
    with pytest.raises(RuntimeError, match="doesn't have"):
        KERNEL.experts_product(inputs, stack, Routing(torch.tensor([[0, EXPERTS + 1]]), EXPERTS))


def test_a_16_bit_layer_is_still_pytorchs_to_train_trace_cast_and_copy():
    layer, inputs = nn.Linear(300, 256, dtype=BF16), torch.randn(2, 5, 300).bfloat16()
    expected = layer(inputs)
    assert (enable_fast_paths(layer), kernels_in_use(layer)) == ([], {(cpu_product.NAME, "cpu")})
    assert layer(inputs).requires_grad
    with torch.no_grad():
        assert verify.matches(layer(inputs), expected, BF16)
        assert verify.matches(torch.vmap(layer)(inputs), expected, BF16)
        assert torch.equal(torch.jit.trace(layer, -inputs, check_trace=False)(inputs), expected)
        assert not kernels_in_use(copy.deepcopy(layer))
        assert verify.matches(layer.float()(inputs.float()), expected, BF16)


def test_without_a_compiler_a_note_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "none"))
    monkeypatch.setattr(cpu, "onednn_has_bfloat16", lambda: False)
    cpu_product._compiled.cache_clear()
    layer = nn.Linear(300, 256, dtype=BF16)
    (note,) = enable_fast_paths(layer)
    assert "no C compiler" in note.message
    assert kernels_in_use(layer) == {("expanding to float32", "cpu")}
