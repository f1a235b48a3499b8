"""Holds tiny random models of each family, converted and quantized by llama.cpp's own tools, against their originals.

    python -m benchmarks.gguf_families LLAMA_CPP_SOURCE LLAMA_CPP_PROGRAMS [--types Q4_K_M Q8_0] [--only llama qwen3]

A float32 file must give the original's logits, over twice the length that its RoPE was trained for. A quantized file,
split over two simulated cards with a broken link, must give those of the weights that it holds. Those weights are what
llama-quantize makes of it in float32, so Spanwise's readers of blocks have no part in the reference. The same goes
for an MTP head.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig

import spanwise
from benchmarks import gguf_mixtures
from spanwise.checkpoint.gguf.header import read_header
from spanwise.checkpoint.model import read_checkpoint
from spanwise.checkpoint.source import Source
from spanwise.config import LoadOptions
from spanwise.planning.blocks import complete_map, find_blocks
from spanwise.planning.weight_sizes import tensor_sizes
from spanwise.runtime.mtp import read_head

TRAINED, TOLERANCE = 32, 2e-4  # tokens; of the largest logit
IDS = torch.arange(3, 3 + 2 * TRAINED)[None] * 7 % 500
SIZES = {"vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {"intermediate_size": 512, "num_key_value_heads": 2, "max_position_embeddings": 4 * TRAINED}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": TRAINED}
YARN, LINEAR = {"rope_type": "yarn", **SCALED}, {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + n / 48 for n in range(24)], "long_factor": [1 + n / 4 for n in range(24)]}
MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA_3 = {FULL: LINEAR, SLIDING: {"rope_type": "default", "rope_theta": 200.0}}
GEMMA_4 = {"head_dim": 64, "global_head_dim": 128, "sliding_window": 16, "final_logit_softcapping": 30.0}
T5 = {"d_model": 256, "d_kv": 64, "d_ff": 512, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
# Run by itself, since the converter brings its own `gguf`. Its tokenizers are known by their hashes, so ours is put in.
CONVERT = """
import json, sys, torch
from pathlib import Path
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
import gguf

def set_vocab(model):
    count, writer = model.hparams["vocab_size"], model.gguf_writer
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"▁{number}" for number in range(count - len(tokens))])
    writer.add_token_scores([0.0] * count)
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (count - len(tokens))])

for folder in sorted(map(Path, sys.argv[1:]), key=lambda each: "qwen4" in each.name):  # it alters a shared table
    try:
        name = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
        fused = dict.fromkeys(["fuse_qkv", "fuse_gate_up_exps"], True) if "fused" in folder.name else {}
        model = get_model_class(name)(folder, gguf.LlamaFileType.ALL_F32, folder / "F32.gguf", eager=True, **fused)
        for each in {model, getattr(model, "impl", model)}:
            each.set_vocab = lambda each=each: set_vocab(each)
        with torch.inference_mode():
            model.write()
    except Exception as error:
        print(f"{folder.name} wasn't converted: {error!r}")
"""


def plain(model_type, **settings):
    return partial(AutoConfig.for_model, model_type, **SIZES | settings)


def decoder(model_type, **settings):
    return plain(model_type, **DECODER | settings)


CASES = {
    "llama": decoder("llama", num_key_value_heads=4),
    "llama-linear-biases": decoder("llama", rope_parameters=LINEAR, attention_bias=True, mlp_bias=True),
    "llama-3-tied": decoder("llama", rope_parameters=LLAMA_3, tie_word_embeddings=True),
    "llama-fused": decoder("llama", attention_bias=True),
    "mistral": decoder("mistral", head_dim=128, sliding_window=None),
    "ministral3": decoder("ministral3", head_dim=64, rope_parameters=MINISTRAL),
    "qwen2-yarn": decoder("qwen2", rope_parameters=YARN),
    "qwen3": decoder("qwen3", head_dim=128, tie_word_embeddings=True),
    "qwen3-yarn": decoder("qwen3", head_dim=64, rope_parameters=YARN | {"beta_fast": 4.0, "truncate": False}),
    "gemma2": decoder("gemma2", head_dim=64, query_pre_attn_scalar=64, sliding_window=16, attn_logit_softcapping=5.0),
    "gemma3": decoder(
        "gemma3_text",
        num_hidden_layers=6,
        head_dim=64,
        query_pre_attn_scalar=64,
        sliding_window=16,
        rope_parameters=GEMMA_3,
    ),
    "gemma4": decoder(
        "gemma4_text",
        **GEMMA_4,
        layer_types=[SLIDING, FULL],
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
    ),
    "gemma4-per-layer-inputs": decoder(
        "gemma4_text",
        **GEMMA_4,
        num_hidden_layers=4,
        layer_types=[SLIDING, FULL] * 2,
        vocab_size_per_layer_input=512,
        hidden_size_per_layer_input=256,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
    ),
    "phi3": decoder("phi3", sliding_window=24, original_max_position_embeddings=4 * TRAINED),
    "phi4-longrope": decoder("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=TRAINED),
    "glm": decoder("glm", head_dim=64, rms_norm_eps=1e-5),
    "glm4": decoder("glm4", head_dim=64),
    "bloom": plain("bloom"),
    "falcon": plain("falcon", num_kv_heads=1),
    "falcon-grouped": plain("falcon", num_kv_heads=2, new_decoder_architecture=True),
    "gpt2": plain("gpt2", n_positions=128, n_ctx=128),
    "lfm2": decoder("lfm2", layer_types=["conv", FULL], block_auto_adjust_ff_dim=False),
    "mamba": plain("mamba"),
    "nemotron": decoder("nemotron"),
    "stablelm": decoder("stablelm", use_qkv_bias=True),
    "stablelm-parallel": decoder("stablelm", use_parallel_residual=True),
    "starcoder2": decoder("starcoder2"),
    "t5": plain("t5", **T5),
    "umt5": plain("umt5", **T5),
    **gguf_mixtures.CASES,
}


@torch.no_grad()
def logits_of(model):
    inputs = {"decoder_input_ids": IDS[:, :16]} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, **inputs).logits.cpu()


@torch.no_grad()
def save_original(config, folder):
    """Norms and biases are random too, so that a forgotten shift or order shows."""
    torch.manual_seed(0)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.float32).eval()
    for weight in {each.data_ptr(): each for each in model.state_dict().values()}.values():
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.03 if weight.dim() > 1 else 0.2)
    gguf_mixtures.make_releasable(model).save_pretrained(folder)
    gguf_mixtures.make_as_released(config, folder)
    vocabulary = {str(token): token for token in range(config.get_text_config().vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))
    torch.save(logits_of(model), folder / "logits.pt")


def quantize(programs, file, kind, name):
    if not (result := file.with_name(f"{name}.gguf")).exists():
        command = [programs / "llama-quantize", "--allow-requantize", file, result, kind, "1"]
        subprocess.run(command, check=True, capture_output=True)
    return result


def on_cpu(file):
    return spanwise.load(file, device_map="cpu", dtype="float32")[0]


@torch.no_grad()
def drafts_of(path):
    """The output of its MTP head, for random states and embeddings."""
    checkpoint = read_checkpoint(path, LoadOptions())
    head = read_head(checkpoint, checkpoint.skeleton("float32"), torch.device("cpu"))
    torch.manual_seed(0)
    inputs = (torch.randn(*IDS.shape, width) for width in (head.state_size, head.config.hidden_size))
    return head(*inputs, torch.arange(IDS.shape[1])[None])[0]


def error(logits, expected):
    return float((logits - expected).abs().max() / expected.abs().max())


def check_quantized(file, reference):
    """The error on a broken split, and the cards' weights as a share of the file's tensors."""
    blocks = {block.name: number % 2 for number, block in enumerate(find_blocks(reference))}
    expected, device_map = logits_of(reference), complete_map(reference, blocks, 0)
    with spanwise.simulate("2x3090", faults=["peer-zeros"]):
        model, _ = spanwise.load(file, device_map=device_map, dtype="float32", enforce_eager=True)
        found = error(logits_of(model), expected)
        assert {weight.device.index for weight in model.parameters()} == {0, 1}
        held = sum(tensor_sizes(model).values())
    tensors = read_header(Source.locate(file.parent, {}), file.name).tensors
    predictor = f"blk.{reference.config.num_hidden_layers}."  # which only the engine loads
    stored = sum(tensor.size for name, tensor in tensors.items() if not name.startswith(predictor))
    return found, held / stored


def check(folder, programs, types):
    errors = [error(logits_of(on_cpu(folder / "F32.gguf")), torch.load(folder / "logits.pt"))]
    report = f"F32 {errors[0]:.0e}"
    if has_head := any(".nextn." in name for name in read_header(Source.locate(folder, {}), "F32.gguf").tensors):
        errors.append(error(drafts_of(folder / "F32.gguf"), drafts_of(folder)))
        report += f", MTP {errors[-1]:.0e}"
    for kind in types:
        file = quantize(programs, folder / "F32.gguf", kind, kind)
        found, share = check_quantized(file, on_cpu(expanded := quantize(programs, file, "F32", f"{kind}-expanded")))
        errors.append(found)
        report += f"  {kind} {found:.0e}, {share:.3f} of the file's size"
        if has_head:
            errors.append(error(drafts_of(file), drafts_of(expanded)))
            report += f", MTP {errors[-1]:.0e}"
    return all(each < TOLERANCE for each in errors), report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the folder with convert_hf_to_gguf.py")
    parser.add_argument("programs", type=Path, help="the folder with llama-quantize")
    parser.add_argument("--types", nargs="*", default=["Q4_K_M"])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--files", type=Path, help="keep the files here, and use those that are there")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [(options.files or Path(scratch)) / name for name in options.only]
        if new := [folder for folder in folders if not (folder / "F32.gguf").exists()]:
            for folder in new:
                save_original(CASES[folder.name](), folder)
            paths = {"PYTHONPATH": os.pathsep.join(map(str, (options.source, options.source / "gguf-py")))}
            command = [sys.executable, "-c", CONVERT, *new]
            subprocess.run(command, env=os.environ | paths, check=True, stderr=subprocess.DEVNULL)
        failures = 0
        for folder in folders:
            try:
                passed, report = check(folder, options.programs, options.types)
            except Exception as problem:  # one family's failure shouldn't hide the others' results
                passed, report = False, f"{type(problem).__name__}: {problem}"
            failures += not passed
            print(f"{'ok' if passed else 'FAILED':6} {folder.name:24} {report}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
