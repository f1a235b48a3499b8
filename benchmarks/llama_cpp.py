"""`spanwise serve` beside llama.cpp's server on the CPU, with weights of the same size.

    python -m benchmarks.llama_cpp FOLDER_OF_LLAMA_SERVER [--models smollm dense mixture] [--types F16 Q4_0 Q4_K_M]

Both have their default flags, except that llama.cpp gets a slot for each client. Answers have 48 tokens, and their
time includes the prefill of a new question. "Prefill" is a new prompt of about 512 tokens, with an answer of one. After
a warm-up the servers take turns, and each figure is the median of its turns.
"""

import argparse
import itertools
import os
import platform
import re
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import gguf
import psutil
import torch
import transformers
from huggingface_hub import snapshot_download

import spanwise
from benchmarks.gguf_file import write_gguf
from benchmarks.serving import first_token_seconds, peer, throughput
from support.servers import serving

SMOLLM, CLIENTS, SLOT_TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 16, 1024
_SHARED = {"vocab_size": 49152, "hidden_size": 2048, "num_attention_heads": 32, "max_position_embeddings": 8192}
RANDOM = {
    # The layers of Llama 3.2 1B: 1.2 billion weights.
    "dense": ("llama", {"num_hidden_layers": 16, "intermediate_size": 8192, "num_key_value_heads": 8}),
    # Eight layers of Qwen3-30B-A3B, with a quarter of its experts: 1.6 billion weights.
    "mixture": (
        "qwen3_moe",
        {"num_hidden_layers": 8, "head_dim": 128, "num_key_value_heads": 4, "norm_topk_prob": True}
        | {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
}
# For each of llama.cpp's types, the options with which Spanwise loads the original. With None, it loads the same file.
TYPES = {"F16": {}, "Q4_0": {"quantize": "4bit"}, "Q4_K_M": None}
# Vector instructions, by Linux's name and by llama.cpp's.
_INSTRUCTIONS = {name: name.upper() for name in ("avx", "avx2", "fma", "f16c", "avx512_vnni", "avx512_bf16")} | {
    "avx512f": "AVX512",
    "amx_int8": "AMX_INT8",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
_SETTLING = 3  # seconds. What a server does when it is first idle mustn't fall into the other's turn
_numbers = itertools.count(1000)


def check_build(server, cpuinfo):
    """Refuse a llama.cpp that lacks vector instructions of the processor in `cpuinfo`. Returns its version."""
    with tempfile.TemporaryDirectory() as empty:  # it describes itself before it misses the model
        command = [server, "--verbose", "--model", Path(empty, "none.gguf"), "--host", "127.0.0.1", "--port", "0"]
        log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60).stdout
    if not (described := re.search(r"system_info: .*", log)):
        raise SystemExit(f"{server} doesn't say which instructions it was built for.")
    built, present = re.findall(r"(\w+) = 1\b", described[0]), cpuinfo.split()
    if missing := [name for flag, name in _INSTRUCTIONS.items() if flag in present and name not in built]:
        raise SystemExit(
            f"{server} was built without this processor's {', '.join(missing)}, so it would be too easy to beat. "
            "Build it on this machine, with -DGGML_NATIVE=ON."
        )
    return version[0] if (version := re.search(r"build:? \d+ \(\w+\)", log)) else "of an unknown version"


def processor(cpuinfo):
    """A virtual machine's name for it may leave the generation out, which the family and the model give."""
    fields = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", cpuinfo))
    name, numbers = fields.pop("model name", platform.machine()), [" ".join(each) for each in fields.items()]
    return ", ".join([name, *numbers, torch.backends.cpu.get_cpu_capability(), f"{psutil.cpu_count(False)} cores"])


def checkpoint(name, files):
    if name not in RANDOM:
        return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors"])
    if not (folder := files / name).exists():
        model_type, sizes = RANDOM[name]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **_SHARED, **sizes, bos_token_id=1, eos_token_id=2)
        unfinished = files / f"{name}.part"
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(unfinished)
        transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder


def gguf_file(name, kind, files, programs):
    if not (file := files / f"{name}-{kind}.gguf").exists():
        unfinished = file.with_suffix(".part")
        if kind == "F16":
            write_gguf(checkpoint(name, files), unfinished, torch.float16)
        else:
            command = [programs / "llama-quantize", gguf_file(name, "F16", files, programs), unfinished, kind]
            subprocess.run(command, check=True, capture_output=True)
        unfinished.rename(file)
    return file


def decode_speed(clients, client):
    return throughput(client, "model", clients, rounds=1, ignore_eos=True)


def prefill_speed(client):
    """The prompt's first words are new, so that neither server can reuse more than a few tokens."""
    system = {"role": "system", "content": f"{str(next(_numbers))[::-1]}."}
    seconds, tokens = first_token_seconds(client, [system, {"role": "user", "content": "The tide came in. " * 98}])
    return tokens / seconds


LOADS = {
    "1 client": partial(decode_speed, 1),
    f"{CLIENTS} clients": partial(decode_speed, CLIENTS),
    "prefill": prefill_speed,
}


def compare(name, kind, files, programs, turns):
    """Print a row of the table for each load."""
    file, slots = gguf_file(name, kind, files, programs), ("--parallel", CLIENTS, "--ctx-size", CLIENTS * SLOT_TOKENS)
    model, options = (file, {}) if TYPES[kind] is None else (checkpoint(name, files), TYPES[kind])
    flags = [f"--{option}={value}" for option, value in options.items()]
    sizes = spanwise.plan(model, **options).cpu_weights, sum(each.n_bytes for each in gguf.GGUFReader(file).tensors)
    with serving(model, *flags) as ours, peer(programs / "llama-server", "--model", file, *slots) as other:
        clients, weights = (ours.client, other), " and ".join(f"{size / 1e6:,.0f}" for size in sizes)
        time.sleep(_SETTLING)
        for load in ["1 client"] if name in RANDOM else LOADS:
            _, *rounds = ([LOADS[load](client) for client in clients] for _ in range(1 + turns))
            speeds = [median(each) for each in zip(*rounds, strict=True)]
            ratios = sorted(first / second for first, second in rounds)
            ratio = f"{speeds[0] / speeds[1]:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"| {name}, {kind} | {weights} | {load} | {speeds[0]:.1f} | {speeds[1]:.1f} | {ratio} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, help="the folder of llama-server and llama-quantize")
    parser.add_argument("--models", nargs="+", choices=["smollm", *RANDOM], default=["smollm", *RANDOM])
    parser.add_argument("--types", nargs="+", choices=TYPES, default=[*TYPES])
    parser.add_argument("--files", type=Path, help="a folder in which the models' files, 15 GB, are kept between runs")
    parser.add_argument("--turns", type=int, default=3)
    arguments, cpuinfo = parser.parse_args(), Path("/proc/cpuinfo").read_text()
    programs = arguments.programs.resolve()
    version = check_build(programs / "llama-server", cpuinfo)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    transformers.logging.disable_progress_bar()
    print(f"{processor(cpuinfo)}. llama.cpp {version}.\n")
    print(
        "| Model | MB of weights | Load | Spanwise, tokens/s | llama.cpp | Ratio (its range) |\n" + "| --- " * 6 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        (files := arguments.files or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name, kind in itertools.product(arguments.models, arguments.types):
            compare(name, kind, files, programs, arguments.turns)


if __name__ == "__main__":
    main()
