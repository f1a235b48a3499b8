"""A GGUF file is found as people name it, with its own projector, and nothing else is downloaded."""

import re
from functools import partial
from pathlib import Path

import gguf
import pytest
import torch

import spanwise
from checkpoint.test_gguf import model_of, write
from spanwise.checkpoint.draft import read_draft
from spanwise.checkpoint.fingerprint import check_unchanged, digests
from spanwise.checkpoint.gguf.filenames import parse_name, with_tag
from spanwise.checkpoint.gguf.naming import find_projector, locate_model
from spanwise.checkpoint.model import read_checkpoint
from spanwise.checkpoint.tasks import with_task
from spanwise.config import LoadOptions
from spanwise.hardware.gpus import Gpu
from spanwise.runtime.loader import Loader
from spanwise.utils.units import GiB
from support.gguf_files import write_stub
from support.hub import Hub

pytestmark = pytest.mark.transformers4
NAME = "acme/Toy-GGUF"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    server.stand_in(monkeypatch, tmp_path / "cache")
    (tmp_path / "repository").mkdir()
    server.add(NAME, tmp_path / "repository")
    yield server
    server.close()


def located(name, **keywords):
    source, options = locate_model(name, LoadOptions.of(**keywords))
    return source, options.from_pretrained.get("gguf_file"), options


def file_of(name, **keywords):
    return located(name, **keywords)[1]


def projector_of(name, **keywords):
    found = find_projector(*located(name, **keywords))
    return found and found[1]


def refused(name, call=located, **keywords):
    with pytest.raises(spanwise.SpanwiseError) as caught:
        call(name, **keywords)
    return str(caught.value)


FILES = ["T-Q4_K_M.gguf", "T-UD-Q4_K_XL.gguf", "T-BF16.gguf", "T-IQ4_XS.gguf", "T-Q2_K.gguf", "T-UD-Q2_K.gguf"]
FILES += ["Q8_0/T-00001-of-00002.gguf", "t_q5_k_m.GGUF", "T.i1-Q6_K.gguf", "T-Q4_0.gguf", "T-Q4_0_4_4.gguf"]


@pytest.mark.parametrize(
    ("tag", "meant"),
    [
        *[("q4_k_m", 0), ("T-Q4_K_M.gguf", 0), ("UD-Q4_K_XL", 1), ("Q4_K_XL", 1), ("bf16", 2), ("Q2_K", 4)],
        *[("ud-q2_k", 5), ("Q8_0", 6), ("Q5_K_M", 7), ("Q6_K", 8), ("Q4_0", 9)],
        *[("Q4_K", None), ("F16", None), ("Q4_XS", None), ("00001", None), (".*", None)],
    ],
)
def test_tags(tag, meant):
    assert with_tag(FILES, tag) == ([] if meant is None else [FILES[meant]])


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("hf.co/a/b:Q4_K_M", ("a/b", "Q4_K_M", None, None)),
        ("a/b:latest", ("a/b", None, None, None)),
        ("a/b/Q8_0/c d.gguf", ("a/b", None, "Q8_0/c d.gguf", None)),
        ("https://huggingface.co/a/b/resolve/v2/c%2B.gguf?download=true", ("a/b", None, "c+.gguf", "v2")),
        ("./a/b/c.gguf", ("./a/b/c.gguf", None, None, None)),
        ("C:\\models", ("C:\\models", None, None, None)),
    ],
)
def test_names(name, parts):
    assert parse_name(name) == parts


def test_files_as_people_have_them(tmp_path):
    write_stub(tmp_path / "a.gguf", "mmproj")
    write_stub(tmp_path / "b.gguf", "imatrix")
    assert "a.gguf is a projector, not a model" in refused(tmp_path)
    [blob] = write_stub(tmp_path / ".blobs" / "sha256-0")
    (tmp_path / "My Model-imatrix.GGUF").symlink_to(blob)
    for name in ("._My Model.gguf", "other.gguf.part", "mtp-My Model.gguf"):
        write_stub(tmp_path / name)
    (tmp_path / "config.json").write_text("{}")
    assert file_of(tmp_path) == file_of(tmp_path / "My Model-imatrix.GGUF") == "My Model-imatrix.GGUF"
    assert file_of(blob) == "sha256-0"
    assert "importance matrix" in refused(tmp_path / "b.gguf")
    assert "download hasn't finished" in refused(tmp_path / "other.gguf")
    (tmp_path / "model.safetensors").touch()
    assert file_of(tmp_path) is None
    blob.unlink()
    assert "target is gone" in refused(tmp_path / "My Model-imatrix.GGUF", spanwise.plan)


def test_a_file_in_parts_and_a_folder_with_a_tag(tmp_path):
    parts = write_stub(tmp_path / "Q8_0" / "T-Q8_0.gguf", parts=2)
    write_stub(tmp_path / "T-Q4_0.gguf")
    write_stub(tmp_path / "mmproj-F16.gguf", "mmproj")
    (tmp_path / ".link").symlink_to(parts[0])
    first = "Q8_0/T-Q8_0-00001-of-00002.gguf"
    assert file_of(parts[1]) == file_of(f"{tmp_path}:q8_0") == file_of(tmp_path / ".link") == first
    assert file_of(tmp_path, gguf_file=f"Q8_0/{parts[1].name}") == first
    assert projector_of(parts[1]) == "mmproj-F16.gguf"
    parts[0].unlink()
    assert f"lacks {first}" in refused(parts[1], spanwise.plan)


def test_each_model_gets_only_its_own_projector(tmp_path):
    for name in ("gemma-Q4_0", "llama-Q4_0", "a_b-GGUF_x-Q4_0", "a_c-GGUF_y-Q4_0"):
        write_stub(tmp_path / f"{name}.gguf")
    for name in ("mmproj-gemma-Q8_0", "mmproj-gemma-f16", "a_b-GGUF_mmproj-model-f16"):
        write_stub(tmp_path / f"{name}.gguf", "mmproj")
    write_stub(tmp_path / "qwen-Q4_0.gguf", title="Qwen")
    write_stub(tmp_path / "mmproj-F32.gguf", "mmproj", "Qwen")
    models = "gemma", "qwen", "a_b-GGUF_x", "llama", "a_c-GGUF_y"
    found = [projector_of(tmp_path / f"{name}-Q4_0.gguf") for name in models]
    assert found == ["mmproj-gemma-f16.gguf", "mmproj-F32.gguf", "a_b-GGUF_mmproj-model-f16.gguf", None, None]
    gemma = tmp_path / "gemma-Q4_0.gguf"
    assert projector_of(gemma, mmproj="none") is projector_of(gemma, images=0) is None
    assert projector_of(gemma, mmproj="q8_0") == "mmproj-gemma-Q8_0.gguf"
    assert projector_of(gemma, mmproj=tmp_path / "mmproj-F32.gguf") == "mmproj-F32.gguf"
    assert "not a projector" in refused(gemma, projector_of, mmproj=gemma)
    assert "one of: a_b-GGUF_mmproj-model-f16.gguf, mmproj-gemma-f16.gguf, none" in refused(
        gemma, projector_of, mmproj="f16"
    )


def test_several_are_listed_with_those_that_fit(tmp_path):
    for tag, size in ("Q4_0", 2), ("Q8_0", 5), ("F16", 9), ("F32", 30):
        with write_stub(tmp_path / f"T-{tag}.gguf")[0].open("ab") as file:
            file.truncate(size * 2**20)
    gpus = [Gpu(index, "card", (8, 6), 8 * GiB, 8 * GiB) for index in range(2)]
    options = LoadOptions(max_memory={0: "4MiB", 1: "4MiB", "cpu": "8MiB"})
    assert with_task(str(tmp_path), options).task == "generate"
    rows = re.findall(
        r"T-(\w+)\.gguf +(\d+).*MiB  ([\w -]+)", refused(tmp_path, Loader.prepare, options=options, gpus=gpus)
    )
    assert rows == [
        ("Q4_0", "2", "fits 1 GPU"),
        ("Q8_0", "5", "fits 2 GPUs"),
        ("F16", "9", "needs --offload"),
        ("F32", "30", "too large"),
    ]


@pytest.mark.parametrize(
    ("name", "near"),
    [
        ("models/toy-Q4_K_N.gguf", "models/Toy-Q4_K_M.gguf"),
        ("modles/Toy-Q4_K_M.gguf", "models/Toy-Q4_K_M.gguf"),
        ("models/qwne3", "models/qwen3"),
        ("models/qwne3/a.gguf", "models/qwen3/a.gguf"),
        ("models/qwen3/b.gguf", "models/qwen3/a.gguf"),
        ("modls:Q4_K_M", "models"),
        ("./models/qwne3", "models/qwen3"),
        ("models/unlike", None),
        ("unlike.gguf", None),
        ("elsewhere/unlike.gguf", None),
    ],
)
def test_a_mistyped_path_needs_no_login(hub, tmp_path, monkeypatch, name, near):
    monkeypatch.chdir(tmp_path)
    write_stub(Path("models/Toy-Q4_K_M.gguf"))
    write_stub(Path("models/qwen3/a.gguf"))
    said = refused(name)
    assert "log" not in said
    assert re.findall(r"Did you mean (.*)\?", said) == ([near] if near else [])
    assert "hf auth login" in refused("acme/private:Q4_K_M")


def test_a_name_that_may_be_a_path_or_a_private_file(hub):
    assert re.search("no file 'acme/private/a.gguf' here.*hf auth login", refused("acme/private/a.gguf"), re.DOTALL)


def test_the_files_beside_it_are_no_part_of_the_model(hub, tmp_path):
    """Or a pipeline's machines would seem to have different models, and the engine would download these."""
    path = write(folder := tmp_path / "repository", model_of())
    alone = digests(checkpoint := read_checkpoint(path, LoadOptions()))
    for name in ("config.json", "tokenizer.json", "generation_config.json", "tokenizer.model", "model.safetensors"):
        (folder / name).write_text("{another model's")
    check_unchanged(checkpoint)
    assert [digests(read_checkpoint(name, LoadOptions())) for name in (path, f"{NAME}/model.gguf")] == [alone] * 2
    assert [each.name for each in tmp_path.glob("cache/*/snapshots/*/*")] == [path.name]


def test_what_a_gguf_file_cannot_be(tmp_path):
    path = write(tmp_path, model_of())
    for option in ("adapter", "tokenizer"):
        assert "an adapter or a tokenizer isn't" in refused(
            path, spanwise.load, device_map="cpu", **{option: str(path)}
        )
    assert "only to write text" in refused(path, read_checkpoint, options=LoadOptions.of(task="embed"))


@pytest.mark.parametrize(("stated", "name"), [("MOSTLY_Q4_K_M", "Q4_K_M"), ("MOSTLY_F16", "Q5_0")])
def test_a_plan_calls_a_mix_of_types_by_its_name(tmp_path, stated, name):
    keys = {"/general.file_type": int(gguf.LlamaFileType[stated])}
    path = write(tmp_path, model_of(), keys, types=[gguf.GGMLQuantizationType.Q5_0])
    assert spanwise.plan(path, device_map="cpu").quantization == f"GGUF {name}"


def test_a_repository(hub, tmp_path):
    folder = tmp_path / "repository"
    for name in ("Toy-Q4_K_M", "Toy-UD-Q4_K_XL", "imatrix_acme"):
        write_stub(folder / f"{name}.gguf")
    write_stub(folder / "Q8_0" / "Toy-Q8_0.gguf", parts=2)
    for name in ("mmproj-BF16", "mmproj-F32"):
        write_stub(folder / f"{name}.gguf", "mmproj")
    (folder / "config.json").write_text("{}")
    assert sorted(re.findall(f"{NAME}:(\\S+)", refused(NAME))) == ["Q4_K_M", "Q8_0", "UD-Q4_K_XL"]
    assert "Did you mean Q4_K_M?" in refused(f"{NAME}:Q4_K")
    assert "Did you mean Toy-Q4_K_M.gguf?" in refused(f"{NAME}/Toy-Q4KM.gguf")
    assert "is a projector" in refused(f"{NAME}/mmproj-F32.gguf")
    assert file_of(f"{NAME}/Q8_0/Toy-Q8_0-00002-of-00002.gguf") == "Q8_0/Toy-Q8_0-00001-of-00002.gguf"
    assert projector_of(f"hf.co/{NAME}:q8_0") == "mmproj-BF16.gguf"
    (folder / "Q8_0" / "Toy-Q8_0-00002-of-00002.gguf").unlink()
    assert "lacks Q8_0/Toy-Q8_0-00002-of-00002.gguf" in refused(f"{NAME}:Q8_0", spanwise.plan)
    assert not [*tmp_path.glob("cache/*/blobs/*")]


def test_a_plan_reads_the_header_and_a_load_only_its_file(hub, tmp_path):
    model, folder = model_of(), tmp_path / "repository"
    path = write(folder, model).rename(folder / "Toy-F32.gguf")
    write_stub(folder / "Toy-F16.gguf")
    name, ids = f"{NAME}:F32", torch.arange(3, 20)[None]
    assert spanwise.plan(name, device_map="cpu").model == f"{NAME}/Toy-F32.gguf"
    assert hub.sent[path.name] < path.stat().st_size / 2
    assert not [*tmp_path.glob("cache/*/blobs/*")]
    hub.failures["GET .*F32"] = 503
    assert "HTTP 503" in refused(name, spanwise.plan)
    hub.failures.clear()
    spanwise.load(name, device_map="cpu")
    assert sum(request.startswith("HEAD") for request in hub.requests) < 5  # and not one for each tensor
    assert [each.name for each in tmp_path.glob("cache/*/snapshots/*/*")] == [path.name]
    hub.failures[""] = 503
    torch.testing.assert_close(spanwise.load(name, device_map="cpu")[0](ids).logits, model(ids).logits)
    assert "doesn't have F16" in refused(f"{NAME}:F16", local_files_only=True)
    target = read_checkpoint(path, LoadOptions.of(speculate=name, local_files_only=True))
    draft = read_draft(target, 64)
    assert (draft.name, len(draft.processor)) == (f"{NAME}/Toy-F32.gguf", len(target.processor))


def test_a_file_that_is_uploaded_again_is_not_read_with_the_cached_header(hub, tmp_path):
    model, ids = model_of(), torch.arange(3, 20)[None]
    write(tmp_path / "repository", model)
    spanwise.load(NAME, device_map="cpu")
    (tmp_path / "later").mkdir()
    write(tmp_path / "later", model, {"context_length": 128, "rope.scaling.type": "none"})
    hub.add(NAME, tmp_path / "later")
    loaded, _ = spanwise.load(NAME, device_map="cpu")
    assert loaded.config.max_position_embeddings == 128
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)


def test_a_model_in_parts_loads_from_the_hub(hub, tmp_path, monkeypatch):
    model, ids = model_of(), torch.arange(3, 20)[None]
    monkeypatch.setattr(gguf, "GGUFWriter", partial(gguf.GGUFWriter, split_max_tensors=8))
    (tmp_path / "repository" / "F32").mkdir()
    write(tmp_path / "repository" / "F32", model)
    torch.testing.assert_close(spanwise.load(f"{NAME}:F32", device_map="cpu")[0](ids).logits, model(ids).logits)
    [part] = tmp_path.glob("cache/*/snapshots/*/F32/model-00002-of-00003.gguf")
    torch.testing.assert_close(spanwise.load(part, device_map="cpu")[0](ids).logits, model(ids).logits)
