"""Random traffic gets the tokens and log probabilities of `generate()`, whatever is shared, preempted or cancelled."""

import itertools
import random
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partialmethod

import numpy as np
import pytest
import torch

import spanwise
import tiny
from spanwise.engine import scheduler, snapshots
from spanwise.runtime.generation_config import plain_decoding
from spanwise.runtime.recording import is_per_token
from spanwise.worker import budget, host_cache, step_graphs
from spanwise.worker.speculation.speculator import Speculation
from support import shrunken
from support.engines import TinyEngine, as_inputs, other_picture
from support.pictures import illustrated
from support.speculation import fixed_depth
from support.stages import InStages

CONTEXT, WORDS, TOLERANCE = 96, range(4, 50), 1e-3
REQUESTS, CROWD = 18, 5
SEEDS = range(1)
MODELS = {
    "dense": lambda: (tiny.tiny_model(num_hidden_layers=2), None),
    "window": lambda: (tiny.tiny_model("gemma2", num_hidden_layers=4, sliding_window=6, head_dim=8), None),
    "hybrid": lambda: (tiny.tiny_model("lfm2", num_hidden_layers=4, layer_types=["conv", "full_attention"] * 2), None),
    "padded": lambda: (tiny.tiny_model("bloom", num_hidden_layers=2), None),
    "vision": lambda: shrunken.build("qwen3_vl"),
    "vision, at once": lambda: shrunken.build("qwen3_vl"),
}


@pytest.fixture(autouse=True)
def _crowded(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1, 2, 8))
    monkeypatch.setattr(budget, "MAX_SEQUENCES", 2)  # rows in a pass, so that a step replays a graph several times
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 13)
    monkeypatch.setattr(scheduler, "IDLE_PREFILL_CHUNK", 20)
    monkeypatch.setattr(scheduler, "DECODE_RESERVE", 1)
    monkeypatch.setattr(snapshots, "LEAST_SAVING", 12)
    monkeypatch.setattr(snapshots, "MARGINS", (4,))
    monkeypatch.setattr(host_cache, "_INTERVALS", (16, 16))
    with fixed_depth(3):
        yield


@dataclass
class Cycle:
    """A grammar in which each token is from the next of three pairs. A mask that is a step late allows neither."""

    length: int
    position: int = 0

    def allowed(self, vocabulary):
        return np.arange(vocabulary) // 2 == 5 + self.position % 3

    def allowed_after(self, drafts, vocabulary):
        """It stops short, so that the last position waits for the others."""
        return [Cycle(0, self.position + ahead).allowed(vocabulary) for ahead in range(1, len(drafts))]

    def advance(self, token):
        self.position += 1
        return self.position == self.length


@dataclass
class Asked:
    inputs: dict
    length: int  # of the answer
    has_grammar: bool
    is_scored: bool
    prompt: object = None  # if its pictures are told apart
    sequence: object = None
    is_cancelled: bool = False
    scores: list = field(default_factory=list)
    samples: list = field(default_factory=list)


def followed_by(inputs, tokens):
    ids = inputs["input_ids"][0].tolist() + tokens
    pad = torch.nn.functional.pad
    longer = {name: pad(value, (0, len(tokens))) if is_per_token(name) else value for name, value in inputs.items()}
    return longer | as_inputs(ids)


def random_request(chance, earlier, picture, apart):
    """The first few fill the KV cache, and then outgrow it. The others go on from a recent one, or have a picture."""
    if len(earlier) < CROWD:
        return Asked(as_inputs(chance.choices(WORDS, k=chance.randint(26, 31))), 24, chance.random() < 0.4, False)
    recent = chance.choice(
        [each.sequence for each in earlier if not each.sequence.has_media][-chance.choice([3, 99]) :]
    )
    shared = min(chance.choice([0, 18, recent.turn_end, recent.turn_end, len(recent.tokens)]), 55)
    more = chance.choices(WORDS, k=chance.choice([1, 2, 9]))
    if apart and chance.random() < 0.6:
        last = chance.choice([picture, other_picture(picture)])
        prompt = illustrated(apart.placeholder, earlier[1].sequence.tokens[:27], picture, [*WORDS[:15]], last, more)
        return Asked(prompt.inputs, chance.choice([1, 5, 12]), chance.random() < 0.4, False, prompt)
    if picture and not apart and chance.random() < 0.5:
        inputs = followed_by(chance.choice([picture, other_picture(picture)]), more[1:])
    else:
        inputs = as_inputs(recent.tokens[:shared] + more)
    is_scored = len(inputs) == 2 and inputs["input_ids"].shape[1] > 1 and chance.random() < 0.25
    return Asked(inputs, chance.choice([1, 5, 12]), chance.random() < 0.4, is_scored)


def serve(engine, chance, picture):
    """The requests, and a count of what has happened to them."""
    asked, by_id, seen, alone = [], {}, Counter(), chance.randrange(CROWD + 4, REQUESTS - 2)
    execute = engine.worker.execute

    def counting(batch):
        seen.update("swaps out" if swap.to_host else "swaps in" for swap in batch.swaps)
        return execute(batch)

    engine.worker.execute = counting
    for now in itertools.count():
        assert now < 1000
        if len(asked) == REQUESTS and not engine.core.busy:
            break
        if len(asked) < CROWD or (len(asked) < REQUESTS and len(engine.scheduler.waiting) < 3):
            each = random_request(chance, asked, picture, engine.batching.pictures)
            grammar = Cycle(each.length) if each.has_grammar else None
            most = each.length + 5 * each.has_grammar
            each.sequence = engine.add(
                each.prompt or each.inputs, most, echo=each.is_scored, grammar=grammar, logprobs=0
            )
            each.sequence.turn_end = each.sequence.prompt_length - 1
            each.sequence.uses_generate |= len(asked) == alone
            asked.append(by_id.setdefault(each.sequence.id, each))
        if engine.scheduler.running and now % 25 == 24:
            cancelled = by_id[chance.choice(engine.scheduler.running).id]
            cancelled.is_cancelled = True
            cancelled.sequence.stop()
        for output in engine.core.step():
            assert (output.retry, output.ending in (None, "stop", "length")) == (None, True), output
            by_id[output.id].scores += output.scores
            by_id[output.id].samples += output.samples
            seen["drafts"] += len(output.samples) > 1
    assert ([note for note in engine.notes if "2 answers" not in note.message], engine.worker.requests) == ([], {})
    seen["preemptions"] = sum(each.sequence.attempt > 1 for each in asked)
    seen["shared prefixes"] = sum(getattr(each.sequence, "cached_tokens", 0) > 0 for each in asked)
    seen["cancellations"] = sum(each.is_cancelled for each in asked)
    return asked, +seen


@torch.no_grad()
def check(model, asked):
    """`generate()` is led along the answer, so that a tie between two tokens can't end the comparison."""
    prompt, tokens = asked.inputs["input_ids"][0], [sample.token for sample in asked.samples]
    assert asked.is_cancelled or (len(tokens), len(asked.scores)) == (asked.length, asked.is_scored * (len(prompt) - 1))
    if asked.scores:
        expected = model(prompt[None]).logits[0, :-1].log_softmax(-1).gather(1, prompt[1:, None])[:, 0].tolist()
        assert [each.logprob for each in asked.scores] == pytest.approx(expected[: len(asked.scores)], abs=TOLERANCE)
    if not tokens:
        return
    settings = plain_decoding(model) | {"eos_token_id": None, "max_new_tokens": len(tokens), "output_logits": True}
    settings["prefix_allowed_tokens_fn"] = lambda _, ids: [tokens[len(ids) - len(prompt)]]
    logits = model.generate(**asked.inputs, **settings | {"return_dict_in_generate": True}).logits
    for position, (sample, logprobs) in enumerate(zip(asked.samples, torch.cat(logits).log_softmax(-1), strict=True)):
        allowed = Cycle(0, position).allowed(len(logprobs)) | (not asked.has_grammar)
        assert allowed[sample.token]
        expected = [logprobs[sample.token].item(), logprobs[allowed].max().item()]
        assert [sample.logprob] * 2 == pytest.approx(expected, abs=TOLERANCE)


def compare(model, picture, drafts, served):
    for asked, _ in served:
        for each in asked:
            check(model, each)
    seen = sum((seen for _, seen in served), Counter())
    assert seen.keys() == {
        "preemptions",
        "shared prefixes",
        "cancellations",
        "swaps out",
        "swaps in",
        *["drafts"] * drafts,
    }


@pytest.mark.parametrize(
    ("kind", "cards", "drafts"),
    [
        *((kind, "2xA40", False) for kind in MODELS if kind != "vision, at once"),
        *((kind, None, kind != "hybrid") for kind in MODELS),
        ("dense", "2xA40", True),
    ],
)
def test_in_one_process(kind, cards, drafts):
    model, picture = MODELS[kind]()
    with spanwise.simulate(cards, ["peer-zeros"]) if cards else torch.no_grad():
        further = {"host_cache": "1MiB", "picture": picture if kind == "vision" else None}
        engine = TinyEngine.of(deepcopy(model), CONTEXT, 2, Speculation() if drafts else None, **further)
        served = [serve(engine, random.Random(seed), picture) for seed in SEEDS]
    assert (engine.batching.runner.is_ragged, bool(engine.batching.pictures)) == (kind != "padded", kind == "vision")
    assert (bool(engine.batching.runner.graphs), engine.worker.limits.runs_ahead) == (bool(cards), bool(cards))
    compare(model, picture, drafts, served)


@pytest.mark.parametrize(("kind", "drafts"), [("window", True), ("hybrid", False)])
def test_in_a_pipeline(kind, drafts, tmp_path, monkeypatch):
    monkeypatch.setattr(TinyEngine, "__init__", partialmethod(TinyEngine.__init__, contexts=2))
    model, _ = MODELS[kind]()
    model.generation_config.eos_token_id = None
    engine = InStages(
        tiny.save(tmp_path, model), 2, context=CONTEXT, host_cache="1MiB", speculate="ngram" if drafts else None
    )
    compare(model, None, drafts, [serve(engine, random.Random(seed), None) for seed in SEEDS])
