"""How to confirm each cause, and how to fix it in whichever tool made the log."""

from collections.abc import Collection
from typing import NamedTuple

from spanwise.diagnostics.logs.context import Fact
from spanwise.diagnostics.logs.measures import Measure
from spanwise.findings import Cause


class Advice(NamedTuple):
    confirm: str
    fix: str


ADVICE: dict[Cause, Advice] = {
    "peer-copy": Advice(
        "`spanwise doctor` tests every link. A model that fits on one GPU should work there.",
        "copy through host memory: `spanwise run SCRIPT` for PyTorch, NCCL_P2P_DISABLE=1 with "
        "--disable-custom-all-reduce for vLLM, a build with -DGGML_CUDA_NO_PEER_COPY=ON for llama.cpp. "
        "`spanwise serve FILE.gguf` runs llama.cpp's files that way.\n"
        "NCCL_P2P_DISABLE doesn't affect tensor.to(). To mend the link, try iommu=pt, ACS off or another driver.",
    ),
    "split-block": Advice(
        "print model.hf_device_map: parts of one layer are on different GPUs.",
        "`spanwise run SCRIPT` keeps blocks whole. Or name the block's class in no_split_module_classes.",
    ),
    "cross-device": Advice(
        "print the .device of each operand in the failing line.",
        "`spanwise run SCRIPT` moves stray tensors. Or add .to(other.device) there, and send inputs to model.device.",
    ),
    "wrong-current-device": Advice(
        "in the failing call, torch.cuda.current_device() differs from the tensors' device. "
        "If they are on the CPU, the layer was offloaded instead.",
        "`spanwise run SCRIPT` sets the device for each block. Or call the kernel "
        "under `with torch.cuda.device(x.device):`.",
    ),
    "attention-unsupported": Advice(
        "`spanwise doctor` tries each kernel on each GPU. flash-attn 2 needs capability 8.0 and a 16-bit dtype.",
        'pass attn_implementation="sdpa" or "eager", and use float16 before Ampere. '
        "`spanwise run SCRIPT` also replaces the kernel under a model's own code.",
    ),
    "attention-install": Advice(
        "`spanwise doctor` says whether flash_attn and xformers import.",
        "install a build made for your PyTorch and CUDA, or uninstall it and use SDPA. "
        "`spanwise run SCRIPT` stands in for both packages.",
    ),
    "dtype-unsupported": Advice(
        "`spanwise doctor` shows each GPU's capability: bfloat16 needs 8.0, and float8 needs 8.9.",
        "load in float16 (vLLM: --dtype half), or float32 on the CPU. `spanwise plan MODEL` chooses a dtype.",
    ),
    "fp16-overflow": Advice(
        "it works in bfloat16 or float32. If it works on one GPU instead, run `spanwise doctor`.",
        "load in bfloat16, or float32 before Ampere. Turning sampling off only hides it.",
    ),
    "token-range": Advice(
        "compare input_ids.max() with model.get_input_embeddings().num_embeddings, or run `spanwise plan MODEL`.",
        "use the tokenizer released with the weights, and pad with an existing token. "
        "After adding tokens, call model.resize_token_embeddings(len(tokenizer)).",
    ),
    "context-overflow": Advice(
        "a short prompt works, and prompt plus answer exceeds max_position_embeddings or the server's limit.",
        "shorten the prompt or the answer, or raise the limit if the model allows (--max-model-len, --ctx-size).",
    ),
    "out-of-memory": Advice(
        "`spanwise plan MODEL --context N` shows what each GPU needs, and nvidia-smi what else is using it.",
        "lower the context (vLLM: --max-model-len) or the batch, quantize, or leave room on each GPU with max_memory.",
    ),
    "arch-unsupported": Advice(
        "`spanwise doctor` says whether this PyTorch has kernels for each GPU.",
        "install a build for the card: CUDA 12.8 or later for the RTX 50, CUDA 12.6 for a V100 or older. "
        "Rebuild extensions with TORCH_CUDA_ARCH_LIST set.",
    ),
    "driver-mismatch": Advice(
        "`spanwise doctor` compares the driver with PyTorch's CUDA version.",
        "update the driver and reboot, or install a build for an older CUDA. "
        "In a container, pass --gpus all and take cuda/compat off LD_LIBRARY_PATH.",
    ),
    "version-mismatch": Advice(
        "compare `pip list` with the model's requirements and transformers_version in its config.json.",
        "install the versions that the model names. `spanwise run SCRIPT` restores what older models' code expects.",
    ),
    "checkpoint-damaged": Advice(
        "`spanwise plan MODEL` checks the files. A weight file of about 130 bytes is a Git LFS pointer.",
        "check that the disk has room, then download the file again (`git lfs pull` in a clone).",
    ),
    "quantization": Advice(
        "`spanwise doctor` says whether bitsandbytes imports, and `spanwise plan MODEL --quantize 4bit` if it fits.",
        "update the quantizer, choose a format that the GPU supports, keep every layer on a GPU, "
        "and don't move or cast the model after loading.",
    ),
    "tp-indivisible": Advice(
        "divide num_attention_heads and intermediate_size in config.json by the number of GPUs.",
        "use a tensor-parallel size that divides them, or split by layers (vLLM: --pipeline-parallel-size), "
        "as `spanwise chat MODEL` does on any number of GPUs.",
    ),
    "device-assert": Advice(
        "run again with CUDA_LAUNCH_BLOCKING=1, or on the CPU, and explain that whole log. If a short prompt works, "
        "it is the context. If one GPU works, it is the link. If every prompt fails, suspect a token id.",
        "restart the process, which can't use the GPU again. `spanwise plan MODEL` checks the token ids.",
    ),
    "device-map": Advice(
        "print model.hf_device_map, or compare the map that you pass with model.named_modules().",
        "give every module a device, and don't move the model afterwards. For distributed training, or a model that "
        "takes no map, load without one. `spanwise chat MODEL` places the model itself.",
    ),
    "gpu-missing": Advice(
        "run nvidia-smi and `spanwise doctor` where the program runs, and print CUDA_VISIBLE_DEVICES.",
        "install the NVIDIA driver and a CUDA build, unset CUDA_VISIBLE_DEVICES, and give a container --gpus all.",
    ),
    "gpu-faulty": Advice(
        "`dmesg | grep Xid` and `nvidia-smi -q` name the card. Swap slots: the fault follows the card or stays.",
        "power the machine off and on. If it returns, check the power cables, riser and cooling, "
        "and lower the power limit (nvidia-smi -pl). A card that keeps failing needs replacing.",
    ),
    "rank-lost": Advice(
        "find the first error in each rank's log. With none, `py-spy dump` shows which rank is elsewhere. "
        "If no collective ever finished, test the network, and the links with `spanwise doctor`.",
        "mend the rank that failed, and keep every rank on the same branch. Raise the time-out for slow preparation. "
        "Between machines, open the ports and set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
    ),
    "model-missing": Advice(
        "list the folder, or open the repository's page. A path that doesn't exist is taken for a repository's name, "
        "and a private repository looks absent until you log in.",
        "pass the exact repository name, or the absolute path of a folder with the config, tokenizer and weights. "
        "Download the files that it lacks.",
    ),
    "model-unsupported": Advice(
        "look for `architectures` of config.json in the tool's list of models. "
        "If a newer release lists it, yours is only too old.",
        "use a release, a tool or an Auto class that supports it: the model's card names one.",
    ),
    "package-missing": Advice(
        "`python -m pip show PACKAGE`, with the Python that runs the program. It may be in another environment.",
        "install the package that the message names into that environment, and restart the program.",
    ),
    "remote-code": Advice(
        "config.json or tokenizer_config.json has an auto_map.",
        "read the repository's Python files, then pass trust_remote_code=True (--trust-remote-code), "
        "to the tokenizer too.",
    ),
    "chat-template": Advice(
        "call tokenizer.apply_chat_template(messages, tokenize=False) on the same messages, then on one user message. "
        "If that fails too, the template is at fault.",
        "send the roles that the template takes: merge the system prompt into the first user message, and alternate "
        "user and assistant. Or pass another template (--chat-template).",
    ),
    "image": Advice(
        "count the pictures and the placeholders in the prompt. If they agree, see whether the prompt was truncated.",
        "build the prompt with the processor's chat template, one placeholder a picture, "
        "and raise the length limit or shrink the pictures so that none is cut off.",
    ),
    "disk": Advice(
        "`df -h` on the model cache, the output folder and /tmp.",
        "free space, or move the cache (HF_HOME, OLLAMA_MODELS) and TMPDIR to a larger disk.",
    ),
}

_MEND_THE_LINK = "To mend the link, try iommu=pt, ACS off or another driver."

# The fix for someone who has taken these measures, which the usual fix names. The first entry that applies wins.
_FIXES_AFTER: list[tuple[Cause, set[Measure], str]] = [
    (
        "peer-copy",
        {"run"},
        f"compiled extensions and TorchScript copy over the link by themselves: give them one GPU. {_MEND_THE_LINK}",
    ),
    (
        "peer-copy",
        {"no-nccl-p2p"},
        "other copies than NCCL's still use the link: `spanwise run SCRIPT` for PyTorch's tensor.to(), "
        f"--disable-custom-all-reduce for vLLM. {_MEND_THE_LINK}",
    ),
    ("split-block", {"run"}, "give each block one entry in the device map, or add .to(other.device) in that line."),
    (
        "cross-device",
        {"run"},
        "add .to(other.device) there. A tensor that is left on the CPU isn't moved for you, "
        "nor is one in compiled code, TorchScript or a backward pass.",
    ),
    ("wrong-current-device", {"run"}, "call the kernel under `with torch.cuda.device(x.device):`."),
    ("attention-unsupported", {"run"}, "call torch's scaled_dot_product_attention there, in float16 before Ampere."),
    ("attention-install", {"run"}, "install a build made for your PyTorch and CUDA, or uninstall it and use SDPA."),
    ("version-mismatch", {"run"}, "install the versions that the model or the script names."),
]

# The fix for a log that names this model or tool. The first entry that applies wins.
_FIXES_FOR: list[tuple[Cause, Fact, str]] = [
    (
        "dtype-unsupported",
        "no-float16",
        "load in float32 (vLLM: --dtype float32), or use bfloat16 on an Ampere or newer GPU. "
        "This model overflows in half precision, and its answers are then empty.",
    ),
    (
        "attention-unsupported",
        "no-float16",
        'pass attn_implementation="sdpa" or "eager", in float32 before Ampere: this model overflows in half precision.',
    ),
    ("attention-unsupported", "ollama", "set OLLAMA_FLASH_ATTENTION=0, and unset OLLAMA_KV_CACHE_TYPE."),
    ("attention-unsupported", "llama.cpp", "pass --flash-attn off, and leave the cache's type at f16."),
    ("attention-unsupported", "vllm", "let vLLM choose the attention backend, or name another, such as TRITON_ATTN."),
    ("out-of-memory", "ollama", "lower num_ctx, num_gpu or OLLAMA_NUM_PARALLEL, or pull a smaller quantization."),
    ("out-of-memory", "llama.cpp", "lower --ctx-size or --n-gpu-layers, or use a smaller quantization."),
    (
        "out-of-memory",
        "vllm",
        "lower --max-model-len or --max-num-seqs, quantize, or add GPUs. Raise --gpu-memory-utilization if the cache "
        "is too small, and lower it if an allocation failed or other programs hold memory.",
    ),
    ("context-overflow", "ollama", "shorten the prompt, or raise num_ctx (OLLAMA_CONTEXT_LENGTH)."),
    ("version-mismatch", "ollama", "update Ollama, and pull the model again."),
    ("version-mismatch", "llama.cpp", "update llama.cpp, and convert the model again if its file is old."),
    ("checkpoint-damaged", "ollama", "check that the disk has room, then `ollama rm` the model and pull it again."),
    ("quantization", "llama.cpp", "update llama.cpp, or quantize the 16-bit file to another type, such as Q8_0."),
    ("arch-unsupported", "ollama", "update Ollama, or build it with CMAKE_CUDA_ARCHITECTURES set for the card."),
    ("arch-unsupported", "llama.cpp", "rebuild llama.cpp on this machine with -DCMAKE_CUDA_ARCHITECTURES=native."),
    ("device-assert", "llama.cpp", "restart and update the runtime. If it returns, try without flash attention."),
]
_AFTER_LAUNCH_BLOCKING = "the traceback's last line is the op that failed. On the CPU, its error says more."


def advice_for(cause: Cause, taken: Collection[Measure], facts: Collection[Fact] = ()) -> Advice:
    """The advice for a cause, fitted to the log's model and tool, without the measures that are taken already."""
    confirm, fix = ADVICE[cause]
    if cause == "device-assert" and "launch-blocking" in taken:
        confirm = _AFTER_LAUNCH_BLOCKING
    fixes = (instead for its_cause, needs, instead in _FIXES_AFTER if its_cause == cause and needs.issubset(taken))
    fitted = (instead for its_cause, fact, instead in _FIXES_FOR if its_cause == cause and fact in facts)
    return Advice(confirm, next(fitted, next(fixes, fix)))
