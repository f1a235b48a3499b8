"""Every remedy is applied to a fresh plan, and "nothing fits" is checked by trying every combination."""

import itertools
import json
import random
import shutil

import pytest
from huggingface_hub import snapshot_download
from typer.testing import CliRunner

import spanwise
import tiny
from spanwise.cli import app
from spanwise.hardware.cards import parse_cards
from spanwise.utils.units import GiB

SMALL = {
    "model_type": "llama",
    "torch_dtype": "float32",
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "vocab_size": 2000,
    "max_position_embeddings": 512,
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    (folder / "config.json").write_text(json.dumps(SMALL))
    return folder


def plan(folder, cards, **options):
    with spanwise.simulate(",".join(cards)):
        return spanwise.plan(folder, **options)


def check_remedies(folder, cards, options):
    made = plan(folder, cards, **options)
    for remedy in made.remedies:
        largest = max(cards, key=lambda card: parse_cards(card)[0].memory)
        applied = plan(folder, cards + [largest] * len(remedy.new_gpus), **options | remedy.options)
        assert applied.fits, remedy
        assert remedy.text in made.findings[0].fix
    return made


@pytest.mark.parametrize("seed", range(6))
def test_each_remedy_fits_and_none_is_missed(small, seed):
    choose = random.Random(seed).choice
    sizes = [(3, 4), (6, 7), (9, 12), (16, 24)][seed % 4]
    cards = [f"{choose(['T4', 'RTX3090'])}:{choose(sizes)}MiB" for _ in range(choose([1, 2]))]
    options = {"context": choose([None, 300, 2000]), "batch": choose([1, 3]), "gpus": choose([None, "all", [0]])}
    options |= choose([{}, {"max_memory": {0: "1GiB", 1: "1GiB", "cpu": "4MiB"}}])
    made = check_remedies(small, cards, options)
    assert not made.fits
    assert all(remedy.options.get("context", 0) <= 512 for remedy in made.remedies)
    assert ("nothing fits" in made.findings[0].fix) == (not made.remedies)
    if all(remedy.new_gpus for remedy in made.remedies):
        least = options | {"context": 128, "batch": 1, "gpus": None, "offload": True}
        for dtype, quantize in itertools.product(("float32", "float16"), (None, "8bit", "4bit")):
            assert not plan(small, cards, **least, dtype=dtype, quantize=quantize).fits


def test_changes_are_combined_and_ranked(small):
    made = check_remedies(small, ["RTX3090:42MiB"], {})
    assert made.remedies[0].options.keys() == {"dtype", "context"}
    assert {name for remedy in made.remedies[3:] for name in remedy.new_gpus} == {"NVIDIA GeForce RTX 3090"}
    assert "What takes the memory: weights" in made.findings[0].message


def test_a_device_map_that_does_not_fit(small):
    made = check_remedies(small, ["RTX3090:40MiB", "RTX3090:100MiB"], {"device_map": {"": 0}})
    assert (made.remedies[0].text, made.remedies[0].options) == ("no device map", {"device_map": None})


def test_a_full_gpu_is_not_the_main_device(small):
    cards, limits = ["RTX3090"] * 4, {0: 1, 1: "45MiB", 2: "45MiB", 3: "45MiB"}
    for options in ({}, {"gpus": "all", "offload": True}):
        made = plan(small, cards, max_memory=limits, **options)
        assert (made.fits, [gpu.index for gpu in made.gpus]) == (True, [1, 2, 3])
    fixed = check_remedies(small, cards, {"gpus": [0, 1, 2, 3], "max_memory": limits})
    assert fixed.remedies[0].options == {"gpus": [1, 2, 3]}


def test_a_full_gpu_is_not_charged_for_merging_experts(tmp_path):
    folder = tiny.save(tmp_path, tiny.tiny_model("mixtral"))
    made = plan(folder, ["RTX3090"] * 2, gpus="all", max_memory={0: 1, 1: "1GiB"})
    assert (made.fits, [gpu.index for gpu in made.gpus]) == (True, [1])


def test_an_idle_gpu_is_offered_and_none_to_buy(small):
    made = check_remedies(small, ["RTX3090"] * 2, {"max_memory": {0: "60MiB"}, "context": 9999})
    assert made.remedies[0].options == {"context": 512, "gpus": [1, 0]}
    assert not any(remedy.new_gpus for remedy in made.remedies)
    assert "--max-memory" in made.findings[0].message


def test_a_damaged_tokenizer_brings_no_verdict_on_memory(llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    whole = plan(folder, ["T4"])
    (folder / "tokenizer.json").write_text("{")
    damaged = plan(folder, ["T4"])
    assert damaged.gpus == whole.gpus
    assert [finding.cause for finding in damaged.findings] == ["checkpoint-damaged"]


@pytest.mark.slow
def test_fewer_pictures_and_a_context_between_two_that_do_not_fit(tmp_path):
    snapshot_download(tiny.SMOLVLM, local_dir=tmp_path, allow_patterns=["*.json", "*.txt"])
    settings = json.loads((tmp_path / "preprocessor_config.json").read_text())
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | {"size": {"longest_edge": 1024}}))
    cards, options = ["RTX4090:2GiB"], {"images": 4, "dtype": "float32"}
    offered = [remedy.options for remedy in plan(tmp_path, cards, **options).remedies]
    assert {"images": 1} in offered or {"images": 2} in offered
    assert any(each.keys() == {"context"} for each in offered)
    assert not plan(tmp_path, cards, **options, context=128).fits


def test_cards_that_this_pytorch_cannot_use_are_planned_for(small):
    printed = json.loads(CliRunner().invoke(app, ["plan", str(small), "--simulate", "4x Tesla P40", "--json"]).stdout)
    assert [gpu["name"] for gpu in printed["gpus"]] == ["Tesla P40"]
    [note] = [each for each in printed["findings"] if each["cause"] == "arch-unsupported"]
    assert (note["severity"], "cu126" in note["fix"]) == ("note", True)


@pytest.mark.parametrize(
    ("name", "gigabytes", "capability"),
    [
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 16, (8, 9)),
        ("rtx2060super", 8, (7, 5)),
        ("RTX 4060 Ti 8GB", 8, (8, 9)),
        ("3090", 24, (8, 6)),
        ("NVIDIA RTX 6000 Ada Generation", 48, (8, 9)),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 96, (12, 0)),
        ("A4000", 16, (8, 6)),
        ("NVIDIA A800-SXM4-80GB", 80, (8, 0)),
        ("NVIDIA H100 PCIe", 80, (9, 0)),
        ("Tesla V100-SXM2-16GB", 16, (7, 0)),
        ("a10040gb", 40, (8, 0)),
        ("L40S 48GB", 45, (8, 9)),
        ("1080Ti", 11, (6, 1)),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 16, (8, 9)),
        ("A10G", 22, (8, 6)),
        ("NVIDIA GB10", 122, (12, 1)),
    ],
)
def test_names_of_cards(name, gigabytes, capability):
    first, second = parse_cards(f"2x{name}")
    assert (round(first.memory / GiB), second.capability) == (gigabytes, capability)
