"""However requests are mixed, chunked and reused, each gets the tokens of `generate()`."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shrunken
import spanwise
import tiny
from spanwise.engine.batching import batcher
from spanwise.engine.batching.slots import Memory, Pictures, SlotTable
from spanwise.engine.draft import Draft
from spanwise.engine.messages import Message, Request, Sampling
from spanwise.engine.prompts import Prompt, Prompter
from spanwise.engine.scheduler import Scheduler

PROMPTER = Prompter("tiny", tiny.byte_tokenizer(eos_token=None), None)


def reraise(error):
    raise error


@torch.no_grad()
def assert_answers_as_generate(model, prompts, monkeypatch, context=128, contexts=4):
    """Returns the notes, the drafts, and the most that ran at once."""
    monkeypatch.setattr(batcher, "SHARED_CHUNK", 7)
    monkeypatch.setattr(batcher, "LONE_CHUNK", 16)
    model.generation_config.eos_token_id = None
    expected = [model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, -5:].tolist() for inputs in prompts]
    notes, drafts, most = [], [], 0
    with spanwise.simulate("2xA40", ["peer-zeros"]) as rig:
        shares = [SimpleNamespace(index=index, available=2**24, weights=0, activations=0) for index in (0, 1)]
        plan = SimpleNamespace(gpus=shares, context=context, longest_context=None, batch=1)
        scheduler = Scheduler(spanwise.place(model, "all"), plan, contexts, notes.append, reraise)
        for inputs in prompts:  # each joins a step after the one before
            message = Message("user", "", (b"picture",) if len(inputs) > 2 else ())
            drafts.append(
                Draft(Request((message,), Sampling(5)), Prompt(inputs), PROMPTER, None, context, lambda event: None)
            )
            scheduler.waiting.append(drafts[-1])
            scheduler.step()
            most = max(most, sum(0 < draft.written < 5 for draft in drafts))
            while len(drafts) >= len(prompts) - 1 and scheduler.busy:  # the last comes when the others have ended
                scheduler.step()
        assert rig.peer_copies == 0
    assert [draft.tokens[-5:] for draft in drafts] == expected
    return notes, drafts, most


def text(*lengths):
    ids = torch.randint(4, 50, (1, max(lengths)), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": ids[:, :n], "attention_mask": torch.ones(1, n, dtype=torch.long)} for n in lengths]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 40, "head_dim": 8}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}),
    ],
)
def test_batched(family, settings, monkeypatch):
    model = tiny.tiny_model(family, num_hidden_layers=4, **settings)
    notes, drafts, most = assert_answers_as_generate(model, text(3, 5, 1, 50, 70), monkeypatch)
    assert (notes, most > 1, drafts[-1].reused >= 50) == ([], True, True)


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl"])
def test_in_a_full_pool_the_newest_answer_is_set_aside_and_goes_on_later(family, monkeypatch):
    model, inputs = shrunken.build(family)
    late = {"attention_mask": torch.ones_like(inputs["input_ids"][:1])} | inputs if family != "llama" else text(9)[0]
    first = {name: value.flip(1) for name, value in text(40)[0].items()}
    make_room, set_aside = batcher.Batcher.make_room, []
    monkeypatch.setattr(batcher, "ANSWER_ROOM", 1)
    monkeypatch.setattr(batcher.Batcher, "make_room", lambda self: set_aside.append(make_room(self)) or set_aside[-1])
    assert_answers_as_generate(model, [first, late, late], monkeypatch, 45 + late["input_ids"].shape[1], contexts=1)
    assert any(draft.written for drafts in set_aside for draft in drafts)


@pytest.mark.parametrize("family", ["mamba2", "lfm2", "bloom", "gpt_oss"])
def test_one_at_a_time_with_a_note(family, monkeypatch):
    notes, _, _ = assert_answers_as_generate(shrunken.build(family, "text")[0], text(3, 9), monkeypatch)
    assert "one request at a time" in notes[0].message


@pytest.mark.parametrize(
    ("family", "batches"), [("llava", True), ("qwen2_5_vl", True), ("gemma3", False), ("qwen3_vl", False)]
)
def test_with_pictures(family, batches, monkeypatch):
    model, inputs = shrunken.build(family)
    inputs = {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs
    notes, drafts, _ = assert_answers_as_generate(model, [*text(4), inputs, *text(9), inputs], monkeypatch)
    assert (not notes, drafts[-1].reused > 4) == (batches, batches)


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=8), st.booleans()), max_size=30))
def test_a_slot_is_never_given_away_while_in_use(requests):
    table, contents, running = SlotTable(16), {}, []
    for tokens, others_end in requests:
        while others_end and running:
            table.remember(memory := running.pop())
            table.release(memory.slots)
        shared = table.recall(tokens, ()).slots
        slots = table.take(shared, len(tokens))
        assert slots is not None or running
        if slots is not None:
            contents |= {slots[index]: tokens[: index + 1] for index in range(len(shared), len(tokens))}
            running.append(Memory(np.array(tokens), slots, Pictures()))
        for memory in running:
            assert [contents[slot] for slot in memory.slots] == [
                list(memory.tokens[: n + 1]) for n in range(len(memory.slots))
            ]
