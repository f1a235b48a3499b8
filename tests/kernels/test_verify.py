"""The error measure, and the choice among ranked candidates."""

import math
from types import SimpleNamespace

import pytest
import torch

from spanwise import verify

pytestmark = pytest.mark.transformers4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_matches_and_one_wrong_element_does_not(dtype):
    exact = torch.linspace(-1, 1, 100_000)
    assert verify.matches(exact.to(dtype), exact, dtype)
    assert not verify.matches(exact.to(dtype)[None], exact, dtype)
    for wrong in (0.04, math.nan, math.inf):
        assert not verify.matches(exact.index_fill(0, torch.tensor(50_000), wrong).to(dtype), exact, dtype)


def test_the_error_of_logits_is_that_of_the_worst_row_whatever_their_offset():
    expected = torch.randn(3, 2, 500, generator=torch.Generator().manual_seed(0))
    actual = expected + 7
    assert verify.logits_error(actual, expected) < 1e-5
    actual[1, 1] *= 1.25
    assert verify.logits_error(actual, expected) == pytest.approx(0.25, abs=1e-4)
    actual[2, 1, 0] = math.nan
    assert math.isnan(verify.logits_error(actual, expected))


def test_the_first_candidate_that_passes_is_chosen_and_each_failure_is_noted_once(monkeypatch):
    def check(candidate):
        tried.append(candidate.name)
        if candidate.name == "broken":
            raise ImportError("no compiler")
        return "gave wrong numbers" if candidate.name == "wrong" else None

    monkeypatch.setattr(verify, "supervisor", verify.Supervisor(barred=frozenset([("crashed", "cpu")])))
    ranked = [SimpleNamespace(name=name) for name in ("crashed", "broken", "wrong", "right", "slower")]
    verifier, tried, cpu = verify.Verifier(), [], torch.device("cpu")
    assert verifier.choose(ranked, cpu, check).name == "right"
    assert verifier.choose(ranked[:3], cpu, check) is None
    assert tried == ["broken", "wrong", "right"]
    broken, wrong = verifier.take_notes()
    assert ("no compiler" in broken.message, "wrong gave wrong numbers" in wrong.message) == (True, True)
