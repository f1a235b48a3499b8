"""An engine with packed weights gives the logits that the same packed weights give on the CPU."""

import pytest
import torch

from gpu.answers import assert_right, mixed_requests
from gpu.engines import WatchedEngine, fast_path_notes, fast_paths_of
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.paged.op import runs_on

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "bits"), [("dense", "4bit"), ("dense", "8bit"), ("experts", "4bit")])
def test_quantized_while_loading(cards, folder_of, family, bits, dtype, remark):
    engine = WatchedEngine(folder_of(family), dtype=dtype, quantize=bits)
    assert_right(answers := engine.answer(mixed_requests()), folder_of(family), dtype, remark, quantize=bits)
    assert any(weight.dtype == torch.uint8 for weight in engine.worker.batching.runner.model.state_dict().values())
    if runs_on(cards[0]):  # without Triton, a slower path is no fault
        assert fast_path_notes(engine.events) == []
        engine.assert_fast(fast_paths_of(cards[0]) | {(TritonProduct.name, "cuda:0")}, answers)
