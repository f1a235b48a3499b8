"""The kernel for paged attention, against its plain version."""

import pytest
import torch

from spanwise import verify
from spanwise.kernels.paged.op import plain, runs_on

pytestmark = pytest.mark.gpu


def test_paged_attention(cards, dtype):
    if not runs_on(cards[0]):
        pytest.skip("it needs Triton, and Ampere or newer")
    from paged_checks import CASES, REAL_CASES, examples  # which imports Triton

    for case in (*CASES, *(REAL_CASES if dtype == "bfloat16" else ())):
        for call in examples(cards[0], getattr(torch, dtype), 4096, **case):
            assert verify.matches(call.run(), plain(call), call.query.dtype), (case, call.width)
