"""The engine stays within the plan on the GPUs and within bounds on the host, and reads nothing twice."""

import random
from unittest import mock

import pytest
from PIL import Image

import spanwise
import tiny
from spanwise.frontend import frontend
from spanwise.frontend.output_processor import OutputProcessor
from spanwise.worker import step_graphs
from spanwise.worker.backends import ragged
from spanwise.worker.worker import Worker
from support import random_vlms
from support.engines import TinyEngine, as_inputs
from support.tight import engine_plan, mixed_rows, run_on_tight_cards

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return random_vlms.save(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


def empty_cache(engine):
    core = engine._client._core.core
    while core.busy:
        core.step()
    core.scheduler.empty_cache()


def test_mixed_requests_on_cards_that_are_just_large_enough(hybrid):
    results, sizes = run_on_tight_cards(hybrid, mixed_rows(24, 512, pictures=2), context=512, images=2)
    assert [each["error"] for each in results if "error" in each] == []
    assert all(peak <= planned for planned, peak in sizes)


@pytest.mark.parametrize(("spare", "mixes"), [(1, False), (2.5, False), (6, True)])
def test_the_largest_steps_fit(spare, mixes, tmp_path, monkeypatch):
    """On a card with `spare` times what the plan needs. A pass that ran out of memory would only be retried."""
    monkeypatch.setattr(step_graphs, "ROWS", (1, 4))
    sizes = {"num_hidden_layers": 2, "vocab_size": 4096, "intermediate_size": 512, "max_position_embeddings": 512}
    folder, chance = tiny.save(tmp_path, tiny.tiny_model(**sizes)), random.Random(0)
    with spanwise.simulate("A40"):
        [planned] = engine_plan(folder, context=512).gpus
    with spanwise.simulate(f"A40:{int(planned.needed * spare) * 8 // 7 // 1024 + 2}KiB") as rig:
        [planned], engine = engine_plan(folder, context=512).gpus, TinyEngine.load(folder, 16, context=512)
        for length in [*chance.choices([2, 5, 9], k=24), 400, *chance.choices([3, 8, 60], k=24)]:
            prompt = as_inputs(chance.choices(range(4, 250), k=length))
            engine.add(prompt, 6, echo=length == 60, logprobs=20, top_p=0.9, repetition_penalty=1.1, ignore_eos=True)
        with mock.patch.object(ragged, "_joined", wraps=ragged._joined) as joins:
            while engine.core.busy:
                assert all(not each.retry and each.ending in (None, "length") for each in engine.core.step())
        assert rig.peak_memory[0] <= planned.available
    assert engine.batching.budget.passes.mixes == joins.called == mixes
    assert spare == 1 or engine.batching.budget.size.pages[None] == 16 * 512 // 16  # mixing takes nothing from it


def test_the_cache_is_there_before_the_first_request(llama_folder):
    with spanwise.simulate("T4") as rig, spanwise.Engine(llama_folder) as engine:
        ready = rig.live_memory[0]
        [planned] = engine_plan(llama_folder).gpus
        assert ready >= planned.weights + 15 * planned.cache
        engine.generate(["A"], max_tokens=2)
        assert rig.live_memory[0] == ready


def test_waiting_pictures_take_bounded_memory_and_are_read_once(hybrid, monkeypatch):
    add, waiting, towers = Worker.add, [], []
    monkeypatch.setattr(
        Worker, "add", lambda self, generation: waiting.append(generation.prompt.nbytes) or add(self, generation)
    )
    rows = [{"prompt": "What?", "images": [Image.new("RGB", (256, 256), (shade, 0, 0))]} for shade in (0, 99, 250)]
    settings = {"n": 4, "temperature": 0, "max_tokens": 2, "logprobs": True}
    with spanwise.Engine(hybrid, device_map="cpu", context=512) as engine:
        tower = engine._client._core.worker.batching.runner.model.model.visual
        tower.register_forward_hook(lambda *_: towers.append(1))
        monkeypatch.setattr(frontend, "WAITING_PIXELS", 2**21)
        unloaded = engine.generate(rows, **settings)
        assert ([size > 2**20 for size in waiting[::4]], len(towers)) == ([True, False, False], 3)
        empty_cache(engine)
        [kept] = engine.generate(rows[2:], **settings)
    logprobs = [each["choices"][0]["logprobs"]["content"][0]["logprob"] for each in (*unloaded, kept)]
    assert logprobs[3] == pytest.approx(logprobs[2], abs=1e-4) != logprobs[0]


def test_a_prompt_of_the_whole_advertised_context(tmp_path):
    folder = tiny.save(tmp_path, tiny.tiny_model(num_hidden_layers=2, hidden_size=64, max_position_embeddings=8192))
    with spanwise.simulate("T4:24MiB") as rig:
        plan = engine_plan(folder, quantize="8bit")
        assert 4096 < plan.longest_context < 8192
        with spanwise.Engine(folder, quantize="8bit") as engine:
            long, short = engine.generate(["A" * (plan.longest_context - 22), "B"], max_tokens=2, temperature=0)
        assert rig.peak_memory[0] <= plan.gpus[0].available
    assert (long["usage"]["prompt_tokens"], "answer" in short) == (plan.longest_context - 4, True)


def test_a_hybrid_reuses_a_question_whose_answer_comes_back_changed(hybrid, red_circle, monkeypatch):
    start, cached = OutputProcessor.start, []
    monkeypatch.setattr(OutputProcessor, "start", lambda self, tokens: cached.append(tokens) or start(self, tokens))
    question = {
        "role": "user",
        "content": [tiny.picture_part(red_circle.read_bytes()), {"type": "text", "text": "What is this shape?"}],
    }
    follow_up = {
        "messages": [question, {"role": "assistant", "content": "A circle."}, {"role": "user", "content": "Why?"}]
    }
    settings = {"temperature": 0, "max_tokens": 3}
    with spanwise.Engine(hybrid, device_map="cpu", context=512) as engine:
        [fresh] = engine.generate([follow_up], **settings)
        empty_cache(engine)
        [first], [second] = (engine.generate([row], **settings) for row in ({"messages": [question]}, follow_up))
    opening = 4  # <|im_start|>, two for "assistant", and a line end
    assert cached[-1] == first["usage"]["prompt_tokens"] - opening
    assert second["answer"] == fresh["answer"]
