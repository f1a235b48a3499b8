import pytest
import torch

import spanwise
import tiny
from spanwise.runtime.cache_check import cache_agrees
from spanwise.runtime.recording import record, trial_tokens
from spanwise.verify import logits_error

pytestmark = pytest.mark.transformers4


@torch.no_grad()
def test_a_wrong_cache_does_not_pass_for_rounding_in_bfloat16():
    model = tiny.tiny_model(initializer_range=0.05).bfloat16()
    assert cache_agrees(model, {}, 64)

    def spoil_decoding(head, args, logits):
        return logits * 1.15 if is_decoding[-1] else logits

    is_decoding = []
    model.model.embed_tokens.register_forward_pre_hook(lambda table, args: is_decoding.append(args[0].shape[1] == 1))
    model.lm_head.register_forward_hook(spoil_decoding)
    assert 0.1 < logits_error(*(record(model, {}, trial_tokens(23), steps).logits[-1] for steps in (3, 1))) < 0.18
    assert not cache_agrees(model, {}, 64)


@pytest.mark.parametrize(("model_type", "settings"), [("bert", {}), ("llama", {"is_causal": False})])
def test_the_engine_refuses_a_bidirectional_model_before_loading(tmp_path, model_type, settings):
    tiny.save(tmp_path, tiny.tiny_model(model_type, num_hidden_layers=1, **settings))
    with pytest.raises(spanwise.SpanwiseError, match="every token attends to later ones"):
        spanwise.Engine(tmp_path)
