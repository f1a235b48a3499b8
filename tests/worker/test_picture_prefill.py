"""Pictures are prefilled one at a time, with the text around them in chunks, and get the logits of `generate()`."""

import io

import pytest
import torch
from PIL import Image

import spanwise
from spanwise.config import SamplingParams
from spanwise.engine import scheduler
from spanwise.engine.batch import PAGE_SIZE
from spanwise.engine.request import Media, Message, Request
from spanwise.worker.positions import Positions
from support import random_vlms, shrunken
from support.engines import TinyEngine, reference, text
from support.llm_engines import answers_to, started
from support.pictures import illustrated, other_picture

BEFORE, BETWEEN, AFTER = [*range(10, 45)], [*range(50, 75)], [7, 8, 9]


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 13)
    monkeypatch.setattr(scheduler, "IDLE_PREFILL_CHUNK", 20)


def in_two_tiles(inputs, placeholder):
    ids = inputs["input_ids"]
    middle = int((ids[0] == placeholder).nonzero()[2])
    return inputs | {"input_ids": torch.cat([ids[:, :middle], torch.tensor([[5, 6]]), ids[:, middle:]], dim=1)}


def check(model, picture, **options):
    placeholder, other = model.config.image_token_id, other_picture(picture)
    pairs = (picture, other), (picture, picture), (other, picture)
    prompts = [illustrated(placeholder, BEFORE, first, BETWEEN, second, AFTER) for first, second in pairs]
    expected, engine = reference(model, prompts, 3), TinyEngine.of(model, 256, picture=picture, **options)
    encode, encoded = model.base_model.get_image_features, []
    model.base_model.get_image_features = lambda *args, **kwargs: encoded.append(1) or encode(*args, **kwargs)
    answers = engine.answer(prompts, 3, staggered=False)
    torch.testing.assert_close(answers.logits, expected, rtol=1e-3, atol=1e-3)
    first, second = prompts[0].pictures
    assert [each.cached_tokens for each in answers.sequences] == [0, second.start, first.start]
    assert (engine.notes, answers.alone, len(encoded)) == ([], set(), 5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {}),  # multimodal positions, in a hybrid
        ("qwen3_5_moe", {}),
        ("qwen3_vl", {}),  # deepstack
        ("qwen2_5_vl", {}),
        ("gemma3", {}),  # a picture's tokens see each other, and windows
        ("gemma4", {"use_bidirectional_attention": "vision"}),
        ("llava", {}),
        ("internvl", {}),
        ("mistral3", {}),
        ("smolvlm", {}),
    ],
)
def test_a_prompt_is_reused_up_to_the_first_picture_that_differs(family, settings):
    model, picture = shrunken.build(family, **settings)
    check(model, in_two_tiles(picture, model.config.image_token_id) if family in ("mistral3", "smolvlm") else picture)


def test_a_picture_whose_tokens_see_each_other_in_the_paged_kernel():
    model, picture = shrunken.build("gemma3")
    with spanwise.simulate("2xA40", ["peer-zeros"]):
        check(model, picture)


def test_a_model_that_fails_the_trial_prefills_up_to_its_last_picture_at_once(monkeypatch):
    monkeypatch.setattr(Positions, "ids", lambda self, start, stop: torch.arange(start, stop)[None])
    model, picture = shrunken.build("qwen3_vl")
    prompts = [illustrated(model.config.image_token_id, BEFORE, picture, BETWEEN, picture, AFTER), *text(9)]
    expected, engine = reference(model, prompts, 3), TinyEngine.of(model, picture=picture)
    answers = engine.answer(prompts, 3)
    torch.testing.assert_close(answers.logits, expected, rtol=1e-3, atol=1e-3)
    assert "can't be prefilled one at a time" in engine.notes[0].message
    assert ([span.start for span in answers.sequences[0].spans], answers.alone) == ([0], set())


def screenshot(colour, size):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return Media("image", file.getvalue())


def test_a_conversation_gains_a_picture_at_each_turn(tmp_path):
    folder = random_vlms.save(tmp_path, "qwen3_5", random_vlms.SMALL | {"hidden_size": 32})
    engine, (model, _) = started(folder, context=512, images=3), spanwise.load(folder, device_map="cpu")
    messages, reused, lengths = (), [], [0]
    for picture in (screenshot("red", (96, 64)), screenshot("blue", (64, 160)), screenshot("green", (128, 128))):
        messages += (Message("user", ("Here is the screen. " * 4, picture, "What now?")),)
        request = Request(messages, SamplingParams(2, temperature=0, logprobs=0))
        [answer], prompt = answers_to(engine, [request]), engine._input_processor.process(request, None)
        [expected] = reference(model, [prompt], 2)
        assert answer.logprobs == pytest.approx(expected.log_softmax(-1).amax(-1).tolist(), abs=1e-3)
        reused.append(answer.ending.cached_tokens)
        lengths.append(prompt.turn_end // PAGE_SIZE * PAGE_SIZE)  # as it is reported
    assert reused == lengths[:-1]
