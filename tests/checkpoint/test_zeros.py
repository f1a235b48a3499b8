"""The zeros of an interrupted download are found, and weights that are meant to be zero are left alone."""

import os

import pytest
import torch

import spanwise
import tiny

pytestmark = pytest.mark.transformers4


def findings(folder):
    return spanwise.plan(folder, device_map="cpu").findings


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("start", "stop"), [(0.1, 1), (0.5, 1), (0.83, 1), (0.99, 1), (0.31, 0.4)])
def test_a_stretch_of_zeros(tmp_path, dtype, start, stop):
    path = tiny.save(tmp_path, tiny.tiny_model(hidden_size=256).to(dtype)) / "model.safetensors"
    data = bytearray(path.read_bytes())
    start, stop = int(len(data) * start) // 4096 * 4096, int(len(data) * stop)
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)
    [finding] = findings(tmp_path)
    assert (finding.cause, finding.severity) == ("checkpoint-damaged", "error")
    assert "model.safetensors" in finding.message


@pytest.mark.parametrize("rows", [1, 4, 64])
def test_a_tail_of_whole_rows(tmp_path, rows):
    path = tiny.save(tmp_path, tiny.tiny_model(hidden_size=256)) / "model.safetensors"
    path.write_bytes(path.read_bytes()[: -1024 * rows] + bytes(1024 * rows))
    assert "zeros in place of weights" in findings(tmp_path)[0].message


def test_a_shard_that_ends_in_a_layer_s_matrix(tmp_path):
    path = sorted(tiny.save(tmp_path, tiny.tiny_model(hidden_size=256), max_shard_size="200KB").glob("model-*"))[2]
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    assert "zeros in place of weights" in findings(tmp_path)[0].message


def prune(weight):
    weight[weight.abs() < 0.3] = 0


def sparse_beside_dense(weight):
    weight[80:120] = 0
    weight[100] = 1
    weight[[99, 101], 128] = 2


MEANT = {
    "sparse rows beside a dense one": lambda model: sparse_beside_dense(model.lm_head.weight),
    "padding rows": lambda model: model.lm_head.weight[200:].zero_(),
    "a block that starts as the identity": lambda model: model.model.layers[-1].self_attn.o_proj.weight.zero_(),
    "norms": lambda model: [weight.zero_() for weight in model.parameters() if weight.dim() == 1],
    "pruned weights": lambda model: [prune(weight) for weight in model.parameters()],
    "pruned heads": lambda model: [layer.self_attn.o_proj.weight[:, 64:].zero_() for layer in model.model.layers],
}


@pytest.mark.parametrize("zeros", MEANT)
@torch.no_grad()
def test_zeros_that_are_meant(tmp_path, zeros):
    model = tiny.tiny_model(hidden_size=256, attention_bias=True)
    MEANT[zeros](model)
    assert findings(tiny.save(tmp_path, model, max_shard_size="200KB")) == ()


def zero(path, start, stop):
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)


def offset_of(path, weight):
    return path.read_bytes().index(weight.detach().numpy().tobytes())


@pytest.mark.parametrize("case", ["a short hole", "from a row into another", "whole tensors"])
def test_zeros_in_the_middle(tmp_path, case):
    model = tiny.tiny_model(hidden_size=256)
    path, layers = tiny.save(tmp_path, model) / "model.safetensors", model.model.layers
    matrix, norm = offset_of(path, layers[2].mlp.up_proj.weight), offset_of(path, layers[2].self_attn.k_proj.weight)
    spans = {"a short hole": (matrix + 500, matrix + 16_500), "from a row into another": (matrix, matrix + 30_000)}
    zero(path, *spans.get(case, (matrix, norm)))
    assert "zeros in place of weights" in findings(tmp_path)[0].message


def test_a_hole_that_the_file_system_knows(tmp_path, monkeypatch):
    monkeypatch.setattr("spanwise.checkpoint.zeros._SAMPLES", 2)
    path = tiny.save(tmp_path, tiny.tiny_model(hidden_size=256)) / "model.safetensors"
    data, start = path.read_bytes(), 2**16
    with path.open("wb") as file:
        file.write(data[:start])
        file.seek(2 * start)
        file.write(data[2 * start :])
        file.flush()
        if file.seek(0, os.SEEK_HOLE) == len(data):
            pytest.skip("this file system keeps no holes")
    assert "zeros in place of weights" in findings(tmp_path)[0].message


@torch.no_grad()
def test_a_pickled_file_is_judged_by_its_checksums(tmp_path):
    model, path = tiny.tiny_model(hidden_size=256), tmp_path / "pytorch_model.bin"
    model.lm_head.weight[100:].zero_()
    (tiny.save(tmp_path, model) / "model.safetensors").unlink()
    torch.save(model.state_dict(), path)
    assert findings(tmp_path) == ()
    zero(path, start := offset_of(path, model.model.layers[2].mlp.up_proj.weight), start + 2**14)
    assert "zeros in place of weights" in findings(tmp_path)[0].message
