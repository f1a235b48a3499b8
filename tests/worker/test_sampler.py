"""A batch is sampled as transformers' processors sample each of its rows."""

import sys

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig

import spanwise
from spanwise.config import SamplingParams
from spanwise.worker import sampler
from spanwise.worker.sampler import SamplingState, penalized, probabilities, sample, settings_of

pytestmark = pytest.mark.transformers4
VOCABULARY, PROMPT = 50, [3, 7, 7, 11]
SETTINGS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    top_k=st.sampled_from([0, 1, 5, 49, 500]),
    top_p=st.sampled_from([0.0, 0.5, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.1, 1.0]),
    repetition_penalty=st.sampled_from([0.5, 1.0, 1.3]),
    seed=st.integers(0, 9),
)


def logits(rows):
    return 2 * torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(0))


def states(settings):
    made = [SamplingState(each, None, PROMPT) for each in settings]
    for state in made:
        state.generated.update([7, 20, 20])
    return made


def by_transformers(row, params):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        transformers.TemperatureLogitsWarper(params.temperature),
        transformers.TopKLogitsWarper(params.top_k or VOCABULARY),
        transformers.TopPLogitsWarper(params.top_p),
        transformers.MinPLogitsWarper(params.min_p),
    ]
    return transformers.LogitsProcessorList(processors)(torch.tensor([[*PROMPT, 7, 20]]), row[None])[0].softmax(0)


@given(st.lists(SETTINGS, min_size=1, max_size=6))
def test_each_row_has_its_own_settings_and_seed(settings):
    rows = logits(len(settings))
    expected = torch.stack([by_transformers(row, params) for row, params in zip(rows, settings, strict=True)])
    shares = probabilities(penalized(rows, states(settings)), *settings_of(states(settings), VOCABULARY))
    torch.testing.assert_close(shares / shares.sum(1, keepdim=True), expected)
    for row, params, chosen in zip(expected, settings, sample(rows, states(settings)), strict=True):
        assert chosen.token == torch.multinomial(row, 1, generator=torch.Generator().manual_seed(params.seed))


def test_a_step_that_is_repeated_draws_the_same_numbers():
    [state], chance = states([SamplingParams(temperature=1, seed=3)]), torch.Generator().manual_seed(3)
    for row in logits(8):
        assert sample(torch.full_like(row[None], torch.nan), [state]) == [None]
        [chosen] = sample(row[None], [state])
        assert chosen.token == torch.multinomial(row.softmax(0), 1, generator=chance)
        state.add(chosen.token)


def test_bias_presence_and_frequency():
    params = SamplingParams(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={20: 3, 4: -1, VOCABULARY: 9})
    change = penalized(torch.zeros(2, VOCABULARY), states([SamplingParams(), params]))
    assert change.nonzero().tolist() == [[1, 4], [1, 7], [1, 20]]
    assert change[1, [4, 7, 20]].tolist() == [-1, -0.75, 2]


def test_without_a_seed_the_rows_are_drawn_apart():
    rows = torch.tensor([0.7, 0.3, 0.0]).log().expand(2000, -1)
    torch.manual_seed(0)
    tokens = [each.token for each in sample(rows, [SamplingState(SamplingParams(temperature=1), None, [0])] * 2000)]
    assert (set(tokens), tokens.count(1)) == ({0, 1}, pytest.approx(600, abs=60))


def test_a_gpu_keeps_the_tokens_that_the_cpu_does_even_among_equals():
    settings = [SamplingParams(temperature=1, top_p=p, top_k=k) for p in (0, 0.3, 0.9, 0.999, 1) for k in (0, 5)]
    rows, filters = logits(len(settings)).round(), settings_of(states(settings), VOCABULARY)
    with spanwise.simulate("T4"):
        expected = probabilities(rows.cuda(), filters[0].cuda(), filters[1]).cpu()
    torch.testing.assert_close(probabilities(rows, *filters), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_download_and_a_bad_row_fails_alone(monkeypatch, bad):
    monkeypatch.setattr(sampler, "_LOGITS_AT_ONCE", 2 * VOCABULARY)
    drawn = SamplingParams(temperature=1, top_p=0.9, top_k=9, seed=1, logprobs=0)
    settings, rows = [drawn, drawn, SamplingParams(logprobs=3), SamplingParams(), SamplingParams()], logits(5)
    rows[[1, 3], 5] = bad
    with spanwise.simulate("T4") as rig:
        samples = sample(rows.cuda(), states(settings))
        assert rig.copies["cuda:0", "cpu"] == 1
    assert [each is None for each in samples] == [False, True, False, True, False]
    values, tokens = rows[2].log_softmax(0).topk(3)
    assert samples[2].alternatives == tuple(zip(tokens.tolist(), values.tolist(), strict=True))
    assert (samples[2].token, samples[2].logprob) == samples[2].alternatives[0]
    assert (samples[0].alternatives, samples[4].logprob) == ((), None)


def test_a_token_that_the_model_suppresses_is_never_chosen():
    config = GenerationConfig(suppress_tokens=[2])
    state = SamplingState(SamplingParams(logit_bias={2: 100}), config, [0])
    assert sample(torch.tensor([[0.0, 1.0, 2.0]]), [state])[0].token == 1


def test_a_step_runs_no_python_for_each_entry_of_a_bias_or_each_penalized_token():
    def lines_run(entries):
        params = SamplingParams(logit_bias=dict.fromkeys(range(entries), 1), frequency_penalty=1, repetition_penalty=2)
        state, rows, lines = SamplingState(params, None, range(entries)), torch.zeros(1, 5000), []
        state.generated.update(range(entries))
        sample(rows, [state])
        sys.settrace(trace := lambda *event: lines.append(None) or trace)
        try:
            sample(rows, [state])
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_run(4000) < 2 * lines_run(4)
