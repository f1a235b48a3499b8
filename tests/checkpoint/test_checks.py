import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing

import spanwise
import tiny

pytestmark = pytest.mark.transformers4
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123\n"


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tmp_path / "my 模型 é", max_shard_size="150KB")


def shard(folder):
    return sorted(folder.glob("model-*"))[1]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def to_bin(folder):
    index = (folder / "model.safetensors.index.json").read_text()
    (folder / "pytorch_model.bin.index.json").write_text(index.replace(".safetensors", ".bin"))
    for path in folder.glob("*.safetensors"):
        torch.save(load_file(path), path.with_suffix(".bin"))
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    return folder


def to_hub_cache(folder):
    snapshot = folder.parent / "models--me--tiny" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for path in folder.iterdir():
        (snapshot / path.name).symlink_to(f"../../../{folder.name}/{path.name}")
    return snapshot


def reencode(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    return folder


def with_unusable_padding(folder):
    tiny.byte_tokenizer(pad_token="[PAD]", additional_special_tokens=["<image>"]).save_pretrained(folder)
    edit_config(folder, pad_token_id=260)
    return folder


def without_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    return folder


SOUND = {
    "a trailing slash": lambda folder: f"{folder}/",
    ".bin shards": to_bin,
    "links into the Hub's cache": to_hub_cache,
    "the top of the Hub's cache": lambda folder: to_hub_cache(folder).parents[1],
    "a byte-order mark": lambda folder: reencode(folder, "utf-8-sig"),
    "UTF-16": lambda folder: reencode(folder, "utf-16"),
    "a pad token and a placeholder beyond the table": with_unusable_padding,
    "no tokenizer": without_tokenizer,
}


@pytest.mark.parametrize("form", SOUND)
def test_a_sound_folder_loads(folder, form):
    model, _ = spanwise.load(SOUND[form](folder), device_map="cpu")
    assert torch.equal(model(tiny.prompt_ids()).logits, tiny.tiny_model()(tiny.prompt_ids()).logits)


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


def drop_a_tensor(folder):
    save_file(dict(list(load_file(shard(folder)).items())[1:]), shard(folder).with_name("new"))
    shard(folder).with_name("new").replace(shard(folder))


DAMAGE = {
    "lacks model-00002": lambda folder: shard(folder).unlink(),
    "model-00002.* is truncated: it has": lambda folder: truncate(shard(folder), -1),
    "model-00002.* ends inside its header": lambda folder: truncate(shard(folder), 0),
    r"model-00002.*\.bin .* is truncated": lambda folder: truncate(shard(to_bin(folder)), 5000),
    "model-00002.* Git LFS pointer": lambda folder: shard(folder).write_text(POINTER),
    "tokenizer.json .* Git LFS pointer": lambda folder: (folder / "tokenizer.json").write_text(POINTER),
    "not a safetensors file": lambda folder: shard(folder).write_text("<!doctype html><p>Access denied"),
    "not the index.json": lambda folder: (folder / "model.safetensors.index.json").unlink(),
    r"stored as \[32, 64\], but config.json makes it \[32, 96\]": lambda f: edit_config(f, intermediate_size=96),
    "1 weight would be left random": drop_a_tensor,
    "9 weights would be left random.*layers.8": lambda folder: edit_config(folder, num_hidden_layers=9),
    "config.json .* not valid JSON.*line": lambda folder: truncate(folder / "config.json", 100),
    "hidden_size is 'wide'": lambda folder: edit_config(folder, hidden_size="wide"),
    "no model_type": lambda folder: edit_config(folder, model_type=None),
    "config.json .* can be built": lambda folder: edit_config(folder, hidden_act="nonsense"),
}


@pytest.mark.parametrize("said", DAMAGE)
def test_damage_is_named_before_anything_loads(folder, said):
    DAMAGE[said](folder)
    with spanwise.simulate("T4") as rig, pytest.raises(spanwise.SpanwiseError, match=f"checkpoint-damaged.*{said}"):
        spanwise.load(folder)
    assert rig.peak_memory == {0: 0}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llama9"}, "version-mismatch"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "remote-code"),
        ({"model_type": "vit"}, "model-unsupported"),
    ],
)
def test_a_model_that_transformers_cannot_run(folder, changes, cause):
    edit_config(folder, **changes)
    (folder / "code.py").touch()
    with pytest.raises(spanwise.SpanwiseError, match=cause):
        spanwise.plan(folder)


def test_a_first_token_beyond_the_table_is_refused_and_another_tokenizer_mends_it(folder, llama_folder):
    tokenizer = tiny.byte_tokenizer(bos_token="<bos>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 260)])
    tokenizer.save_pretrained(folder)
    with pytest.raises(spanwise.SpanwiseError, match=r"token-range.*<bos>, id 260.*260 rows[^$]*--tokenizer"):
        spanwise.load(folder)
    assert spanwise.load(folder, tokenizer=llama_folder)[1].bos_token_id == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [tiny.SMOLLM, tiny.SMOLVLM, "openai-community/gpt2", "google/flan-t5-small"])
def test_a_hub_model_is_planned_without_its_weights(name, tmp_path):
    with spanwise.simulate("T4"):
        plan = spanwise.plan(name, cache_dir=tmp_path)
    assert plan.fits
    assert {finding.severity for finding in plan.findings} <= {"note"}
    assert not [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.bin")]


@pytest.mark.parametrize(
    ("option", "said"), [("train", "'train'"), ("model", "'model'"), ("quantise", "did you mean quantize")]
)
def test_an_option_that_nothing_knows_is_named(llama_folder, option, said):
    for function in (spanwise.plan, spanwise.load):
        with pytest.raises(spanwise.SpanwiseError, match=f"(?s)usage.*{said}"):
            function(llama_folder, **{option: True})


def test_options_of_from_pretrained_and_of_the_config_are_taken(llama_folder):
    options = {"low_cpu_mem_usage": True, "use_safetensors": True, "resume_download": True, "use_cache": False}
    assert spanwise.load(llama_folder, device_map="cpu", **options)[0].config.use_cache is False
