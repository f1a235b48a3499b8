"""The 8-bit KV cache, and plain attention in parts."""

import pytest
import torch

from gpu.answers import assert_right, mixed_requests, request_of
from gpu.engines import WatchedEngine, fast_path_notes, fast_paths_of
from spanwise import verify
from spanwise.kernels import attention_parts
from spanwise.kernels.kv_quantization import dequantize, quantize
from spanwise.utils.units import MiB

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("size", [80, 128])
def test_the_card_quantizes_as_the_cpu_does(cards, dtype, size):
    values = torch.randn(3, 4, 50, size).to(getattr(torch, dtype)).transpose(1, 2)
    values[0, 0], values[1, 1, 1, 1] = 0, torch.nan
    entries = quantize(values.to(cards[0]))
    restored = dequantize(entries, values.dtype).cpu()
    torch.testing.assert_close(restored, dequantize(entries.cpu(), values.dtype), rtol=0, atol=0, equal_nan=True)
    assert restored[1, 1, 1, 1].isnan()
    assert verify.relative_error(restored[::2], values[::2]) < 1 / 127 + torch.finfo(values.dtype).eps


@pytest.mark.parametrize("family", ["dense", "windows", "hybrid"])
def test_graphs_with_an_8_bit_cache(cards, folder_of, family, best_dtype, remark):
    """Quantization changes these models about as much as bfloat16 does."""
    engine = WatchedEngine(folder_of(family), dtype=best_dtype, kv_cache="8bit")
    assert_right(answers := engine.answer(mixed_requests()), folder_of(family), "bfloat16", remark)
    assert engine.worker.batching.runner.kv_cache.quantized
    assert fast_path_notes(engine.events) == []
    engine.assert_fast(fast_paths_of(cards[0]), answers)


@pytest.mark.parametrize("kv_cache", [None, "8bit"])
def test_plain_attention_in_parts(folder_of, kv_cache, best_dtype, remark, monkeypatch):
    """A single key head reaches SDPA as a view that repeats it."""
    monkeypatch.setattr(attention_parts, "PART_BYTES", MiB)
    engine = WatchedEngine(folder_of("long"), dtype=best_dtype, context=2048, enforce_eager=True, kv_cache=kv_cache)
    answers = engine.answer([request_of(1900, 4), request_of(9, 4)])
    assert_right(answers, folder_of("long"), "bfloat16" if kv_cache else best_dtype, remark)
