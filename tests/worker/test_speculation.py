"""Drafts change how many steps an answer takes, and nothing else."""

from collections import Counter

import pytest
import torch

import spanwise
import tiny
from spanwise.worker import step_graphs
from spanwise.worker.speculation.drafters import NgramDrafter
from support.engines import TinyEngine, as_inputs, reference, text
from support.speculation import fixed_depth
from support.stages import InStages
from support.tight import engine_plan

STEPS = 40


@pytest.fixture
def _always_paying(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1, 4, 32))
    with fixed_depth(7):
        yield


def saved(folder, family="llama", **settings):
    model = tiny.tiny_model(family, **{"num_hidden_layers": 2} | settings)
    model.generation_config.eos_token_id = None
    return tiny.save(folder, model), model


def run(engine, prompts, count=STEPS, **sampling):
    """The answers' tokens, and how many steps they took."""
    sequences, taken = [engine.add(inputs, count, **sampling) for inputs in prompts], 0
    while engine.core.busy:
        engine.step()
        taken += 1
    return [sequence.tokens[sequence.prompt_length :] for sequence in sequences], taken


def greedy(model, prompts, count=STEPS):
    return [logits.argmax(-1).tolist() for logits in reference(model, prompts, count)]


@pytest.mark.transformers4
@pytest.mark.usefixtures("_always_paying")
@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("mistral", {"sliding_window": 6})])
def test_greedy_answers_with_ngrams(family, settings, tmp_path):
    folder, model = saved(tmp_path, family, initializer_range=0.05, **settings)
    engine, prompts = TinyEngine.load(folder, gpus=None, speculate="ngram"), text(5, 30, 9)
    answers, taken = run(engine, prompts, 80)
    assert (engine.notes, answers) == ([], greedy(model, prompts, 80))
    assert taken < 80
    follow_up = [as_inputs([*prompts[1]["input_ids"][0].tolist(), *answers[1][:50], 7])]
    assert run(engine, follow_up)[0] == greedy(model, follow_up)  # from keys that were written beside wrong drafts


@pytest.mark.usefixtures("_always_paying")
def test_a_draft_model_on_two_gpus_in_graphs(tmp_path):
    folder, model = saved(tmp_path / "target")
    draft, prompts = tiny.tiny_model(num_hidden_layers=2), text(5, 30)
    draft.lm_head.weight.data += 0.02 * torch.randn_like(draft.lm_head.weight)
    tiny.save(tmp_path / "draft", draft)
    with spanwise.simulate("2xA40", ["peer-zeros"]) as rig:
        engine = TinyEngine.load(folder, speculate=tmp_path / "draft")
        answers, taken = run(engine, prompts)
        assert answers == greedy(model, prompts)
        [note] = engine.notes  # its planned memory has no room for its largest graph
        assert note.message.startswith("for the draft model, on cuda:0, graph replay for 1 of its shapes")
        assert 8 < taken < 25
        assert {shape.count for shape in engine.batching.runner.graphs} == {1, 8}
        assert rig.peer_copies == 0


@pytest.mark.usefixtures("_always_paying")
def test_in_a_pipeline(tmp_path):
    (folder, model), prompts = saved(tmp_path, initializer_range=0.05), text(5, 30, 9)
    assert run(InStages(folder, 2, context=128, speculate="ngram"), prompts)[0] == greedy(model, prompts)


@pytest.mark.usefixtures("_always_paying")
def test_sampled_answers_keep_their_distribution(tmp_path):
    """The second and third tokens come from a step with drafts. A seed even gives the very same answer."""
    folder, model = saved(tmp_path, vocab_size=260, initializer_range=0.3)
    engine, [prompt] = TinyEngine.load(folder, contexts=16, gpus=None, speculate=folder), text(6)
    torch.manual_seed(0)
    seen = Counter(tuple(answer) for _ in range(50) for answer in run(engine, [prompt] * 8, 3, top_k=2)[0])
    chances = {(): 1.0}
    for _ in range(3):
        logits = model(torch.tensor([[*prompt["input_ids"][0], *start] for start in chances])).logits[:, -1].topk(2)
        ends = zip(chances.items(), logits.indices.tolist(), logits.values.softmax(-1).tolist(), strict=True)
        chances = {(*start, t): p * share for (start, p), *two in ends for t, share in zip(*two, strict=True)}
    assert seen.keys() <= chances.keys()
    chi_square = sum((seen[answer] - 400 * chance) ** 2 / (400 * chance) for answer, chance in chances.items())
    assert chi_square < 24.3  # for 7 degrees of freedom, once in a thousand

    sampling = {"temperature": 0.5, "seed": 3, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
    (with_drafts, taken), (without, _) = (
        run(each, [prompt], **sampling) for each in (engine, TinyEngine.load(folder, gpus=None))
    )
    assert (with_drafts, taken < STEPS) == (without, True)


@pytest.mark.usefixtures("_always_paying")
def test_a_guess_that_overflows_is_only_a_wrong_guess(tmp_path, monkeypatch):
    (folder, model), prompts = saved(tmp_path), text(5)
    model.model.embed_tokens.weight.data[3] = torch.nan
    model.save_pretrained(folder)
    monkeypatch.setattr(NgramDrafter, "confidence_groups", lambda self, sequence: [0] * 7)
    monkeypatch.setattr(NgramDrafter, "propose", lambda self, sequences, locations, depth: [[3] * depth])
    with spanwise.simulate("A40"):
        engine = TinyEngine.load(folder, speculate="ngram")
        assert (run(engine, prompts, 12)[0], engine.notes) == (greedy(model, prompts, 12), [])


@pytest.mark.usefixtures("_always_paying")
def test_a_draft_model_with_a_shorter_table(tmp_path):
    (folder, model), (draft, _) = saved(tmp_path / "target", vocab_size=400), saved(tmp_path / "draft")
    engine, prompts = TinyEngine.load(folder, gpus=None, speculate=draft), [as_inputs([5, 399, 7])]
    assert (run(engine, prompts, 8)[0], engine.notes) == (greedy(model, prompts, 8), [])


def test_a_draft_model_is_planned_with_the_rest(llama_folder, tmp_path):
    draft, _ = saved(tmp_path)
    with spanwise.simulate("A40"):
        [alone], [own], [both] = (
            engine_plan(folder, context=256, **options).gpus
            for folder, options in ((llama_folder, {}), (draft, {}), (llama_folder, {"speculate": draft}))
        )
        assert both.needed == alone.needed + own.needed
        assert engine_plan(llama_folder, context=256, max_memory=both.needed - 1, speculate=draft).host_embedding
        with spanwise.Engine(llama_folder, context=256, max_memory=both.needed, speculate=draft) as engine:
            assert "error" not in engine.generate(["Hello"], max_tokens=50, temperature=0)[0]


def test_what_is_refused(llama_folder, tmp_path):
    with pytest.raises(spanwise.SpanwiseError, match="only in the engine"):
        spanwise.load(llama_folder, speculate="ngram")
    with pytest.raises(spanwise.SpanwiseError, match='"ngram" or a draft model'):
        spanwise.plan(llama_folder, speculate=tmp_path / "ngrams")
    path = saved(tmp_path)[0] / "tokenizer.json"
    path.write_text(path.read_text().replace('"a":', '"aa":'))
    with pytest.raises(spanwise.SpanwiseError, match="another tokenizer"):
        spanwise.plan(llama_folder, speculate=tmp_path)
