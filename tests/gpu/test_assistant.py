"""Gemma 4's assistant drafts from the target's pages, by the paged kernel and in graphs, on one card or across two."""

import pytest
import torch
import transformers

from spanwise.verify import logits_error
from support.assistants import saved_pair, transformers_draft
from support.engines import TinyEngine, text
from support.mtp_drafts import recorded_drafts, replays_drafts
from support.speculation import fixed_depth

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not hasattr(transformers, "Gemma4AssistantConfig"), reason="needs transformers 5"),
]
LAYERS = {"num_hidden_layers": 2, "num_kv_shared_layers": 0, "layer_types": ["sliding_attention", "full_attention"]}


@fixed_depth(3)
def test_an_assistants_drafts(cards, tmp_path, best_dtype, remark):
    """The median error counts, since rounding varies much from pass to pass."""
    target, assistant, _ = saved_pair(tmp_path, **LAYERS, enable_moe_block=False, head_dim=64, global_head_dim=128)
    options = {"device_map": {"": 0, "model.layers.1": min(len(cards) - 1, 1)}, "dtype": best_dtype, "context": 128}
    engine = TinyEngine.load(tmp_path / "target", speculate=tmp_path / "assistant", **options)
    with recorded_drafts() as drafts:
        engine.answer(text(30), 8)
    assert (engine.notes, replays_drafts(engine.batching)) == ([], True)
    expected = [transformers_draft(target, assistant, draft.before, 1)[1] for draft in drafts]
    errors = [logits_error(each.logits[:1], own) for each, own in zip(drafts, expected, strict=True)]
    remark(f"error {(error := torch.tensor(errors).median()):.1e}")
    assert error < 0.2
