"""All of a step's positions are sampled at once, and each just as it would be without drafts."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

import spanwise
import tiny
from spanwise.engine.events import Acceptance, ModelInfo
from spanwise.protocol.requests import API_DEFAULTS, TextCompletionRequest
from spanwise.utils.scoped import patched
from spanwise.worker import forward_pass, sampler, step_graphs
from spanwise.worker.speculation.drafters import NgramDrafter
from spanwise.worker.speculation.speculator import Speculation
from support.engines import TinyEngine, text
from support.llm_engines import answers_to, started
from support.speculation import fixed_depth

pytestmark = pytest.mark.transformers4
MODEL, LENGTH = ModelInfo("CPU", 64, 0, False, False), 25
EOS = tiny.byte_tokenizer().eos_token_id
FEW = {"allowed_token_ids": [*range(70, 76)]}
SEEDED = {"temperature": 1, "seed": 1}
SETTINGS = {
    "greedy": {},
    "seeded": SEEDED | {"top_p": 0.9, "top_k": 20},
    "penalties": FEW | {"repetition_penalty": 1.3, "frequency_penalty": 0.05, "presence_penalty": 0.1},
    "a window": SEEDED | FEW | {"frequency_penalty": 2, "repeat_last_n": 2},
    "an end token": SEEDED | {"logit_bias": {EOS: 100}, "min_tokens": 6},
    "a stop string": SEEDED | {"guided_regex": "[a-f]{6}x[a-f]+", "stop": "x"},
    "a grammar": SEEDED | {"guided_regex": "([a-f][0-9][A-F]){6}"},
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return started(tiny.save(tmp_path_factory.mktemp("model"), tiny.tiny_model(num_hidden_layers=2)), speculate="ngram")


def drafting(answer_of, wrong=()):
    """The drafts are the answer's own tokens, except at the `wrong` positions."""

    def draft(sequence):
        tokens = [token + (at in wrong) for at, token in enumerate(answer_of(sequence))]
        return tokens[len(sequence.tokens) - sequence.prompt_length :]

    def propose(self, sequences, locations, depth):
        return [draft(sequence)[:depth] for sequence in sequences]

    return patched(NgramDrafter, propose=propose, confidence_groups=lambda self, sequence: [0] * 7)


def answers(engine, settings, depth, earlier=(), wrong=(), as_on_a_gpu=True):
    """Also the sampler's rounds after each pass's first. Each request is known by its prompt's length."""
    usual = {"max_tokens": LENGTH, "temperature": 0, "logprobs": 2, "ignore_eos": False}
    bodies = [TextCompletionRequest(prompt=[9] * (1 + at), **usual | each) for at, each in enumerate(settings)]
    requests = [body.engine_requests(MODEL, API_DEFAULTS, bytes)[0] for body in bodies]
    calls, start = [], sampler.start_sampling
    with (
        fixed_depth(depth),
        patched(forward_pass, _samples_ahead=lambda logits: True) if as_on_a_gpu else nullcontext(),
        drafting(lambda sequence: earlier[sequence.prompt_length - 1].tokens if earlier else [], wrong),
        patched(sampler, start_sampling=lambda *arguments: calls.append(1) or start(*arguments)),
    ):
        passes = engine.worker.forward_passes
        return answers_to(engine, requests), len(calls) - (engine.worker.forward_passes - passes)


def assert_same(drafted, plain):
    assert (drafted.text, replace(drafted.ending, cached_tokens=0)) == (plain.text, plain.ending)
    assert drafted.tokens[: plain.ending.new_tokens] == plain.tokens
    assert drafted.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


@pytest.mark.parametrize("names", [*([name] for name in SETTINGS), [*SETTINGS]], ids=lambda names: ", ".join(names[:2]))
def test_one_round_of_sampling_gives_the_answer_without_drafts(engine, names):
    settings = [SETTINGS[name] for name in names]
    plain, _ = answers(engine, settings, 0)
    drafted, further_rounds = answers(engine, settings, 3, plain, wrong={3, 4, 10, 15})
    for pair in zip(drafted, plain, strict=True):
        assert_same(*pair)
    assert further_rounds == 0
    assert all(0 < each.ending.acceptance.accepted_tokens < each.ending.acceptance.draft_tokens for each in drafted)


def test_the_cpu_samples_only_the_positions_that_it_reaches(engine):
    [plain], _ = answers(engine, [SEEDED | FEW], 0)
    [drafted], further_rounds = answers(engine, [SEEDED | FEW], 3, [plain], wrong={3, 10}, as_on_a_gpu=False)
    assert_same(drafted, plain)
    assert further_rounds == drafted.ending.acceptance.accepted_tokens > 10


def test_transformers_processors_take_one_position_after_another(engine):
    with patched(engine.worker.generation_config, no_repeat_ngram_size=2):
        [plain], _ = answers(engine, [SEEDED | FEW], 0)
        [drafted], further_rounds = answers(engine, [SEEDED | FEW], 3, [plain], wrong={3, 10})
    assert_same(drafted, plain)
    assert further_rounds == drafted.ending.acceptance.accepted_tokens > 10


def test_the_acceptance_counts_no_padding(engine):
    plain, _ = answers(engine, [FEW | {"max_tokens": 10}], 0)
    [drafted], _ = answers(engine, [FEW | {"max_tokens": 10}], 3, plain, wrong={6})
    assert plain[0].ending.acceptance == Acceptance()
    assert drafted.ending.acceptance == Acceptance(3, 3 + 3 + 2, 3 + 1 + 2)  # tokens 1 to 4, 5 and 6, and 7 to 9


def test_verifying_waits_as_often_as_a_plain_step_and_stepping_aside_costs_nothing(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1, 4))

    def decode(depth):
        """An answer's tokens, and its third step's launches, waits, and rows that it leaves in flight."""
        with fixed_depth(depth):
            sequence = engine.add(text(5)[0], 20, top_p=0.9, **SEEDED)
            for _ in range(3):
                engine.step()
            before = rig.launches, rig.syncs
            engine.step()
            cost = rig.launches - before[0], rig.syncs - before[1], sequence.rows_in_flight
            engine.finish()
        return sequence.tokens[5:], cost

    with spanwise.simulate("A40") as rig:
        engine = TinyEngine.of(tiny.tiny_model(num_hidden_layers=1), speculation=Speculation())
        with patched(engine.worker, speculator=None), patched(engine.scheduler, _speculator=None):
            tokens, plain = decode(0)
        assert (decode(0), plain[2]) == ((tokens, plain), 1)
        with drafting(lambda sequence: tokens):
            drafted, (launches, waits, in_flight) = decode(3)
    assert (drafted, waits, in_flight, engine.notes) == (tokens, plain[1], 0, [])
    assert launches <= plain[0] + 3  # the noise of each further position
