"""However requests are mixed, chunked and reused, each gets the tokens of `generate()`."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spanwise
import tiny
from spanwise.config import SamplingParams
from spanwise.engine.batching import batcher
from spanwise.engine.batching.slots import ImageSpan, PrefixEntry, SlotManager
from spanwise.engine.failures import failure_of
from spanwise.engine.input_processor import InputProcessor, Prompt
from spanwise.engine.request import Message, Request
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.sequence import Sequence
from support import shrunken

INPUT_PROCESSOR = InputProcessor("tiny", tiny.byte_tokenizer(eos_token=None), None)


def plan_of(context):
    shares = [SimpleNamespace(index=index, available=2**24, weights=0, activations=0) for index in (0, 1)]
    return SimpleNamespace(gpus=shares, context=context, longest_context=None, batch=1)


def reraise(error):
    raise error


@torch.no_grad()
def assert_answers_as_generate(model, prompts, monkeypatch, served_context=128, kv_cache_contexts=4):
    """Returns the notes, the sequences, and the most that ran at once."""
    monkeypatch.setattr(batcher, "PREFILL_CHUNK", 7)
    monkeypatch.setattr(batcher, "IDLE_PREFILL_CHUNK", 16)
    model.generation_config.eos_token_id = None
    expected = [model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, -5:].tolist() for inputs in prompts]
    notes, sequences, most = [], [], 0
    with spanwise.simulate("2xA40", ["peer-zeros"]) as rig:
        plan = plan_of(served_context)
        scheduler = Scheduler(spanwise.place(model, "all"), plan, kv_cache_contexts, notes.append, reraise)
        for inputs in prompts:  # each joins a step after the one before
            message = Message.of("user", "", (b"picture",) if len(inputs) > 2 else ())
            sequences.append(
                Sequence(
                    Request((message,), SamplingParams(5)),
                    Prompt(inputs),
                    INPUT_PROCESSOR,
                    None,
                    served_context,
                    lambda event: None,
                )
            )
            scheduler.waiting.append(sequences[-1])
            scheduler.step()
            most = max(most, sum(0 < sequence.num_generated < 5 for sequence in sequences))
            while len(sequences) >= len(prompts) - 1 and scheduler.busy:  # the last comes when the others have ended
                scheduler.step()
        assert rig.peer_copies == 0
    assert [sequence.tokens[-5:] for sequence in sequences] == expected
    return notes, sequences, most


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
    notes, sequences, most = assert_answers_as_generate(model, text(3, 5, 1, 50, 70), monkeypatch)
    assert (notes, most > 1, sequences[-1].cached_tokens >= 50) == ([], True, True)


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl"])
def test_in_a_full_kv_cache_the_newest_answer_is_preempted_and_goes_on_later(family, monkeypatch):
    model, inputs = shrunken.build(family)
    late = {"attention_mask": torch.ones_like(inputs["input_ids"][:1])} | inputs if family != "llama" else text(9)[0]
    first = {name: value.flip(1) for name, value in text(40)[0].items()}
    reserve_decode_slots, preempted = batcher.Batcher.reserve_decode_slots, []
    monkeypatch.setattr(batcher, "DECODE_RESERVE", 1)
    monkeypatch.setattr(
        batcher.Batcher,
        "reserve_decode_slots",
        lambda self: preempted.append(reserve_decode_slots(self)) or preempted[-1],
    )
    assert_answers_as_generate(
        model, [first, late, late], monkeypatch, 45 + late["input_ids"].shape[1], kv_cache_contexts=1
    )
    assert any(sequence.num_generated for sequences in preempted for sequence in sequences)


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
    notes, sequences, _ = assert_answers_as_generate(model, [*text(4), inputs, *text(9), inputs], monkeypatch)
    assert (not notes, sequences[-1].cached_tokens > 4) == (batches, batches)


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=8), st.booleans()), max_size=30))
def test_a_slot_is_never_given_away_while_in_use(requests):
    table, contents, running = SlotManager(16), {}, []
    for tokens, others_end in requests:
        while others_end and running:
            table.cache_prefix(prefix := running.pop())
            table.release(prefix.slots)
        shared = table.match_prefix(tokens, ()).slots
        slots = table.allocate(shared, len(tokens))
        assert slots is not None or running
        if slots is not None:
            contents |= {slots[index]: tokens[: index + 1] for index in range(len(shared), len(tokens))}
            running.append(PrefixEntry(np.array(tokens), slots, ImageSpan()))
        for prefix in running:
            assert [contents[slot] for slot in prefix.slots] == [
                list(prefix.tokens[: n + 1]) for n in range(len(prefix.slots))
            ]


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(("token", "cause"), [(99, "non-finite"), (999, "token-range")])
@torch.no_grad()
def test_a_bad_sequence_fails_alone(place, token, cause):
    model, prompts, events = tiny.tiny_model(), text(3, 9, 5), [[], [], []]
    model.generation_config.eos_token_id = None
    expected = [model.generate(**inputs, max_new_tokens=5, do_sample=False)[0].tolist() for inputs in prompts]
    model.model.embed_tokens.register_forward_hook(
        lambda _, ids, rows: rows.masked_fill(ids[0][..., None] == 99, torch.nan)
    )
    prompts[place] = {"input_ids": torch.tensor([[5, token, 6]])}
    request = Request((Message.of("user", ""),), SamplingParams(5))
    sequences = [
        Sequence(request, Prompt(inputs), INPUT_PROCESSOR, None, 128, seen.append)
        for inputs, seen in zip(prompts, events, strict=True)
    ]
    with spanwise.simulate("2xA40", ["peer-zeros"]):
        scheduler = Scheduler(spanwise.place(model, "all"), plan_of(128), 4, print, partial(failure_of, debug=False))
        scheduler.waiting.extend(sequences)
        while scheduler.busy:
            scheduler.step()
    assert events[place][-1].findings[0].cause == cause
    assert [each.tokens == tokens for each, tokens in zip(sequences, expected, strict=True)] == [
        n != place for n in range(3)
    ]


def test_a_request_that_has_to_wait_leaves_the_prefix_cache_alone():
    table, nothing = SlotManager(10), np.array([], dtype=np.int64)
    table.cache_prefix(PrefixEntry(np.arange(4), finished := table.allocate(nothing, 4), ImageSpan()))
    table.release(finished)
    table.allocate(nothing, 5)
    assert table.allocate(nothing, 6) is None
    assert len(table.match_prefix([0, 1, 2, 3, 4], ()).slots) == 4
    assert len(table.allocate(nothing, 5)) == 5
