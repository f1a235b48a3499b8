"""A wrongly wired head changes no answer, so each family's is held against a statement of its own."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache

from checkpoint.mtp import formulas
from checkpoint.mtp.heads import TOKENS, assert_close, edit, inputs_for, loaded, output_of, saved
from spanwise.checkpoint.mtp.families import WIRINGS
from spanwise.checkpoint.mtp.head import MtpHead
from support.mtp import SETTINGS, tiny_base

pytestmark = pytest.mark.usefixtures("no_gradients")
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def with_tower(model_type, like, **changes):
    text = {name: value for name, value in tiny_base(like).config.to_diff_dict().items() if name != "model_type"}
    config = AutoConfig.for_model(model_type, text_config=text | changes, vision_config=TOWER)
    return AutoModelForImageTextToText.from_config(config).eval()


def model_of(family):
    if family in SETTINGS:
        return tiny_base(family)
    factor, sections = (0.5, [1, 1, 0]) if family == "glm4v_moe_text" else (1.0, [2, 1, 1])
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": factor, "mrope_section": sections}
    return with_tower(family.removesuffix("_text"), "glm4_moe", rope_parameters=rope, attention_bias=False)


def as_hunyuan_stores_them(tensors):
    names = {"mlp.gate.": "mlp.router.gate.", "e_score_correction_bias": "expert_bias", "shared_experts": "shared_mlp"}
    for own, theirs in names.items():
        tensors.update({name.replace(own, theirs): tensors.pop(name) for name in list(tensors) if own in name})


@pytest.mark.parametrize("family", WIRINGS)
def test_the_loaded_head_computes_its_familys_formula(tmp_path, family):
    saved(tmp_path, model_of(family))
    if family == "hy_v3":
        edit(tmp_path / "model.safetensors", as_hunyuan_stores_them)
    head = loaded(tmp_path)
    hidden, embeds, positions = inputs_for(head)
    expected = formulas.FORMULAS[family](load_file(tmp_path / "model.safetensors"), hidden[0], embeds[0])
    assert_close([each[0] for each in head(hidden, embeds, positions)], list(expected))

    cache, chunks = DynamicCache(config=head.config), (slice(4), slice(4, None))
    outputs = [head(hidden[:, chunk], embeds[:, chunk], positions[:, chunk], cache)[0][0] for chunk in chunks]
    assert_close(torch.cat(outputs), expected[0])
    assert cache.get_seq_length(formulas.LAYERS) == TOKENS


def test_under_a_vision_wrapper_with_the_positions_of_a_picture(tmp_path):
    saved(tmp_path, with_tower("qwen3_5_moe", "qwen3_5_moe_text"))
    head, rows = loaded(tmp_path), torch.tensor([[0, 1, 1, 1, 1, 3, 4], [0, 1, 1, 2, 2, 3, 4], [0, 1, 2, 1, 2, 3, 4]])
    hidden, embeds, in_text = inputs_for(head)
    by_frequency = rows[[0, 1, 2, 0]].T  # time, height and width take turns
    tensors = load_file(tmp_path / "model.safetensors")
    expected, _ = formulas.qwen3(tensors, hidden[0], embeds[0], formulas.qwen_experts, by_frequency)
    for positions in (rows, torch.cat((in_text, rows))):
        assert_close(head(hidden, embeds, positions[:, None])[0][0], expected)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "nemotron_h", "qwen4_text"])
def test_it_takes_the_output_layers_input_or_else_the_streams_before_their_mixer(family):
    model, seen = tiny_base(family), {}
    module, side = MtpHead.for_model(model).tap(model)
    module.register_forward_hook(lambda _, args, output: seen.update(input=args[0], output=output))
    model.get_decoder().layers[-1].register_forward_hook(lambda _, args, output: seen.update(streams=output))
    model.lm_head.register_forward_pre_hook(lambda _, args: seen.update(normed=args[0]))
    model(torch.arange(5)[None])
    assert torch.equal(seen[side], seen["streams" if family == "qwen4_text" else "normed"])


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "ernie4_5_moe", "qwen4_moe_text"])
def test_it_matches_transformers_own_where_that_has_one(tmp_path, family):
    from transformers.modeling_layers import MtpModel

    model, _ = saved(tmp_path, family)
    model.config = type(model.config).from_pretrained(tmp_path, attn_implementation="sdpa")
    model.config.name_or_path = str(tmp_path)
    # It finds a head by the names that the model ignores, which are for the released models' numbers of layers.
    model._keys_to_ignore_on_load_unexpected = ["mtp", rf"model\.layers\.{formulas.LAYERS}\."]
    head = loaded(tmp_path)
    hidden, embeds, positions = inputs_for(head)
    theirs = MtpModel.from_pretrained(model).forward_layer(0, hidden, positions, None, inputs_embeds=embeds)
    assert_close(output_of(head), theirs)
