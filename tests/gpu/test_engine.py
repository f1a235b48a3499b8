"""The engine on one card gives the logits of `generate()`, by the plain paths and by the fast ones."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpu.answers import assert_right, mixed_requests, request_of
from gpu.engines import WatchedEngine, fast_path_notes, fast_paths_of
from spanwise.config import SamplingParams
from spanwise.engine import scheduler
from spanwise.worker.graphs import sampling
from spanwise.worker.sampler import SamplingState, sample, score, start_sampling
from support.speculation import fixed_depth

pytestmark = pytest.mark.gpu
SAMPLING = (
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.2, "top_k": 40},
    {"temperature": 1, "min_p": 0.1},
    {"temperature": 0},
)


def test_plain_paths(folder_of, dtype, remark):
    engine = WatchedEngine(folder_of("dense"), dtype=dtype, enforce_eager=True)
    assert_right(engine.answer(mixed_requests()), folder_of("dense"), dtype, remark)
    assert (engine.info.fast_paths, engine.replayed) == (set(), [])


@pytest.mark.parametrize("family", ["dense", "windows", "hybrid", "experts"])
def test_graphs(cards, folder_of, family, dtype, remark):
    engine = WatchedEngine(folder_of(family), dtype=dtype)
    assert_right(answers := engine.answer(mixed_requests()), folder_of(family), dtype, remark)
    assert fast_path_notes(engine.events) == []
    engine.assert_fast(fast_paths_of(cards[0]), answers)


@pytest.mark.parametrize("family", ["dense", "windows", "hybrid"])
def test_prefill_and_decode_in_one_pass_while_running_ahead(folder_of, family, best_dtype, remark, monkeypatch):
    """Prompts are read in small chunks, so the short ones decode while the long ones prefill."""
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 32)
    monkeypatch.setattr(scheduler, "IDLE_PREFILL_CHUNK", 32)
    engine, passes, rows = WatchedEngine(folder_of(family), dtype=best_dtype), [], []
    runner, execute = engine.worker.batching.runner, engine.worker.execute
    forward = runner.forward_ragged
    monkeypatch.setattr(runner, "forward_ragged", lambda parts, *rest: passes.append(parts) or forward(parts, *rest))
    monkeypatch.setattr(engine.worker, "execute", lambda batch: rows.extend(batch.rows) or execute(batch))
    assert_right(engine.answer(mixed_requests()), folder_of(family), best_dtype, remark)
    assert any({part.decodes for part in parts} == {False, True} for parts in passes), "no pass was mixed"
    assert any(not row.tokens for row in rows), "no step was scheduled before its token was known"


@pytest.mark.parametrize("family", ["long", "long windows"])
def test_beyond_4000_tokens(cards, folder_of, family, best_dtype, remark):
    """Alone, when the paged kernel has its most splits, and then beside a short prompt."""
    engine = WatchedEngine(folder_of(family), dtype=best_dtype, context=4608)
    answers = engine.answer([request_of(4300, 8)]) + engine.answer([request_of(4300, 6), request_of(9, 4)])
    assert_right(answers, folder_of(family), best_dtype, remark)
    assert fast_path_notes(engine.events) == []
    engine.assert_fast(fast_paths_of(cards[0]), answers)


def test_an_eager_block_between_graphs(cards, folder_of, dtype, remark):
    def wait_for_the_gpu(module, args):
        args[0].sum().item()

    def alter(model):
        model.model.layers[1].mlp.register_forward_pre_hook(wait_for_the_gpu)

    engine = WatchedEngine(folder_of("dense"), alter, dtype=dtype)
    assert_right(answers := engine.answer(mixed_requests()), folder_of("dense"), dtype, remark)
    assert fast_path_notes(engine.events) == [
        "the code of model.layers.1 waits for the GPU, so it runs eagerly between the graphs."
    ]
    engine.assert_fast(fast_paths_of(cards[0]), answers)


def test_the_sampling_graph(folder_of, best_dtype):
    engine = WatchedEngine(folder_of("vocabulary"), dtype=best_dtype)
    assert fast_path_notes(engine.events) == []
    assert (sampling.NAME, "cuda:0") in engine.info.fast_paths
    for rows in (1, 3, 16):
        logits = (3 * torch.randn(rows, 128256)).to("cuda:0", getattr(torch, best_dtype))
        params = [SamplingParams(seed=row, **SAMPLING[row % len(SAMPLING)]) for row in range(rows)]
        by_graph, plainly = ([SamplingState(each, None, ()) for each in params] for _ in range(2))
        with torch.inference_mode():
            assert start_sampling(logits, by_graph, engine.worker.batching.fast.sampling)() == sample(logits, plainly)
    [answer] = engine.answer([request_of(5, 8, temperature=1, top_k=3)])
    assert len(engine.replayed) - len(engine.replayed_steps) == 8
    assert all(each.logprob >= each.alternatives[2].logprob for each in answer.logprobs)


def test_a_seed_draws_the_same_numbers_for_drafts(best_dtype):
    """The generator's state goes back to that after the last accepted token."""
    logits = torch.randn(8, 128256).to("cuda:0", getattr(torch, best_dtype))
    plain, drafted = (SamplingState(SamplingParams(seed=1, temperature=1), None, ()) for _ in range(2))
    expected = []
    for row in logits:
        expected += sample(row[None], [plain])
        plain.add(expected[-1].token)
    for at in (0, 2, 4):
        assert sample(logits[at : at + 4], drafted.along([0, 0, 0], 128256)) == expected[at : at + 4]
        for each in expected[at : at + 2]:
            drafted.add(each.token)


def test_a_grammars_mask_and_a_prompts_scores(best_dtype):
    logits = (3 * torch.randn(40, 128256)).to(getattr(torch, best_dtype))
    on_card, tokens = logits.to("cuda:0"), torch.randint(128256, (40,)).tolist()
    states = [SamplingState(SamplingParams(temperature=1, logprobs=0), None, ()) for _ in tokens]
    for state, token in zip(states, tokens, strict=True):
        state.grammar = SimpleNamespace(allowed=lambda size, token=token: np.arange(size) == token)
    assert [each.token for each in sample(on_card, states)] == tokens
    expected = logits.float().log_softmax(1)[range(40), tokens].tolist()
    assert [each.logprob for each in score(on_card, tokens, states[0])] == pytest.approx(expected, abs=1e-4)


@fixed_depth(7)
def test_a_draft_model(folder_of, best_dtype, remark):
    """The model drafts for itself, whether or not that pays, so nearly every guess comes true."""
    engine = WatchedEngine(folder := folder_of("dense"), dtype=best_dtype, speculate=folder)
    assert_right(answers := engine.answer(mixed_requests()), folder, best_dtype, remark)
    notes = [event.message for event in engine.events if getattr(event, "cause", "") in ("fast-path", "speculation")]
    # The plan caps a draft model's memory, which may leave no room for its largest graph.
    assert [note for note in notes if not re.match("for the draft model, .* 1 of its shapes .* no room", note)] == []
    assert 0 < len(engine.replayed_steps) < max(len(answer.logprobs) for answer in answers) - 1
