"""A prompt's log probabilities, by every road that a prompt can take through the engine."""

import pytest
import torch

import tiny
from spanwise.engine.events import TokenDelta
from support.engines import TinyEngine, text
from support.llm_engines import without_batching

_MODELS = {
    "llama": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
}  # the last reads prompts whole


def scored(engine, prompts, preempting=False):
    logs = [[] for _ in prompts]
    for inputs, log in zip(prompts, logs, strict=True):
        engine.add(inputs, 1, log.append, echo=True, logprobs=0)
    while engine.core.busy:
        engine.step()
        if preempting and (running := engine.scheduler.running):
            engine.scheduler._preempt(running[-1])
            preempting = False
    return [
        [each.logprob.logprob for each in log if isinstance(each, TokenDelta) and each.logprob][1:-1] for log in logs
    ]


def expected(model, inputs):
    ids = inputs["input_ids"]
    return pytest.approx(model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize("name", _MODELS)
def test_scores_are_those_of_one_forward_pass_although_the_prompt_is_cached(name, tmp_path):
    tiny.save(tmp_path, tiny.tiny_model(name, num_hidden_layers=2, **_MODELS[name]))
    engine = TinyEngine.load(tmp_path, context=128, gpus=None, device_map="cpu", enforce_eager=True)
    prompts = text(90, 2, 37)
    engine.answer(prompts)
    widest = []
    engine.model.get_output_embeddings().register_forward_hook(lambda *call: widest.append(call[2].shape[:-1].numel()))
    scores = scored(engine, prompts, preempting=True)
    assert max(widest) <= 64
    assert scores == [expected(engine.model, inputs) for inputs in prompts]


@pytest.mark.transformers4
def test_a_model_that_isnt_batched_is_scored_past_an_end_token(llama_folder):
    with without_batching():
        engine, [inputs] = TinyEngine.load(llama_folder, gpus=None, device_map="cpu"), text(12)
    inputs["input_ids"][0, 5] = tiny.byte_tokenizer().eos_token_id
    with torch.no_grad():
        assert scored(engine, [inputs]) == [expected(engine.model, inputs)]
