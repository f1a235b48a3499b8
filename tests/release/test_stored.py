"""What a release wrote opens whole. Each folder beside these tests was written by the commit that names it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import spanwise
import tiny
from release.pickled import Stack
from spanwise.cli import app
from spanwise.cli.saved_chat import load_chat
from spanwise.frontend.images import decode_image
from spanwise.utils.versions import TRANSFORMERS_5
from support.servers import running

pytestmark = pytest.mark.transformers4

RELEASE = Path(__file__).with_name("919b184")
PACKED = Path(__file__).with_name("0411e12")
NEEDS_5 = pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4.48 lacks its architecture")


def stored(name):
    return json.loads((RELEASE / name).read_text("utf-8"))


@pytest.mark.slow
def test_a_saved_chat_goes_on(llama_folder, tmp_path):
    typed = f"/load {RELEASE / 'chat.json'}\nAnd then?\n/save {tmp_path / 'longer.json'}\n"
    assert tiny.spanwise_command("chat", llama_folder, "--max-new-tokens", "2", stdin=typed).returncode == 0
    *before, question, _ = json.loads((tmp_path / "longer.json").read_text("utf-8"))["messages"]
    assert (before, question["text"]) == (stored("chat.json")["messages"], "And then?")


def test_a_saved_chat_keeps_its_picture():
    question, answer = load_chat(RELEASE / "chat-picture.json")
    assert [decode_image(image).getpixel((0, 0)) for image in question.images] == [(255, 0, 0)]
    assert (question.text, answer.text) == ("What is this?", "Red.")


@pytest.mark.slow
def test_the_launches_of_a_state_file_come_back(llama_folder, tmp_path):
    shutil.copytree(llama_folder, tmp_path / "acme" / "tiny")
    shutil.copy(RELEASE / "state.json", tmp_path / ".spanwise-state.json")
    with running("--models-dir", tmp_path, "--simulate", "2xT4") as server:
        entry = server.settled("acme--tiny")
    assert (entry["status"], entry["placement"], entry["context"]) == ("ready", "float16 on GPU 1, 0", 200)
    assert entry["settings"] == stored("state.json")["launches"][0]["settings"]


@pytest.mark.slow
def test_a_half_finished_batch_is_finished(llama_folder, tmp_path):
    def by_line(path):
        return sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda record: record["line"])

    output = Path(shutil.copy(RELEASE / "batch-killed.jsonl", tmp_path))
    whole_lines = output.read_bytes().rpartition(b"\n")[0]
    run = tiny.spanwise_command("batch", llama_folder, RELEASE / "batch-in.jsonl", "-o", output, "--temperature", "0")
    assert run.returncode == 0, run.stderr
    assert output.read_bytes().startswith(whole_lines)
    for record, released in zip(by_line(output), by_line(RELEASE / "batch-whole.jsonl"), strict=True):
        assert record.keys() >= released.keys()
        assert [record[name] for name in ("line", "digest", "id")] == [released[n] for n in ("line", "digest", "id")]
        assert record.get("usage", {}).get("prompt_tokens") == released.get("usage", {}).get("prompt_tokens")


def test_a_plan_is_a_device_map(llama_folder):
    flags = ["--simulate", "2xT4", "--device-map", str(RELEASE / "plan.json"), "--json"]
    plan = json.loads(CliRunner().invoke(app, ["plan", str(llama_folder), *flags]).stdout)
    assert (plan["device_map"], plan["findings"]) == (stored("plan.json")["device_map"], [])


def test_a_split_model_that_was_pickled_whole():
    hidden = torch.rand(3, 2)
    with spanwise.simulate("2xT4", ["peer-zeros"]) as rig:
        model = torch.load(RELEASE / "split.pt", weights_only=False)
        assert {weight.device.index for weight in model.cuda().parameters()} == {0, 1}
        assert model.get_compiled_call(None) is model
        for _ in range(2):
            assert torch.equal(model(hidden), Stack()(hidden))
        assert torch.equal(model.cpu()(hidden), Stack()(hidden))
        assert rig.peer_copies == 0


def test_a_model_on_one_gpu_that_was_pickled_whole():
    hidden = torch.rand(3, 2)
    with spanwise.simulate("2xT4", ["peer-zeros"]):
        model = torch.load(RELEASE / "whole.pt", weights_only=False)
        assert torch.equal(model(hidden), Stack()(hidden))
        assert torch.equal(spanwise.place(model, "all")(hidden), Stack()(hidden))


@pytest.mark.parametrize("name", ["packed-dense", pytest.param("packed-experts", marks=NEEDS_5)])
@torch.no_grad()
def test_a_packed_folder_gives_the_logits_that_it_was_saved_with(name):
    with spanwise.simulate("2xT4", ["peer-zeros"]):
        model, _ = spanwise.load(PACKED / name, dtype="float32", enforce_eager=True)
        logits = model(torch.tensor([[3, 5, 7, 11]])).logits
    torch.testing.assert_close(logits, load_file(PACKED / "packed-logits.safetensors")[name], rtol=1e-4, atol=1e-4)
