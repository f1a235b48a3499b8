"""The kernels for norms, RoPE and gates, against the model's own code and the roofline."""

from functools import partial

import pytest
import torch

from spanwise import verify
from spanwise.utils.nested import leaves
from support.formulas import FORMULAS, fused

pytestmark = pytest.mark.gpu
TIMED = ("RMS norm", "RoPE", "clamped gate")


@pytest.mark.parametrize("name", FORMULAS)
def test_a_fused_kernel(name, cards, best_dtype, simulated, against_roofline):
    if simulated and name not in TIMED:
        pytest.skip("a rehearsal needs only a few")
    dtype = getattr(torch, best_dtype)
    for rows, tokens in ((1, 1), (16, 1), (1, 9 if simulated else 1024)):
        module, arguments = FORMULAS[name].make(cards[0], dtype, rows, tokens, 64 if simulated else None)
        in_step = fused(module)
        with torch.inference_mode():
            actual, expected = (list(leaves(each(*arguments))) for each in (in_step, module))
        assert (in_step.replacements.verifier.take_notes(), len(in_step.replacements.in_use)) == ([], 1)
        assert all(verify.matches(*pair, dtype) for pair in zip(actual, expected, strict=True))
        if name in TIMED and rows == 1:
            least = sum(each.nbytes for each in (*arguments, *module.parameters(), *actual))
            against_roofline(f"{name}, {tokens} by {arguments[0].shape[-1]}", partial(in_step, *arguments), least)
