"""For a long prompt, offloaded experts go to the GPU a layer at a time, if that is faster and there is room."""

import pickle

import pynvml
import pytest
import torch
from transformers import AutoConfig

import spanwise
import tiny
from spanwise.config import LoadOptions
from spanwise.engine import scheduler
from spanwise.kernels.packed.cpu import CpuInt4
from spanwise.llm_engine import plan_engine
from spanwise.planning import planner
from spanwise.quantization.layers import fast_paths
from spanwise.utils.scoped import patched
from spanwise.utils.versions import TRANSFORMERS_5
from spanwise.worker import budget
from support import engines

pytestmark = pytest.mark.skipif(not TRANSFORMERS_5, reason="only fused experts are streamed")

SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "max_position_embeddings": 1024}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 256, "initializer_range": 0.05}
OFFLOADED = {"": 0, "model.layers.1.mlp.experts": "cpu", "model.layers.2.mlp.experts": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("experts"), tiny.tiny_model("qwen3_moe", **SIZES | EXPERTS))


def layers_uploaded(rig, model, run):
    """With the result of `run()`."""
    before, result = rig.bytes_copied.copy(), run()
    layer = sum(weight.nbytes for weight in model.model.layers[-1].mlp.experts.parameters())
    uploaded = sum(size for (source, _), size in (rig.bytes_copied - before).items() if source == "cpu")
    return uploaded // layer, result


@torch.no_grad()
def logits_of(model, tokens):
    return model(**engines.text(tokens)[0]).logits[0].float().cpu()


@pytest.mark.parametrize(("card", "quantize"), [("RTX3090", None), ("RTX3090", "4bit"), ("T4", "4bit")])
def test_a_long_prompt_streams_them_and_a_short_one_does_not(folder, card, quantize):
    expected = logits_of(spanwise.load(folder, device_map="cpu", quantize=quantize, enforce_eager=True)[0], 300)
    with spanwise.simulate(card) as rig:
        model, _ = spanwise.load(folder, device_map=OFFLOADED, quantize=quantize, context=512)
        rig.start_roofline()
        for tokens, layers in ((300, 2), (20, 0)):
            uploaded, logits = layers_uploaded(rig, model, lambda: logits_of(model, tokens))  # noqa: B023
            assert uploaded == layers
            assert (logits - expected[:tokens]).abs().amax(1).median() < 1e-2 * expected.std()
        assert not {"_grouped_mm", "bmm", "bincount"} & {op for op, count in rig.kernels[0].items() if count > 4}


def test_codes_that_a_cpu_kernel_has_rearranged(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_paths, "KERNELS", (CpuInt4(),))
    monkeypatch.setattr(CpuInt4, "runs", lambda self, matrix, dtype: matrix.codes.is_cpu and matrix.packing.bits == 4)
    folder = tiny.save(tmp_path, tiny.tiny_model("qwen3_moe", **SIZES | EXPERTS))
    expected = logits_of(spanwise.load(folder, device_map="cpu", quantize="4bit", enforce_eager=True)[0], 100)
    with spanwise.simulate("RTX3090") as rig:
        model, _ = spanwise.load(folder, device_map=OFFLOADED, quantize="4bit", context=512)
        if not model.model.layers[2].mlp.experts.stacks[0].packed.tile_rows:
            pytest.skip("PyTorch has no 4-bit kernel for this processor")
        uploaded, logits = layers_uploaded(rig, model, lambda: logits_of(model, 100))
    assert uploaded == 2
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


def test_changes_to_the_model_are_followed(folder):
    with spanwise.simulate("RTX3090") as rig:
        model, _ = spanwise.load(folder, device_map=OFFLOADED, context=512)
        experts, before = model.model.layers[2].mlp.experts, logits_of(model, 300)
        experts.down_proj.data.mul_(30)
        uploaded, streamed = layers_uploaded(rig, model, lambda: logits_of(model, 300))
        trained = model(**engines.text(300)[0]).logits
        trained.sum().backward()
        assert (uploaded, experts.down_proj.grad.any().item()) == (2, True)
        assert not torch.allclose(streamed, before, atol=1e-3)
        torch.testing.assert_close(streamed, trained[0].detach().cpu(), rtol=1e-4, atol=1e-4)
        copied, hidden = pickle.loads(pickle.dumps(experts)), torch.randn(300, 64, device="cuda")
        routed = hidden, torch.tensor([[0, 3, 1]] * 300, device="cuda"), torch.ones(300, 3, device="cuda")
        with torch.no_grad():
            torch.testing.assert_close(copied(*routed).cpu(), experts(*routed).cpu(), rtol=1e-4, atol=1e-4)


def test_the_plan_follows_the_link_and_the_room(folder, monkeypatch):
    def planned(**options):
        return spanwise.plan(folder, device_map=OFFLOADED, context=1024, **options).gpus[0]

    with spanwise.simulate("RTX3090"), monkeypatch.context() as slot:
        wide, plain = planned(), planned(enforce_eager=True)
        assert (wide.weights - plain.weights, plain.streams_from) == (wide.expert_buffer, 0)
        tight = planned(max_memory=wide.needed - 1)
        assert (tight.expert_buffer, tight.needed <= tight.available) == (0, True)
        slot.setattr(pynvml, "nvmlDeviceGetCurrPcieLinkWidth", lambda handle: 2)
        assert planned().streams_from > 2 * wide.streams_from > 0
        slot.setattr(pynvml, "nvmlDeviceGetMaxPcieLinkGeneration", lambda handle: 1)
        assert planned().expert_buffer == 0


def test_the_buffer_is_within_the_plan(folder):
    with spanwise.simulate("RTX3090") as rig:
        (gpu,) = spanwise.plan(folder, device_map=OFFLOADED, context=320).gpus
        model, _ = spanwise.load(folder, device_map=OFFLOADED, context=320)
        assert rig.live_memory[0] == pytest.approx(gpu.weights, rel=0.02)
        uploaded, _ = layers_uploaded(rig, model, lambda: engines.reference(model, engines.text(310), steps=2))
        assert (uploaded, rig.peak_memory[0] <= gpu.needed) == (2, True)


def test_the_engine_lengthens_its_chunks_within_its_plan(folder, monkeypatch):
    for module in (budget, scheduler):
        monkeypatch.setattr(module, "IDLE_PREFILL_CHUNK", 64)
    options, prompts = {"device_map": OFFLOADED, "context": 768, "gpus": None}, engines.text(310)
    expected = engines.reference(spanwise.load(folder, device_map="cpu")[0], prompts, steps=2)
    with spanwise.simulate("RTX3090") as rig:
        limit = plan_engine(folder, LoadOptions.of(**options)).plan.gpus[0].needed
        engine = engines.TinyEngine.load(folder, contexts=1, max_memory=limit, **options)
        uploaded, answers = layers_uploaded(rig, engine.model, lambda: engine.answer(prompts, steps=2))
        assert (uploaded, rig.peak_memory[0] <= limit) == (2, True)  # chunks of 64 would stay on the CPU
    torch.testing.assert_close(answers.logits, expected, rtol=1e-4, atol=1e-4)


def test_more_experts_are_offloaded_to_make_room(tmp_path):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "moe_intermediate_size": 768, "num_experts": 128}
    AutoConfig.for_model("qwen3_moe", **sizes, dtype="bfloat16").save_pretrained(tmp_path)
    options = LoadOptions.of(quantize="4bit", offload=True, context=8192)
    with spanwise.simulate("RTX3060"), patched(planner, with_streamed_experts=lambda *given: given[:2]):
        plain = plan_engine(tmp_path, options).plan
    with spanwise.simulate("RTX3060"):
        plan = plan_engine(tmp_path, options).plan
    assert plan.gpus[0].needed <= plan.gpus[0].available
    assert plan.cpu_weights > plain.cpu_weights
    assert plan.streamed_chunk > plain.prefill_chunk
    assert (plan.speed.prefill > 2 * plain.speed.prefill, plan.speed.decode > 0.85 * plain.speed.decode) == (True, True)
