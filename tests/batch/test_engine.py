from dataclasses import replace
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
import torch
from PIL import Image

import spanwise
import tiny
from spanwise.batch.media import load_image
from spanwise.batch.python_rows import row_from
from spanwise.frontend.images import decode_image
from spanwise.frontend.input_processor import InputProcessor
from spanwise.llm_engine import LLMEngine

pytestmark = pytest.mark.transformers4


def greedy(question, count):
    tokenizer = tiny.byte_tokenizer()
    text = tokenizer.apply_chat_template([{"role": "user", "content": question}], tokenize=False)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    tokens = tiny.tiny_model().generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def test_results_come_in_the_rows_order_and_closing_frees_the_gpus(llama_folder):
    rows = ["A", {"id": 7, "prompt": "B", "max_tokens": 2}, {"question": "C"}, {"prompt": "D" * 300}, "E"]
    with spanwise.simulate("2xT4", ["peer-zeros"]) as rig:
        with spanwise.Engine(llama_folder, gpus="all") as engine:
            results = engine.generate(iter(rows), max_completion_tokens=6, temperature=0)
        assert (rig.peer_copies, rig.live_memory) == (0, {0: 0, 1: 0})
    assert [each.get("answer") for each in results] == [greedy("A", 6), greedy("B", 2), None, None, greedy("E", 6)]
    assert (results[1]["id"], results[3]["error"]["cause"]) == (7, "context-overflow")
    assert (results[0]["model"], results[0]["settings"]["temperature"]) == (str(llama_folder), 0)
    with pytest.raises(spanwise.SpanwiseError, match="closed"):
        engine.generate(["A"])


@pytest.fixture
def engine(llama_folder):
    with spanwise.Engine(llama_folder, device_map="cpu") as engine:
        yield engine


@pytest.mark.parametrize(
    ("rows", "settings", "said"),
    [
        ("Hi", {}, "in a list"),
        (SimpleNamespace(columns=["prompt"]), {}, "to_dict"),
        (["Hi"], {"temprature": 0}, "temperature"),
        (["Hi"], {"temperature": -1}, "temperature"),
        (["Hi"], {"tools": [print]}, "tools"),
    ],
)
def test_a_mistake_in_the_call_is_named(engine, rows, settings, said):
    with pytest.raises(spanwise.SpanwiseError, match=said):
        engine.generate(rows, **settings)


def test_values_that_scripts_have(engine):
    plain = {"messages": [{"role": "system", "content": "Own"}, {"role": "user", "content": "A"}]}
    own = {0: 1, "meta": {1: 1, "day": date(2020, 1, 1)}, "system": float("nan"), "logit_bias": {70: np.float32(0)}}
    first, second, neither = engine.generate([plain, plain | own, None], system="Other", max_tokens=np.int64(3))
    assert (first["answer"], first["usage"]) == (second["answer"], second["usage"])
    assert first["usage"] == engine.generate([plain], max_tokens=3)[0]["usage"]
    assert "NoneType" in neither["error"]["message"]


def test_columns_are_named_once_and_a_keyword_has_its_flag_s_range(engine, caplog):
    rows = [{"prompt": "A", "temperature": 25, "city": "Lima"}, {"prompt": "A", "video": Path("a.mp4")}, "A"]
    for _ in range(2):
        warm, filmed, plain = engine.generate(rows, temperature=5, max_tokens=8, seed=0)
    assert ("rename" in warm["error"]["fix"], "video" in filmed["error"]["message"]) == (True, True)
    assert plain["answer"] != engine.generate(["A"], temperature=0, max_tokens=8)[0]["answer"]
    assert caplog.text.count("columns used as settings: temperature\n") == 1
    assert "columns not used: city, video" in caplog.text


def test_a_picture_as_a_path_as_bytes_and_from_pillow(red_circle):
    pictures = [red_circle, red_circle.read_bytes(), Image.open(red_circle)]
    names = row_from(1, {"images": pictures}, {}).fields["images"]
    assert {decode_image(load_image(Path(), name)).tobytes() for name in names} == {pictures[2].tobytes()}


def test_a_row_fails_if_the_model_leaves_out_a_picture(engine, monkeypatch):
    process = InputProcessor.process
    monkeypatch.setattr(InputProcessor, "process", lambda *args: replace(process(*args), dropped_images=1))
    assert engine.generate(["A"], max_tokens=1)[0]["error"]["cause"] == "image"


def test_it_goes_on_after_an_interrupt(engine, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("spanwise.worker.sampler.start_sampling", interrupt)
        engine.generate(["A", "B"])
    assert engine.generate(["A"], max_tokens=4, temperature=0)[0]["answer"] == greedy("A", 4)
    assert torch.is_grad_enabled()


def test_the_choices_of_a_row_share_one_prompt(engine, monkeypatch):
    process, calls = InputProcessor.process, []
    monkeypatch.setattr(InputProcessor, "process", lambda *args: calls.append(args) or process(*args))
    [result] = engine.generate(["A"], n=16, temperature=1, seed=0, max_tokens=8)
    assert (len(calls), len({choice["message"]["content"] for choice in result["choices"]})) == (1, 16)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": "A", "chat_template_kwargs": nested(200)}, "nested more than 64"),
        ({"prompt": "A", "chat_template_kwargs": {"documents": ["word"] * 10**5}}, "characters"),
        ({"prompt": "A" * 30 * 2**20}, "characters"),
        ({"messages": [{"role": "user", "content": ""}] * 300}, "300 messages"),
        (
            {"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "[" * 99 + "]" * 99}}]},
            "nested",
        ),
    ],
    ids=["nesting", "arguments", "text", "messages", "tool call"],
)
def test_what_is_too_large_never_reaches_the_core(engine, monkeypatch, row, said):
    monkeypatch.delattr(LLMEngine, "add_request")
    assert said in engine.generate([row])[0]["error"]["message"]


def test_a_response_format_is_a_pydantic_class_or_a_requests_and_never_ignored(engine):
    class Tide(pydantic.BaseModel, extra="forbid"):
        is_high: bool

    formats = (Tide, "json_object", '{"type": "json_object"')
    results = engine.generate([{"prompt": "Hi", "response_format": each} for each in formats], max_tokens=40)
    assert isinstance(Tide.model_validate_json(results[0]["answer"]).is_high, bool)
    assert [each["error"]["message"].split(":")[0] for each in results[1:]] == ["response_format"] * 2
