"""Two models' answers never get one fingerprint."""

import json
import os
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

import spanwise
import tiny
from spanwise.batch.provenance import check_model
from spanwise.checkpoint import fingerprint
from spanwise.checkpoint.model import read_checkpoint
from spanwise.config import LoadOptions
from spanwise.engine import client
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Fingerprint, ModelInfo
from spanwise.runtime.loader import Loader

pytestmark = pytest.mark.transformers4


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


def fingerprint_of(folder, **options):
    options = LoadOptions.of(**options)
    return Fingerprint(*fingerprint.digests(read_checkpoint(folder, options)))


def change_a_weight(folder):
    """In place, keeping the file's size and date."""
    path = folder / "model.safetensors"
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def change_the_config(folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.5}))


def test_a_change_between_the_samples_is_seen_and_an_earlier_output_goes_on(folder, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SAMPLES", 2)  # as if the file were large
    monkeypatch.setattr(fingerprint, "_SAMPLE_SIZE", 1)
    first = fingerprint_of(folder)
    assert "earlier release" in check_model([{"fingerprint": first.sampled}], "model", first, "out").message
    assert check_model([{"fingerprint": first.digest}], "model", first, "out") is None
    change_a_weight(folder)
    second = fingerprint_of(folder)
    assert second.sampled == first.sampled
    with pytest.raises(spanwise.SpanwiseError, match="has changed since"):
        check_model([{"fingerprint": first.digest, "model": "model"}], "model", second, "out")


def test_every_file_of_a_tokenizer_counts_wherever_it_is(folder, llama_folder):
    seen = [fingerprint_of(folder), fingerprint_of(llama_folder, tokenizer=folder)]
    (folder / "notes.txt").write_text("mine")
    assert fingerprint_of(folder) == seen[0]
    (folder / "added_tokens.json").write_text("{}")
    seen += [fingerprint_of(folder), fingerprint_of(llama_folder, tokenizer=folder)]
    assert len({each.digest for each in seen}) == 4


@pytest.mark.parametrize(("step", "change"), [("check", change_the_config), ("load", change_a_weight)])
def test_files_that_change_while_it_loads_are_refused(folder, monkeypatch, step, change):
    original = getattr(Loader, step)
    monkeypatch.setattr(Loader, step, lambda *args, **kwargs: change(folder) or original(*args, **kwargs))
    with pytest.raises(spanwise.SpanwiseError, match=r"(config.json|model.safetensors) changed while"):
        spanwise.Engine(folder, device_map="cpu")


def add_pooling(folder):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))


def test_the_stamps_cover_an_embedding_model_s_modules(folder):
    add_pooling(folder)
    checkpoint = read_checkpoint(folder, LoadOptions.of(task="embed"))
    before = fingerprint.stamps(checkpoint)
    (folder / "1_Pooling" / "config.json").write_text("{}")
    assert fingerprint.stamps(checkpoint) != before


@pytest.mark.parametrize("route", ["folder", "subfolder", "embedding"])
def test_every_load_refuses_them(folder, route):
    if route == "embedding":
        add_pooling(folder)
    options = {"subfolder": {"subfolder": folder.name}, "embedding": {"task": "embed"}}.get(route, {})
    name = folder.parent if route == "subfolder" else folder
    loader = Loader.prepare(name, LoadOptions.of(device_map="cpu", **options))
    change_a_weight(folder)
    with pytest.raises(spanwise.SpanwiseError, match=r"model\.safetensors changed while"):
        loader.load()


def test_an_engine_keeps_the_weights_that_it_loaded(folder, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.tiny_model(initializer_range=0.5))
    with spanwise.Engine(folder, device_map="cpu") as engine:
        before = engine.generate(["A"], max_tokens=6, temperature=0)
        shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
        assert engine.generate(["A"], max_tokens=6, temperature=0) == before


def test_a_worker_may_restart_only_with_the_same_files(monkeypatch):
    digests = iter(["first", "first", "second"])
    info = ModelInfo("CPU", served_context=100, max_images=0, has_template=True, takes_tools=True)

    class DiesOnceLoaded:
        def __init__(self, *_, start):
            self._messages = [[(None, Fingerprint(next(digests))), (None, info)]]

        def receive(self, *_):
            if not self._messages:
                raise EOFError
            return self._messages.pop()

        def stop(self):
            return -9

    monkeypatch.setattr(client, "ChildProcess", DiesOnceLoaded)
    config = replace(EngineConfig("model", LoadOptions()), reports_fingerprint=True)
    with closing(client.EngineClient(config, lambda finding: None)) as engine:
        engine.wait_until_ended()
    assert (engine.restarts, engine.wait_for_fingerprint().digest) == (2, "first")
    assert "would restart as another model" in engine.failure.findings[0].message
