"""The kernels for paged attention, against their plain version and against the roofline."""

from functools import partial

import pytest
import torch
from paged_checks import CASES, REAL_HEADS, examples, for_decode, long_row

from spanwise import verify
from spanwise.kernels.paged import op
from spanwise.kernels.paged.ranked import CUDA_C, TRITON

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[TRITON, CUDA_C], ids=["Triton", "CUDA C"])
def kernel(request, cards):
    if not request.param.runs_on(cards[0]):
        pytest.skip("it needs Triton, and Ampere or newer")
    return request.param


def test_paged_attention(kernel, cards, dtype, simulated):
    variants = [{"count": count, "is_8bit": is_8bit} for count in (1, 33) for is_8bit in (False, True)]
    real = [heads | variant for heads in REAL_HEADS.values() for variant in variants]
    for case in CASES[2:3] if simulated else (*CASES, *real):
        for call in examples(getattr(torch, dtype), 16_384, **for_decode(case) if kernel is CUDA_C else case):
            actual = kernel.run(call.to(cards[0])).cpu()
            assert verify.matches(actual, op.plain(call), actual.dtype), (case, call.width)


def test_its_speed(kernel, cards, best_dtype, simulated, against_roofline):
    """One long sequence: a token, a token with three drafts, and a chunk of prefill."""
    models = {"tiny": CASES[2]} if simulated else {name: REAL_HEADS[name] for name in ("llama-70b", "qwen3.5-27b")}
    length, dtype = 512 if simulated else 100_000, getattr(torch, best_dtype)
    variants = [(1, False)] if simulated else [(1, False), (1, True), (4, False), *[(256, False)] * kernel.prefills]
    for name, heads in models.items():
        for count, is_8bit in variants:
            call = long_row(dtype, cards[0], length, **heads | {"count": count, "is_8bit": is_8bit})
            title = f"{kernel.name}, {name}, {count} by {length:,} tokens" + ", 8 bits" * is_8bit
            against_roofline(title, partial(kernel.run, call), op.bytes_read(*call), op.flops(*call), dtype)
