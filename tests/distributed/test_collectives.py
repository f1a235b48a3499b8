"""The collectives of tensor parallelism, among real processes."""

import math

import pytest
import torch

from support import collectives
from support.collectives import WIDTH, assert_step_is_right, term, widths_for

pytestmark = pytest.mark.slow

TWO, THREE = ["cuda:0", "cuda:1"], ["cuda:0", "cuda:1", "cuda:2"]
ON_THE_HOST = "gloo", "Unix sockets"
PAIR, MIXED = "2xRTX3090", "RTX4090,T4,P40"


@pytest.fixture(scope="module")
def run():
    with collectives.rank_runner() as run:
        yield run


@pytest.mark.parametrize("name", ON_THE_HOST)
@pytest.mark.parametrize("size", [2, 3])
def test_plain_collectives_give_every_rank_the_sum_rounded_once(run, name, size):
    sizes = 0, 3, 8195  # the last is summed in parts, each of which overfills a socket
    for rank, (results, texts, listening) in enumerate(run(collectives.on_the_cpu, ["cpu"] * size, name, sizes)):
        for rows, (total, first, gathered) in results.items():
            terms = [term(each, rows) for each in range(size)]
            assert torch.equal(total, sum(each.float() for each in terms).bfloat16())
            assert torch.equal(first, terms[0])
            parts = [each[:, :width] for each, width in zip(terms, widths_for(size), strict=True)]
            assert gathered is None if rank else torch.equal(gathered, torch.cat(parts, -1))
        assert texts == ["", "é", "éé"][:size]
        assert listening == {"127.0.0.1"}


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_a_lost_rank_ends_a_plain_collective(run, name):
    assert run(collectives.losing_a_rank, ["cpu"] * 2, name)[0] == "rank-lost"


def test_sockets_take_no_message_of_another_size(run):
    assert run(collectives.out_of_step, ["cpu"] * 2) == ["rank-lost"] * 2


def test_all_ranks_keep_gloo_if_one_can_have_no_socket(run):
    assert run(collectives.without_sockets, ["cpu"] * 2) == ["gloo"] * 2


def test_cpu_graphs_keep_the_ranks_in_step_whatever_one_of_them_meets(run):
    for rank, ((first, surprised, third, *refused), afterwards) in enumerate(run(collectives.cpu_replays, ["cpu"] * 2)):
        assert (first, third, afterwards) == ([26, 26], [42, 42], 2)
        assert all(map(math.isnan, surprised))
        assert refused == ["refused"] * rank


def test_nccl_is_in_one_graph_on_mixed_cards_with_broken_links(run):
    reports = run(collectives.graph_step, THREE, cards=MIXED, faults=["peer-zeros"])
    assert_step_is_right(reports)
    for report in reports:
        assert (report["name"], report["notes"]) == ("NCCL", [])
        assert report["launches"] == 2  # the upload and the graph
        assert report["bytes"]["nccl_all_reduce"] == 2 * 4 * WIDTH * 4


def test_ranks_on_one_card_use_gloo_between_graphs(run):
    reports = run(collectives.graph_step, ["cuda:0"] * 2, cards="T4")
    assert_step_is_right(reports)
    assert all(report["name"] == "gloo" and "share a card" in report["notes"][0].message for report in reports)


def test_a_block_that_waits_on_one_rank_is_eager_on_all(run):
    reports = run(collectives.graph_step, TWO, 1, cards=PAIR)
    assert_step_is_right(reports)
    assert [report["eager"] for report in reports] == [[False, True]] * 2


def test_no_rank_captures_if_one_has_no_room(run):
    for report in run(collectives.graph_step, TWO, None, 1, cards=PAIR):
        assert "no room" in report["refused"]
        assert report["sum"] == 2


def test_the_environment_cannot_turn_peer_copies_on(run):
    environment = {"NCCL_P2P_DISABLE": "0", "NCCL_P2P_LEVEL": "SYS", "NCCL_NVLS_ENABLE": "1"}
    outcomes = run(collectives.choice, THREE, environment, cards="3xH100")
    assert outcomes == [("NCCL", [], [6, 6, 6], False)] * 3


def test_proven_links_are_used_unless_that_has_hung_on_any_rank(run):
    assert run(collectives.direct_choice, TWO, cards=PAIR) == [("NCCL", [], [3, 3, 3], True)] * 2
    barred = [("NCCL over direct links", "cuda:1")]
    assert run(collectives.direct_choice, TWO, barred, cards=PAIR) == [("NCCL", [], [3, 3, 3], False)] * 2


@pytest.mark.parametrize(
    ("function", "args", "faults", "why"),
    [
        (collectives.choice, (), ["nccl-wrong"], "gave wrong numbers for 300"),  # which only the last rank sees
        (collectives.direct_choice, (), ["peer-stale"], "over direct links gave wrong numbers"),
        (collectives.without_nccl, (), [], "isn't in this build of PyTorch"),
        (collectives.choice, (), ["small-shm"], "/dev/shm"),
        (collectives.choice, (None, [("NCCL", "cuda:1")]), ["nccl-hang"], "hung or crashed in its test"),
    ],
)
def test_all_ranks_replace_an_nccl_that_fails(run, function, args, faults, why):
    first, second = (outcome[:3] for outcome in run(function, TWO, *args, cards=PAIR, faults=faults))
    assert first == second
    name, [note], total = first
    assert (name, total) == ("gloo", [3, 3, 3])
    assert why in note


@pytest.mark.parametrize(("fault", "name"), [("nccl-hang", "NCCL"), ("peer-hang", "NCCL over direct links")])
def test_a_hang_ends_the_process_and_is_blamed_on_nccl(run, fault, name):
    outcomes = run(collectives.hanging, TWO, fault == "peer-hang", cards=PAIR, faults=[fault])
    for device, outcome in zip(TWO, outcomes, strict=True):
        assert outcome == (f"on {device}, {name} gave no result in 0.3 seconds.", True, {(name, device)})


def test_simulated_nccl_meets_bad_links_and_refuses_a_shared_card(run):
    assert run(collectives.bare_nccl, TWO, cards=PAIR, faults=["peer-zeros"]) == [[1, 1], [2, 2]]
    assert all("Duplicate GPU" in error for error in run(collectives.bare_nccl, ["cuda:0"] * 2, cards=PAIR))
