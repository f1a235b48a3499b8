"""The collectives of tensor parallelism, in a recorded step."""

import pytest

from spanwise.planning.gpu_selection import COLLECTIVE_MEMORY
from support import collectives

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def run(cards):
    with collectives.rank_runner() as run:
        yield run


def test_gloo_between_graphs_on_one_card(run):
    reports = run(collectives.graph_step, ["cuda:0"] * 2)
    assert [report["name"] for report in reports] == ["gloo"] * 2
    collectives.assert_step_is_right(reports)


@pytest.mark.parametrize("waiting_rank", [None, 1], ids=["captured", "around-an-eager-block"])
def test_nccl_on_two_cards(run, cards, waiting_rank, remark):
    if len(cards) < 2:
        pytest.skip("there is only one card")
    reports = run(collectives.graph_step, ["cuda:0", "cuda:1"], waiting_rank)
    for report in reports:
        assert (report["name"], report["notes"]) == ("NCCL", [])
        assert report["listening"] <= {"127.0.0.1"}
    collectives.assert_step_is_right(reports)
    taken = max(report["outside"] for report in reports)
    remark(f"NCCL took {taken >> 20} MiB beside PyTorch's allocator")
    assert taken <= COLLECTIVE_MEMORY
