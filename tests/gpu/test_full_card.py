"""A card that is only just large enough for the plan holds the engine at its busiest."""

import pytest
import torch

import spanwise
from gpu.answers import request_of
from gpu.engines import WatchedEngine, fast_path_notes
from gpu.models import number_tokenizer
from gpu.shapes import FOR_THE_SIMULATOR, write_config
from spanwise.config import LoadOptions
from spanwise.diagnostics.bench.random_weights import write_random_weights
from spanwise.runtime.loader import Loader
from spanwise.utils.units import GiB, format_size
from spanwise.worker.graphs import pool

pytestmark = pytest.mark.gpu
SLACK = 0.01  # of the plan's bytes, since the driver's free memory isn't steady
WORKSPACES = 0.05  # likewise. cuBLAS takes its own from the allocator, and the plan has them in its reserve


@pytest.fixture
def folder(tmp_path, simulated, best_dtype):
    write_config(tmp_path, **FOR_THE_SIMULATOR if simulated else {"num_hidden_layers": 2})
    checkpoint = Loader.read(tmp_path, LoadOptions())
    write_random_weights(checkpoint, best_dtype, tmp_path)
    number_tokenizer(checkpoint.text_config.vocab_size).save_pretrained(tmp_path)
    return tmp_path


def ballast_for(folder, **options):
    """Tensors that take what the plan doesn't need."""
    torch.zeros(1, device="cuda:0")  # the context takes its share first
    [gpu] = spanwise.plan(folder, **options).gpus
    spare = gpu.available - int(gpu.needed * (1 + SLACK))
    assert spare > 0, "the card is too full for this check"
    return [torch.empty(min(GiB, spare - at), dtype=torch.uint8, device="cuda:0") for at in range(0, spare, GiB)]


def test_a_nearly_full_card(folder, simulated, best_dtype, remark):
    if torch.cuda.get_device_properties(0).is_integrated:
        pytest.skip("the card's memory is the host's")
    context = 512 if simulated else 4096
    options = {"gpus": [0], "max_memory": None, "context": context, "dtype": best_dtype}
    ballast = ballast_for(folder, **options)
    before = torch.cuda.memory_allocated(0)
    engine = WatchedEngine(folder, **options)
    [gpu] = engine.plan.gpus
    assert gpu.available <= gpu.needed * (1 + 3 * SLACK), "the ballast hasn't filled the card"

    torch.cuda.reset_peak_memory_stats(0)
    failures = torch.cuda.memory_stats(0)["num_ooms"]
    lengths = [context - 8, *range(1, 25), context // 8, context // 2, context - 9]
    answers = engine.answer([request_of(length, 6, temperature=1, top_p=0.9, seed=length) for length in lengths])
    peak = torch.cuda.max_memory_allocated(0) - before
    filled = format_size(sum(each.nbytes for each in ballast))
    remark(f"peak {format_size(peak)} of {format_size(gpu.available)}, beside {filled} of ballast")
    assert [len(answer.logprobs) for answer in answers] == [6] * len(lengths)
    assert torch.cuda.memory_stats(0)["num_ooms"] == failures
    assert peak <= gpu.available * (1 + (0 if simulated else WORKSPACES))
    assert [note for note in fast_path_notes(engine.events) if "no room beside the KV cache" not in note] == []
    assert (pool.NAME, "cuda:0") in engine.info.fast_paths
    assert engine.replayed_steps
