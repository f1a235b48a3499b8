"""An engine on two tensor-parallel ranks: sharing a card with the plain collectives, and on two cards with NCCL."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import pytest

from gpu.answers import assert_right, mixed_requests
from gpu.engines import config_of, fast_path_notes, fast_paths_of
from gpu.workers import REPLAYED, answers_from
from spanwise.engine.client import EngineClient
from spanwise.engine.config import Rank

pytestmark = pytest.mark.gpu


@contextmanager
def two_ranks(config, store):
    """Yields rank 0's client, and each rank's notes."""
    config, notes = replace(config, worker="gpu.workers:rank_that_tells_of_replays"), ([], [])
    with ExitStack() as stack:
        ranks = [replace(config, rank=Rank(number, 2, number, 2, str(store))) for number in range(2)]
        leader, _ = (
            stack.enter_context(closing(EngineClient(rank, own.append))) for rank, own in zip(ranks, notes, strict=True)
        )
        yield leader, notes


@pytest.mark.parametrize(("family", "gpus"), [("dense", [0, 0]), ("hybrid", [0, 0]), ("dense", [0, 1])], ids=str)
def test_two_ranks(family, gpus, cards, folder_of, best_dtype, tmp_path, remark):
    if len(cards) <= max(gpus):
        pytest.skip("it needs two cards")
    config = config_of(folder_of(family), dtype=best_dtype, gpus=gpus, tensor_parallel=2)
    requests = mixed_requests()
    with two_ranks(config, tmp_path / "store") as (leader, notes):
        info = leader.wait_until_ready()
        at_first = [own.count(REPLAYED) for own in notes]
        assert_right(answers_from(leader, requests), folder_of(family), best_dtype, remark)
        assert leader.restarts == 0
    assert [note for note in fast_path_notes([*notes[0], *notes[1]]) if "ranks that share a card" not in note] == []
    assert fast_paths_of(cards[0]) <= info.fast_paths
    steps = max(request.sampling.max_new_tokens for request in requests) - 1
    assert all(own.count(REPLAYED) - before >= steps for own, before in zip(notes, at_first, strict=True))
