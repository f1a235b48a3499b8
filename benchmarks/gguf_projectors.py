"""Holds tiny random vision models, converted by llama.cpp into a file and its projector, against their originals.

    python -m benchmarks.gguf_projectors LLAMA_CPP_SOURCE [--only qwen3.5-vl] [--fixtures FILE]

For a chat with a picture, the file's processor must give the original's inputs, and its model the original's logits.
`--fixtures` packs these files for the tests, with the narrowest form of each model in `gguf_mixtures`.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import spanwise
from benchmarks import gguf_mixtures
from tests import tiny
from tests.checkpoint.gguf_originals import answer_of, picture_inputs

WIDTH, TOLERANCE = 32, 2e-4
# Run by itself, since the converter brings its own `gguf`. It knows tokenizers by their hashes, so ours gets a name.
CONVERT = """
import sys, torch
from pathlib import Path
from conversion import ModelBase, ModelType, TextModel, get_model_architecture, get_model_class
import gguf

TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for folder in sorted(map(Path, sys.argv[1:]), key=lambda each: "qwen4" in each.name):  # it alters a shared table
    config, fused = ModelBase.load_hparams(folder, False), "fused" in folder.name
    for name, kind in [("model", ModelType.TEXT), ("mmproj", ModelType.MMPROJ)][: 1 + ("vision_config" in config)]:
        converter = get_model_class(get_model_architecture(config, kind), mmproj=name == "mmproj")
        options = {"eager": True, "fuse_qkv": fused, "fuse_gate_up_exps": fused}
        model = converter(folder, gguf.LlamaFileType.MOSTLY_F16, folder / f"{name}.gguf", **options)
        model.set_vocab = lambda: TextModel._set_vocab_gpt2(model)
        with torch.inference_mode():
            model.write()
"""
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'PICTURE' }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
COLOURS = {"image_mean": [0.25, 0.5, 0.75], "image_std": [0.5, 0.25, 0.125]}
TEXTS = {name: (kind, own | {"vocab_size": 288}) for name, (kind, own) in gguf_mixtures.settings(WIDTH).items()}


def qwen(kind, text, vision, processor, videos):
    tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokens |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]}} | text
    vision = {"depth": 3, "num_heads": 2, "hidden_size": 16, "out_hidden_size": WIDTH, "patch_size": 4} | vision
    least = 256**2 if processor == "Qwen3VLProcessor" else 56**2
    pictures = COLOURS | {"patch_size": vision["patch_size"]}
    parts = {
        "image_processor": transformers.Qwen2VLImageProcessor(
            size={"shortest_edge": least, "longest_edge": 3584**2}, **pictures
        ),
        "video_processor": getattr(transformers, videos)(**pictures),
    }
    config = {"model_type": kind, "text_config": text, "vision_config": vision}
    return config, tokens, "<|vision_start|><|image_pad|><|vision_end|>", processor, parts


def qwen3(kind, text, deep_layers=()):
    vision = {"intermediate_size": 24, "num_position_embeddings": 16, "deepstack_visual_indexes": list(deep_layers)}
    return qwen(kind, text, vision | {"patch_size": 16, "hidden_size": 8}, "Qwen3VLProcessor", "Qwen3VLVideoProcessor")


def gemma3(text):
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"patch_size": 4, "image_size": 64, "vision_use_head": False}
    text = text | {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 16}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": vision, "mm_tokens_per_image": 16}
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64}, image_seq_length=16, **COLOURS)
    return config, tokens, "<start_of_image>", "Gemma3Processor", {"image_processor": images, "image_seq_length": 16}


def gemma4(prefix, config):
    tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "video_token": "<|video|>"}
    tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    parts = {
        "feature_extractor": getattr(transformers, f"{prefix}AudioFeatureExtractor")(),
        "image_processor": getattr(transformers, f"{prefix}ImageProcessor")(patch_size=2),
        "video_processor": getattr(transformers, f"{prefix}VideoProcessor")(patch_size=2),
    }
    return config, tokens, "<|image|>", f"{prefix}Processor", parts


def vision_cases():
    """Each one's config, its named tokens, its mark for a picture, and its processor's class and parts."""
    plain = {name: value for name, value in TEXTS["qwen2-moe"][1].items() if "expert" not in name and "moe" not in name}
    text = {name: own | {"max_position_embeddings": 1024} for name, (_, own) in [*TEXTS.items(), ("", ("", plain))]}
    narrow, gemma = {"head_dim": 8}, text["gemma4-moe"] | {"use_bidirectional_attention": "vision"}
    dense = {name: value for name, value in gemma.items() if "expert" not in name and "moe" not in name}
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "patch_size": 2, "head_dim": 8}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 96}
    small = dense | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 288}
    windows = {"intermediate_size": 24, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    return {
        "qwen2-vl": qwen(
            "qwen2_vl", text[""], {"embed_dim": 16, "hidden_size": WIDTH}, "Qwen2VLProcessor", "Qwen2VLVideoProcessor"
        ),
        "qwen2.5-vl": qwen("qwen2_5_vl", text[""], windows, "Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor"),
        "qwen3-vl": qwen3("qwen3_vl", text[""] | narrow, [1]),
        "qwen3-vl-moe": qwen3("qwen3_vl_moe", text["qwen3-moe"] | narrow | {"moe_intermediate_size": 24}, [0, 2]),
        "qwen3.5-vl": qwen3("qwen3_5", text["qwen3.5"]),
        "qwen3.5-moe-vl": qwen3("qwen3_5_moe", text["qwen3.5-moe"]),
        "qwen4-exp-vl": qwen3("qwen4_exp", text["qwen4-exp"]),
        "gemma3-vl": gemma3(text[""]),
        "gemma4-vl": gemma4(
            "Gemma4", {"model_type": "gemma4", "text_config": gemma, "vision_config": tower | {"standardize": True}}
        ),
        "gemma4-small-vl": gemma4(
            "Gemma4",
            {
                "model_type": "gemma4",
                "text_config": small | {"use_bidirectional_attention": None},
                "vision_config": tower | {"use_clipped_linears": True},
                "audio_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
                | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 8},
            },
        ),
        "gemma4-unified-vl": gemma4(
            "Gemma4Unified",
            {
                "model_type": "gemma4_unified",
                "text_config": dense,
                "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 96},
                "audio_config": {"audio_embed_dim": 8},
            },
        ),
    }


@torch.no_grad()
def randomize(model):
    """Every tensor, with few values: float16 holds them exactly, and they compress well."""
    torch.manual_seed(0)
    for name, weight in sorted(model.state_dict().items()):
        if not weight.is_floating_point():
            continue
        if name.endswith(("_min", "_max")):
            weight.fill_(1 if name.endswith("_max") else -0.75)
        elif weight.dim() > 1 and not name.endswith(("gate.weight", "router.weight", "router.proj.weight")):
            weight.copy_(torch.randint(-1, 2, weight.shape) / 8)
        else:  # a router's scores must not tie
            weight.copy_(weight.eq(1).all() + torch.randint(-64, 64, weight.shape) / 256)
    return gguf_mixtures.make_releasable(model).eval()


def save_text_model(folder, kind, settings):
    model = randomize(transformers.AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)))
    tiny.save(folder, model)
    gguf_mixtures.make_as_released(model.config, folder)
    stored = load_file(folder / "model.safetensors")
    head = {name: each for name, each in stored.items() if name.startswith(("mtp.", "model.layers.2."))}
    head = {name: each for name, each in head.items() if ".experts." not in name}
    save_file({"logits": answer_of(model), **head}, folder / "expected.safetensors")


def save_vision_model(folder, fields, tokens, mark, processor_class, parts):
    tokenizer = tiny.byte_tokenizer(template := TEMPLATE.replace("PICTURE", mark), extra_special_tokens=tokens)
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in tokens.items()}
    config = AutoConfig.for_model(**fields, **ids)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    processor = getattr(transformers, processor_class)(tokenizer=tokenizer, chat_template=template, **parts)
    tiny.save(folder, model, processor)
    gguf_mixtures.make_as_released(config, folder)
    inputs = picture_inputs(processor)
    expected = {"logits": answer_of(model, inputs), "input_ids": inputs["input_ids"]}
    save_file(expected, folder / "expected.safetensors")


def error_of(folder):
    model, processor = spanwise.load(folder / "model.gguf", device_map="cpu", dtype="float32")
    expected = load_file(folder / "expected.safetensors")
    inputs = picture_inputs(processor) if "input_ids" in expected else None
    assert inputs is None or inputs["input_ids"].equal(expected["input_ids"]), "the prompt differs"
    return float((answer_of(model, inputs) - expected["logits"]).abs().max() / expected["logits"].abs().max())


def pack(folders, archive):
    with tarfile.open(archive, "w:xz") as tar:
        for file in (file for folder in folders for file in (*folder.glob("*.gguf"), folder / "expected.safetensors")):
            tar.add(file, f"{file.parent.name}/{file.name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the folder with convert_hf_to_gguf.py")
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument("--files", type=Path, help="keep the files here, and use those that are there")
    parser.add_argument("--fixtures", type=Path, help="tests/checkpoint/gguf_originals.tar.xz")
    options, cases = parser.parse_args(), vision_cases()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        names = options.only or [*cases, *(TEXTS if options.fixtures else ())]
        folders = [(options.files or Path(scratch)) / name for name in names]
        new = [folder for folder in folders if not (folder / "model.gguf").exists()]
        for folder in new:
            save = save_vision_model if folder.name in cases else save_text_model
            save(folder, *(cases | TEXTS)[folder.name])
        if new:
            paths = {"PYTHONPATH": os.pathsep.join(map(str, (options.source, options.source / "gguf-py")))}
            subprocess.run([sys.executable, "-c", CONVERT, *new], env=os.environ | paths, check=True)
        failures = 0
        for folder in folders:
            try:
                passed, report = (error := error_of(folder)) < TOLERANCE, f"{error:.0e}"
            except Exception as problem:  # one family's failure shouldn't hide the others' results
                passed, report = False, f"{type(problem).__name__}: {problem}"
            failures += not passed
            print(f"{'ok' if passed else 'FAILED':6} {folder.name:24} {report}", flush=True)
        if options.fixtures:
            pack(folders, options.fixtures)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
