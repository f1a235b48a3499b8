"""A sample of the sweep in benchmarks/architectures.py."""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

import spanwise
from support import splitting
from support.shrunken import build

TEXT = [
    "llama",
    "gpt2",  # a tied head and a learned position table
    "openai-gpt",  # no cache
    "biogpt",
    "cpmant",
    "bert",
    "gemma3n_text",  # keys and values shared between layers
    "gemma4_text",
    "deepseek_v4",
    "qwen4_moe_text",
    "kolibri1",  # a product that only CUDA has
    "gpt_oss",  # experts, and sliding windows
    "jamba",  # state-space layers between attention
    "zamba2",  # weights tied across blocks
    "rwkv",  # one state that every block writes to
    "hrm_text",  # blocks that run several times
]
VISION = [
    "llava",
    "qwen3_vl",  # image features added between blocks
    "mllama",  # cross-attention
    "idefics3",
    "got_ocr2",
    "gemma4",
]
SEQ2SEQ = ["t5", "bart"]
SAMPLE = [
    (name, group) for group, names in {"text": TEXT, "vision": VISION, "seq2seq": SEQ2SEQ}.items() for name in names
]


@pytest.mark.parametrize("name", ["biogpt", "cpmant", "idefics3"])
def test_the_stock_map_fails_on_healthy_links(name):
    model, inputs = build(name)
    expected = splitting.reference(model, inputs)
    with pytest.raises(RuntimeError, match="same device"):
        splitting.check_stock(model, inputs, expected)


@pytest.mark.parametrize(("name", "group"), SAMPLE)
def test_a_split_model_gives_the_cpus_logits(machine, name, group):
    model, inputs = build(name, group)
    expected = splitting.reference(model, inputs)
    assert splitting.generate in dict(expected)
    gpus = len(machine.devices)
    for make_map in (splitting.even_map, splitting.uneven_map):
        placed = splitting.split(model, make_map(model, gpus))
        assert len({weight.device for weight in placed.parameters()}) >= min(gpus, 4)
        splitting.assert_same(placed, inputs, expected, "cuda:0", machine.tolerance)


def test_the_command_fails_when_a_transfer_is_wrong(monkeypatch, capsys):
    main = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "architectures.py")["main"]
    monkeypatch.setattr("sys.argv", ["architectures.py", "llama", "--no-stock"])
    assert main() == 0
    for module in ("hardware.transfers", "patches.tensor_copies"):
        monkeypatch.setattr(f"spanwise.{module}.staged_for", lambda value, device: value)
    assert main() == 1
    assert "llama: Spanwise FAILS" in capsys.readouterr().out


@pytest.mark.slow
def test_flan_t5_answers_with_the_cpus_tokens(machine, caplog):
    model, tokenizer = spanwise.load("google/flan-t5-small", gpus="all", dtype="float32")
    assert "where the plan has" not in caplog.text  # its head has been counted
    inputs = tokenizer("Answer the question. What is the capital of France?", return_tensors="pt")
    on_cpu = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small", dtype=torch.float32, use_kernels=False)
    for beams in (1, 3):
        tokens = model.generate(**inputs, max_new_tokens=12, num_beams=beams)
        assert tokens.tolist() == on_cpu.generate(**inputs, max_new_tokens=12, num_beams=beams).tolist()
    assert tokenizer.decode(tokens[0], skip_special_tokens=True)
    assert len({weight.device for weight in model.parameters()}) >= min(len(machine.devices), 2)
