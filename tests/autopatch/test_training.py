"""Training on GPUs with broken links gives the CPU's gradients."""

import copy
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.checkpoint import checkpoint

import spanwise
import tiny
from spanwise.hardware.attention import requested_attention
from spanwise.runtime.config import RuntimeConfig
from spanwise.runtime.placement import apply_map
from spanwise.utils.versions import TRANSFORMERS_5

pytestmark = [pytest.mark.transformers4, pytest.mark.xdist_group("training")]

SCRIPT = Path(__file__).with_name("lora_script.py")
RECIPES = ["plain", "reentrant", "non-reentrant", "qlora"]
BOTH_GPUS = {"cuda:0", "cuda:1"}
checkpointing = pytest.mark.parametrize("reentrant", [None, True, False])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(
        tmp_path_factory.mktemp("small"), tiny.tiny_model(num_hidden_layers=3, hidden_size=64, intermediate_size=192)
    )


@pytest.fixture
def script():
    yield SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="module")
def under_run(folder, tmp_path_factory):
    results = tmp_path_factory.mktemp("trained") / "results.pt"
    words = "--simulate=2xT4", "--fault=peer-zeros", SCRIPT, folder, results, *RECIPES
    done = tiny.spanwise_command("run", *words, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    return torch.load(results, weights_only=False)


def on_cpu(script, folder, recipe):
    return script.train(script.load(folder, recipe, "cpu", **tiny.OFFLINE), recipe)[0]


@pytest.mark.slow
@pytest.mark.usefixtures("same_4bit_kernel")
@pytest.mark.parametrize("recipe", RECIPES)
def test_lora_under_run_gives_the_cpus_losses_and_adapter(under_run, script, folder, recipe):
    trained, devices = under_run[recipe]
    assert devices == BOTH_GPUS
    assert all(weight.any() for weight in trained["adapter"].values())
    if recipe == "qlora" and not TRANSFORMERS_5:
        pytest.skip("stock transformers 4 can't load bitsandbytes' weights on the CPU")
    torch.testing.assert_close(trained, on_cpu(script, folder, recipe))


def test_lora_through_load_is_right_where_stock_is_not(script, folder):
    with spanwise.simulate("2xT4", ["peer-zeros"]) as rig:
        trained, devices = script.train(spanwise.load(folder, gpus="all")[0], "reentrant")
        assert (devices, rig.peer_copies) == (BOTH_GPUS, 0)
    with spanwise.simulate("2xT4", ["peer-zeros"]):
        stock, _ = script.train(script.load(folder, "plain", "auto", **tiny.OFFLINE), "plain")
    expected = on_cpu(script, folder, "plain")
    torch.testing.assert_close(trained, expected)
    assert not torch.allclose(stock["steps"], expected["steps"], atol=0.01)


class Block(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.linear, self.step = nn.Linear(4, 4), step

    def forward(self, *args):
        return self.step(self, *args)


class Stack(nn.Module):
    """Two blocks that compute `step(block, hidden, shared)`. It checkpoints them unless `reentrant` is None."""

    def __init__(self, step, reentrant=None, inside=False):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant, self.inside, self.step = reentrant, inside, step
        self.first = nn.Linear(4, 4)
        self.layers = nn.ModuleList(Block(self.checkpointed_step if inside else step) for _ in range(2))

    def run(self, function, *args):
        return function(*args) if self.reentrant is None else checkpoint(function, *args, use_reentrant=self.reentrant)

    def checkpointed_step(self, *args):
        return self.run(self.step, *args)

    def forward(self, inputs):
        hidden = self.first(inputs)
        shared = hidden.sin()
        for layer in self.layers:
            hidden = layer(hidden, shared) if self.inside else self.run(layer, hidden, shared)
        return hidden + shared


def gradients(model):
    torch.manual_seed(1)
    for _ in range(2):  # the second call is the one that could skip the guard
        model(torch.randn(3, 4)).square().sum().backward()
    return [weight.grad.cpu() for weight in model.parameters()]


def assert_cpus_gradients(model, fault="peer-zeros", **settings):
    expected = gradients(copy.deepcopy(model))
    with spanwise.simulate("2xT4", [fault]) as rig:
        apply_map(model, {"": 0, "layers.1": 1}, RuntimeConfig(**settings))
        torch.testing.assert_close(gradients(model), expected)
    return rig


@checkpointing
@pytest.mark.parametrize("inside", [False, True])
def test_a_block_that_needs_the_guard_has_it_when_it_runs_again(reentrant, inside):
    seen = []

    def step(block, hidden, shared):
        seen.append(requested_attention.get() if hidden.is_cuda else "eager")
        scale = torch.arange(4.0, device="cuda:0" if hidden.is_cuda else "cpu")
        return (nn.functional.dropout(block.linear(hidden)) * scale + shared).tanh()

    assert assert_cpus_gradients(Stack(step, reentrant, inside), attention="eager").peer_copies == 0
    assert set(seen) == {"eager"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_that_was_clean_is_not_run_twice_when_it_needs_the_guard(reentrant):
    def step(block, hidden, shared):
        is_second_call = block.linear.bias.grad is not None
        device = "cuda:0" if hidden.is_cuda and is_second_call else hidden.device
        return nn.functional.dropout(block.linear(hidden)) * torch.arange(4.0, device=device)

    assert_cpus_gradients(Stack(step, reentrant))


@checkpointing
def test_a_gradient_does_not_go_back_over_a_link_that_works_one_way(reentrant):
    model = Stack(lambda block, hidden, shared: block.linear(hidden) * shared, reentrant)
    assert_cpus_gradients(model, "peer-oneway", direct_links=frozenset({(1, 0)}))


def test_a_copy_that_was_made_without_gradients_is_not_reused_with_them():
    class Peeking(Stack):
        def forward(self, inputs):
            hidden = self.first(inputs)
            with torch.no_grad():
                self.layers[1](hidden, hidden)
            return self.layers[1](self.layers[0](hidden, hidden), hidden)

    assert_cpus_gradients(Peeking(lambda block, hidden, shared: block.linear(hidden) * shared))


def test_a_gradient_passes_through_a_blocks_change_to_its_input():
    assert_cpus_gradients(Stack(lambda block, hidden, shared: shared.add_(block.linear(hidden)).tanh()))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_restores_the_random_state_of_the_blocks_gpu(reentrant):
    """Real GPUs each have their own, and the second block's arguments are all on the first GPU."""
    restored = set()
    with spanwise.simulate("2xT4"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "_initialized", True)
        patch.setattr(torch.cuda, "set_rng_state", lambda *_: restored.add(torch.cuda.current_device()))
        model = Stack(lambda block, hidden, shared: block.linear(hidden), reentrant)
        apply_map(model, {"": 0, "layers.1": 1})
        gradients(model)
    assert restored == {0, 1}
