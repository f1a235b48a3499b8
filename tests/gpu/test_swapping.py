"""Pages and snapshots come back from host memory as they were."""

from dataclasses import replace

import pytest

from gpu.answers import assert_right, request_of
from gpu.engines import WatchedEngine

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["windows", "hybrid"])
def test_a_prompt_is_swapped_out_and_in(folder_of, family, best_dtype, remark):
    engine, first = WatchedEngine(folder_of(family), dtype=best_dtype, context=512), request_of(300, 1)
    engine.answer([first])
    engine.core.scheduler.blocks.evict_all()
    answers = engine.answer([replace(request_of(300, 6), prompt=f"{first.prompt} 7 8 9"), request_of(40, 6)])
    assert answers[0].events[-1].cached_tokens == 288
    assert_right(answers, folder_of(family), best_dtype, remark)
