"""The chat template that comes with an adapter is the one that prompts are written with."""

import json

import pytest
import transformers

import spanwise
import tiny
from spanwise.checkpoint.model import read_checkpoint
from spanwise.config import LoadOptions

pytestmark = pytest.mark.transformers4

PARTS = "{% for part in messages[0].content %}{{ '[<image>]' if part.type == 'image' else part.text }}{% endfor %}"
MESSAGES = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]


def save_processor(folder, template, size=8):
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": size})
    transformers.LlavaProcessor(pictures, tiny.byte_tokenizer(), chat_template=template).save_pretrained(folder)


def in_json(name):
    return lambda folder, template: (folder / name).write_text(json.dumps({"chat_template": template}))


WAYS = {
    "a processor": save_processor,
    "a tokenizer": lambda folder, template: tiny.byte_tokenizer(template).save_pretrained(folder),
    "chat_template.jinja": lambda folder, template: (folder / "chat_template.jinja").write_text(template),
    **{name: in_json(name) for name in ("chat_template.json", "tokenizer_config.json")},
}


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    transformers.LlavaConfig().save_pretrained(folder)
    save_processor(folder, "own " + PARTS)
    return folder


def processor_of(folder, **options):
    return read_checkpoint(folder, LoadOptions(**options)).processor


def prompt_of(folder, **options):
    return processor_of(folder, **options).apply_chat_template(MESSAGES, tokenize=False)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_save_one(vision_folder, llama_folder, tmp_path, way):
    WAYS[way](tmp_path, "tuned " + PARTS)
    assert prompt_of(vision_folder, adapter=tmp_path) == "tuned [<image>]Hi"
    if way != "a processor":
        assert prompt_of(llama_folder, adapter=tmp_path) == "tuned [<image>]Hi"
        assert processor_of(llama_folder, adapter=tmp_path).eos_token == "<|im_end|>"


@pytest.mark.parametrize("text", ["{{ 'tuned ' + messages[0].content }}", "tuned {{ messages[0].content }}"])
@pytest.mark.parametrize("option", ["adapter", "tokenizer"])
def test_a_template_for_text_gets_the_model_s_marks_for_a_picture(vision_folder, tmp_path, option, text):
    tiny.byte_tokenizer(text).save_pretrained(tmp_path)
    assert prompt_of(vision_folder, **{option: tmp_path}) == "tuned [<image>]Hi"


@pytest.mark.parametrize("template", [None, "the tokenizer's"])
def test_a_tokenizer_that_brings_nothing_new(llama_folder, tmp_path, template):
    base = tmp_path / "base"
    transformers.LlavaConfig().save_pretrained(base)
    save_processor(base, None)
    tiny.byte_tokenizer("the tokenizer's").save_pretrained(base)
    WAYS["chat_template.json"](base, "own " + PARTS)
    tiny.byte_tokenizer(template).save_pretrained(tmp_path)
    assert prompt_of(base, adapter=tmp_path) == "own [<image>]Hi"
    assert processor_of(llama_folder, adapter=tmp_path).chat_template == (template or tiny.CHATML)


def test_a_template_for_parts_on_a_text_model(llama_folder, tmp_path):
    WAYS["chat_template.json"](tmp_path, "tuned " + PARTS)
    tokenizer = processor_of(llama_folder, adapter=tmp_path)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "tuned Hi"


def test_other_tokens_without_a_vocabulary(llama_folder, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<s>"}))
    with pytest.raises(spanwise.SpanwiseError, match=r"unread.*eos_token"):
        processor_of(llama_folder, adapter=tmp_path)


def test_an_adapter_s_settings_for_pictures(vision_folder, tmp_path):
    save_processor(tmp_path, "own " + PARTS, size=16)
    assert processor_of(vision_folder, adapter=tmp_path).image_processor.size["shortest_edge"] == 16
