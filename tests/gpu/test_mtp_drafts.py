"""An MTP head's passes, replayed on the card, give the logits of a plain evaluation of the head on the CPU."""

from statistics import median

import pytest

from gpu import models
from gpu.answers import TOLERANCES, assert_right, mixed_requests
from gpu.engines import WatchedEngine
from spanwise.checkpoint.mtp.head import MtpHead
from spanwise.utils.versions import TRANSFORMERS_5
from spanwise.verify import logits_error
from support.mtp import save_with_head, tiny_base
from support.mtp_drafts import plain_logits, recorded_drafts, replays_drafts
from support.speculation import fixed_depth

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not TRANSFORMERS_5, reason="these families need transformers 5")]
SIZES = {"vocab_size": 512, "hidden_size": 256, "head_dim": 64, "initializer_range": 0.05, "eos_token_id": None}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}


@fixed_depth(3)
@pytest.mark.parametrize(("family", "changes"), [("qwen3_5_text", {"rope_parameters": ROPE}), ("glm4_moe", {})])
def test_drafts_in_graphs(cards, family, changes, best_dtype, remark, tmp_path):
    """A hybrid's hidden states are in its state slots, and another model's in pages. With two cards it is split."""
    model = tiny_base(family, num_hidden_layers=4, **SIZES | changes).bfloat16().float()
    head = MtpHead.for_model(model).bfloat16().float()
    models.number_tokenizer(512).save_pretrained(save_with_head(tmp_path, model, head))
    engine = WatchedEngine(tmp_path, dtype=best_dtype, speculate="mtp", gpus=[card.index for card in cards[:2]])
    with recorded_drafts() as drafts:
        assert_right(engine.answer(mixed_requests()), tmp_path, best_dtype, remark)
    assert [each.message for each in engine.events if getattr(each, "cause", "") in ("fast-path", "speculation")] == []
    assert replays_drafts(engine.worker.batching)
    # The median, since rounding sends a few tokens to other experts.
    error = median(logits_error(draft.logits, plain_logits(model, head, draft)) for draft in drafts[::3])
    remark(f"drafts' error {error:.2g}")
    assert error <= TOLERANCES[best_dtype]
