import json
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from spanwise.findings import SpanwiseError
from spanwise.sharding import finders, search
from spanwise.sharding.attention import attention_rules
from spanwise.sharding.lockstep import in_lockstep
from spanwise.sharding.mlp import mlp_rules
from spanwise.sharding.rule import Cut, Section
from spanwise.sharding.search import find_sharding, require_enough
from spanwise.sharding.shard import narrow_model
from spanwise.utils.memo import Memo
from support.sharded import greedy_logits, logits_on_ranks, on_ranks
from support.shrunken import build

UNEQUAL = (1, 5, 3)
GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 4}
ALIBI = {"alibi": True, "multi_query": False}


def llama(device="cpu", **sizes):
    tiny = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 67}
    torch.manual_seed(0)
    with torch.device(device):
        return LlamaForCausalLM(LlamaConfig(**tiny | GROUPED | sizes)).eval()


def kinds_in(sharding, shard):
    return [split.kind for name in shard["modules"] for split in sharding.rules[name].rule.splits]


def widths(shard, name):
    bounds = shard["modules"][name]["bounds"][0]
    return [stop - start for start, stop in pairwise(bounds)]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("llama", GROUPED | {"attention_bias": True, "mlp_bias": True}, id="biases"),
        pytest.param("gemma2", GROUPED | {"final_logit_softcapping": 0.5}, id="tied and soft-capped"),
        pytest.param("gemma", {"num_key_value_heads": 1}, id="one KV head"),
        pytest.param("phi3", GROUPED, id="fused layers"),
        pytest.param("gpt_neox", {}, id="fused by head, in a parallel block"),
        pytest.param("gpt2", {}, id="Conv1D"),
        pytest.param("olmo2", GROUPED, id="norms across heads"),
        pytest.param("cohere", GROUPED | {"use_qk_norm": True}, id="norms for each head"),
        pytest.param("bloom", {}, id="ALiBi and a residual inside"),
        pytest.param("falcon", ALIBI, id="ALiBi in the mask"),
        pytest.param("mpt", {}, id="ALiBi as a position bias"),
        pytest.param("opt", {}, id="an MLP that is no module"),
        pytest.param("bert", {}, id="projections in several modules"),
    ],
)
def test_unequal_shards_give_the_whole_models_logits(name, settings):
    model, inputs = build(name, "text", num_hidden_layers=2, **settings)
    shards = (sharding := find_sharding(model)).divide(UNEQUAL)
    assert sorted(kinds_in(sharding, shards[0])) == ["MLP", "MLP", "attention", "attention", "vocabulary"]
    shards = json.loads(json.dumps(shards))
    torch.testing.assert_close(logits_on_ranks(model, shards, inputs), greedy_logits(model, inputs))


def test_layers_that_share_keys_get_the_same_heads():
    model, inputs = build("gemma4_text", "text", enable_moe_block=False, attention_k_eq_v=True, **GROUPED)
    shards = find_sharding(model).divide(UNEQUAL)
    ranges = [widths(shards[0], f"model.layers.{layer}.self_attn") for layer in range(6)]
    assert all(each == ranges[0] for each in ranges)
    torch.testing.assert_close(logits_on_ranks(model, shards, inputs), greedy_logits(model, inputs), atol=1e-4, rtol=0)


def test_cross_attention_is_cut():
    model, inputs = build("bart", "seq2seq", num_hidden_layers=2)
    del inputs["decoder_input_ids"]
    shards = find_sharding(model).divide(UNEQUAL)
    assert "model.decoder.layers.0.encoder_attn" in shards[0]["modules"]
    torch.testing.assert_close(logits_on_ranks(model, shards, inputs), greedy_logits(model, inputs))


def test_a_vision_tower_stays_whole():
    model, inputs = build("llava", num_hidden_layers=2)
    shards = (sharding := find_sharding(model)).divide(UNEQUAL)
    assert sharding.fraction > 0.99
    assert not any("vision" in name for name in [*sharding.rules, *sharding.replicated])
    torch.testing.assert_close(logits_on_ranks(model, shards, inputs), greedy_logits(model, inputs))


def test_a_rank_without_heads_knows_its_caches_length_and_a_block_takes_two_reductions():
    model, ids = llama(), torch.arange(5, 14)[None]
    shards = find_sharding(model).divide((0, 1, 2))

    def work(copy, ranks):
        sums, exchange = [], ranks.exchange
        vars(ranks)["exchange"] = lambda purpose, tensor: sums.append(purpose) or exchange(purpose, tensor)
        cache = copy(ids[:, :-1], use_cache=True).past_key_values
        return sums.count("an all-reduce"), cache.get_seq_length(), copy(ids[:, -1:], cache=cache).logits

    results = on_ranks(model, shards, work)
    assert widths(shards[0], "model.layers.0.self_attn")[0] == 0
    assert [each[:2] for each in results] == [(4, 8)] * 3
    torch.testing.assert_close(results[0][2], model(ids).logits[:, -1:])


def test_terms_that_cancel_do_not_overflow_float16():
    model = llama(mlp_bias=True)
    shards, mlp = find_sharding(model).divide((1, 1)), model.model.layers[0].mlp
    with torch.no_grad():
        for layer in (mlp.gate_proj, mlp.up_proj):
            layer.weight.zero_(), layer.bias.fill_(16)
        mlp.down_proj.weight[:, :32], mlp.down_proj.weight[:, 32:], mlp.down_proj.bias[:] = 16, -16, 512
    hidden = torch.ones(1, 2, 32, dtype=torch.float16)  # each rank's term is 32 * 256 * 16, twice float16's largest
    results = on_ranks(model.half(), shards, lambda copy, ranks: copy.model.layers[0].mlp(hidden))
    assert all(each.eq(512).all() for each in results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_shards_round_about_as_much_as_one_device(dtype):
    model, ids = llama(hidden_size=64, intermediate_size=256, initializer_range=0.1).to(dtype), torch.arange(60)[None]
    ours = on_ranks(model, find_sharding(model).divide(UNEQUAL), lambda copy, ranks: copy(ids).logits)[0]
    with torch.no_grad():
        theirs, exact = model(ids).logits, model.double()(ids).logits
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()


def _broken(finder, change):
    return lambda module, styles: (replace(rule, splits=(change(rule.splits[0]),)) for rule in finder(module, styles))


def _without_once(split):
    return replace(split, once=())


def _in_halves(split):
    name = "q_proj.weight" if split.kind == "attention" else "up_proj.weight"
    ((size, width),) = split.cuts[name].sections
    return replace(split, cuts={**split.cuts, name: Cut(0, (Section(size // 2, width // 2),) * 2)})


@pytest.mark.parametrize("change", [_without_once, _in_halves])
@pytest.mark.parametrize("width", [32, 1024], ids=["whole", "on a few units"])
def test_a_wrong_rule_fails_its_proof(monkeypatch, change, width):
    monkeypatch.setattr(finders, "FINDERS", (_broken(attention_rules, change), _broken(mlp_rules, change)))
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 1}
    sharding = find_sharding(llama("meta", attention_bias=True, mlp_bias=True, **sizes))
    assert sharding.replicated == {
        f"model.layers.0.{each}": "its shards don't add up to it" for each in ("self_attn", "mlp")
    }
    with pytest.raises(SpanwiseError, match=r"only 0% of tiny's layers.* self_attn \(its shards don't add up to it\)"):
        require_enough(sharding, "tiny")


def test_a_tensor_that_the_proof_never_reaches_is_not_cut():
    model = llama("meta")
    for layer in model.model.layers:
        layer.mlp.picture_proj = nn.Linear(32, 64, bias=False, device="meta")
    assert find_sharding(model).replicated["model.layers.1.mlp"] == "a text doesn't use its picture_proj.weight"


def test_a_layer_with_other_settings_has_a_proof_of_its_own():
    model, _ = build("gemma3n_text", "text", activation_sparsity_pattern=[0.0, 0.0, 0.0, 0.9, 0.0, 0.0])
    rules = find_sharding(model).rules  # a sparse MLP takes the mean over its whole width
    assert [f"model.layers.{layer}.mlp" in rules for layer in (2, 3, 4)] == [True, False, True]


def test_proofs_are_remembered(tmp_path, monkeypatch):
    model, memo = llama("meta"), Memo(tmp_path, "model")
    first = find_sharding(model, memo)
    monkeypatch.delattr(search, "prove")
    assert find_sharding(model, memo) == first


def test_remainders_rotate_and_packed_groups_stay_together():
    model = llama("meta", num_hidden_layers=6, num_key_value_heads=2, intermediate_size=160)
    shards = find_sharding(model).divide((1, 1, 1), lambda name, dim: 64 if "down_proj" in name else 1)
    heads = [widths(shards[0], f"model.layers.{layer}.self_attn") for layer in range(6)]
    assert [sum(each) for each in zip(*heads, strict=True)] == [4, 4, 4]
    slices = [narrow_model(llama("meta", **model.config.to_diff_dict()), shard) for shard in shards]
    spans = [each["model.layers.0.mlp.down_proj.weight"].spans for each in slices]
    assert spans == [[range(64)], [range(64, 128)], [range(128, 160)]]


def test_a_module_that_needs_every_rank_is_replicated_among_too_many():
    model, inputs = build("bloom", "text", num_hidden_layers=2)
    shards = (sharding := find_sharding(model)).divide((1,) * 5)
    assert "attention" not in kinds_in(sharding, shards[0])
    torch.testing.assert_close(logits_on_ranks(model, shards, inputs), greedy_logits(model, inputs))


def test_a_rank_that_leaves_out_a_collective_ends_them_all():
    with pytest.raises(RuntimeError, match="out of step"):
        in_lockstep(2, lambda ranks: ranks.rank or ranks.all_reduce(torch.ones(1)))
