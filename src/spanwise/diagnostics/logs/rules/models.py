"""Checkpoints, quantization, tensor parallelism, and asserts with no other clue."""

from spanwise.diagnostics.logs.rule import CERTAIN, GUESS, LIKELY, POSSIBLE, STRONG, Rule
from spanwise.diagnostics.logs.rules.symptoms import (
    IMPORT,
    INDEX,
    QUANTIZER,
    RAISED,
)

RULES = (
    Rule(
        "checkpoint-damaged",
        STRONG,
        "a file of the model is cut short, corrupt, or a Git LFS pointer.",
        "error while deserializing header; metadataincompletebuffer; headertoo(?:large|small);"
        "pytorchstreamreader failed; invalid load key v\\b; unable to load weights from pytorch checkpoint;"
        "without having git lfs installed; file not fully covered; data is not within the file bounds;"
        "invalid magic (?:number|characters); consistency check failed file should be;"
        "unexpected eof expected \\d+ more bytes; model proto parsefromarray; invalidheaderdeserialization;"
        "invalidheader; incomplete metadata; header too (?:large|small); tensorinvalidinfo;"
        "safetensorerror invalidoffset; failed finding central directory; model is corrupted or incomplete;"
        "failed to read (?:magic|tensor (?:data|info)|key value pairs); unexpectedly reached end of file;"
        "gguf magic invalid; invalid (?:gguf|file) magic; is this really a ggml file; could not parse modelproto;"
        "storage has wrong (?:byte )?size; file might be corrupted; invalid magic number corrupt;"
        "does not contain the valid metadata; safetensors archive ... does not contain; file does not contain tensor;"
        "git lfs github com spec",
    ),
    Rule(
        "checkpoint-damaged",
        LIKELY,
        "a file of the model is missing or can't be read.",
        "no such file or directory; does not appear to have (?:a )?files? named",
        at=r"-\d{5}-of-\d{5}",
    ),
    Rule(
        "checkpoint-damaged",
        LIKELY,
        "a file of the model ends too soon or holds something else.",
        "ran out of input; pickle data was truncated; invalid load key; not a valid json file; eof while parsing;"
        "jsondecodeerror",
        at=r"torch/serialization|config\.json|tokenization_|load_state_dict|get_checkpoint_shard",
    ),
    Rule(
        "checkpoint-damaged",
        LIKELY,
        "the model's weights are missing or incomplete.",
        "no file named (?:pytorch model|model safetensors);"
        "does not appear to have a file named (?:pytorch model|model safetensors); cannot find any model weights;"
        "error loading model missing tensor; following weights were not initialized from checkpoint;"
        "state dictionary of the model you are trying to load is corrupted",
    ),
    Rule(
        "checkpoint-damaged",
        POSSIBLE,
        "a file of the model isn't what it should be.",
        "badzipfile; unpicklingerror; eoferror; checksum (?:mismatch|did not match|does not); digest mismatch;"
        "hash mismatch; unexpected eof; expected value at line 1; jsondecodeerror; cannot reshape array",
        at=r"safetensors|gguf|serialization\.py|pytorch_model|tokenizer\.json|tokenizerfast|utils/hub\.py|\.pth?\b"
        r"|\.ckpt",
        not_at=r"requests/|weights.only",
    ),
    Rule(
        "quantization",
        STRONG,
        "the quantized model doesn't fit on the GPUs, and its layers can't be offloaded as they are.",
        "some modules are dispatched on the cpu or the disk; model with a device map that contains a cpu;"
        "found modules on cpu disk",
    ),
    Rule(
        "quantization",
        CERTAIN,
        "the quantizer is missing, or can't run on this GPU or this model.",
        "cublaslt ran into an error; cuda setup failed despite; quantization requires; quantized model requires;"
        "cpu only version of bitsandbytes; using load in 8bit true requires; is not supported for 4 bit or 8 bit;"
        "is not supported for [48] bit; cuda is required but not available for bitsandbytes;"
        "quantization method ... is not supported for the current gpu; quantization state not initialized;"
        "unknown quantization (?:type|method); blockwise quantization only supports;"
        "fp8 quantized models is only supported; quantization method specified in the model config;"
        "cannot find the config file for (?:awq|gptq); is not supported for quantization method;"
        "cannot cast a (?:bitsandbytes|gptq);"
        "cannot perform fine tuning on purely quantized; requires the latest version of bitsandbytes;"
        "only tensors of floating point (?:and complex )?dtype can require;"
        "can t train a model that has been loaded in [48] bit; no gpu found a gpu is needed for quantization;"
        "gpu is required to (?:quantize|run awq); can t pass load in 4bit; serialize int4 models;"
        "bitsandbytes library load error; cuda setup error; does not contain bitsandbytes;"
        "mxfp4 quantized models is only; unsupported (?:quantization|quant method);"
        "quantization scheme is not supported; marlin (?:kernel )?(?:does not support|is not supported|requires);"
        "failed to find a kernel that can implement the wna16;"
        "cannot merge lora layers when the model is \\w+ quantized; is not supported for hqq",
    ),
    Rule(
        "quantization",
        STRONG,
        "the failure is inside the quantizer.",
        f"{IMPORT}; has no attribute; no package metadata was found; named symbol not found;"
        "cublas status not supported",
        at=QUANTIZER + r"|'s?cb'|quant_state|ops\.cu",
        not_at="warning|transformers_modules.{0,200}no attribute",
    ),
    Rule("quantization", GUESS, "bitsandbytes has no GPU code here.", "bitsandbytes was compiled without gpu support"),
    Rule(
        "quantization",
        POSSIBLE,
        "the failure is inside the quantizer.",
        f"{RAISED}",
        code=r"/(?:bitsandbytes|auto_gptq|gptqmodel|awq|torchao|quanto|hqq)/|/quantizers/|/quantization/|quantization_config",
        not_at=r"cuda error|same device|divisible|transformers_modules",
    ),
    Rule(
        "quantization",
        POSSIBLE,
        "the checkpoint is quantized in a way that this loader doesn't expect.",
        "keyerror; size mismatch for; no module or parameter named; does not have a parameter or a buffer named;"
        "has no attribute",
        at=r"qweight|qzeros|g_idx|\.absmax|weight_scale|\.scb\b|weight_format|weight_packed",
    ),
    Rule(
        "quantization",
        GUESS,
        "the quantized layers don't have the shape or dtype that the code expects.",
        "not implemented for (?:char|byte); got signed char; unsigned char; but found (?:char|byte);"
        "shapes cannot be multiplied \\w+ and (?:1x\\d{6,12}|\\d{6,12}x1)\\b",
        when=("model",),
        unless=("mundane",),
        at=r"transformers|modeling|bitsandbytes|peft",
    ),
    Rule(
        "tp-indivisible",
        CERTAIN,
        "the model's heads or widths can't be shared evenly among this many GPUs.",
        ""
        "divisible by (?:the )?(?:tensor (?:model )?parallel|tp\\b|world size|num shards"
        "|number of (?:gpus|shards|devices));"
        "not aligned with the quantized weight shape; size per partition \\d+ is not divisible;"
        "not divisible by weight quantization block;"
        "divisible by (?:the )?(?:tp size|mp size|model parallel|num gpus|gpu count|device count);"
        "multiple of (?:the )?(?:tensor parallel|tp size|world size|number of gpus);"
        "evenly (?:divided|split|divisible) (?:by|across|among) (?:the )?(?:\\d+ )?(?:gpus|ranks|shards|tp\\b|tensor);"
        "not divisible by (?:min thread|block [nk]\\b); not divisible by the number of tensor;"
        "loading a checkpoint for mp \\d+ but world size",
        not_at="batch",
    ),
    Rule(
        "tp-indivisible",
        STRONG,
        "a dimension of the model can't be shared evenly among this many GPUs.",
        "is not divisible by \\d; assertionerror",
        code=r"ensure_divisibility|heads\w{0,8} % \S{0,12}(?:tp_|world_)|tp_size % ",
    ),
    Rule(
        "tp-indivisible",
        LIKELY,
        "a dimension of the model can't be shared evenly among this many GPUs.",
        "is not divisible by \\d",
        when=("several",),
        not_at="batch",
    ),
    Rule(
        "tp-indivisible",
        STRONG,
        "the heads can't be shared evenly among this many GPUs.",
        "heads ... (?:divisible|divided|multiple of); assert \\w+ ... heads ... (?:tp|world) size",
        when=("several",),
        not_at=r"embed_dim|hidden_size must|d_model|batch",
    ),
    Rule(
        "device-assert",
        GUESS,
        "a kernel's check failed, and the log doesn't say why.",
        f"device side assert triggered; {INDEX}",
        at="cuda|assert",
        when=("model",),
        unless=("labels",),
    ),
)
