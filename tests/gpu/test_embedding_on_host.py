"""An embedding in host memory, whose rows are uploaded from pageable memory while earlier work may still run."""

import pytest

from gpu.answers import assert_right, mixed_requests
from gpu.engines import WatchedEngine, fast_path_notes, fast_paths_of

pytestmark = pytest.mark.gpu


def test_graphs_get_each_step_s_rows(cards, folder_of, best_dtype, remark):
    places = {"": 0, "model.embed_tokens": "cpu"}
    engine = WatchedEngine(folder_of("dense"), dtype=best_dtype, device_map=places, max_memory="2GiB")
    assert_right(answers := engine.answer(mixed_requests()), folder_of("dense"), best_dtype, remark)
    assert fast_path_notes(engine.events) == []
    engine.assert_fast(fast_paths_of(cards[0]), answers)
