"""RoPE that depends on the length: prompt logprobs are those of a forward pass, and answers those of `generate()`."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

import tiny
from spanwise.engine.events import TokenDelta
from spanwise.worker import long_context
from spanwise.worker.long_context import length_limit, prompt_logits
from support.engines import TinyEngine, reference, text

LIMIT = 32
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 6.0, 8.0]}
MODELS = {
    "phi3": {"rope_scaling": {"type": "longrope", **FACTORS}, "original_max_position_embeddings": LIMIT},
    "llama": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": LIMIT},
}


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    """An engine, and a function that gives its model as it is before any call."""
    model = tiny.tiny_model(request.param, num_hidden_layers=2, **deepcopy(MODELS[request.param]))
    model.generation_config.eos_token_id = None
    folder = tiny.save(tmp_path_factory.mktemp("rope"), model)
    return TinyEngine.load(folder, context=128, gpus=None, device_map="cpu"), lambda: deepcopy(model)


@pytest.mark.transformers4
@torch.no_grad()
def test_a_prompts_logprobs_and_the_answer_after_them(pair):
    engine, fresh = pair
    for inputs in text(100, LIMIT + 1, LIMIT, LIMIT - 3):
        ids, log = inputs["input_ids"], []
        sequence = engine.add(inputs, 3, log.append, echo=True, logprobs=0)
        engine.finish()
        scores = [each.logprob.logprob for each in log if isinstance(each, TokenDelta) and each.logprob][1:]
        expected = fresh()(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].tolist()
        if ids.shape[1] != LIMIT:  # from there, transformers 4 can't go on with Phi-3
            expected += reference(fresh(), [inputs], 3)[0].log_softmax(1)[range(3), sequence.tokens[-3:]].tolist()
        assert scores[: len(expected)] == pytest.approx(expected, abs=1e-3)


def test_an_answer_depends_neither_on_a_longer_one_before_it_nor_on_a_cached_prefix(pair):
    engine, fresh = pair
    [longest] = text(90)
    for length in (20, 90, 50, LIMIT - 3, 21):
        inputs = {name: value[:, :length] for name, value in longest.items()}
        torch.testing.assert_close(engine.answer([inputs]).logits, reference(fresh(), [inputs]), rtol=1e-3, atol=1e-3)


def test_a_model_that_is_never_batched_forgets_a_longer_sequence_too():
    model, (short, long) = tiny.tiny_model(num_hidden_layers=1, **deepcopy(MODELS["llama"])), text(50, 90)
    expected = deepcopy(model)(**short).logits
    with long_context.restoring_rope(model):
        model(**long)
    assert torch.equal(model(**short).logits, expected)


@torch.no_grad()
def test_a_prompts_logits_come_in_slices_and_are_capped():
    model = tiny.tiny_model("gemma2", num_hidden_layers=1, head_dim=8, final_logit_softcapping=1.0)
    ids = text(70)[0]["input_ids"]
    slices = list(prompt_logits(model, ids[0].tolist()))
    assert [len(each) for each in slices] == [64, 6]
    torch.testing.assert_close(torch.cat(slices), model(ids).logits[0])


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"rope_parameters": {"full_attention": {"rope_type": "dynamic"}, "sliding_attention": {}}}, 99),
        ({"rope_scaling": {"type": "yarn", **FACTORS}, "original_max_position_embeddings": 7}, 7),
        ({"use_dynamic_ntk": True, "seq_length": 8}, 8),
        ({"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 7}}, None),
    ],
)
def test_the_limit_is_found_wherever_a_config_has_it(settings, limit):
    config = SimpleNamespace(max_position_embeddings=99, **settings)
    assert length_limit(SimpleNamespace(get_text_config=lambda: config)) == limit
