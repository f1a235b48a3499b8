"""A fast kernel runs only where it has matched the plain path."""

import copy

import pytest
import torch
from torch import nn

import spanwise
from packings import PACKINGS, by_definition, random_packed
from spanwise.kernels.packed.cuda import CudaProduct
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.quantization.layers.experts import is_experts, pack_experts, stack_shapes
from spanwise.quantization.layers.fast_paths import enable_fast_paths, kernels_in_use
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
        assert kernels_of(spanwise.load(llama_folder, **options)[0]) == {(0, CudaProduct), (1, TritonProduct)}
        assert {kind for _, kind in kernels_of(spanwise.load(llama_folder, enforce_eager=True, **options)[0])} == {
            type(None)
        }


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda result: result.index_fill(1, torch.tensor([3], device="cuda"), 0), "wrong numbers"),
        (lambda result: result if len(result) < 17 else result * 1.01, "wrong numbers"),
        (lambda result: result if len(result) < 49 else result * 1.01, "wrong numbers"),
        (lambda result: result if len(result) != 9 else result * 1.01, "wrong numbers"),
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


def test_a_layer_follows_a_parameter_that_is_replaced():
    with spanwise.simulate("RTX3090"), torch.no_grad():
        (layer, _), inputs = packed_layer("cuda"), torch.randn(2, 3, 128).cuda()
        enable_fast_paths(layer)
        before = layer(inputs)
        layer.scales = nn.Parameter(2 * layer.scales, requires_grad=False)
        assert torch.equal(layer(inputs), 2 * before)


def last_experts(model):
    return [module for module in model.modules() if is_experts(module)][-1]


def routed_inputs(model, tokens, experts):
    chosen = torch.rand(tokens, experts).topk(2).indices
    return torch.randn(tokens, model.config.hidden_size), chosen, torch.rand(tokens, 2)


@pytest.mark.parametrize(("family", "is_packed"), [("qwen3_moe", True), ("qwen3_moe", False), ("gpt_oss", False)])
@torch.no_grad()
def test_a_prefill_of_experts_never_waits_and_its_launches_are_fixed(monkeypatch, family, is_packed):
    """gpt-oss has biases, and transposed weights. The packed gate and up are stored apart."""
    monkeypatch.setattr("spanwise.quantization.layers.experts.ROUTED_TOKENS", 100)
    plain = last_experts(model := shrunken.build(family, "text")[0])
    for weight in plain.parameters():
        weight.normal_(std=0.1)
    if is_packed:
        (count, rows, columns), down = stack_shapes(plain)
        gate, up = (random_packed(PACKINGS[name], (count, rows // 2, columns)) for name in ("4bit", "act-order"))
        pack_experts(plain, [gate, up, random_packed(PACKINGS["8bit"], down)])
    with spanwise.simulate("RTX3090") as rig:
        fast, costs = copy.deepcopy(plain).cuda(), []
        assert enable_fast_paths(fast) == []
        for tokens, experts in ((70, 2), (100, 4), (130, 4)):
            routed = routed_inputs(model, tokens, experts)
            on_gpu = [each.cuda() for each in routed]
            before = rig.syncs, rig.launches
            actual = fast(*on_gpu)
            costs.append((rig.syncs - before[0], rig.launches - before[1]))
            torch.testing.assert_close(actual.cpu(), plain(*routed))
        assert costs[0] == costs[1]
        assert [waits for waits, _ in costs] == [0, 0, 0]


def test_full_size_experts_leave_the_kernel_to_train_or_when_told_to(tmp_path):
    shrunken.build("qwen3_moe", "text")[0].save_pretrained(tmp_path)
    with spanwise.simulate("RTX3090") as rig:
        assert not kernels_in_use(spanwise.load(tmp_path, experts_implementation="grouped_mm")[0])
        model, _ = spanwise.load(tmp_path, dtype="float32")
        assert kernels_in_use(model) == {(TritonProduct.name, "cuda:0")}
        experts, routed = last_experts(model), [each.cuda() for each in routed_inputs(model, 3, 4)]
        experts(*routed).sum().backward()
        assert experts.down_proj.grad.any()
        assert not kernels_in_use(copy.deepcopy(experts))
        assert "forward" not in vars(experts._replicate_for_data_parallel())
        model.set_experts_implementation("eager")
        rig.start_roofline()
        with torch.no_grad():
            experts(*routed).cpu()
        assert "packed_product" not in rig.kernels[0]


@pytest.mark.parametrize("part", ["codes", "scales", "zeros"])
@torch.no_grad()
def test_a_replaced_parameter_may_have_any_strides(part):
    with spanwise.simulate("RTX3090"):
        (layer, weights), inputs = packed_layer("cuda", PACKINGS["act-order"], (64, 256)), torch.randn(1, 256)
        assert enable_fast_paths(layer) == []
        setattr(layer, part, nn.Parameter(getattr(layer, part).T.contiguous().T, requires_grad=False))
        torch.testing.assert_close(layer(inputs.cuda()).cpu(), inputs @ weights.T)


@torch.no_grad()
def test_a_layer_that_has_moved_refuses_inputs_on_its_old_gpu():
    with spanwise.simulate("RTX3090,RTX3090"):
        layer, _ = packed_layer("cuda:0")
        enable_fast_paths(layer)
        with pytest.raises(RuntimeError, match="on one GPU"):
            layer.to("cuda:1")(torch.ones(1, 128, device="cuda:0"))


def test_a_kernel_that_adds_the_bias_is_proved_with_one(monkeypatch):
    right = CudaProduct.product
    monkeypatch.setattr(CudaProduct, "product", lambda kernel, inputs, matrix, bias=None: right(kernel, inputs, matrix))
    with spanwise.simulate("T4"):
        assert ["wrong numbers" in note.message for note in enable_fast_paths(packed_layer("cuda")[0])] == [True]


@torch.no_grad()
def test_one_expert_of_a_stack_takes_only_the_product_that_was_proved(monkeypatch):
    """As when a layer's other stack has no kernel."""
    monkeypatch.setattr(TritonProduct, "product", no_compiler)
    stack, holder, inputs = random_packed(PACKINGS["act-order"], (3, 64, 128)), PackedMatrix(), torch.randn(5, 128)
    with spanwise.simulate("RTX3090"):
        holder.hold(stack.map(torch.Tensor.cuda), torch.float32)
        assert enable_fast_paths(holder) == []
        torch.testing.assert_close(holder.product(inputs.cuda(), expert=1).cpu(), inputs @ by_definition(stack)[1].T)
