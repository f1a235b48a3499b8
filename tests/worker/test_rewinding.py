"""After a step with drafts, a sequence goes on from its recurrent state at the last accepted token."""

import pytest
import torch

import spanwise
from spanwise.engine.batch import CacheSize
from spanwise.engine.block_manager import BlockManager
from spanwise.engine.sequence import Sequence
from spanwise.worker.cache.views import DynamicCacheView
from spanwise.worker.speculation.drafters import ModelDrafter
from spanwise.worker.speculation.speculator import Speculation
from support import shrunken
from support.drafts import assert_drafts_change_nothing
from support.engines import TinyEngine, reference, text
from support.speculation import fixed_depth


def hybrid(family):
    return shrunken.build(family, "text", num_hidden_layers=3 if family == "qwen4_exp_text" else 2)[0]


@pytest.mark.parametrize("family", ["qwen4_exp_text", "jamba", "zaya"])
def test_answers_and_logprobs_are_those_without_drafts(family):
    """A sparse indexer's unfinished groups; Mamba, which takes no chunks; only a last state."""
    assert_drafts_change_nothing(TinyEngine.of(hybrid(family), speculation=Speculation()), text(5, 19), length=9)


def test_in_the_cpus_graphs(monkeypatch):
    monkeypatch.setattr("spanwise.worker.batching._EAGER_STEPS", 2)
    engine = TinyEngine.of(hybrid("qwen3_5_text"), speculation=Speculation())
    assert_drafts_change_nothing(engine, text(5, 19), depths=[3])
    assert ({shape.count for shape in engine.batching.runner.graphs}, engine.notes) == ({1, 4}, [])


def test_in_padded_graphs_on_two_cards(monkeypatch):
    monkeypatch.setattr("spanwise.worker.step_graphs.ROWS", (4, 16))
    monkeypatch.setattr("spanwise.worker.speculation.drafters.NgramDrafter.depths", (3,))
    with spanwise.simulate("RTX3090,T4", ["peer-zeros"]):
        engine = TinyEngine.of(hybrid("qwen3_5_text"), speculation=Speculation())
        assert_drafts_change_nothing(engine, text(5, 9), length=7, depths=[3])
        assert ({shape.count for shape in engine.batching.runner.graphs}, engine.notes) == ({1, 4}, [])


def test_a_state_that_is_wrong_after_a_rejection_turns_speculation_off(monkeypatch):
    def keep_only_the_last(self, states, layer_idx):
        update(self, states[-1:] * len(states) if isinstance(states, list) else states, layer_idx)

    update = DynamicCacheView.update_recurrent_state
    monkeypatch.setattr(DynamicCacheView, "update_recurrent_state", keep_only_the_last)
    monkeypatch.setattr("spanwise.worker.model_runner.fuse_recurrences", lambda *_: None)
    engine = TinyEngine.of(hybrid("mamba2"), speculation=Speculation())
    [note] = engine.notes
    assert "state is wrong after a rejected draft token" in note.message and not engine.worker.speculator


def test_a_hybrid_drafts_from_its_state_at_the_last_accepted_token():
    model, [prompt] = hybrid("qwen3_5_text"), text(9)
    batching = TinyEngine.of(model).batching
    drafter = ModelDrafter(batching, batching.trial.vocabulary)
    sequence = Sequence(0, prompt["input_ids"][0].tolist(), 99, turn_end=6)
    sequence.allocation = object()  # it is running
    for accepted in 1, 3, 0, 2:
        [expected] = reference(model, [{"input_ids": torch.tensor([sequence.tokens])}], 3)
        [draft] = drafter.propose([sequence], [], 3)
        assert draft == expected.argmax(-1).tolist()
        sequence.tokens += [*draft[:accepted], 4 + (4 in draft[accepted : accepted + 1])]


def test_a_shortage_of_slots_shortens_the_draft(monkeypatch):
    monkeypatch.setattr("spanwise.worker.budget.SPARE_STATES", 3)
    monkeypatch.setattr("spanwise.worker.speculation.drafters.NgramDrafter.confidence_groups", lambda *_: [0] * 7)
    model, prompts = hybrid("qwen3_5_text"), text(5)
    engine, depths = TinyEngine.of(model, contexts=1, speculation=Speculation()), set()
    assert engine.batching.budget.size.states == 4
    sequence, execute = engine.add(prompts[0], 12), engine.worker.execute
    engine.worker.execute = lambda batch: (depths.update(row.drafts for row in batch.rows), execute(batch))[1]
    with fixed_depth(7):
        engine.finish()
    assert sequence.tokens[5:] == reference(model, prompts, 12)[0].argmax(-1).tolist()
    assert max(depths) in (1, 3) and sequence.attempt == 1  # which its end counts


def test_drafts_leave_the_better_half_of_the_snapshots():
    blocks = BlockManager(CacheSize({}, states=9), chunk=8)
    for number in range(9):
        allocation = blocks.share_prefix([bytes([number])], 0)
        blocks.extend(allocation, 1)
        blocks.commit(allocation, 1)
        if number < 8:
            blocks.cache_state(allocation)
            blocks.release(allocation)
    for _ in range(3):
        assert blocks.room_for_drafts([allocation]) == 4
        location = blocks.extend(allocation, 5, drafts=4)
        blocks.rewind(allocation, location.start + 3)
        assert allocation.state == location.states_before_drafts[2]
    assert [*blocks.states.cached] == [bytes([number]) for number in range(4, 8)]
