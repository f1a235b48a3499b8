"""Which GPUs are chosen on a mixed machine, and how the blocks are split. From configs alone, for the engine."""

import json

import pytest
from rich.console import Console

from spanwise.cli.plan_table import plan_table
from spanwise.config import LoadOptions
from spanwise.hardware.cards import parse_cards
from spanwise.hardware.gpus import Gpu
from spanwise.llm_engine import plan_engine
from spanwise.runtime.loader import Loader

# 12.6 GiB, of which the embedding has 0.24. A token's keys and values take 0.125 MiB.
LLAMA = {"model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 16, "intermediate_size": 30720}
LLAMA |= {"num_key_value_heads": 16, "max_position_embeddings": 131072}
FLOAT16 = {"torch_dtype": "float16"}


def machine(cards):
    return [Gpu(i, c.name, c.capability, c.memory, c.memory, peaks=c.peaks) for i, c in enumerate(parse_cards(cards))]


@pytest.fixture
def plan(tmp_path):
    def plan(cards, config=None, stages=1, **options):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | (config or {})))
        return plan_engine(tmp_path, LoadOptions.of(**{"context": 2048} | options), stages, machine(cards)).plan

    return plan


def blocks(plan):
    return {gpu.index: len(gpu.blocks) for gpu in plan.gpus}


def test_the_fastest_card_is_chosen_and_not_the_roomiest(plan):
    made = plan("L4,RTX4080")
    assert blocks(made) == {1: 16}
    assert "the fastest" in made.reasons["gpus"]
    weights = made.gpus[0].weights - 32000 * 4096 * 2
    kernels = 4 * (16 * 7 + 1)  # four for each matrix
    assert 1 / made.speed.decode == pytest.approx((weights + 2048 * 2**17) / 717e9 + kernels * 2e-6, rel=0.01)
    assert made.as_dict()["speed"]["estimated"] is True
    with (console := Console(width=200)).capture() as printed:
        console.print(plan_table(made))
    assert f"decode ~{made.speed.decode:.0f} tokens/s  estimated" in printed.get()


def test_a_fast_card_is_filled_first_but_keeps_room(plan):
    made = plan("RTX3060,RTX3090:12GiB")
    assert blocks(made)[1] >= 2 * blocks(made)[0] > 0
    assert 0.8 < max(gpu.needed / gpu.available for gpu in made.gpus) <= 0.9
    assert plan("RTX3060,RTX3090:12GiB", gpus=[0, 1]).gpus[0].index == 0


def test_equal_cards_and_all_for_load_are_filled_evenly(plan, tmp_path):
    equal = plan("2xRTX3060")
    for_load = Loader.prepare(tmp_path, LoadOptions.of(gpus="all", context=64), gpus=machine("RTX3060,RTX3090:12GiB"))
    assert all(abs(blocks(each)[0] - blocks(each)[1]) <= 2 for each in (equal, for_load.plan))


def test_an_old_card_is_taken_only_if_it_is_needed_or_costs_no_dtype(plan):
    made = plan("V100,2xRTX3060")
    assert (sorted(blocks(made)), made.dtype) == ([1, 2], "bfloat16")
    assert "not GPU 0 (Tesla V100" in made.reasons["gpus"]
    assert blocks(plan("V100,2xRTX3060", FLOAT16)) == {0: 16}
    assert plan("P40,RTX3060").dtype == "float16"


def test_with_no_context_a_faster_card_does_not_shorten_it_much(plan):
    short, long = plan("RTX4080,A40"), plan("RTX4080,A40", context=None)
    assert (blocks(short), blocks(long), long.longest_context) == ({0: 16}, {1: 16}, 131072)
    split = plan("RTX3060,RTX3090:13GiB", context=None)
    assert blocks(split)[1] > blocks(split)[0]
    assert split.longest_context >= 32768
    assert plan("RTX3060,RTX3090:13GiB", context=split.longest_context, device_map=split.device_map).fits


def test_a_host_embedding_saves_a_slower_card_only_with_room_to_spare(plan):
    wide = {"vocab_size": 400_000}  # the embedding has 3 GiB
    roomy, cramped = (plan(f"RTX3090:{size}GiB,RTX3060", wide) for size in (19.5, 18))
    assert (list(blocks(roomy)), roomy.host_embedding > 0) == ([0], True)
    assert (len(cramped.gpus), cramped.host_embedding) == (2, 0)
    assert "room to spare" in cramped.reasons["gpus"]
    assert plan("RTX3090:18GiB", wide).host_embedding


def test_a_pipeline_shares_blocks_by_speed(plan):
    fast, slow = blocks(plan("RTX3090,RTX3060:24GiB", stages=2)).values()
    assert fast / slow == pytest.approx(936 / 360, rel=0.2)


def test_a_pipeline_takes_an_old_card_only_if_it_is_needed_or_named(plan):
    made = plan("P40,RTX3090,RTX3060", stages=2)
    assert (made.dtype, made.reasons["stages"]) == ("bfloat16", "2, as asked: GPU 1; GPU 2")
    assert "not GPU 0 (Tesla P40)" in made.reasons["gpus"]
    needed = plan("2xRTX3060:6GiB,P40", stages=2)
    assert (needed.fits, list(blocks(needed)), needed.reasons["gpus"]) == (True, [0, 1, 2], "all there are")
    named = plan("2xRTX3060,P40", stages=2, gpus=[2, 1, 0])
    assert (list(blocks(named)), "GPU 2 (Tesla P40)" in named.reasons["dtype"]) == ([2, 1, 0], True)


def test_a_shortfall_and_the_longest_context_allow_for_a_host_embedding(plan):
    wide = {"vocab_size": 400_000}
    [gpu] = plan("RTX3090:15GiB", wide).gpus
    assert plan(f"RTX3090:{15 * 1024 + int(1.1 * (gpu.needed - gpu.available)) // 2**20}MiB", wide).host_embedding
    assert plan("RTX3090", wide, context=None).reasons["context"].endswith("more if --context asks for it")
    assert plan("RTX3090", {"tie_word_embeddings": True}, context=None).reasons["context"].endswith("these GPUs")


def test_a_server_arrives_at_the_same_split_within_the_plans_own_memory(plan):
    made = plan("RTX3060,RTX3090:12GiB")
    needed = {gpu.index: gpu.needed for gpu in made.gpus}
    again = plan("RTX3060,RTX3090:12GiB", gpus=list(needed), max_memory=needed)
    assert (again.fits, again.device_map) == (True, made.device_map)


def test_leaving_an_old_card_out_is_a_remedy(plan):
    gemma = {"model_type": "gemma2", "head_dim": 128, "hidden_size": 4096}
    refused = plan("RTX3090,P4:2GiB", gemma, gpus="all")
    assert (refused.dtype, refused.speed, refused.remedies[0].options) == ("float32", None, {"gpus": [0]})
    quantized = plan("RTX3090,P40", gemma, gpus="all", quantize="4bit")
    assert [each.fix for each in quantized.findings if each.cause == "fp16-overflow"] == [
        "leave out the old cards with --gpus"
    ]


def test_remedies_for_a_long_context(plan):
    offered = [remedy.options for remedy in plan("RTX3090", context=131072).remedies]
    longest = next(each["context"] for each in offered if each.keys() == {"context"})
    assert plan("RTX3090", context=longest).fits
    assert not plan("RTX3090", context=longest * 5 // 4).fits
    assert {"kv_cache": "8bit"} in offered
    both = [each.options for each in plan("RTX3090:20GiB", context=131072).remedies if "context" in each.options]
    assert [each.get("kv_cache") for each in both[:2]] == [None, "8bit"]
    assert both[1]["context"] > 1.5 * both[0]["context"]
