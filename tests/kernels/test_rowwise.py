"""A fused call gives what the model's own code does, and code that could give anything else runs as it is."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import spanwise
from spanwise import verify
from spanwise.kernels.rowwise import launch
from spanwise.utils.nested import leaves
from support.formulas import FORMULAS, Calling, fused, modeling
from support.sass import compiled

SCALE = 2.0


@pytest.fixture
def launched(monkeypatch):
    """The code of each kernel that has run, on the CPU or on a GPU."""
    seen = []
    for name, own in (("_for_cpu", launch._for_cpu), ("for_gpu", launch.for_gpu)):
        monkeypatch.setattr(launch, name, lambda code, own=own: seen.append(code) or own(code))
    return seen


def assert_as_own(in_step, module, *arguments):
    with torch.inference_mode():
        pairs = zip(leaves(in_step(*arguments)), leaves(module(*arguments)), strict=True)
        for actual, expected in pairs:
            assert (actual.dtype, actual.is_contiguous()) == (expected.dtype, expected.is_contiguous())
            assert verify.matches(actual.cpu(), expected.cpu(), expected.dtype)
    assert in_step.replacements.verifier.take_notes() == []


def is_fused(in_step, launched, *arguments):
    in_step(*arguments)
    launched.clear()
    in_step(*arguments)
    assert len(launched) <= 1
    return bool(launched)


@pytest.mark.parametrize(
    ("name", "device", "dtype"),
    [
        *((name, "cpu", torch.bfloat16) for name in FORMULAS),
        ("GELU gate", "cpu", torch.float32),
        ("tanh GELU gate", "cpu", torch.float32),
        ("layer norm", "cuda", torch.float32),
        ("interleaved RoPE", "cuda", torch.float16),
        ("tanh GELU gate", "cuda", torch.bfloat16),
    ],
    ids=str,
)
def test_a_formula_is_one_kernel(name, device, dtype, launched):
    with spanwise.simulate("RTX3090") if device == "cuda" else nullcontext():
        for rows, tokens, width in ((1, 1, 40), (2, 5, 40), (4, 1, 1096)):
            module, arguments = FORMULAS[name].make(device, dtype, rows, tokens, width)
            assert_as_own(in_step := fused(module), module, *arguments)
            assert is_fused(in_step, launched, *arguments)
    assert device == "cpu" or not compiled(launch.for_gpu(launched[0]), (8, 6)).spilled


@pytest.mark.parametrize("name", ["RMS norm", "RoPE", "clamped gate"])
def test_the_models_own_roundings_are_kept(name):
    module, arguments = FORMULAS[name].make("cpu", torch.bfloat16, 2, 9, 64)
    for actual, expected in zip(leaves(fused(module)(*arguments)), leaves(module(*arguments)), strict=True):
        assert (actual != expected).float().mean() < 0.002


def test_a_clamp_that_no_example_reaches_is_kept_and_so_is_nan(launched):
    in_step, values = fused(Calling(clamped)), torch.tensor([[1, 1e6, -torch.inf, torch.nan]])
    assert is_fused(in_step, launched, values)
    torch.testing.assert_close(in_step(values), clamped(values), equal_nan=True)


def clamped(x):
    return (x * SCALE).clamp(-1e4, 1e4)


def by_value(x):
    return x * x + 1 if x.sum(-1, True) > 1e6 else x * x - 1


def by_rows(x):
    return x * x + 1 if x.shape[0] == 7 else x * x - 1


def by_type(x):
    return x * x + 1 if isinstance(x, torch.Tensor) else x * x - 1


def across_rows(x):
    return x * x - x.mean(0, True)


def in_place(x):
    square = alias = x * x
    square += 1
    return alias * x


def by_list(x, factors=[2]):  # noqa: B006
    return x * x * factors[0]


@pytest.mark.parametrize("function", [by_value, by_rows, by_type, across_rows, in_place, by_list])
def test_code_that_is_no_formula_runs_as_it_is(function, launched):
    module, values = Calling(function), torch.randn(1, 8)
    assert_as_own(fused(module), module, values)
    assert (launched, "forward" in vars(module)) == ([], False)


def test_changes_after_the_first_call_count(launched, monkeypatch):
    norm, [values] = FORMULAS["RMS norm"].make("cpu", torch.bfloat16, 2, 3, 40)
    mlp, [hidden] = FORMULAS["SiLU gate"].make("cpu", torch.bfloat16, 2, 3, 40)
    inputs = {norm: values, mlp: hidden, (scaling := Calling(clamped)): torch.randn(2, 4)}
    changes = [
        (norm, lambda: norm.weight.data.mul_(-2)),
        (norm, lambda: setattr(norm.weight, "data", norm.weight.data.flip(0))),
        (norm, lambda: setattr(norm, "weight", nn.Parameter(norm.weight + 1))),
        (norm, lambda: setattr(norm, "variance_epsilon", 50.0)),
        (mlp, lambda: mlp.up_proj.register_forward_hook(lambda layer, args, result: -result)),
        (mlp, lambda: setattr(mlp, "act_fn", nn.GELU())),
        (scaling, lambda: monkeypatch.setitem(globals(), "SCALE", -3.0)),
    ]
    in_step = {module: fused(module) for module in inputs}
    for module, change in changes:
        in_step[module](inputs[module])
        change()
        assert_as_own(in_step[module], module, inputs[module])
        assert is_fused(in_step[module], launched, inputs[module])


@pytest.mark.parametrize("obstacle", ["hook", "override", "columns apart", "layer of another dtype"])
def test_what_is_in_the_way_makes_the_own_code_run(obstacle, launched):
    name = "RMS norm" if obstacle == "columns apart" else "SiLU gate"
    module, [values] = FORMULAS[name].make("cpu", torch.bfloat16, 2, 3, 40)
    in_step = fused(module)
    assert is_fused(in_step, launched, values)
    if obstacle == "hook":
        module.act_fn.register_forward_hook(lambda layer, args, result: result + 1)
    elif obstacle == "override":
        module.act_fn.forward = lambda x: x.cos()
    elif obstacle == "columns apart":
        values = values.mT.contiguous().mT
    else:
        module.up_proj.register_forward_hook(lambda layer, args, result: result.float())
        module.down_proj.float()
    assert_as_own(in_step, module, values)
    assert not is_fused(in_step, launched, values)


def test_only_steps_are_fused_and_the_module_can_be_copied(launched):
    module, values = modeling("llama").LlamaRMSNorm(40).bfloat16(), torch.randn(2, 3, 40).bfloat16()
    assert is_fused(fused(module), launched, values)
    launched.clear()
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        each(values).sum().backward()
        assert each.weight.grad.any()
    assert not launched


def test_without_a_compiler_there_is_a_note(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    launch._for_cpu.cache_clear()
    in_step, values = fused(Calling(clamped)), torch.randn(2, 4)
    assert torch.equal(in_step(values), clamped(values))
    [note] = in_step.replacements.verifier.take_notes()
    assert "no C compiler" in note.message
