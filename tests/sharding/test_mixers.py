"""Experts, recurrent layers and latent attention, on three ranks that are threads."""

from collections import Counter
from copy import deepcopy
from functools import cache

import pytest
import torch

import spanwise
from spanwise.kernels.packed import plain
from spanwise.quantization.layers.experts import FullSizeForward, full_size_stacks, is_experts, layout_of
from spanwise.sharding.lockstep import in_lockstep
from spanwise.sharding.search import find_sharding
from spanwise.sharding.shard import connect_model, narrow_model
from support.sharded import greedy_logits, logits_on_ranks, on_ranks
from support.shrunken import build

UNEQUAL, NONE_ON_RANK_0 = (2, 5, 3), (0, 2, 1)
LAYERS = 6


@cache
def proven(name, **settings):
    model, inputs = build(name, "text", **settings)
    return model, inputs, find_sharding(model), greedy_logits(model, inputs)


class Counting:
    def __init__(self, ranks):
        self._ranks, self.calls = ranks, Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self._ranks, name)


def collectives_in_a_pass(model, shards, inputs):
    copies = [deepcopy(model) for _ in shards]

    def run(ranks):
        narrow_model(copy := copies[ranks.rank], shards[ranks.rank])
        connect_model(copy, counting := Counting(ranks))
        copy(**inputs)
        return counting.calls

    return in_lockstep(len(shards), run)[0]


@pytest.mark.parametrize(
    ("name", "settings", "kinds", "reductions"),
    [
        ("qwen3_5_moe_text", {}, {"linear attention", "experts"}, 2),
        ("qwen3_next", {}, {"linear attention", "experts"}, 2),
        ("kimi_linear", {}, {"linear attention", "latent attention", "experts"}, 2),
        ("gpt_oss", {}, {"experts"}, 2),
        ("gemma4_text", {}, {"experts", "MLP"}, 2),
        ("llama4_text", {}, {"experts", "MLP"}, 2),
        ("granitemoehybrid", {"mamba_n_groups": 1}, {"Mamba", "experts", "MLP"}, 2),
        ("mamba2", {"n_groups": 2}, {"Mamba"}, 1),
        ("mamba", {}, {"Mamba"}, 2),
        ("lfm2", {}, {"convolution"}, 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_shards_give_the_whole_models_logits(name, settings, kinds, reductions):
    model, inputs, sharding, expected = proven(name, **settings)
    assert kinds <= {split.kind for each in sharding.rules.values() for split in each.rule.splits}
    for shares in (UNEQUAL, NONE_ON_RANK_0):
        shards = sharding.divide(shares)
        assert shards[0]["modules"].keys() == sharding.rules.keys()
        torch.testing.assert_close(logits_on_ranks(model, shards, inputs), expected, rtol=1e-4, atol=1e-4)
    assert collectives_in_a_pass(model, shards, inputs)["all_reduce"] == reductions * LAYERS


@pytest.mark.parametrize(
    ("name", "settings", "chooser"),
    [
        ("gpt_oss", {}, ".router."),
        ("llama4_text", {}, ".router."),
        ("longcat_flash", {}, ".router."),
        ("deepseek_v32", {"index_topk": 3}, ".indexer."),
    ],
)
def test_rank_0_chooses_for_all(name, settings, chooser):
    """The other ranks would choose quite differently, and not only in a near tie."""
    model, inputs, sharding, expected = proven(name, **settings)

    def answer(copy, ranks):
        weights = [weight for key, weight in copy.named_parameters() if chooser in key]
        for weight in weights if ranks.rank else ():
            weight.copy_(weight.flip(0))
        return len(weights), greedy_logits(copy, inputs, share=ranks.broadcast)

    changed, logits = on_ranks(model, sharding.divide(UNEQUAL), answer)[0]
    assert changed
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm"])
def test_each_of_transformers_kernels_for_experts(kernel):
    """gpt-oss has biases, and a loop that takes no id beyond its experts'."""
    model, inputs, sharding, expected = proven("gpt_oss")

    def answer(copy, ranks):
        copy.set_experts_implementation(kernel)
        return greedy_logits(copy, inputs, share=ranks.broadcast)

    torch.testing.assert_close(on_ranks(model, sharding.divide(UNEQUAL), answer)[0], expected, rtol=1e-4, atol=1e-4)


def test_a_rank_keeps_only_its_heads_states():
    model, inputs, sharding, _ = proven("qwen3_5_moe_text")

    def heads(copy, ranks=None):
        states = (getattr(layer, "recurrent_states", {}).get(0) for layer in copy(**inputs).past_key_values.layers)
        return sum(state.shape[1] for state in states if state is not None)

    held = on_ranks(model, sharding.divide(UNEQUAL), heads)
    assert sum(held) == heads(model) > max(held)


def test_rows_that_a_fast_kernel_leaves_unwritten_dont_count():
    model, inputs, sharding, expected = proven("gpt_oss")

    class Poisoning:
        def experts_product(self, rows, stack, routing):
            absent = (routing.ids == routing.experts)[:, None]
            poisoned.append(absent.any())
            return plain.experts_product(rows, stack, routing).masked_fill(absent, torch.nan)

    def answer(copy, ranks):
        for experts in (each for each in copy.modules() if is_experts(each) and len(each.down_proj)):
            forward = FullSizeForward(experts)
            forward.kernel, forward.layout = Poisoning(), layout_of(full_size_stacks(experts))
        return greedy_logits(copy, inputs, share=ranks.broadcast)

    poisoned = []
    torch.testing.assert_close(on_ranks(model, sharding.divide(UNEQUAL), answer)[0], expected, rtol=1e-4, atol=1e-4)
    assert any(poisoned)


class ThroughTheHost:
    def __init__(self, ranks):
        self._ranks = ranks

    def all_reduce(self, tensor):
        return tensor.copy_(self._ranks.all_reduce(tensor.cpu()))

    def broadcast(self, tensor):
        return tensor.copy_(self._ranks.broadcast(tensor.cpu()))


def test_cards_that_break_a_tie_differently():
    model, _, sharding, _ = proven("qwen3_5_moe_text")
    model, hidden = deepcopy(model), torch.randn(2, 9, model.config.hidden_size)
    shards = sharding.divide(UNEQUAL)
    router = model.model.layers[0].mlp.gate
    router.weight.data[1:] = router.weight[0]
    copies = [deepcopy(model) for _ in shards]

    def run(ranks):
        narrow_model(copy := copies[ranks.rank], shards[ranks.rank])
        block, given = copy.model.layers[0].mlp.cuda(ranks.rank), hidden.cuda(ranks.rank)
        connect_model(block, ThroughTheHost(ranks))
        return block(given).cpu(), block.gate(given)[2].sort().values.cpu()

    with spanwise.simulate("RTX4090,RTX3090,T4", ["card-rounding"]):
        (output, chosen), (_, chosen_elsewhere), _ = in_lockstep(len(shards), run)
    assert not torch.equal(chosen, chosen_elsewhere)
    torch.testing.assert_close(output, model.model.layers[0].mlp(hidden), rtol=1e-4, atol=1e-4)
