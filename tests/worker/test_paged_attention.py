"""Which kernel an engine's attention gets on each device, and when it is given a mask."""

import pytest
import torch

import spanwise
import tiny
from spanwise.kernels.paged import cpu_kernel
from spanwise.kernels.paged.call import PagedCall
from spanwise.kernels.paged.ranked import CPU, CUDA_C, TRITON
from spanwise.worker import step_graphs
from spanwise.worker.trial import Trial
from support import shrunken
from support.engines import TinyEngine, reference, text


@pytest.fixture(autouse=True)
def _few_shapes(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (4,))


@pytest.fixture
def masks(monkeypatch):
    """Whether each call of the Triton kernel had one."""
    run, seen = PagedCall.run, []
    monkeypatch.setattr(PagedCall, "run", lambda call: seen.append(call.mask is not None) or run(call))
    return seen


def started(model):
    """An engine that has answered rightly."""
    model.generation_config.eos_token_id = None
    prompts = text(5, 40, 9)
    expected = reference(model, prompts, 4)
    engine = TinyEngine.of(model)
    torch.testing.assert_close(engine.answer(prompts, 4).logits, expected, rtol=1e-3, atol=1e-3)
    return engine


def kernels_of(engine):
    return {name for name, _ in engine.batching.runner.kv_cache.paged_attention.in_use}


def without_compiler(*_):
    raise RuntimeError("there is no C compiler")


def test_the_cpu_decodes_in_pages():
    engine = started(tiny.tiny_model(num_hidden_layers=1))
    assert (kernels_of(engine), engine.batching.fast.gathers, engine.notes) == ({CPU.name}, False, [])


def test_without_a_compiler_the_cpu_gathers_and_says_so(monkeypatch):
    monkeypatch.setattr(cpu_kernel, "_library", without_compiler)
    engine = started(tiny.tiny_model(num_hidden_layers=1))
    [note] = engine.notes
    assert (CPU.name in note.message, kernels_of(engine), engine.batching.fast.gathers) == (True, set(), True)


def test_where_triton_cannot_launch_cuda_c_decodes(monkeypatch):
    monkeypatch.setattr(PagedCall, "run", without_compiler)
    with spanwise.simulate("A40"):
        engine = started(tiny.tiny_model(num_hidden_layers=1))
        [note], fast = engine.notes, engine.batching.fast
        assert (TRITON.name in note.message, kernels_of(engine)) == (True, {CUDA_C.name})
        assert (fast.gathers, fast.prefill_gathers, bool(engine.batching.runner.graphs)) == (False, True, True)


@pytest.mark.parametrize("is_ragged", [True, False])
def test_a_causal_mask_and_a_window_are_never_made(is_ragged, masks, monkeypatch):
    """The graphs are captured after the trial, so their calls count too."""
    if not is_ragged:
        monkeypatch.setattr(Trial, "try_ragged", lambda trial: None)
    capture = Trial.capture
    monkeypatch.setattr(Trial, "capture", lambda *given: masks.clear() or capture(*given))
    with spanwise.simulate("A40"):
        runner = started(shrunken.build("gemma2", "text")[0]).batching.runner
        assert (runner.is_ragged, set(masks)) == (is_ragged, {False})
        assert set(runner.kv_cache.windows.values()) > {None}


def test_chunked_attention_keeps_its_mask_and_the_other_layers_lose_theirs(masks, monkeypatch):
    monkeypatch.setattr(Trial, "capture", lambda *given, own=Trial.capture: masks.clear() or own(*given))
    with spanwise.simulate("A40"):
        runner = started(shrunken.build("llama4_text", "text")[0]).batching.runner
        assert (runner.defers_masks, set(masks)) == (True, {True, False})


def test_code_that_changes_its_mask_keeps_it(masks, monkeypatch):
    model = tiny.tiny_model(num_hidden_layers=1)
    kind = type(model.model.layers[0].self_attn)

    def copying(layer, *args, attention_mask, own=kind.forward, **kwargs):
        return own(layer, *args, attention_mask=None if attention_mask is None else attention_mask.clone(), **kwargs)

    monkeypatch.setattr(kind, "forward", copying)
    with spanwise.simulate("A40"):
        engine = started(model)
        assert (engine.batching.runner.defers_masks, masks[-1], engine.notes) == (False, True, [])
