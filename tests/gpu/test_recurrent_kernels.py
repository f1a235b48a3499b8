"""The kernels for linear attention, its convolution and Mamba's scan, against the layers' own code and the roofline."""

import pytest
import torch

from gpu.answers import assert_right, mixed_requests
from gpu.engines import WatchedEngine
from spanwise.kernels.recurrent import convolution, delta_rule, scan
from spanwise.kernels.recurrent.states import Slots
from spanwise.worker.speculation.drafters import ModelDrafter
from support.recurrent_layers import REAL, SMALL, assert_drafts_leave_each_state, assert_fused_matches_plain, build
from support.speculation import fixed_depth

pytestmark = pytest.mark.gpu


def test_recurrent_layers(cards, dtype, simulated):
    for kind in SMALL.values() if simulated else (*SMALL.values(), *REAL.values()):
        assert_fused_matches_plain(layer := build(*kind).to(cards[0], getattr(torch, dtype)))
        assert_drafts_leave_each_state(layer)


@fixed_depth(3)
def test_states_are_taken_back(folder_of, best_dtype, remark, monkeypatch):
    """A hybrid drafts for itself, in graphs. One token of most drafts is spoiled, so both models go back."""

    def spoiled(self, sequences, *args):
        drafts = zip(sequences, propose(self, sequences, *args), strict=True)
        return [[t ^ (at == len(each.tokens) % 4) for at, t in enumerate(draft)] for each, draft in drafts]

    propose, folder = ModelDrafter.propose, folder_of("hybrid")
    monkeypatch.setattr(ModelDrafter, "propose", spoiled)
    engine = WatchedEngine(folder, dtype=best_dtype, speculate=folder)
    assert_right(answers := engine.answer(mixed_requests()[1::2]), folder, best_dtype, remark)
    assert 4 in {shape.count for shape in engine.worker.batching.runner.graphs}, engine.events
    assert 0 < len(engine.replayed_steps) < max(len(answer.logprobs) for answer in answers) - 1


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (16, 1), (1, 1024)])
def test_the_speed_of_recurrent_kernels(rows, count, cards, best_dtype, simulated, against_roofline):
    """With the sizes of Qwen3.5 27B, for the scan too."""
    key_heads, heads, size, count = (1, 2, 16, min(count, 20)) if simulated else (16, 48, 128, count)
    channels, dtype = (2 * key_heads + heads) * size, getattr(torch, best_dtype)

    def random(*shape, dtype=dtype):
        return torch.rand(shape, dtype=dtype, device=cards[0])

    def measure(title, kernel, inputs, states, flops_an_entry):
        slots = Slots(states, *[torch.arange(rows, device=cards[0])] * 2)
        moved = sum(each.nbytes for each in (*inputs, states, states, kernel(*inputs, slots)))
        flops = flops_an_entry * count * states.numel()
        against_roofline(f"{title}, {rows} by {count} tokens", lambda: kernel(*inputs, slots), moved, flops, "float32")

    def convolve(weight, inputs, slots):
        return convolution.convolve(weight, None, True, inputs, slots)

    def scanned(x, dt, B, C, weight, slots):
        return scan.scan((x, dt, B, C), (weight,) * 3, (0.0, 1.0), slots)

    inputs = random(channels, 1, 4), random(rows, count, channels).mT
    measure("convolution", convolve, inputs, random(rows, channels, 4), 2)
    query, key, value = (random(rows, count, number, size) for number in (key_heads, key_heads, heads))
    g, beta = -random(rows, count, heads, dtype=torch.float32), random(rows, count, heads)
    states = random(rows, heads, size, size, dtype=torch.float32)
    measure("gated delta rule", delta_rule.delta_rule, (query, key, value, g, beta), states, 7)
    measure(
        "selective scan", scanned, (value.flatten(2), beta, query.flatten(2), key.flatten(2), random(heads)), states, 5
    )
