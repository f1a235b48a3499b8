"""Recurrent layers with fused kernels, against their own code, on the CPU and on a simulated card."""

import inspect
import pickle
from contextlib import nullcontext

import pytest
import torch

import spanwise
from spanwise.kernels.recurrent import convolution, delta_rule, gates, scan
from spanwise.worker.cache.kv_cache import Unbatchable
from spanwise.worker.replacements import Replacements
from support import recurrent_layers, shrunken
from support.engines import TinyEngine, reference, text
from support.recurrent_layers import (
    SMALL,
    WIDTH,
    CachedLayer,
    assert_drafts_leave_each_state,
    assert_fused_matches_plain,
    build,
)
from support.sass import compiled


@pytest.fixture
def rig():
    with spanwise.simulate("RTX3090") as rig:
        yield rig


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float32) for kind in SMALL), ("gated delta", torch.bfloat16)], ids=str
)
def test_a_fused_layer_gives_the_outputs_and_states_of_its_own_code(kind, dtype, device):
    with spanwise.simulate("T4" if dtype == torch.float32 else "RTX3090") if device == "cuda" else nullcontext():
        assert_fused_matches_plain(build(*SMALL[kind]).to(device, dtype))


@pytest.mark.parametrize("path", ["cpu", "cuda", "plain", "no compiler"])
@pytest.mark.parametrize("kind", SMALL)
def test_a_step_with_drafts_leaves_the_state_after_each_token(kind, path, monkeypatch):
    if path == "no compiler":
        monkeypatch.setattr(Replacements, "proves", lambda *_: False)
    with spanwise.simulate("T4") if path == "cuda" else nullcontext():
        assert_drafts_leave_each_state(build(*SMALL[kind]).to("cuda" if path == "cuda" else "cpu"), path != "plain")


@pytest.mark.parametrize("kind", SMALL)
def test_a_prompts_launches_do_not_grow_with_its_length(kind, rig):
    cached = CachedLayer(build(*SMALL[kind]).cuda(), is_fused=True)

    def launches(count):
        hidden = torch.randn(1, count, WIDTH, device="cuda")
        rig.start_roofline()
        cached.step(hidden, None, [0])
        torch.cuda.synchronize()
        return rig.kernels[0].total()

    assert launches(5) > launches(5) == launches(130)  # the first has the proofs


def test_a_decode_step_reads_and_writes_each_state_once_and_none_for_padding(rig):
    cached = CachedLayer(build(*recurrent_layers.gated_delta(1, 1, 128, 128)).cuda(), is_fused=True)
    hidden, slots = torch.randn(2, 1, WIDTH, device="cuda"), [0, 1, 0, 0]
    cached.step(hidden, None, [0, 1])
    cached.step(hidden, [0, 1], [0, 1])
    rig.start_roofline()
    cached.step(hidden[slots], slots, slots)
    torch.cuda.synchronize()
    states = 2 * cached.kv_cache.states[0, "recurrent_states 0"][0].nbytes
    assert rig.loads["gated_delta_rule", "states"] == states
    assert 2 * states < rig.bytes_moved[0].total() < 3 * states
    assert rig.kernels[0]["rowwise"] == 1 and not rig.kernels[0].keys() & {"exp", "softplus", "sigmoid"}  # the gates

    hidden, slots = torch.randn(1, 3, WIDTH, device="cuda"), [[0, 2, 3]]
    cached.verify(hidden, slots)
    rig.start_roofline()
    cached.verify(hidden, slots)  # with drafts, one read, and a write for each token
    torch.cuda.synchronize()
    assert 2 * rig.loads["gated_delta_rule", "states"] == states < rig.bytes_moved[0].total() / 2 < 1.5 * states
    assert (rig.kernels[0]["gated_delta_rule"], rig.kernels[0]["rowwise"], rig.kernels[0]["softplus"]) == (1, 1, 0)


def test_a_postponed_gate_is_computed_for_any_other_use_and_keeps_a_change():
    values = torch.randn(2, 3)
    with gates.PostponingMode({3}):
        changed, untouched = values.exp(), -values.sigmoid() * 2.0
        changed[0] = 0
    formulas, inputs = gates.formulas_of([changed, untouched])
    assert formulas == (0, ("mul", ("neg", ("sigmoid", 1)), 2.0))
    expected = values.exp() * torch.tensor([[0], [1]]), -2 * values.sigmoid()
    torch.testing.assert_close(gates.evaluate(formulas, *inputs), expected)


def other_decay(own):
    return lambda *args, g, **options: own(*args, g=1.1 * g, **options)


def other_state(own):
    def function(*args, **options):
        outputs, state = own(*args, **options)
        return outputs, 2 * state

    return function


@pytest.mark.parametrize(
    ("kind", "function", "change", "kernel"),
    [
        ("gated delta", "torch_chunk_gated_delta_rule", other_decay, delta_rule),
        ("gated delta", "torch_recurrent_gated_delta_rule", other_state, delta_rule),
        ("gated delta", "l2norm", lambda own: lambda x, **_: x / x.abs().sum(-1, keepdim=True), delta_rule),
        ("gated delta", "causal_conv1d_update", lambda own: lambda *args, **_: own(*args), convolution),
        ("Mamba 2", "mamba2_chunk_scan", lambda own: lambda *args, D, **options: own(*args, **options), scan),
    ],
)
def test_a_function_that_computes_something_else_fails_the_proof(kind, function, change, kernel, monkeypatch):
    layer = build(*SMALL[kind])
    code = inspect.getmodule(layer)
    monkeypatch.setattr(code, function, change(getattr(code, function)))
    plain, fused = (CachedLayer(layer, is_fused) for is_fused in (False, True))
    for count, sources in (9, None), (1, [0]), (1, [0]):
        hidden = torch.randn(1, count, WIDTH)
        torch.testing.assert_close(*(each.step(hidden, sources, [0]) for each in (fused, plain)), rtol=1e-4, atol=1e-4)
    [note] = fused.replacements.verifier.take_notes()
    assert kernel.NAME in note.message and "than the model's own code" in note.message


def test_outside_a_step_the_layers_own_code_runs_and_a_used_layer_can_be_pickled():
    layer, hidden = build(*SMALL["gated delta"]), torch.randn(1, 5, WIDTH)
    expected, cached = layer(hidden), CachedLayer(layer, is_fused=True)
    assert not torch.equal(cached.step(hidden, None, [0]), expected)
    for each in layer, cached.layer, pickle.loads(pickle.dumps(cached.layer)):
        assert torch.equal(each(hidden), expected)


def test_a_block_is_not_repeated_once_a_kernel_has_advanced_its_state():
    cached, hidden = CachedLayer(build(*SMALL["gated delta"]), is_fused=True), torch.randn(1, 1, WIDTH)
    cached.step(hidden, None, [0])
    view = cached.view(1, [0], [0])
    roll_back = view.rollback()
    roll_back()
    cached.run(hidden, view)
    with pytest.raises(Unbatchable, match="state had been advanced"):
        roll_back()


def test_a_hybrid_on_two_cards_decodes_three_requests_in_a_padded_graph(monkeypatch):
    monkeypatch.setattr("spanwise.worker.step_graphs.ROWS", (4,))
    model, prompts = shrunken.build("qwen3_5_text", "text")[0], text(3, 9, 5)
    expected = reference(model, prompts)
    with spanwise.simulate("RTX3090,T4"):
        engine = TinyEngine.of(model)
        torch.testing.assert_close(engine.answer(prompts).logits, expected, rtol=1e-3, atol=1e-3)
        used = {(kernel.NAME, f"cuda:{index}") for kernel in (convolution, delta_rule) for index in (0, 1)}
        assert used <= engine.batching.fast.in_use and engine.batching.runner.graphs


def test_the_kernels_compile_and_keep_their_states_in_registers():
    half, bfloat16 = torch.float16, torch.bfloat16
    for kernel, capability in [
        (delta_rule.kernel(half, half, 128, 128, by_channel=False), (7, 5)),
        (delta_rule.kernel(bfloat16, bfloat16, 128, 128, by_channel=True), (12, 0)),
        (convolution.kernel(bfloat16, 4), (8, 6)),
        (scan.kernel(bfloat16, bfloat16, 128, by_entry=False), (8, 9)),
    ]:
        assert compiled(kernel, capability).spilled == 0
