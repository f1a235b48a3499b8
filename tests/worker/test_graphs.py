"""Decode steps are replayed, at a cost to the host that doesn't grow with the model, and never with another answer."""

import gc
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import spanwise
import tiny
from spanwise import verify
from spanwise.distributed import stage
from spanwise.frontend.failures import failure_of
from spanwise.hardware.gpus import describe_gpus
from spanwise.kernels.packed.cuda import ON_FLOAT32_CORES
from spanwise.kernels.packed.gpu import TritonProduct
from spanwise.kernels.paged.call import PagedCall
from spanwise.kernels.paged.ranked import CUDA_C, TRITON
from spanwise.quantization.layers.fast_paths import kernels_in_use
from spanwise.utils.terminal import printable
from spanwise.worker import batching, fusion, step_graphs
from spanwise.worker.cache import paged_attention
from spanwise.worker.graphs.pool import GraphPool
from spanwise.worker.graphs.recorder import current_recorder
from support import shrunken
from support.engines import TinyEngine, as_inputs, reference, text
from support.stages import InStages

GRAPHS, SAMPLING, PAGED = "graph replay", "sampling by graph replay", "paged attention"


@pytest.fixture(autouse=True)
def _few_shapes(monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1, 16))


def saved(folder, model):
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    return folder


def in_use(engine):
    """Apart from the replacements of modules' methods, which have their own tests."""
    return {name for name, _ in engine.batching.fast.in_use - engine.batching.runner.replacements.in_use}


def check_answers(engine, model, prompts=None, steps=6):
    prompts = prompts or text(5, 40, 9)
    expected = reference(model, prompts, steps)
    torch.testing.assert_close(engine.answer(prompts, steps).logits, expected, rtol=1e-3, atol=1e-3)


def step_cost(engine, rig, rows, steps=1):
    """Launches and waits."""
    sampling = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "seed": 1} if rows > 1 else {}
    sequences = [engine.add(inputs, 99, **sampling) for inputs in text(*[9] * rows)]
    while min(len(sequence.tokens) for sequence in sequences) < 9 + 2:
        engine.step()
    before = rig.launches, rig.syncs
    for _ in range(steps):
        engine.step()
    cost = (rig.launches - before[0]) / steps, (rig.syncs - before[1]) / steps
    for sequence in sequences:
        sequence.stop()
    engine.finish()
    return cost


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: tiny.tiny_model(num_hidden_layers=32), {}),
        (lambda: shrunken.build("qwen3_5_text", "text")[0], {}),
        (lambda: shrunken.build("qwen3_moe", "text")[0], {"quantize": "4bit"}),
    ],
    ids=["llama", "hybrid", "packed experts"],
)
def test_the_cost_of_a_step_on_two_gpus(build, options, tmp_path):
    folder = saved(tmp_path, build())
    with spanwise.simulate("2xRTX3090", ["peer-zeros"]) as rig:
        engine = TinyEngine.load(folder, contexts=16, **options)
        assert (engine.notes, in_use(engine)) == ([], {GRAPHS, SAMPLING, PAGED})
        (launches, waits), (many_launches, many_waits) = (step_cost(engine, rig, rows) for rows in (1, 16))
        assert (launches <= 29, many_launches <= 48, waits, many_waits) == (True, True, 3, 3)
        assert not engine.batching.fast.gathers
        assert rig.peer_copies == 0


@pytest.mark.transformers4
def test_the_plain_attention_is_captured_for_several_lengths(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "runs_on", lambda device: False)
    monkeypatch.setattr(step_graphs, "_SHORTEST", 32)
    folder = saved(tmp_path, model := tiny.tiny_model(num_hidden_layers=2, max_position_embeddings=100))
    with spanwise.simulate("2xT4", ["peer-zeros"]) as rig:
        engine = TinyEngine.load(folder)
        assert (engine.notes, in_use(engine)) == ([], {GRAPHS, SAMPLING})
        assert {shape.length for shape in engine.batching.runner.graphs} == {32, 64, 100}
        check_answers(engine, model, text(28, 60), steps=8)
        assert step_cost(engine, rig, 1)[0] <= 40


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_block_that_waits_runs_between_the_graphs(family, tmp_path, monkeypatch):
    model = shrunken.build(family, "text")[0]
    kind, calls = type(model.model.layers[0]), []
    forward = kind.forward

    def waiting(block, hidden, *args, **kwargs):
        calls.append(block)
        index = next(each.layer_idx for each in block.modules() if hasattr(each, "layer_idx"))
        if index in (1, 4) and not hidden.is_meta and type(hidden) is torch.Tensor:
            hidden = hidden * torch.tensor(hidden[..., :1].sigmoid().tolist(), device=hidden.device)
        return forward(block, hidden, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", waiting)
    with spanwise.simulate("2xA40", ["peer-zeros"]):
        engine = TinyEngine.load(saved(tmp_path, model))
        assert "model.layers.1 and 1 other module waits for the GPU" in engine.notes[0].message
        check_answers(engine, model)
        engine.add(text(4)[0])
        engine.step()
        calls.clear()
        engine.step()
        assert calls == [engine.model.model.layers[index] for index in (1, 4)]


def test_blocks_on_the_cpu_run_between_the_graphs(tmp_path):
    folder = saved(tmp_path, model := tiny.tiny_model(num_hidden_layers=4))
    places = {"": 0, "model.layers.1": "cpu", "model.layers.2": "cpu"}
    with spanwise.simulate("A40"):
        engine = TinyEngine.load(folder, device_map=places)
        assert GRAPHS in in_use(engine)
        check_answers(engine, model)


def test_each_stage_of_a_pipeline_replays_its_own_graphs(tmp_path):
    folder = saved(tmp_path, model := tiny.tiny_model(num_hidden_layers=12))
    with spanwise.simulate("3xA40", ["peer-zeros"]) as rig:
        engine = InStages(folder, gpus=describe_gpus(), context=128)
        assert engine.notes == []
        check_answers(engine, model, text(5, 40, 9, 12, 7))
        assert step_cost(engine, rig, 1, steps=6)[0] <= 60


@pytest.mark.parametrize(
    ("fault", "turned_off", "left"),
    [("graph-wrong", [GRAPHS], {PAGED}), ("kernel-wrong", [fusion.NAME, PAGED, CUDA_C.name], {GRAPHS, SAMPLING})],
)
def test_a_fast_path_that_is_wrong_is_turned_off(fault, turned_off, left, tmp_path):
    folder = saved(tmp_path, model := tiny.tiny_model(num_hidden_layers=2))
    with spanwise.simulate("A40", [fault]):
        engine = TinyEngine.load(folder)
        for name, note in zip(turned_off, engine.notes, strict=True):
            assert (note.cause, name in note.message, in_use(engine)) == ("fast-path", True, left)
        check_answers(engine, model)


@pytest.mark.slow
def test_after_a_kernel_has_killed_the_context_the_next_worker_does_without(llama_folder):
    ask = "chat", llama_folder, "--prompt", "Hi", "--temperature", 0, "--max-new-tokens", 6
    with spanwise.Engine(llama_folder) as engine:
        [expected] = engine.generate(["Hi"], max_tokens=6, temperature=0)
    run = tiny.spanwise_command(*ask, "--simulate", "A40", "--fault", "kernel-crash")
    said = " ".join(run.stderr.split())
    assert "paged attention made cuda:0 unusable" in said
    assert "again, without paged attention on cuda:0." in said
    assert (run.returncode, run.stdout.strip()) == (0, printable(expected["answer"]).strip())


@pytest.mark.parametrize(
    ("error", "crash"),
    [
        ("CUDA error: an illegal memory access was encountered", "gpu-fault"),
        ("Triton Error [CUDA]: misaligned address", "gpu-fault"),
        ("CUDA error: device-side assert triggered", "other"),
        ("shapes differ", None),
    ],
)
def test_the_errors_that_point_at_a_kernel(error, crash):
    assert failure_of(RuntimeError(error), debug=False).crash == crash


@pytest.mark.parametrize(
    ("barred", "also_off"),
    [
        ((PAGED, "cuda:1"), set()),
        ((TritonProduct.name, "cuda:0"), set()),
        ((SAMPLING, "cuda:0"), set()),
        ((GRAPHS, "cuda:1"), {(GRAPHS, "cuda:0"), (SAMPLING, "cuda:0")}),
    ],
    ids=["paged", "packed", "sampling", "graphs"],
)
def test_each_proof_is_announced_and_a_barred_path_is_not_tried(barred, also_off, tmp_path, monkeypatch):
    monkeypatch.setattr(step_graphs, "ROWS", (1,))
    told, folder = [], saved(tmp_path, tiny.tiny_model(num_hidden_layers=2))
    monkeypatch.setattr(verify, "supervisor", verify.Supervisor(frozenset([barred]), told.append))
    paths = {(name, f"cuda:{gpu}") for name in (PAGED, GRAPHS, TritonProduct.name, fusion.NAME) for gpu in (0, 1)}
    expected = (paths | {(SAMPLING, "cuda:0")}) - {barred} - also_off
    if barred[0] == TritonProduct.name:  # the next in rank takes its place
        expected.add((ON_FLOAT32_CORES.name, barred[1]))
    with spanwise.simulate("2xA40"):
        engine = TinyEngine.load(
            folder, context=64, quantize="4bit", gpus=None, device_map={"": 0, "model.layers.1": 1}
        )
        assert engine.batching.fast.in_use | kernels_in_use(engine.model) == expected
    assert (set().union(*told), told[-1]) == (expected, set())


@pytest.mark.parametrize("splits", [1, 2, 4, 8, 16, 32, 64, 128])
def test_a_kernel_that_loses_one_split_is_caught(splits, monkeypatch):
    """In bfloat16, whose tolerance is the widest."""
    run = PagedCall.run

    def losing(call):
        if call.grid(call.tile_queries)[2] != splits or len(call.query) > 1:
            return run(call)
        seen = torch.arange(call.width, device="cuda") >= call.width // max(splits, 2)
        return run(call._replace(mask=seen[None, None, None]))

    monkeypatch.setattr(PagedCall, "run", losing)
    with spanwise.simulate("A40"):
        query, pages = torch.zeros(2, 1, 16, 2, 64, dtype=torch.bfloat16, device="cuda")
        index = torch.zeros(1, 1, dtype=torch.long, device="cuda")
        call = PagedCall(query[:, :1], pages, pages, index, index[0], None, None, 1, 0, 1.0, 0.0)
        assert paged_attention._check(TRITON, call, 20_000) == f"gave wrong numbers for {128 * splits - 6} keys"


def spoil_captures(monkeypatch, rows, error, in_warmup=False):
    """Steps of these batch sizes raise in their last block, while its graph is open. Returns the sizes captured."""
    forward, captured = LlamaMLP.forward, []

    def raising(mlp, hidden):
        result = forward(mlp, hidden)
        if recorder := current_recorder.get():
            captured.append(len(hidden))
            if len(hidden) in rows and recorder.is_warmup == in_warmup:
                raise error
        return result

    monkeypatch.setattr(step_graphs, "ROWS", (1, 4, 16))
    monkeypatch.setattr(LlamaMLP, "forward", raising)
    return captured


@pytest.mark.parametrize(
    ("rows", "error", "in_warmup", "said", "order"),
    [
        (16, torch.cuda.OutOfMemoryError(), True, "there is no room beside the KV cache", [16, 1, 4]),
        (4, RuntimeError("too few registers"), False, "too few registers", [16, 4, 1]),
        (1, torch.cuda.OutOfMemoryError(), False, "had no room", [16, 4, 1]),
    ],
)
def test_a_graph_that_fails_costs_only_its_own_shape(rows, error, in_warmup, said, order, tmp_path, monkeypatch):
    captured = spoil_captures(monkeypatch, [rows], error, in_warmup)
    folder = saved(tmp_path, model := tiny.tiny_model(num_hidden_layers=1))
    with spanwise.simulate("A40") as rig:
        engine = TinyEngine.load(folder, contexts=16, context=128)
        [note] = engine.notes
        assert f"graph replay for 1 of its shapes (batch size {rows})" in note.message
        assert said in note.message
        assert [*dict.fromkeys(captured)] == order
        assert {shape.rows for shape in engine.batching.runner.graphs} == {1, 4, 16} - {rows}
        check_answers(engine, model)
        assert step_cost(engine, rig, 1)[0] <= 20


def test_when_the_largest_and_the_smallest_fail_no_other_is_tried(tmp_path, monkeypatch):
    captured = spoil_captures(monkeypatch, [1, 4, 16], RuntimeError("not in a graph"))
    folder = saved(tmp_path, model := tiny.tiny_model(num_hidden_layers=1))
    with spanwise.simulate("A40"):
        engine = TinyEngine.load(folder, contexts=16, context=128)
        [note] = engine.notes
        assert ("graph replay failed" in note.message, in_use(engine), set(captured)) == (True, {PAGED}, {1, 16})
        check_answers(engine, model)


def test_a_stage_keeps_its_other_graphs(tmp_path, monkeypatch):
    record = stage.record_step

    def failing(*arguments):
        if arguments[-1] == (16, 1):
            raise RuntimeError("too few registers")
        return record(*arguments)

    monkeypatch.setattr(stage, "record_step", failing)
    folder = saved(tmp_path, model := tiny.tiny_model(num_hidden_layers=4))
    with spanwise.simulate("2xA40") as rig:
        engine = InStages(folder, gpus=describe_gpus(), context=128)
        [note] = engine.notes
        assert "on cuda:1, graph replay for 1 of its shapes (batch size 16) failed" in note.message
        check_answers(engine, model, text(5, 40, 9, 12, 7))
        assert step_cost(engine, rig, 1, steps=6)[0] <= 40


def test_larger_graphs_leave_the_room_that_was_planned_for_one_token():
    def capture(tokens):
        pool.record(lambda ones: ones.repeat(tokens * 2**16).sum(), [torch.ones(1, device="cuda")])

    with spanwise.simulate("A40"):
        pool = GraphPool({0: 2**21}, reserve={0: 2**20})
        assert "no room" in pool.attempt(GRAPHS, 4, lambda: capture(4))
        pool.use_reserve()
        assert pool.attempt(GRAPHS, 4, lambda: capture(4)) is None


def test_enforce_eager(llama_folder):
    with spanwise.simulate("A40", ["kernel-crash", "graph-wrong"]):
        engine = TinyEngine.load(llama_folder, enforce_eager=True)
        assert (engine.notes, in_use(engine), engine.batching.runner.ranks.plan.gpus[0].graphs) == (
            [],
            set(),
            0,
        )


@pytest.mark.parametrize(("token", "cause"), [(99, "non-finite"), (999, "token-range")])
def test_the_guards_hold_in_a_graph(token, cause, tmp_path):
    model = tiny.tiny_model(num_hidden_layers=2)
    model.model.embed_tokens.weight.data[99] = torch.nan
    good, events = text(9)[0], []
    with spanwise.simulate("2xA40"):
        engine = TinyEngine.load(saved(tmp_path, model))
        sequences = engine.add(good), engine.add(as_inputs([5, 6, 7]), emit=events.append)
        append = sequences[1].state.append
        sequences[1].state.append = lambda sample: append(replace(sample, token=token))
        engine.finish()
    assert events[-1].findings[0].cause == cause
    assert sequences[0].tokens[9:] == reference(model, [good])[0].argmax(-1).tolist()


def test_a_branch_that_a_graph_has_assumed_is_checked(tmp_path, monkeypatch):
    model = tiny.tiny_model(num_hidden_layers=2)
    kind, forward = type(model.model.rotary_emb), type(model.model.rotary_emb).forward

    def stretching(rotary, hidden, position_ids):
        is_far = not hidden.is_meta and type(hidden) is torch.Tensor and bool((position_ids == 33).any())
        return forward(rotary, hidden, torch.where(position_ids == 33, 3, position_ids) if is_far else position_ids)

    monkeypatch.setattr(kind, "forward", stretching)
    prompts = text(30)
    with spanwise.simulate("A40"):
        engine = TinyEngine.load(saved(tmp_path, model))
        assert GRAPHS in in_use(engine)
        [sequence] = engine.answer(prompts, 8).sequences
    assert sequence.tokens[30:] == reference(model, prompts, 8)[0].argmax(-1).tolist()
    assert "gave NaN where the plain path doesn't" in engine.notes[0].message


def test_graphs_are_captured_again_after_the_cache_has_given_up_its_memory(tmp_path):
    folder = saved(tmp_path, model := tiny.tiny_model(num_hidden_layers=2))
    with spanwise.simulate("A40") as rig, ExitStack() as stack:
        engine = TinyEngine.load(folder)
        gc.collect()
        gc.freeze()  # as the worker does
        stack.callback(gc.unfreeze)
        alone = engine.add(text(4)[0])
        alone.uses_generate = True
        while len(alone.tokens) == 4:
            engine.step()
        assert rig.live_memory[0] <= 1.1 * engine.batching.runner.ranks.plan.gpus[0].weights
        check_answers(engine, model)
        assert step_cost(engine, rig, 1)[0] <= 20


def test_a_table_that_the_model_replaces_stays_for_the_graphs(tmp_path):
    folder = saved(tmp_path, model := tiny.tiny_model(num_hidden_layers=2))
    with spanwise.simulate("A40"):
        engine = TinyEngine.load(folder)
        rotary = engine.model.model.rotary_emb
        rotary.inv_freq = rotary.inv_freq.clone()
        check_answers(engine, model)
        assert engine.notes == []


def test_the_plan_has_room_for_the_graph_of_one_answer(tmp_path):
    folder = saved(tmp_path, tiny.tiny_model(num_hidden_layers=2, vocab_size=50_000))
    with spanwise.simulate("T4") as rig:
        [gpu] = spanwise.plan(folder, context=256).gpus
        engine = TinyEngine.load(folder, contexts=1, context=256, max_memory=gpu.needed)
        assert 0 < gpu.graphs <= gpu.activations
        assert GRAPHS in in_use(engine)
        engine.answer(text(250))
        assert rig.peak_memory[0] <= gpu.needed


@pytest.mark.transformers4
def test_cudnn_is_kept_from_a_models_attention(llama_folder, monkeypatch):
    sdpa, enabled = torch.nn.functional.scaled_dot_product_attention, set()

    def noting(query, *args, **kwargs):
        enabled.update([torch.backends.cuda.cudnn_sdp_enabled()] * query.is_cuda)
        return sdpa(query, *args, **kwargs)

    with spanwise.simulate("H100"):
        model, _ = spanwise.load(llama_folder)
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
        model.generate(tiny.prompt_ids(), **tiny.GREEDY)
    assert (enabled, torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)
