"""A long prompt is prefilled once: through the front end, on simulated GPUs, and with the answers of `generate()`."""

import random
from collections import Counter

import pytest
import torch

import spanwise
import tiny
from spanwise.config import SamplingParams
from spanwise.engine.request import Message, Request
from spanwise.utils.units import GiB, MiB
from spanwise.worker import step_graphs
from spanwise.worker.host_cache import CacheBytes
from support.engines import TinyEngine, as_inputs, reference
from support.llm_engines import answers_to, started

MODELS = {
    "hybrid": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "window": {"model_type": "gemma2", "sliding_window": 24, "head_dim": 8},
}
DOCUMENT = "".join(random.Random(0).choices("abcdefgh ", k=1200))


def model_of(kind, **changes):
    return tiny.tiny_model(**MODELS[kind] | changes, num_hidden_layers=2, max_position_embeddings=2048)


@pytest.mark.parametrize("kind", MODELS)
def test_a_second_question_about_a_document_reuses_most_of_it(kind, tmp_path):
    model = model_of(kind)
    engine = started(tiny.save(tmp_path, model), context=2048)
    for question in ("Who wrote this?", "When is high tide?"):
        request = Request(
            (Message.of("user", f"{DOCUMENT}\n{question}"),),
            SamplingParams(4, temperature=0, logprobs=0, ignore_eos=True),
        )
        [answer] = answers_to(engine, [request])
    ids = engine._input_processor.process(request, None).inputs["input_ids"]
    expected = reference(model, [{"input_ids": ids}], 4)[0]
    assert answer.logprobs == pytest.approx(expected.log_softmax(-1).amax(-1).tolist(), abs=1e-3)
    assert answer.ending.cached_tokens >= 0.8 * len(DOCUMENT)
    assert engine.worker.batching.runner.kv_cache.host == {}  # it has no GPU


@pytest.mark.parametrize(("kind", "kv_cache"), [("hybrid", None), ("window", "8bit")])
def test_a_prefix_comes_back_unchanged_after_generate_has_had_the_gpus(kind, kv_cache, monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1,))
    prompt = as_inputs(random.Random(0).choices(range(4, 50), k=300))
    with spanwise.simulate("2xA40", ["peer-zeros"]) as rig:
        engine = TinyEngine.of(model_of(kind, hidden_size=64, head_dim=16), 512, 1, kv_cache=kv_cache)
        follow_up = as_inputs(engine.answer([prompt], 2).sequences[0].tokens)
        on_gpus = engine.answer([follow_up], 1)
        engine.add(as_inputs([5, 6, 7]), 2).uses_generate = True
        engine.finish()
        assert engine.batching.runner.kv_cache.size.pages == {}
        from_host = engine.answer([follow_up], 1)
    assert (from_host.sequences[0].cached_tokens, rig.peer_copies) == (301, 0)
    assert torch.equal(from_host.logits[0], on_gpus.logits[0])


@pytest.mark.parametrize(
    ("page", "state"), [({None: MiB}, 150 * MiB), ({None: MiB, 1024: 12 * MiB}, 0), ({None: MiB}, 0), ({}, MiB)]
)
@pytest.mark.parametrize(("option", "room"), [(None, 8 * GiB), ("20GiB", 20 * GiB), ("0", 0)])
def test_it_stays_within_its_size(page, state, option, room):
    size = CacheBytes(Counter(page), state, True, 32 * GiB).host_cache(option, context=100_000).size
    assert (
        0.99 * room <= sum(page[window] * count for window, count in size.pages.items()) + state * size.states <= room
    )
