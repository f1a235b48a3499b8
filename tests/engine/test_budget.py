"""The engine stays within the plan on the GPUs and within bounds on the host, and reads nothing twice."""

import pytest
from PIL import Image

import spanwise
import tiny
from spanwise.frontend import frontend as intake
from spanwise.worker.worker import EngineLoop
from support import random_vlms
from support.tight import mixed_rows, run_on_tight_cards

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return random_vlms.save(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


def test_mixed_requests_on_cards_that_are_just_large_enough(hybrid):
    results, sizes = run_on_tight_cards(hybrid, mixed_rows(24, 512, pictures=2), context=512, images=2)
    assert [each["error"] for each in results if "error" in each] == []
    assert all(peak <= planned for planned, peak in sizes)


def test_the_cache_is_there_before_the_first_request(llama_folder):
    with spanwise.simulate("T4") as rig, spanwise.Engine(llama_folder) as engine:
        ready = rig.live_memory[0]
        assert ready >= spanwise.plan(llama_folder).gpus[0].weights + 16 * spanwise.plan(llama_folder).gpus[0].cache
        engine.generate(["A"], max_tokens=2)
        assert rig.live_memory[0] == ready


def test_waiting_pictures_take_bounded_memory_and_are_read_once(hybrid, monkeypatch):
    add, waiting, towers = EngineLoop.add, [], []
    monkeypatch.setattr(
        EngineLoop, "add", lambda self, sequence: waiting.append(sequence.prompt.nbytes) or add(self, sequence)
    )
    rows = [{"prompt": "What?", "images": [Image.new("RGB", (256, 256), (shade, 0, 0))]} for shade in (0, 99, 250)]
    settings = {"n": 4, "temperature": 0, "max_tokens": 2, "logprobs": True}
    with spanwise.Engine(hybrid, device_map="cpu", context=512) as engine:
        tower = engine._client._core.loop.batching.runner.model.model.visual
        tower.register_forward_hook(lambda *_: towers.append(1))
        monkeypatch.setattr(intake, "WAITING_PIXELS", 2**21)
        unloaded = engine.generate(rows, **settings)
        assert ([size > 2**20 for size in waiting[::4]], len(towers)) == ([True, False, False], 3)
        engine._client._core.loop.scheduler.empty_cache()
        [kept] = engine.generate(rows[2:], **settings)
    logprobs = [each["choices"][0]["logprobs"]["content"][0]["logprob"] for each in (*unloaded, kept)]
    assert logprobs[3] == pytest.approx(logprobs[2], abs=1e-4) != logprobs[0]


def test_a_prompt_of_the_whole_advertised_context(tmp_path):
    folder = tiny.save(tmp_path, tiny.tiny_model(num_hidden_layers=2, hidden_size=64, max_position_embeddings=8192))
    with spanwise.simulate("T4:16MiB") as rig:
        plan = spanwise.plan(folder, quantize="8bit")
        assert 4096 < plan.longest_context < 8192
        with spanwise.Engine(folder, quantize="8bit") as engine:
            long, short = engine.generate(["A" * (plan.longest_context - 22), "B"], max_tokens=2, temperature=0)
        assert rig.peak_memory[0] <= plan.gpus[0].available
    assert (long["usage"]["prompt_tokens"], "answer" in short) == (plan.longest_context - 4, True)


def test_a_hybrid_reuses_a_question_whose_answer_comes_back_changed(hybrid, red_circle, monkeypatch):
    add, sequences = EngineLoop.add, []
    monkeypatch.setattr(EngineLoop, "add", lambda self, sequence: sequences.append(sequence) or add(self, sequence))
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
        engine._client._core.loop.scheduler.empty_cache()
        [first], [second] = (engine.generate([row], **settings) for row in ({"messages": [question]}, follow_up))
    opening = 4  # <|im_start|>, two for "assistant", and a line end
    assert sequences[-1].cached_tokens == first["usage"]["prompt_tokens"] - opening
    assert second["answer"] == fresh["answer"]
