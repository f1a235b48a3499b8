"""With `--kv-cache 8bit`, the logits are those of a `generate()` that rounds each key and value the same way."""

import pytest
import torch
from transformers import DynamicCache

import spanwise
import tiny
from spanwise.engine import scheduler
from spanwise.findings import SpanwiseError
from spanwise.kernels.kv_quantization import dequantize, quantize
from spanwise.kernels.paged.call import PagedCall
from spanwise.kernels.paged.ranked import CUDA_C
from spanwise.utils.scoped import patched
from spanwise.verify import logits_error
from spanwise.worker import step_graphs
from spanwise.worker.cache.access import CacheAccess
from spanwise.worker.speculation.speculator import Speculation
from support import shrunken
from support.engines import TinyEngine, as_inputs, reference, text
from support.speculation import fixed_depth
from support.stages import InStages

GRAPHS, SAMPLING, PAGED = "graph replay", "sampling by graph replay", "paged attention"


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1, 4))
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 13)
    monkeypatch.setattr(scheduler, "IDLE_PREFILL_CHUNK", 20)


def llama(**changes):
    return tiny.tiny_model(**{"num_hidden_layers": 2, "hidden_size": 128, "initializer_range": 0.1} | changes)


def in_use(engine):
    """Apart from the replacements of modules' methods, which have their own tests."""
    return {name for name, _ in engine.batching.fast.in_use - engine.batching.runner.replacements.in_use}


def mixed_prompts():
    """The last shares two pages and a part of a third with the one before."""
    prompts = text(3, 50)
    return [*prompts, as_inputs([*prompts[1]["input_ids"][0, :37].tolist(), 7, 8])]


def check_answers(model, start):
    """Rounding flips a few codes, which must count for far less than the quantization itself."""
    update, prompts = DynamicCache.update, mixed_prompts()

    def rounding(cache, keys, values, *args, **kwargs):
        return update(cache, *(dequantize(quantize(each), each.dtype) for each in (keys, values)), *args, **kwargs)

    exact = torch.cat(reference(model, prompts, 1))
    with patched(DynamicCache, update=rounding):
        expected = torch.stack(reference(model, prompts, 4))
    answers = (engine := start()).answer(prompts, 4)
    errors = (torch.stack(answers.logits) - expected).norm(dim=-1)
    assert errors.mean() < 0.2 * (exact - expected[:, 0]).norm(dim=-1).mean()
    assert (answers.alone, answers.sequences[-1].cached_tokens) == (set(), 37)
    return engine


@pytest.mark.transformers4
def test_on_the_cpu_a_page_takes_9_bytes_for_32():
    model = llama()
    engine = check_answers(model, lambda: TinyEngine.of(model, kv_cache="8bit"))
    assert engine.notes == []
    assert engine.batching.runner.kv_cache.costs()[-1].page[None] == 2 * 2 * 16 * 2 * (32 + 4)


@pytest.mark.transformers4
def test_a_cache_of_tuples():
    """GPT-2 has one in transformers 4. Such code sees a step's own keys before they are quantized."""
    model, prompts = tiny.tiny_model("gpt2", num_hidden_layers=2, initializer_range=0.1), mixed_prompts()
    expected, engine = torch.cat(reference(model, prompts, 3)), TinyEngine.of(model, kv_cache="8bit")
    assert 1e-4 < logits_error(torch.cat(engine.answer(prompts, 3).logits), expected) < 0.02
    engine.batching.prove_verifying()
    assert not engine.notes


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",  # linear attention
        "gpt_oss",  # sinks and windows
        "gemma4_text",  # shared keys
        "deepseek_v3",  # latent attention
    ],
)
def test_other_kinds_of_layer(family):
    model = shrunken.build(family, "text")[0]
    kv_cache = check_answers(model, lambda: TinyEngine.of(model, kv_cache="8bit")).batching.runner.kv_cache
    assert all(each.is_floating_point() for each in kv_cache.states.values())


@pytest.mark.parametrize(
    ("cards", "faults", "paths"),
    [
        ("2xA40", [], {GRAPHS, SAMPLING, PAGED}),
        ("T4", [], {GRAPHS, SAMPLING, CUDA_C.name}),
        ("A40", ["graph-wrong"], {PAGED}),
    ],
)
@fixed_depth(7)
def test_fast_paths_and_drafts(cards, faults, paths):
    model = llama()
    with spanwise.simulate(cards, faults):
        engine = check_answers(model, lambda: TinyEngine.of(model, kv_cache="8bit", speculation=Speculation()))
        assert (in_use(engine), len(engine.notes)) == (paths, len(faults))
        assert engine.worker.speculator
        assert engine.batching.fast.prefill_gathers == (PAGED not in paths)
        assert not engine.batching.fast.gathers


def test_in_a_pipeline(tmp_path):
    (model := llama(eos_token_id=None)).save_pretrained(tmp_path)
    check_answers(model, lambda: InStages(tmp_path, stages=2, context=128, kv_cache="8bit"))


def test_an_error_far_below_the_quantizations_is_caught(monkeypatch):
    """It spares the kernel's own examples and each layer's first call, so only the logits can show it."""
    run, calls = PagedCall.run, []

    def skewed(call):
        calls.append(call.width == 24)  # the trial's second decode step
        return run(call) * (1 + 0.002 * calls[-1])

    monkeypatch.setattr(PagedCall, "run", skewed)
    with spanwise.simulate("A40"):
        engine = TinyEngine.of(llama(), kv_cache="8bit")
        assert any(calls)
        assert in_use(engine) == {GRAPHS, SAMPLING}


def test_flipped_codes_fail_no_proof(monkeypatch):
    """Each write gets noise of its own, as from another kernel's rounding, which flips some codes."""
    write, chance = CacheAccess.write, torch.Generator().manual_seed(0)

    def noisy(access, name, window, new, *args, **kwargs):
        noise = 3e-5 * torch.randn(new.shape, generator=chance) * access.kv_cache.is_8bit
        return write(access, name, window, new + noise, *args, **kwargs)

    monkeypatch.setattr(CacheAccess, "write", noisy)
    batching = TinyEngine.of(llama(hidden_size=512, initializer_range=0.05), kv_cache="8bit").batching
    assert batching.context == 128
    batching.prove_verifying()


def test_a_model_with_huge_keys_gets_a_warning_and_keeps_its_fast_paths():
    model = llama(attention_bias=True)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data[15::16] = 300  # in the slowest rotary channels
        layer.self_attn.q_proj.weight.data[15::16] = 0
    with spanwise.simulate("A40"):
        engine = TinyEngine.of(model, kv_cache="8bit")
        [note] = engine.notes
        assert (note.severity, "suffers from the 8-bit KV cache" in note.message) == ("warning", True)
        assert in_use(engine) == {GRAPHS, SAMPLING, PAGED}


def test_generate_has_no_8_bit_cache():
    with pytest.raises(SpanwiseError, match="can't have an 8-bit KV cache"):
        TinyEngine.of(shrunken.build("xlstm", "text")[0], kv_cache="8bit")
    engine = TinyEngine.of(llama(), kv_cache="8bit")
    engine.add(text(5)[0]).uses_generate = True
    engine.finish()
    assert ["isn't 8-bit" in note.message for note in engine.notes] == [True]
