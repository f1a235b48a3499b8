"""`max_pixels` and `max_tiles` cut what the model is given, with the processors that transformers has."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import spanwise
import tiny
from spanwise.checkpoint.pictures import limit_pictures
from spanwise.config import LoadOptions
from spanwise.findings import SpanwiseError
from support import random_vlms

SHAPES = [(1600, 1200), (900, 900), (2400, 400), (300, 200)]


def tokenizer(**marks):
    return tiny.byte_tokenizer(None, extra_special_tokens={"image_token": "<image>", **marks})


def qwen():
    return hf.Qwen2VLProcessor(hf.Qwen2VLImageProcessor(), tokenizer(), hf.Qwen2VLVideoProcessor())


def smolvlm():
    return hf.Idefics3Processor(hf.Idefics3ImageProcessor(), tokenizer())


def gemma3():
    return hf.Gemma3Processor(hf.Gemma3ImageProcessor(), tokenizer(boi_token="<boi>", eoi_token="<eoi>"))


def gemma4():
    marks = {name: f"<{name}>" for name in ("boi_token", "eoi_token", "audio_token", "boa_token", "eoa_token")}
    parts = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor(), tokenizer(**marks), hf.Gemma4VideoProcessor()
    return hf.Gemma4Processor(*parts)


def internvl():
    marks = {name: f"<{name}>" for name in ("start_image_token", "end_image_token", "video_token")}
    words = tokenizer(context_image_token="<image>", **marks)
    return hf.InternVLProcessor(hf.GotOcr2ImageProcessor(), words, hf.InternVLVideoProcessor())


def llava_next():
    side = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
    return hf.LlavaNextProcessor(hf.LlavaNextImageProcessor(**side), tokenizer(), patch_size=14)


def llava():
    return hf.LlavaProcessor(hf.SiglipImageProcessor(), tokenizer(), patch_size=14)


def pixtral():
    return hf.PixtralProcessor(hf.PixtralImageProcessor(), tokenizer(), image_token="<image>")


def given(processor, picture):
    """The pixels, and the prompt's length."""
    picture = Image.new("RGB", picture, "teal") if isinstance(picture, tuple) else picture
    inputs = processor(text=[str(processor.image_token)], images=[[picture]], return_tensors="pt")
    frames = getattr(processor.image_processor, "temporal_patch_size", 1)
    return inputs["pixel_values"].numel() // (3 * frames), inputs["input_ids"].shape[1]


@pytest.mark.parametrize(
    ("build", "most", "least"),
    [
        (qwen, 200_000, 170_000),
        (smolvlm, 700_000, 5 * 364**2),
        (gemma4, 400_000, 140 * 48**2),
        (internvl, 600_000, 2 * 384**2),
        (llava_next, 400_000, 3 * 336**2),
        (pixtral, 200_000, 170_000),
    ],
)
def test_fewer_pixels_and_tokens_but_no_fewer_than_it_takes(build, most, least):
    before, processor = given(build(), SHAPES[0]), build()
    assert limit_pictures(processor, LoadOptions(max_pixels=most)) == []
    costs = [given(processor, size) for size in SHAPES]
    assert least <= max(costs)[0] <= most < before[0]
    assert costs[0][1] < before[1] * 0.7
    assert given(build(), SHAPES[0]) == before  # no other processor has changed


@pytest.mark.parametrize(("build", "least"), [(gemma3, 224**2), (llava, 224**2), (smolvlm, 364**2)])
def test_a_size_that_the_tower_needs_is_kept_and_reported(build, least):
    [finding] = limit_pictures(processor := build(), LoadOptions(max_pixels=20_000))
    assert (finding.severity, finding.fix) == ("warning", f"--max-pixels {least}")
    assert given(processor, SHAPES[0])[0] == least


@pytest.mark.parametrize(("build", "tiles", "pixels"), [(smolvlm, 4, 5 * 364**2), (smolvlm, 1, 364**2)])
def test_max_tiles(build, tiles, pixels):
    assert limit_pictures(processor := build(), LoadOptions(max_tiles=tiles)) == []
    assert given(processor, (900, 900))[0] == pixels


@pytest.mark.parametrize("patches", ["Qwen2VLImageProcessor", "PaddleOCRVLImageProcessor"], ids=["flat", "square"])
def test_max_tiles_points_to_max_pixels_where_there_are_no_tiles(patches):
    (processor := qwen()).image_processor = getattr(hf, patches)(max_pixels=2**18)
    [finding] = limit_pictures(processor, LoadOptions(max_tiles=2))
    assert "--max-pixels" in finding.fix


def test_a_limited_processor_is_an_ordinary_one(tmp_path):
    limit_pictures(processor := qwen(), LoadOptions(max_pixels=50_000))
    array = np.zeros((600, 800, 3), np.uint8)
    expected = given(processor, (800, 600))
    assert [given(processor, each) for each in (array, torch.from_numpy(array).permute(2, 0, 1))] == [expected] * 2
    assert given(copy.deepcopy(processor), array) == given(pickle.loads(pickle.dumps(processor)), array) == expected
    assert given(processor, (112, 84)) == given(qwen(), (112, 84))
    processor.save_pretrained(tmp_path)
    assert "patch_size" in repr(processor)


def test_the_plan_and_the_loaded_model_get_the_limit(tmp_path):
    folder = random_vlms.save(tmp_path, "qwen3_vl", most_pixels=2**20)
    model, processor = spanwise.load(folder, device_map="cpu", max_pixels=2**14, context=512)
    content = [{"type": "image", "image": Image.new("RGB", (900, 900))}, {"type": "text", "text": "Hi"}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert inputs["image_grid_thw"].tolist() == [[1, 8, 8]]
    assert model(**inputs).logits.isfinite().all()


def test_a_config_that_has_max_pixels_still_gets_the_keyword(tmp_path):
    config = tiny.save(tmp_path) / "config.json"
    assert "takes no pictures" in str(spanwise.plan(tmp_path, max_pixels=5).findings)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_pixels": 9}))
    assert spanwise.load(tmp_path, device_map="cpu", max_pixels=5)[0].config.max_pixels == 5


def test_load_refuses_a_quantized_kv_cache(llama_folder):
    with pytest.raises(SpanwiseError, match="kv_cache works only in the engine"):
        spanwise.load(llama_folder, kv_cache="8bit")
