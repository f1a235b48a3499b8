"""A model in parts: on one card, on a card and the CPU, and on two cards."""

import pytest
import torch

from gpu.answers import assert_right, mixed_requests, request_of
from gpu.engines import WatchedEngine, fast_path_notes, fast_paths_of
from spanwise.hardware.attention import AMPERE
from spanwise.runtime import streamed_experts
from spanwise.utils.scoped import patched
from spanwise.worker.graphs.recorder import HostCopies

pytestmark = pytest.mark.gpu


def assert_through_pinned_memory(program):
    """Between two graphs, a tensor goes down to pinned memory, and up again from there."""
    exchanges = [action for action in program.actions[1:-1] if isinstance(action, HostCopies)]
    downloaded = {target.data_ptr() for each in exchanges for target, _ in each.downloads if target.is_pinned()}
    assert any(source.data_ptr() in downloaded for each in exchanges for _, source in each.uploads)
    assert not program.eager


def test_two_segments_on_one_card(cards, folder_of, dtype, remark):
    def through_the_host(block, args):
        """What `move` does between two GPUs."""
        return args[0].cpu().to(args[0].device), *args[1:]

    def alter(model):
        model.model.layers[2].register_forward_pre_hook(through_the_host)

    engine = WatchedEngine(folder_of("dense"), alter, dtype=dtype)
    assert_right(answers := engine.answer(mixed_requests()), folder_of("dense"), dtype, remark)
    assert fast_path_notes(engine.events) == []
    engine.assert_fast(fast_paths_of(cards[0]), answers)
    for program in engine.replayed_steps:
        assert_through_pinned_memory(program)


@pytest.mark.parametrize(
    ("family", "on_cpu"),
    [("dense", "model.layers.2"), ("experts", "model.layers.2.mlp.experts")],
    ids=["block", "experts"],
)
def test_gpu_and_cpu(cards, folder_of, family, on_cpu, dtype, remark):
    engine = WatchedEngine(folder_of(family), dtype=dtype, device_map={"": 0, on_cpu: "cpu"})
    assert engine.plan.cpu_weights
    assert_right(answers := engine.answer(mixed_requests()), folder_of(family), dtype, remark)
    assert fast_path_notes(engine.events) == []
    engine.assert_fast(fast_paths_of(cards[0]), answers)


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_streamed_experts(folder_of, quantize, dtype, remark):
    folder, offloaded = folder_of("experts"), {f"model.layers.{layer}.mlp.experts": "cpu" for layer in (1, 2)}
    engine = WatchedEngine(folder, dtype=dtype, quantize=quantize, context=512, device_map={"": 0} | offloaded)
    if not 0 < engine.plan.gpus[0].streams_from <= 200:
        pytest.skip("the card's link is too slow for that to pay")
    uploads, upload = [], streamed_experts._copy_weights
    with patched(streamed_experts, _copy_weights=lambda *modules: uploads.append(upload(*modules))):
        answers = engine.answer([request_of(200, 4)])
    assert_right(answers, folder, dtype, remark, quantize=quantize)
    assert (len(uploads), fast_path_notes(engine.events)) == (2, [])


def test_two_cards(cards, folder_of, dtype, remark):
    if len(cards) < 2:
        pytest.skip("there is one GPU")
    if dtype == "bfloat16" and torch.cuda.get_device_capability(1) < AMPERE:
        pytest.skip("the second card has no bfloat16")
    engine = WatchedEngine(
        folder_of("dense"), dtype=dtype, device_map={"": 0, "model.layers.2": 1, "model.layers.3": 1}
    )
    assert_right(answers := engine.answer(mixed_requests()), folder_of("dense"), dtype, remark)
    assert fast_path_notes(engine.events) == []
    engine.assert_fast(fast_paths_of(*cards[:2]), answers)
    for program in engine.replayed_steps:
        assert_through_pinned_memory(program)
