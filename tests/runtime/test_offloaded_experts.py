"""With `offload`, experts go to the CPU before anything else does, and stay quantized there."""

import psutil
import pytest
import torch

import spanwise
import tiny
from support import engines, peaks

pytestmark = pytest.mark.transformers4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.tiny_model("qwen2_moe", num_hidden_layers=4, num_experts=8, num_experts_per_tok=2, **WIDTHS)
    return tiny.save(tmp_path_factory.mktemp("experts"), model)


WIDTHS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 32}


def short_by(share, folder, **options):
    """Options that leave one GPU short of this share of the weights."""
    options |= {"context": 32, "offload": True}
    with spanwise.simulate("T4"):
        (gpu,) = spanwise.plan(folder, **options).gpus
    return options | {"max_memory": gpu.needed - int(share * gpu.weights)}


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_experts_go_first(folder, quantize):
    options, prompts = short_by(0.3, folder, quantize=quantize), engines.text(5, 20, 9)
    expected = engines.reference(spanwise.load(folder, device_map="cpu", quantize=quantize)[0], prompts)
    plan, [(planned, peak)] = peaks.compare(folder, hardware="T4", **options)
    on_cpu = [name for name, place in plan.device_map.items() if place == "cpu"]
    assert (sorted(on_cpu), peak <= planned) == (["model.layers.2.mlp.experts", "model.layers.3.mlp.experts"], True)
    with spanwise.simulate("T4"):
        assert spanwise.plan(folder, device_map=plan.device_map, quantize=quantize).device_map.items() >= {
            (name, "cpu") for name in on_cpu
        }
        engine = engines.TinyEngine.load(folder, **options)
        weights = [weight for weight in engine.model.model.layers.parameters() if weight.is_cpu]
        on_host = engine.batching.runner.ranks.plan.cpu_weights  # the engine's own plan
        assert sum(weight.nbytes for weight in weights) == pytest.approx(on_host, rel=0.25)
        assert (torch.uint8 in {weight.dtype for weight in weights}) == bool(quantize)
        answers = engine.answer(prompts)
    assert answers.batched
    torch.testing.assert_close(answers.logits, expected, rtol=1e-4, atol=1e-4)


def test_whole_blocks_follow(folder):
    options = short_by(0.9, folder)
    with spanwise.simulate("T4"):
        plan = spanwise.plan(folder, **options)
    assert (plan.fits, plan.device_map["model.layers.3"], plan.device_map["model.layers.0"]) == (True, "cpu", 0)
    assert plan.device_map["model.layers.0.mlp.experts"] == "cpu"


def test_the_host_must_have_room(folder, monkeypatch):
    options = short_by(0.3, folder)
    with spanwise.simulate("T4"):
        assert "The host needs that much" in spanwise.plan(folder, **options).findings[0].message
        assert not spanwise.plan(folder, **options | {"max_memory": {0: options["max_memory"], "cpu": 1000}}).fits
        with monkeypatch.context() as little:
            memory, swap = psutil.virtual_memory()._replace(available=1000), psutil.swap_memory()._replace(free=0)
            little.setattr(psutil, "virtual_memory", lambda: memory)
            little.setattr(psutil, "swap_memory", lambda: swap)
            with pytest.raises(spanwise.SpanwiseError, match="of host memory"):
                spanwise.load(folder, **options)
            assert "--offload" not in spanwise.plan(folder, **options | {"offload": False}).findings[0].fix
