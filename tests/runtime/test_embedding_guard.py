import pytest
import torch

import spanwise
import tiny

CASES = [
    ("llama", torch.tensor([[5, 260]]), r"token-range.*id 260.*embed_tokens has 260 rows"),
    ("llama", torch.tensor([[-100, 5]]), r"token-range.*id -100"),
    ("gpt2", torch.full((1, 257), 5), r"context-overflow.*wpe, which has 256 rows"),
    ("opt", torch.full((1, 257), 5), r"context-overflow.*embed_positions"),
]


@pytest.mark.parametrize(("family", "ids", "finding"), CASES)
def test_on_the_stock_stack_it_is_a_device_side_assert(family, ids, finding):
    with spanwise.simulate("T4"), pytest.raises(RuntimeError, match="device-side assert"):
        tiny.tiny_model(family).cuda()(ids.cuda())


@pytest.mark.parametrize(("family", "ids", "finding"), CASES)
def test_it_is_a_finding_and_the_model_stays_usable(machine, family, ids, finding):
    model = spanwise.place(tiny.tiny_model(family), gpus="all")
    with pytest.raises(spanwise.SpanwiseError, match=finding):
        model(ids.cuda())
    machine.assert_same(model(tiny.prompt_ids()).logits, tiny.tiny_model(family)(tiny.prompt_ids()).logits)


def test_an_answer_that_runs_past_the_position_table(machine):
    model = spanwise.place(tiny.tiny_model("gpt2"), gpus="all")
    with pytest.raises(spanwise.SpanwiseError, match="context-overflow"):
        model.generate(torch.full((1, 254), 5), min_new_tokens=8, max_new_tokens=8)
