import pytest
import torch

import spanwise
import tiny

pytestmark = pytest.mark.transformers4


@pytest.mark.parametrize("from_step", [1, 4])
def test_an_overflow_names_its_block(machine, from_step):
    model, steps = spanwise.place(tiny.tiny_model().half(), gpus="all"), []
    hook = model.model.layers[5].mlp.register_forward_hook(
        lambda _, __, out: steps.append(1) or (out * 1e4 * 1e4 if len(steps) >= from_step else out)
    )
    with pytest.raises(spanwise.SpanwiseError, match=r"fp16-overflow.*model\.layers\.5\."):
        model.generate(tiny.prompt_ids(), max_new_tokens=6, min_new_tokens=6, do_sample=True)
    hook.remove()
    assert model(tiny.prompt_ids()).logits.isfinite().all()


def test_a_weight_that_is_not_a_number_is_named(machine):
    model = tiny.tiny_model()
    model.model.layers[2].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(spanwise.SpanwiseError, match=r"checkpoint-damaged.*layers\.2.*up_proj"):
        spanwise.place(model, gpus="all")(tiny.prompt_ids())


def test_masked_logits_are_fine(machine):
    model = spanwise.place(tiny.tiny_model(), gpus="all")
    model.lm_head.register_forward_hook(lambda _, __, out: out.index_fill(-1, torch.tensor([7]).cuda(), -torch.inf))
    assert model(tiny.prompt_ids()).logits[0, 0, 7] == -torch.inf
