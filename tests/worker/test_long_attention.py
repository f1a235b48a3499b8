"""Without the paged kernel, attention over many keys runs in parts: the same logits, in bounded memory."""

import pytest
import torch

import spanwise
import tiny
from spanwise.engine.batch import CacheLocation
from spanwise.kernels import attention_parts
from spanwise.utils.units import MiB
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.views import view_of
from support import shrunken
from support.engines import TinyEngine, reference, text


def note_cuts(monkeypatch):
    """Each is a number of key heads or of queries, and how many of those a part has."""
    slices, cuts = attention_parts._slices, set()
    monkeypatch.setattr(attention_parts, "_slices", lambda *args: cuts.add(args[:2]) or slices(*args))
    return cuts


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gemma4_text"])
def test_parts_give_the_logits_of_generate(family, monkeypatch):
    model, prompts = shrunken.build(family, "text")[0], text(3, 90, 9)
    expected, engine = reference(model, prompts, 3), TinyEngine.of(model)
    monkeypatch.setattr(attention_parts, "PART_BYTES", 10_000)
    cuts = note_cuts(monkeypatch)
    torch.testing.assert_close(engine.answer(prompts, 3).logits, expected, rtol=1e-3, atol=1e-3)
    assert any(step < length > 9 for length, step in cuts), "no queries were cut"
    assert any(step < length < 9 for length, step in cuts), "no heads were cut"


@torch.inference_mode()
def test_a_mask_of_the_models_own_is_cut_with_its_queries(monkeypatch):
    model = tiny.tiny_model(num_hidden_layers=2)
    runner, ids = TinyEngine.of(model).batching.runner, text(40)[0]["input_ids"]
    first, second = (AttentionMetadata((CacheLocation(start, {None: [0, 1, 2]}),), 20) for start in (0, 20))
    runner.forward(ids[:, :20].tolist(), first)
    mask = torch.rand(1, 1, 20, 40, generator=torch.Generator().manual_seed(0)) < 0.7

    def logits():
        view = view_of(runner.kv_cache, second)
        return model(ids[:, 20:], mask, **{runner.convention.cache_name: view}).logits

    whole = logits()
    monkeypatch.setattr(attention_parts, "PART_BYTES", 5000)
    cuts = note_cuts(monkeypatch)
    torch.testing.assert_close(logits(), whole, rtol=1e-4, atol=1e-4)
    assert {length for length, step in cuts if step < length} == {2, 20}


@pytest.mark.parametrize(("family", "kv_cache"), [("llama", None), ("gpt_oss", "8bit")])
@torch.inference_mode()
def test_a_long_step_takes_no_more_than_a_part(family, kv_cache, monkeypatch):
    monkeypatch.setattr(attention_parts, "PART_BYTES", 4 * MiB)
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 32, "num_hidden_layers": 1}
    sinks = {"num_local_experts": 2, "num_experts_per_tok": 1, "layer_types": ["full_attention"]}
    model = tiny.tiny_model(family, **heads | (sinks if family == "gpt_oss" else {}))
    with spanwise.simulate("T4"):
        runner = TinyEngine.of(model, context=32, contexts=1, kv_cache=kv_cache).batching.runner
        row = CacheLocation(1, dict.fromkeys(runner.kv_cache.size.pages, [0] * 5))
        for count, keys in ((1, 1000), (1, 6000), (8, 500), (64, 300), (64, 6000)):  # 6,000 keys alone take 12 MB
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            runner.forward([[5] * count], AttentionMetadata((row,), count, extra_padding=keys))
            assert torch.cuda.max_memory_allocated() - before < 4.75 * MiB, (count, keys)
