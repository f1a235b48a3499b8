"""Plans for tensor parallelism, and the layouts that fit a machine."""

import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

import spanwise
from spanwise.cli import app
from spanwise.config import LoadOptions
from spanwise.findings import SpanwiseError
from spanwise.hardware.gpus import describe_gpus
from spanwise.hardware.roofline import reduction_seconds
from spanwise.llm_engine import plan_engine
from spanwise.planning.parallelism import layouts
from spanwise.planning.tensor_parallel import plan_of_rank, shares_within, with_leeway
from spanwise.runtime.loader import Loader
from spanwise.utils.units import MiB
from spanwise.worker.step_tracer import StepTracer
from support.tight import engine_plan, save_family

CONTEXT = 256


def saved_config(folder, **changes):
    """Of 166 MiB, of which 2 are the embedding. It has no weights."""
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "num_hidden_layers": 6, "vocab_size": 2048}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 2**17}
    transformers.LlamaConfig(**sizes | heads | changes, dtype="bfloat16").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved_config(tmp_path_factory.mktemp("llama"))


def planned(folder, cards, **options):
    with spanwise.simulate(cards):
        return engine_plan(folder, **{"context": CONTEXT} | options)


def test_shares_follow_the_weights_within_the_limits():
    assert shares_within([3, 1], [1, 1]) == (0.75, 0.25)
    assert shares_within([6, 3, 1], [0.2, 1, 1]) == pytest.approx((0.2, 0.6, 0.2))
    assert shares_within([3, 1], [0.1, 0.3]) == pytest.approx((0.25, 0.75))


def test_a_reduction_costs_what_was_reported():
    assert reduction_seconds(10_240, 2) == pytest.approx(39e-6)
    assert 20e6 / reduction_seconds(20e6, 2) == pytest.approx(1.9e9, rel=0.01)


def test_shares_follow_the_bandwidths_on_the_fastest_cards_that_keep_the_dtype(llama):
    plan = planned(llama, "RTX3060,P40,RTX3090,RTX4090", tensor_parallel=3)
    assert ([gpu.index for gpu in plan.gpus], plan.dtype) == ([3, 2, 0], "bfloat16")
    assert [rank.shares["MLP"] for rank in plan.ranks] == pytest.approx([1008 / 2304, 936 / 2304, 360 / 2304], abs=0.01)
    # Three ranks don't divide four KV heads, so the slowest has one in some layers and none in others.
    heads = [each["bounds"][0] for name, each in plan.shards[0]["modules"].items() if name.endswith("self_attn")]
    assert {bounds[3] - bounds[2] for bounds in heads} == {0, 1}
    whole = planned(llama, "RTX3090").gpus[0]
    assert sum(gpu.cache for gpu in plan.gpus) == pytest.approx(whole.cache, rel=0.02)
    assert sum(gpu.weights for gpu in plan.gpus) == pytest.approx(whole.weights, rel=0.01)


def test_a_fast_card_gets_no_more_than_it_holds_and_the_longest_context_just_fits(llama):
    cards = "RTX3090:128MiB,RTX3060:320MiB"
    plan = planned(llama, cards, tensor_parallel=2, gpus=[0, 1])
    assert plan.fits
    assert plan.ranks[0].shares["MLP"] < 0.5
    longest = planned(llama, "RTX3090:384MiB,RTX3060:320MiB", tensor_parallel=2, context=None)
    assert 4096 < longest.longest_context < 2**17
    for context, fits in ((longest.longest_context, True), (longest.longest_context * 5 // 4, False)):
        with spanwise.simulate("RTX3090:384MiB,RTX3060:320MiB"):
            options = LoadOptions.of(tensor_parallel=2, context=context)
            assert plan_engine(llama, options, with_remedies=False).plan.fits == fits


@pytest.mark.parametrize("cards", ["RTX3090,RTX3060,RTX3070", "RTX3090:128MiB,RTX3060:160MiB,RTX4090:100MiB"])
def test_a_launch_fits_again_within_the_bytes_of_its_plan(llama, cards):
    first = with_leeway(planned(llama, cards, tensor_parallel=3))
    limits = {gpu.index: gpu.needed for gpu in first.gpus}
    assert first.fits
    assert planned(llama, cards, tensor_parallel=3, gpus=list(limits), max_memory=limits).fits


def test_each_remedy_makes_it_fit(llama):
    cards, options = "3xRTX3090:100MiB", {"tensor_parallel": 2}
    plan = planned(llama, cards, **options)
    assert not plan.fits
    assert {"tensor_parallel": 3} in [remedy.options for remedy in plan.remedies]
    for remedy in plan.remedies:
        assert planned(llama, cards, **options | remedy.options).fits, remedy


@pytest.mark.parametrize(
    ("family", "options"), [("qwen3_5_moe_text", {}), ("gemma4_text", {"quantize": "8bit"})], ids=["hybrid", "tied"]
)
def test_each_rank_loads_the_bytes_that_were_planned(family, options, tmp_path):
    with spanwise.simulate("RTX3090,RTX3060"):
        whole = plan_engine(
            save_family(tmp_path, family), LoadOptions.of(tensor_parallel=2, context=CONTEXT, **options)
        )
        for rank, gpu in enumerate(whole.plan.gpus):
            model = Loader.for_plan(whole.checkpoint, describe_gpus(), plan_of_rank(whole.plan, rank)).load()
            assert 0.9 * gpu.weights < torch.cuda.memory_allocated(gpu.index) <= gpu.weights
            assert model.get_input_embeddings().weight.is_meta == bool(rank)


def test_ranks_share_the_processor_or_one_card(llama):
    first, second = engine_plan(llama, tensor_parallel=2, device_map="cpu").ranks
    assert first.shares == second.shares == {"attention": 0.5, "MLP": 0.5, "vocabulary": 0.5}
    assert first.weights - second.weights == 2 * MiB
    plan = planned(llama, "RTX3090", tensor_parallel=2, gpus=[0, 0])
    assert sum(gpu.available + gpu.reserve for gpu in plan.gpus) <= 24 * 1024 * MiB


@pytest.mark.parametrize(
    ("arguments", "cause", "words"),
    [
        (["--tensor-parallel", 3], "gpu-missing", "has 2 GPUs"),
        (["--tensor-parallel", 2, "--stages", 2], "usage", "don't combine"),
        (["--tensor-parallel", 2, "--offload"], "usage", "--offload"),
        (["--tensor-parallel", 2, "--gpus", 1], "usage", "takes 2 GPUs"),
        (["--tensor-parallel", 0], "usage", "from 1 to 64"),
        (["--gpus", "0,0"], "usage", "named twice"),
    ],
)
def test_what_does_not_combine_is_refused(llama, arguments, cause, words):
    result = CliRunner().invoke(app, ["plan", *map(str, [llama, "--simulate", "2xRTX3090", *arguments]), "--json"])
    [finding] = json.loads(result.stdout)["findings"]
    assert finding["cause"] == cause
    assert words in finding["message"]


def test_only_a_decoder_in_the_engine_is_sharded(llama, tmp_path):
    for function in (spanwise.load, spanwise.plan):
        with pytest.raises(SpanwiseError, match="only in the engine"):
            function(llama, tensor_parallel=2)
    transformers.T5Config(num_layers=2, architectures=["T5ForConditionalGeneration"]).save_pretrained(tmp_path)
    with pytest.raises(SpanwiseError, match="can't be sharded: it is an encoder-decoder"):
        engine_plan(tmp_path, tensor_parallel=2)


def test_the_command_shows_each_share(llama):
    command = ["plan", str(llama), "--simulate", "2xRTX3090", "--tensor-parallel", "2", "--context", str(CONTEXT)]
    assert "rank 1: attention 50%, MLP 50%" in CliRunner().invoke(app, command).stdout
    plan = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert [(rank["device"], rank["shares"]["MLP"]) for rank in plan["ranks"]] == [(0, 0.5), (1, 0.5)]
    assert (plan["version"], "shards" in plan, plan["speed"]["estimated"]) == (1, False, True)


def test_the_command_says_where_another_layout_is_much_faster(llama, tmp_path):
    def advice(folder, cards):
        result = CliRunner().invoke(app, ["plan", str(folder), "--simulate", cards, "--context", "256", "--json"])
        return json.loads(result.stdout)["reasons"].get("faster", "")

    wide = saved_config(tmp_path, hidden_size=8192, intermediate_size=28672, num_attention_heads=64)
    assert "--tensor-parallel 2" in advice(wide, "2xRTX3090")
    assert advice(llama, "2xRTX3090").startswith("likely with --replicas 2, about 2.0 times for many users.")
    assert not advice(wide, "RTX3090,P40")


def test_the_layouts_that_fit_are_planned_as_they_are_listed(llama):
    cards = "2xRTX3090,P40"  # which would change the dtype
    with spanwise.simulate(cards):
        found = layouts(Loader.read(llama, LoadOptions.of(context=CONTEXT)), describe_gpus(), StepTracer)
    by_name = {each.name: each for each in found}
    assert list(by_name) == [
        "one process on GPU 0",
        "2 replicas on GPU 0 and 1",
        "tensor parallelism over 2 ranks on GPU 0,1",
        "2 stages on GPU 0,1",
    ]
    assert max(found, key=lambda each: each.rates.many_users) is by_name["2 replicas on GPU 0 and 1"]
    for each in found[2:]:
        assert planned(llama, cards, stages=each.stages, **each.changes).speed.decode == each.rates.one_user
