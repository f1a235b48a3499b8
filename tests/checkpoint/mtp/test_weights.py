"""Where a head's weights come from, and when a checkpoint has none."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

import spanwise
from checkpoint.mtp.heads import assert_close, checkpoint_at, edit, loaded, output_of, saved
from quantized_checkpoints import CHECKPOINTS
from spanwise.checkpoint.mtp.families import WIRINGS
from spanwise.config import LoadOptions
from spanwise.findings import SpanwiseError
from spanwise.planning.blocks import named_tensors
from spanwise.planning.weight_sizes import tensor_sizes
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.quantization.mtp import head_skeleton, promises_head, why_no_head
from spanwise.quantization.selection import quantization_of
from spanwise.runtime.loader import Loader
from support.hub import Hub
from support.mtp import tiny_base

WEIGHTS, INDEX, SIDE_FILE = "model.safetensors", "model.safetensors.index.json", "mtp.safetensors"
EXPAND = {"quantization_config": {"dequantize": True}}
ON_CPU = {"device_map": "cpu", "enforce_eager": True}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    return folder, saved(folder, "qwen3_5_moe_text")[1]


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def taking(part):
    return lambda tensors: {name: tensors.pop(name) for name in list(tensors) if part in name}


def move_to_side_file(folder, is_listed):
    edit(folder / WEIGHTS, lambda tensors: save_file(taking("mtp.")(tensors), folder / SIDE_FILE))
    if is_listed:
        files = (folder / WEIGHTS).rename(folder / "model-00001-of-00001.safetensors"), folder / SIDE_FILE
        places = {name: file.name for file in files for name in load_file(file)}
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def packed_layers(head):
    return {name for name, module in head.named_modules() if isinstance(module, PackedMatrix)}


def test_from_shards_and_with_its_experts_stacked(tmp_path):
    _, head = saved(tmp_path, "qwen3_5_moe_text", max_shard_size="100KB")
    assert len(checkpoint_at(tmp_path).headers.files) > 1
    assert_close(output_of(loaded(tmp_path)), output_of(head))

    def stack(tensors):
        taking("mtp.layers.0.mlp.experts.")(tensors)
        tensors.update({f"mtp.{name}": each for name, each in head.state_dict().items() if ".experts." in name})

    edit(tmp_path / checkpoint_at(tmp_path).mtp.headers.files[0], stack)
    assert_close(output_of(loaded(tmp_path)), output_of(head))


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_side_file_is_downloaded_only_for_the_head(original, folder, tmp_path, monkeypatch, is_listed):
    move_to_side_file(folder, is_listed)
    with closing(Hub()) as hub:
        hub.stand_in(monkeypatch, tmp_path / "cache")
        loader = Loader.prepare(hub.add("org/model", folder), LoadOptions(**ON_CPU))
        model = loader.load()
        assert why_no_head(loader.checkpoint) is None
        assert not list((tmp_path / "cache").rglob(SIDE_FILE))
        assert_close(output_of(loader.load_head(model)), output_of(original[1]))
    assert not any("mtp" in name for name in model.state_dict())


def zero(tensors):
    tensors.update({name: torch.zeros_like(each) for name, each in tensors.items() if name.startswith("mtp.")})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (taking("mtp."), "its files have no MTP head"),
        (taking("mtp.fc."), "lack a part of the MTP head: mtp.fc.weight"),
        (taking("mtp.layers.0.mlp.experts.2."), "3 experts"),
        (taking("mtp.layers.0.mlp.experts.2.up_proj"), "3 experts"),
        (lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(32, 32)}), "mtp.fc.weight is stored as [32, 32]"),
        (lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(32, 64).char()}), "quantized in a way"),
        (zero, "all zeros"),
        (lambda tensors: tensors["mtp.fc.weight"].mul_(0), "all zeros"),  # with their signs
    ],
)
def test_a_faulty_head_is_no_head(folder, change, reason):
    edit(folder / WEIGHTS, change)
    checkpoint = checkpoint_at(folder)
    assert promises_head(checkpoint)
    assert reason in why_no_head(checkpoint)
    assert not checkpoint.headers.findings
    with pytest.raises(SpanwiseError):
        loaded(folder)


def test_zeros_that_reach_into_the_model_are_still_damage(folder):
    with (folder / WEIGHTS).open("r+b") as file:
        size = file.seek(0, 2)
        file.truncate(size // 3)
        file.truncate(size)
    assert "zeros in place of weights" in checkpoint_at(folder).headers.findings[0].message


def test_the_model_loads_without_the_heads_shard(folder):
    move_to_side_file(folder, is_listed=True)
    (folder / SIDE_FILE).unlink()
    loader = Loader.prepare(folder, LoadOptions(**ON_CPU))
    loader.check()
    loader.load(notify=pytest.fail)
    assert why_no_head(loader.checkpoint) == "its files have no MTP head"


def test_without_weights_the_config_decides(folder, tmp_path):
    (folder / WEIGHTS).unlink()
    assert why_no_head(checkpoint_at(folder)) is None
    assert "projection" in packed_layers(head_skeleton(checkpoint_at(folder), "float16", "4bit"))
    tiny_base().config.save_pretrained(tmp_path)
    assert why_no_head(checkpoint_at(tmp_path)) == "it has no MTP head"


def test_it_is_quantized_with_the_model_on_the_main_gpu_as_planned(original):
    options = LoadOptions(quantize="4bit", device_map={"": 1, "model.layers.1": 0}, enforce_eager=True, dtype="float32")
    with spanwise.simulate("2x3090", ["peer-zeros"]):
        loader = Loader.prepare(original[0], options)
        head = loader.load_head(loader.load())
        assert {tensor.device for _, tensor in named_tensors(head)} == {torch.device("cuda", 1)}
        assert tensor_sizes(head) == tensor_sizes(head_skeleton(loader.checkpoint, "float32", "4bit"))
    assert (head.projection.packing.bits, head.layers[0].self_attn.q_proj.packing.bits) == (8, 4)
    exact, rounded = output_of(original[1]), output_of(loaded(original[0], quantize="8bit"))
    assert 0 < (rounded - exact).abs().max() < 0.05 * exact.abs().max()


@pytest.mark.parametrize(
    "name",
    ["fp8-block-moe", "gptq-4sym-moe", "awq-gemm-moe", "ct-w4a16-moe", "modelopt-mixed-moe", "autoround-gptq-moe"],
)
def test_a_packed_checkpoints_head_is_read_as_it_is_stored(tmp_path, monkeypatch, name):
    """The head's layer is a copy of the model's last, as its quantizer wrote it, or that at full size."""
    shutil.copytree(CHECKPOINTS / name, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    monkeypatch.setitem(WIRINGS, config["model_type"], WIRINGS["qwen3_5_moe_text"])
    last, width = config["num_hidden_layers"] - 1, config["hidden_size"]
    model = Loader.prepare(tmp_path, LoadOptions(**ON_CPU, dtype="float32")).load()
    stored = load_file(CHECKPOINTS / name / WEIGHTS)
    layer = {name.partition(f".layers.{last}.")[2]: each.clone() for name, each in stored.items()}
    own = {f"mtp.{norm}.weight": torch.ones(width) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    own["mtp.fc.weight"] = torch.randn(width, 2 * width)

    def with_layer(tensors):
        head = own | {f"mtp.layers.0.{name}": each for name, each in tensors.items() if name}
        save_file(stored | head, tmp_path / WEIGHTS, {"format": "pt"})

    with_layer(layer)
    head, packed = loaded(tmp_path), model.model.layers[last]
    assert packed_layers(head.layers[0]) == packed_layers(packed) != set()
    expected, head.layers[0] = output_of(head), packed
    assert_close(output_of(head), expected)

    with_layer(loaded(tmp_path, from_pretrained=EXPAND).layers[0].state_dict())
    head = loaded(tmp_path)
    assert not packed_layers(head)
    assert_close(output_of(head), expected)

    scales = next(name for name in sorted(layer) if "scale" in name and "input" not in name and ".k_scale" not in name)
    with_layer({name: each for name, each in layer.items() if name != scales})
    assert why_no_head(checkpoint_at(tmp_path))
    assert not quantization_of(checkpoint_at(tmp_path)).contents.findings


def test_a_plain_head_shows_no_bar_for_packed_weights(original, monkeypatch):
    titles = []
    monkeypatch.setattr("transformers.utils.logging.tqdm", lambda items, desc, **_: titles.append(desc) or items)
    loaded(original[0])
    assert "Loading packed weights" not in titles
    loaded(original[0], quantize="8bit")
    assert "Loading packed weights" in titles
