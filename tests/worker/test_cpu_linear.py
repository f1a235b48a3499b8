import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from spanwise.utils.memo import Memo
from spanwise.worker import cpu_linear
from spanwise.worker.cpu_linear import CpuProducts
from support.engines import TinyEngine, reference, text

pytestmark = pytest.mark.transformers4
BOTH = {"FBGEMM's product", "oneDNN's product"}


@pytest.mark.parametrize(
    ("saved_in", "options", "used"),
    [
        (torch.bfloat16, {}, BOTH),
        (torch.float32, {}, {"oneDNN's product"}),
        (torch.bfloat16, {"enforce_eager": True}, set()),
    ],
)
def test_the_logits_are_those_of_float32(saved_in, options, used, tmp_path):
    model = tiny.tiny_model(num_hidden_layers=2, intermediate_size=2100, mlp_bias=True, eos_token_id=None)
    for weight in model.parameters():
        weight.data = (weight + 0.05 * torch.randn_like(weight)).to(saved_in).float()
    model.save_pretrained(tmp_path)
    engine, prompts = TinyEngine.load(tmp_path, gpus=None, **options), text(5, 50, 9)
    assert ({name for name, _ in engine.batching.fast.in_use}, engine.notes) == (used, [])
    torch.testing.assert_close(engine.answer(prompts).logits, reference(model, prompts), rtol=0, atol=3e-5)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


@torch.no_grad()
def test_a_large_layer_is_examined_to_its_end_without_temporaries_of_its_size():
    head = torch.nn.Linear(256, 32768, bias=False)
    head.weight[:-100] = head.weight[:-100].half()
    with Allocations() as allocations:
        products = CpuProducts([head], Memo())
    assert products.in_use == {("oneDNN's product", "cpu")}
    assert 0 < allocations.largest < head.weight.nbytes / 4


@pytest.mark.parametrize("is_right", [True, False])
def test_a_later_start_makes_and_proves_its_copies_as_steps_pass(is_right, tmp_path, monkeypatch):
    def layers():
        return [torch.nn.Linear(256, 300 + number).half().float().requires_grad_(False) for number in range(4)]

    copied, copy = [], cpu_linear._from_half_copy
    monkeypatch.setattr(cpu_linear, "_from_half_copy", lambda layer: copied.append(layer) or copy(layer))
    CpuProducts(model := layers(), memo := Memo(tmp_path).under("model"))
    assert copied == model
    copied.clear()
    products = CpuProducts(model := layers(), memo)
    products.catch_up()
    assert (copied, {name for name, _ in products.in_use}) == (model[:1], BOTH)
    if not is_right:
        monkeypatch.setattr(cpu_linear, "_matches", lambda *_: False)
    for _ in range(128):
        products.catch_up()
    assert (copied, len(products.verifier.take_notes())) == ((model, 0) if is_right else (model[:2], 1))
