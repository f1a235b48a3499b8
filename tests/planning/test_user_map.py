import json
import re

import pytest
import torch

import spanwise
import tiny
from spanwise.utils.placement_text import read_device_map

pytestmark = pytest.mark.transformers4
GLUE = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 0, "lm_head": 0}
LAYERS = {f"model.layers.{index}": index // 4 for index in range(8)}


def without(device_map, name):
    return {key: place for key, place in device_map.items() if key != name}


@pytest.mark.parametrize(
    ("device_map", "said", "expected"),
    [
        (GLUE | LAYERS, "", {"model.layers.4": 1}),
        ({"": "cuda:0", "model.layers.4": "1"}, "", {"model.layers.4": 1, "model.layers.5": 0}),
        (GLUE | LAYERS | {"model.norm": 1, "lm_head": 1, "model.layers.7": 0}, "", {"lm_head": 1, "model.layers.7": 0}),
        (GLUE | LAYERS | {"model.layers.3.mlp": 1}, "split-block.*model.layers.3", {"model.layers.3": 1}),
        (without(GLUE, "model.rotary_emb") | LAYERS, "leaves out model.rotary_emb", {"model.rotary_emb": 0}),
        (GLUE | without(LAYERS, "model.layers.5"), "leaves out model.layers.5", {"model.layers.5": 1}),
        (GLUE | LAYERS | {"model.tok_embeddings": 1}, "ignored: model.tok_embeddings", {"model.layers.0": 0}),
        (GLUE | LAYERS | {"model.layers.2": "disk", "lm_head": "cpu"}, "offload", {"model.layers.2": "cpu"}),
    ],
)
def test_a_map_is_kept_and_made_safe(llama_folder, device_map, said, expected, caplog):
    with spanwise.simulate("2xT4", ["peer-zeros"]) as rig:
        model, _ = spanwise.load(llama_folder, device_map=device_map)
        tokens = model.generate(tiny.prompt_ids(), **tiny.GREEDY)
        assert torch.equal(tokens, tiny.tiny_model().generate(tiny.prompt_ids(), **tiny.GREEDY))
        assert rig.peer_copies == 0
        for name, place in expected.items():
            assert {tensor.device for tensor in model.get_submodule(name).state_dict().values()} <= {
                torch.device(place)
            }
            assert model.hf_device_map[name] == place
    notes = [record.message for record in caplog.records if record.name == "spanwise"]
    assert re.search(said, notes[0]) if said else not notes


@pytest.mark.parametrize(
    ("device_map", "said"),
    [
        (GLUE | LAYERS | {"lm_head": 2}, "there is no GPU 2"),
        (GLUE | LAYERS, "too large.*GPU 1 needs"),
        ({"": "gpu0"}, "'gpu0', which is not a device"),
        ({"transformer.h.0": 0}, "names nothing"),
    ],
)
def test_a_map_that_cannot_work_is_refused(llama_folder, device_map, said):
    with spanwise.simulate("T4,T4:256KiB") as rig, pytest.raises(spanwise.SpanwiseError, match=said):
        spanwise.load(llama_folder, device_map=device_map)
    assert not any(rig.peak_memory.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"a.0": 0, "b": "cpu"}, indent="\t"),
        json.dumps({"version": 1, "device_map": {"a.0": 0, "b": "cpu"}}),
        '{"a.0":0,"b":"cpu"}',
        "device_map = {\r\n  'a.0': 0,  # first\r\n  'b': 'cpu',\r\n}",
        "OrderedDict({'a.0': device(type='cuda', index=0), 'b': torch.device('cpu')})",
        "a.0: 0\nb: cpu\n",
    ],
)
def test_a_map_file_as_people_write_it(tmp_path, text, encoding):
    (tmp_path / "map").write_bytes(text.encode(encoding))
    assert read_device_map(str(tmp_path / "map")) == {"a.0": 0, "b": "cpu"}
