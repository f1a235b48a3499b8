"""A model on the Hub arrives whole, or the refusal says what stood in the way."""

import errno
import shutil
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers
from huggingface_hub import constants

import spanwise
import tiny
from spanwise.checkpoint.draft import read_draft
from spanwise.checkpoint.fingerprint import stamps
from spanwise.checkpoint.model import read_checkpoint
from spanwise.config import LoadOptions
from support.hub import Hub

pytestmark = pytest.mark.transformers4
NAME = "acme/toy"


def small():
    return tiny.tiny_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = small()
    model.generation_config.repetition_penalty = 1.5
    return tiny.save(tmp_path_factory.mktemp("toy"), model)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    server = Hub()
    server.add(NAME, folder)
    server.stand_in(monkeypatch, tmp_path / "default")
    yield server
    server.close()


@pytest.fixture
def options(tmp_path):
    return {"cache_dir": tmp_path / "cache", "device_map": "cpu"}


def assert_whole(model, tokenizer):
    assert (tokenizer.chat_template, model.generation_config.repetition_penalty) == (tiny.CHATML, 1.5)


def refused(name, **options):
    with pytest.raises(spanwise.SpanwiseError) as caught:
        spanwise.load(name, **options)
    return str(caught.value.findings[0])


@pytest.mark.parametrize(
    ("request_", "status", "said"),
    [
        ("/tree/", 429, "rate limit"),
        ("/tree/", 503, "HTTP 503"),
        ("/tree/", None, "no answer within"),
        ("tokenizer.json", 500, "HTTP 500"),
        ("tokenizer_config.json", 429, "rate limit"),
        ("generation_config.json", 502, "HTTP 502"),
        ("GET .*safetensors", 403, "denies access"),
        ("HEAD .*safetensors", 403, "denies access"),
    ],
)
def test_a_failure_is_named(hub, options, monkeypatch, request_, status, said):
    hub.failures[request_] = status
    if status is None:
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.01)
    finding = refused(NAME, **options)
    assert finding.startswith("error[model-missing]")
    assert said in finding


def test_what_is_not_there(hub, options):
    assert "no such model" in refused("acme/other", **options)
    assert "no such revision" in refused(NAME, revision="v9", **options)
    assert "turned off" in refused(NAME, local_files_only=True, **options)


def test_a_complete_cache_needs_no_hub_and_an_incomplete_one_is_refused(hub, options):
    assert_whole(*spanwise.load(NAME, **options))
    hub.failures[""], hub.requests = 429, []
    assert_whole(*spanwise.load(NAME, local_files_only=True, **options))
    assert hub.requests == []
    assert_whole(*spanwise.load(NAME, **options))
    files = [path for path in options["cache_dir"].glob("*/snapshots/*/*") if path.name != "special_tokens_map.json"]
    assert len(files) >= 5
    for path in files:
        hidden = path.rename(path.with_name("hidden"))
        assert "model-missing" in refused(NAME, local_files_only=True, **options), path
        assert "model-missing" in refused(NAME, **options), path
        hidden.rename(path)


@pytest.mark.parametrize("filler", ["transformers", "a whole download"])
def test_a_cache_that_something_else_has_filled(hub, options, filler):
    cache = {"cache_dir": options["cache_dir"]}
    if filler == "transformers":
        transformers.AutoModelForCausalLM.from_pretrained(NAME, **cache, **tiny.OFFLINE)
        assert "doesn't have tokenizer_config.json" in refused(NAME, local_files_only=True, **options)
        transformers.AutoTokenizer.from_pretrained(NAME, **cache)
    else:
        huggingface_hub.snapshot_download(NAME, **cache)
    hub.failures[""] = 503
    assert_whole(*spanwise.load(NAME, **options))


def test_files_that_reach_the_cache_later_make_no_other_model(hub, folder, options, tmp_path):
    (shutil.copytree(folder, tmp_path / "more") / "merges.txt").write_text("")
    name, cache = hub.add("acme/more", tmp_path / "more"), {"cache_dir": options["cache_dir"]}
    checkpoint = read_checkpoint(name, LoadOptions.of(**options))
    assert checkpoint.processor
    without_weights = stamps(checkpoint)
    checkpoint.download()
    first = stamps(checkpoint)
    huggingface_hub.snapshot_download(name, **cache)
    assert stamps(read_checkpoint(name, LoadOptions.of(**options))) == first != without_weights


def test_a_repository_that_has_no_tokenizer(hub, options, tmp_path):
    small().save_pretrained(tmp_path / "bare")
    for offline in (False, True):
        assert spanwise.load(hub.add("acme/bare", tmp_path / "bare"), local_files_only=offline, **options)[1] is None


def test_free_space_is_checked_for_what_is_not_cached(hub, folder, options, monkeypatch):
    size, disk = (folder / "model.safetensors").stat().st_size, SimpleNamespace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    disk.free = size - 1
    assert refused(NAME, **options).startswith("error[disk]: the download of acme/toy needs")
    assert not list(options["cache_dir"].rglob("*.safetensors"))
    disk.free = size
    assert_whole(*spanwise.load(NAME, **options))
    disk.free = 0
    assert_whole(*spanwise.load(hub.add(NAME, folder, "same-weights"), revision="same-weights", **options))


def test_a_disk_that_fills_up(hub, options, monkeypatch):
    def write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    spanwise.plan(NAME, **options)
    monkeypatch.setattr("huggingface_hub.file_download.http_get", write)
    assert refused(NAME, **options).startswith("error[disk]: the disk is full")


@torch.no_grad()
def test_access_reaches_every_repository_but_a_revision_only_its_own(hub, folder, options, tmp_path):
    tuned = peft.get_peft_model(small(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()
    tuned.peft_config["default"].base_model_name_or_path = NAME
    tuned.save_pretrained(tmp_path / "runs" / "last", save_embedding_layers=False)
    shutil.copytree(folder, tmp_path / "models" / "last")
    tiny.byte_tokenizer("other").save_pretrained(tmp_path / "tokenizer")
    hub.token, place = "secret", {"revision": "v2", "subfolder": "last"}
    model = hub.add("acme/models", tmp_path / "models", "v2")
    beside = {"adapter": hub.add("acme/lora", tmp_path / "runs" / "last"), "tokenizer": "acme/words"}
    hub.add("acme/words", tmp_path / "tokenizer")
    hub.add(model, tmp_path / "tokenizer")  # its main branch has no model
    assert "no such model" in refused(model, **place, **beside, **options)
    wanted = tuned(input_ids=tiny.prompt_ids()).logits
    for offline in (False, True):
        hub.requests, given = [], options | place | {"token": "secret", "local_files_only": offline}
        for name, extra in ((model, beside), (hub.add("acme/runs", tmp_path / "runs", "v2"), {})):
            loaded, tokenizer = spanwise.load(name, **extra, **given)
            torch.testing.assert_close(loaded(tiny.prompt_ids()).logits, wanted)
            assert tokenizer.chat_template == ("other" if extra else tiny.CHATML)
        assert read_draft(read_checkpoint(model, LoadOptions.of(speculate=NAME, **given)), 16).processor
        assert bool(hub.requests) != offline
    assert not (tmp_path / "default").exists()
