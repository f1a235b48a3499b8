"""A fast kernel runs only where it has matched the plain path."""

import pytest
import torch
from torch import nn

import spanwise
from packings import PACKINGS, by_definition, random_packed
from spanwise.kernels.packed.before_ampere import BitsAndBytesGemv
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.quantization.layers.fast_paths import enable_fast_paths
from spanwise.quantization.layers.linear import PackedLinear
from spanwise.quantization.layers.matrix import PackedMatrix
from support import shrunken


def packed_layer(device, packing=PACKINGS["4bit"], shape=(64, 128)):
    matrix = random_packed(packing, shape)
    layer = nn.Linear(shape[1], shape[0], bias=False, device="meta")
    return PackedLinear.convert(layer, matrix.map(lambda tensor: tensor.to(device))), by_definition(matrix)


def kernels_of(model):
    holders = (module for module in model.modules() if isinstance(module, PackedMatrix))
    return {(holder.codes.get_device(), type(holder.fast_path and holder.fast_path.kernel)) for holder in holders}


def test_each_card_gets_what_it_can_run(llama_folder):
    with spanwise.simulate("T4,RTX3090"):
        options = {"device_map": {"": 0, "model.layers.7": 1}, "quantize": "4bit"}
        assert kernels_of(spanwise.load(llama_folder, **options)[0]) == {(0, type(None)), (1, TritonProduct)}
        assert {kind for _, kind in kernels_of(spanwise.load(llama_folder, enforce_eager=True, **options)[0])} == {
            type(None)
        }


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["4bit", "act-order"])
def test_a_card_before_ampere_uses_bitsandbytes(packing):
    with spanwise.simulate("T4") as rig:
        layer, weights = packed_layer("cuda", PACKINGS[packing], (1032, 1024))
        assert enable_fast_paths(layer) == []
        assert kernels_of(layer) == {(0, BitsAndBytesGemv)}
        inputs = torch.randn(3, 1024)
        on_gpu, waits = inputs.cuda(), rig.syncs
        outputs = layer(on_gpu)
        assert rig.syncs == waits
        torch.testing.assert_close(outputs.cpu(), inputs @ weights.T, rtol=1e-4, atol=1e-4)


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda result: result.index_fill(1, torch.tensor([3], device="cuda"), 0), "wrong numbers"),
        (lambda result: result if len(result) < 17 else result * 1.01, "wrong numbers"),
        (lambda result: result if len(result) < 49 else result * 1.01, "wrong numbers"),
        (lambda result: result if len(result) != 2 else result * 1.01, "wrong numbers"),
        (lambda result: result * torch.nan, "wrong numbers"),
        (no_compiler, "C compiler"),
    ],
)
def test_a_kernel_that_fails_is_not_used(monkeypatch, fault, words):
    right = TritonProduct.product
    monkeypatch.setattr(TritonProduct, "product", lambda *args: fault(right(*args)))
    with spanwise.simulate("RTX3090"):
        layer, weights = packed_layer("cuda")
        (note,) = enable_fast_paths(layer)
        assert (note.severity, words in note.message) == ("note", True)
        inputs = torch.randn(20, 128)
        torch.testing.assert_close(layer(inputs.cuda()).cpu(), inputs @ weights.T)


def test_a_kernel_that_kills_the_context_is_named(monkeypatch):
    with spanwise.simulate("RTX3090") as rig:
        monkeypatch.setattr(TritonProduct, "product", lambda *_: rig.fail_assertion("kernel", "false"))
        with pytest.raises(spanwise.SpanwiseError, match=r"(?s)Triton kernel made cuda:0 unusable.*--enforce-eager"):
            enable_fast_paths(packed_layer("cuda")[0])


@pytest.mark.parametrize("hardware", ["T4", "RTX3090"])
@torch.no_grad()
def test_decoding_reads_only_the_chosen_experts_and_never_waits(tmp_path, hardware):
    shrunken.build("qwen3_moe", "text")[0].save_pretrained(tmp_path)
    with spanwise.simulate(hardware) as rig:
        model, _ = spanwise.load(tmp_path, quantize="4bit")
        experts = model.model.layers[-1].mlp.experts
        for stack in experts.stacks:
            stack.scales[1] = torch.nan
        hidden, chosen = torch.randn(3, model.config.hidden_size).cuda(), torch.tensor([[0, 2]] * 3).cuda()
        shares, waits = torch.ones(3, 2).cuda(), rig.syncs
        result = experts(hidden, chosen, shares)
        assert rig.syncs == waits
        assert result.isfinite().all()
