"""How the cards are dealt among replicas. From a config alone."""

import json

import pytest

from spanwise import SpanwiseError
from spanwise.config import LoadOptions
from spanwise.hardware.cards import parse_cards
from spanwise.hardware.gpus import Gpu
from spanwise.llm_engine import plan_engine
from spanwise.planning.replicas import evenest_deal

# 12.6 GiB in four blocks. A token's keys and values take 0.06 MiB.
LLAMA = {"model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 4, "intermediate_size": 126_976}
LLAMA |= {"max_position_embeddings": 131072}


def machine(cards):
    return [Gpu(i, c.name, c.capability, c.memory, c.memory, peaks=c.peaks) for i, c in enumerate(parse_cards(cards))]


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))

    def plan(cards, stages=1, with_remedies=False, **options):
        options = LoadOptions.of(**{"context": 512, "replicas": 2} | options)
        return plan_engine(tmp_path, options, stages, machine(cards), with_remedies).plan

    return plan


def dealt(plan):
    return [sorted(replica.options["gpus"]) for replica in plan.replicas]


@pytest.mark.parametrize(
    ("sizes", "count", "least", "expected"),
    [
        ([24, 16, 16, 24, 16], 2, 1, [[0, 3], [1, 2, 4]]),  # dealing the largest to the poorest would give 56 and 40
        ([80, 8, 8, 8], 2, 1, [[0], [1, 2, 3]]),
        ([80, 8, 12, 16], 2, 2, [[0, 1], [2, 3]]),
    ],
)
def test_the_poorest_replica_gets_as_much_as_it_can(sizes, count, least, expected):
    deal = evenest_deal(machine(",".join(f"T4:{size}GiB" for size in sizes)), count, least, LoadOptions())
    assert [[gpu.index for gpu in group] for group in deal] == expected


def test_the_fastest_cards_are_taken_and_their_speeds_are_kept(plan):
    made = plan("L4,RTX4090,RTX4080")
    assert (dealt(made), made.fits) == ([[1], [2]], True)
    assert [replica.speed for replica in made.replicas] == pytest.approx([1, 717 / 1008], rel=0.02)


def test_small_cards_share_a_replica_and_an_old_one_sets_the_dtype_of_all(plan):
    made = plan("T4:10GiB,RTX4090,T4:10GiB")
    assert (dealt(made), made.fits, made.dtype) == ([[0, 2], [1]], True, "float16")
    assert [replica.options.get("dtype") for replica in made.replicas] == [None, "float16"]


def test_a_list_is_dealt_in_its_order(plan):
    assert dealt(plan("4xRTX4090", gpus=[3, 0, 1, 2])) == [[0, 3], [1, 2]]


def test_ranks_get_neighbouring_cards(plan):
    assert dealt(plan("4xRTX4090", tensor_parallel=2)) == [[0, 1], [2, 3]]


def test_a_replica_that_does_not_fit_is_named(plan):
    made = plan("RTX4090,RTX3060")
    assert not made.fits
    assert made.findings[0].message.startswith("replica 1 of 2, on GPU 1: the model is")


def test_the_host_must_hold_every_copy(plan):
    made = plan("RTX4090", device_map="cpu", max_memory={"cpu": "20GiB"})
    assert not made.fits
    assert made.cpu_weights > 25 * 2**30


def test_too_few_cards(plan):
    with pytest.raises(SpanwiseError, match="2 replicas of 2 ranks each need 4 GPUs, and have 3"):
        plan("3xRTX4090", stages=2)
