"""A write to a packed weight, by any route, has the effect that it has on a full-size one, or raises."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import spanwise
from spanwise.quantization.layers.experts import is_experts, is_packed, unpack_experts
from spanwise.quantization.layers.fast_paths import enable_fast_paths
from spanwise.quantization.layers.linear import PackedLinear
from spanwise.quantization.rounding import PACKINGS, round_into
from spanwise.utils.versions import TRANSFORMERS_5
from support import shrunken

pytestmark = [pytest.mark.transformers4, pytest.mark.filterwarnings("ignore:a quantized layer's weight")]


def twins(device="cpu", rows=16, columns=32):
    """A packed layer, and a full-size one with the same values."""
    full = nn.Linear(columns, rows, bias=False, device=device).requires_grad_(False)
    matrix = PACKINGS["4bit"].empty(full.weight.shape, full.weight.device)
    round_into(matrix, full.weight, full.weight.device)
    packed = PackedLinear.convert(nn.Linear(columns, rows, bias=False, device=device), matrix)
    full.weight.copy_(packed.weight)
    return packed, full


def through_two_views(layer):
    first, second = layer.weight[0], layer.weight.T
    first.add_(1)
    second.mul_(2)
    first[:3] = 5


def by_an_optimizer(layer):
    layer.weight.requires_grad = True
    with torch.enable_grad():
        layer(torch.ones_like(layer.weight[0])).sum().backward()
    torch.optim.SGD([layer.weight], lr=1).step()


def scripted(weight):
    weight[0].zero_()


WRITES = {
    "a row": lambda layer: layer.weight[0].zero_(),
    "columns of the data": lambda layer: layer.weight.data[:, :3].fill_(1),
    "an item of a row": lambda layer: layer.weight[1].__setitem__(2, 7),
    "the transpose": lambda layer: layer.weight.T.mul_(2),
    "detached": lambda layer: layer.weight.detach()[2:].t().add_(1),
    "flat": lambda layer: layer.weight.view(-1)[::2].data.neg_(),
    "as integers": lambda layer: layer.weight.view(torch.int32).zero_(),
    "a conversion that copies nothing": lambda layer: layer.weight.float().contiguous().to(layer.weight.device).abs_(),
    "a chunk": lambda layer: layer.weight.chunk(2)[1].zero_(),
    "each row": lambda layer: [row.div_(row.norm()) for row in layer.weight],
    "out": lambda layer: torch.mul(layer.weight, 3, out=layer.weight),
    "out, in a view": lambda layer: torch.add(layer.weight[1], layer.weight[2], out=layer.weight[0]),
    "out, of several": lambda layer: torch.aminmax(layer.weight.clone(), dim=0, out=tuple(layer.weight[:2])),
    "a view from the whole": lambda layer: layer.weight[0].copy_(layer.weight[1]).add_(layer.weight.sum()),
    "init of a view": lambda layer: nn.init.constant_(layer.weight[:4], 2),
    "init by keyword": lambda layer: nn.init.eye_(tensor=layer.weight),
    "inplace=True": lambda layer: nn.functional.relu(layer.weight[3], inplace=True),
    "a list": lambda layer: torch._foreach_mul_([layer.weight[0], layer.weight], 2),
    "two views": through_two_views,
    "a state dict": lambda layer: layer.load_state_dict({"weight": layer.weight * 2}, strict=False),
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.flip(0)[:])),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_lands(name):
    for context, device in ((nullcontext, "cpu"), (torch.inference_mode, "cpu"), (lambda: spanwise.simulate("T4"), 0)):
        with context(), torch.no_grad():
            layers = twins(device)
            before = layers[1].weight.clone()
            for layer in layers:
                WRITES[name](layer)
            assert not torch.equal(layers[1].weight, before)
            torch.testing.assert_close(*(layer(torch.eye(32, device=device)) for layer in layers))


@pytest.mark.parametrize(
    "write",
    [
        by_an_optimizer,
        lambda layer: torch.jit.script(scripted)(layer.weight),
        lambda layer: torch.from_dlpack(layer.weight[1]).zero_(),
    ],
)
def test_so_does_one_from_outside_python(write):
    layers = twins()
    for layer in layers:
        write(layer)
    torch.testing.assert_close(*(layer(torch.eye(32)) for layer in layers))


def test_an_array_cannot_be_written():
    packed, _ = twins()
    for array in (packed.weight.numpy(), packed.weight.data[0].cpu().numpy()):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_reading_and_writing_to_copies_leave_it_packed():
    packed, full = twins()
    view = packed.weight.T[1:]
    for each in (view.clone(), copy.deepcopy(view), pickle.loads(pickle.dumps(view)), view * 1, view.double()):
        assert type(each) is torch.Tensor
        assert torch.equal(each, full.weight.T[1:].to(each.dtype))
        each.zero_()
    packed.weight[[0, 1]].zero_()
    packed.weight.requires_grad_(False)
    other = nn.Parameter(packed.weight[:4])
    other.sum().backward()
    assert other.grad.shape == (4, 32)
    assert type(packed) is PackedLinear
    assert torch.equal(packed.weight, full.weight)


@pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4.48 has no fused experts")
@torch.no_grad()
def test_experts(tmp_path):
    shrunken.build("mixtral", "text")[0].save_pretrained(tmp_path)
    packed, _ = spanwise.load(tmp_path, device_map="cpu", quantize="8bit")
    full, ids = copy.deepcopy(packed), torch.tensor([[3, 4, 5]])
    first, second, *_ = filter(is_experts, packed.modules())
    with pytest.raises(AttributeError):
        first.down_proj[0].zero_()
    twin_first, twin_second, *_ = filter(is_experts, full.modules())
    for experts in (twin_first, twin_second):
        unpack_experts(experts)
    first.down_proj = nn.Parameter(twin_first.down_proj.mul_(50).clone())
    second.load_state_dict({"gate_up_proj": twin_second.gate_up_proj.mul_(50)}, strict=False)
    torch.testing.assert_close(packed(ids).logits, full(ids).logits)
    assert not (is_packed(first) or is_packed(second))


@torch.no_grad()
def test_a_write_to_the_scales_reaches_a_kernel_s_copy_of_them():
    packed, _ = twins(rows=256, columns=512)
    enable_fast_paths(packed)
    before = packed(inputs := torch.ones(1, 512))
    packed.state_dict()["scales"].mul_(2)
    assert (packed(inputs) - 2 * before).norm() < 0.05 * before.norm()
