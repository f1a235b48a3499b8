from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import spanwise
import tiny
from spanwise import verify
from spanwise.kernels.packed.cpu_product import CpuProduct
from spanwise.quantization.layers.fast_paths import kernels_in_use
from spanwise.utils.versions import TRANSFORMERS_5
from spanwise.worker import cpu_linear
from support.engines import TinyEngine, reference, text

pytestmark = pytest.mark.transformers4


@pytest.mark.parametrize(
    ("saved_in", "options", "read"),
    [
        (torch.float16, {}, {torch.float16}),
        (torch.float32, {}, {torch.float32}),
        (torch.float16, {"enforce_eager": True}, set()),
    ],
)
def test_the_logits_are_those_of_float32(saved_in, options, read, tmp_path, monkeypatch):
    model = tiny.tiny_model(num_hidden_layers=2, intermediate_size=2100, mlp_bias=True, eos_token_id=None)
    for weight in model.parameters():
        weight.data = (weight + 0.05 * torch.randn_like(weight)).to(saved_in).float()
    model.save_pretrained(tmp_path)
    dtypes, kernel = set(), cpu_linear.IN_C
    watched = kernel._replace(linear=lambda *operands: dtypes.add(operands[1].dtype) or kernel.linear(*operands))
    monkeypatch.setattr(cpu_linear, "IN_C", watched)
    engine, prompts = TinyEngine.load(tmp_path, gpus=None, **options), text(5, 50, 9)
    dtypes.clear()
    torch.testing.assert_close(engine.answer(prompts).logits, reference(model, prompts), rtol=0, atol=3e-5)
    assert (dtypes, engine.notes) == (read, [])


@pytest.mark.skipif(not TRANSFORMERS_5, reason="only fused experts take one call")
@pytest.mark.parametrize(("quantize", "is_offloaded"), [("4bit", False), (None, True)])
def test_a_16_bit_mixture_is_batched_through_the_kernels(quantize, is_offloaded, tmp_path, monkeypatch):
    sizes = {"hidden_size": 288, "moe_intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
    model = tiny.tiny_model("qwen3_moe", num_experts=2, num_experts_per_tok=2, eos_token_id=None, **sizes)
    folder, prompts = tiny.save(tmp_path, model.bfloat16()), text(5, 50, 9)
    pairs, product = set(), CpuProduct.experts_product
    monkeypatch.setattr(CpuProduct, "experts_product", lambda *args: pairs.add(len(args[3].ids)) or product(*args))
    where = {"device_map": {"": 0, "model.layers.0.mlp.experts": "cpu"}} if is_offloaded else {"gpus": None}
    with spanwise.simulate("A40") if is_offloaded else nullcontext():
        engine = TinyEngine.load(folder, quantize=quantize, **where)
        pairs.clear()
        logits = engine.answer(prompts).logits
    assert (max(pairs) >= 2 * 50, engine.notes) == (True, [])
    plain = spanwise.load(folder, device_map="cpu", quantize=quantize, enforce_eager=True)[0]
    for actual, expected in zip(logits, reference(plain, prompts), strict=True):
        assert verify.logits_error(actual[0], expected[0]) < 0.05


@pytest.mark.skipif(not TRANSFORMERS_5, reason="only fused experts take one call")
@torch.no_grad()
def test_traced_experts_are_routed_anew(tmp_path):
    model = tiny.tiny_model("qwen3_moe", hidden_size=288, moe_intermediate_size=256, num_hidden_layers=1, num_experts=9)
    model, _ = spanwise.load(tiny.save(tmp_path, model.bfloat16()), device_map="cpu")
    mlp, (example, inputs) = model.model.layers[0].mlp, torch.randn(2, 1, 5, 288).bfloat16()
    assert kernels_in_use(mlp)
    for traced in torch.export.export(mlp, (example,)).module(), torch.jit.trace(mlp, example, check_trace=False):
        assert verify.matches(traced(inputs), mlp(inputs), torch.bfloat16)


@torch.no_grad()
def test_a_packed_layer_gives_the_dtype_of_autocast(tmp_path):
    model = tiny.tiny_model(num_hidden_layers=1, hidden_size=288, num_key_value_heads=4)
    model, _ = spanwise.load(tiny.save(tmp_path, model.bfloat16()), device_map="cpu", quantize="4bit")
    layer = model.model.layers[0].self_attn.q_proj
    with torch.autocast("cpu", torch.float16):
        assert (bool(kernels_in_use(layer)), layer(torch.ones(288).bfloat16()).dtype) == (True, torch.float16)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


def test_a_large_layer_is_examined_to_its_end_without_temporaries_of_its_size():
    head = torch.randn(16384, 256)
    head[:-1] = head[:-1].bfloat16()
    with Allocations() as allocations:
        assert cpu_linear._in_16_bits(head) is head
    assert 0 < allocations.largest < head.nbytes / 4
