"""The rules, by cause. `phrases.py` gives the notation of what they say, and `rule.py` their conditions."""

from spanwise.logs.rule import CERTAIN, GUESS, LIKELY, POSSIBLE, STRONG, Rule

# Symptoms that have several causes.
_NAN = (
    "probability tensor contains; perplexity (?:is |of )?(?:nan|inf)\\b; ppl (?:is )?nan\\b;"
    "logits (?:are |is |become |contains? )?(?:all )?nans?\\b;"
    "nans? (?:values )?(?:in (?:the )?)?(?:logits|outputs?|hidden|perplexity|probabilit);"
    "outputs? (?:is |are |contains? )(?:all )?nan\\b; hidden states ... nans?\\b; returns nan\\b;"
    "produces nan\\b; invalid multinomial distribution; out of range float values are not json;"
    "tensor with all nans"
)
_GIBBERISH = (
    "gibberish; jibberish; garbage(?! collect); garbled; nonsens; incoherent; incomprehensible;"
    "unreadable (?:text|output); word salad; gobbledygook; meaningless; mojibake; junk\\b; rubbish;"
    "unintelligible; scrambled; makes? no sense; random (?:characters|symbols|tokens|words|letters|text);"
    "corrupt(?:ed)? (?:output|text|answer); unk unk unk;"
    "same (?:token|word|character) (?:over|again|repeated|forever);"
    "repeats? (?:the same|one|a single) (?:token|word|char); exclamation (?:marks|points);"
    "wrong (?:outputs?|answers?|results?)\\b"
)
_EMPTY = (
    "onesymbol;"  # what `ranking.py` calls a long run of exclamation marks
    "empty (?:output|response|answer|string|repl|completion); content null ... finish reason length;"
    "pad pad pad; comes? back (?:empty|blank); outputs? (?:is|are) (?:empty|blank); only pad\\b; black image;"
    "loss (?:is |becomes )?nan\\b"
)
_ZEROS = (
    "all zeros?\\b; tensors? of zeros; returns? zeros; arrives? as zeros; becomes? zeros?\\b;tensor 0 0 ... cuda [1-7]"
)
_HANG = (
    "sits (?:at|there|on) ... for(?: )?ever; waits? for(?: )?ever; blocks? for(?: )?ever; no progress;"
    "hangs?\\b; hanging; hung\\b; stalls?\\b; stalled; stuck\\b; freezes; frozen at; deadlock(?:ed)?\\b;"
    "never (?:finishes|returns|completes); watchdog caught collective operation timeout;"
    "no available shared memory broadcast"
)
_LOOKUP = "srcindex srcselectdimsize; index out of range in self; vectorized gather kernel index out of bounds"
_INDEX = "index out of bounds failed; sizes i index sizes i; index \\d+ is out of bounds for dimension"
_CRASH = (
    "device side assert triggered; cublas status (?:execution failed|not initialized|internal error);"
    "illegal memory access; unspecified launch failure"
)
_DEVICES = (
    "expected all tensors to be on the same device; indices should be either on cpu or on the same device;"
    "tensors to be on (?:the )?same device; must be on (?:the )?same device;"
    "tensors are not at the same device; is on cuda \\d+ different from other tensors;"
    "tensor on device \\w+ ... is not on the expected device;"
    "input type torch (?:cuda )?\\w+ and weight type torch (?:cuda )?\\w+ should be the same"
)
_SHAPES = "size of tensor a \\d+ must match the size; expanded size of the tensor \\d+ must match"
_IMPORT = (
    "no module named; undefined symbol; dll load failed; cannot open shared object; cannot import name;"
    "glibc \\d+ \\d+ not found"
)
_API = "has no attribute; unexpected keyword argument; cannot import name; required positional argument;no module named"

_ATTENTION = r"flash[_-]?attn|xformers|flashinfer"
_QUANTIZER = r"bitsandbytes|gptq|awq|marlin|torchao|quanto|hqq"
_RESIDUAL = (
    r"residual|shortcut|\b(\w{1,30}) = \1 \+ |forward: \w{1,30} = \w{1,30} \+ \w{1,30}$"
    r"|(?:mlp|attn|attention|ffn)\w{0,12} \+ |\+ (?:self\.)?(?:mlp|attn|attention|drop_path|ffn)"
)
_POSITIONS = r"wpe|position|rotary|cos\[|rope"
_ROUND = r"\((?:77|512|514|1024|2048|4096|8192|16384|32768)\)"

RULES = (
    Rule(
        "peer-copy",
        CERTAIN,
        "a size or an index is really old memory, so a copy between GPUs never arrived.",
        "; ".join(rf"{digit}\d{{17,19}}\b" for digit in range(1, 10)),
        stale=True,
        unless=("one-fails",),
    ),
    Rule(
        "peer-copy",
        STRONG,
        "it works on one GPU and not on several, so data is probably lost between them.",
        f"{_NAN}; {_GIBBERISH}; {_EMPTY}; {_ZEROS}; {_LOOKUP}; {_INDEX}; {_HANG}",
        when=("one-works",),
    ),
    Rule(
        "peer-copy",
        LIKELY,
        "a kernel fails only on several GPUs, so its input was probably lost between them.",
        f"{_CRASH}; fwd incompatible function arguments",
        when=("one-works",),
        not_at="triton|" + _QUANTIZER,
    ),
    Rule(
        "peer-copy",
        LIKELY,
        "the model is split over GPUs and its numbers are wrong, as when copies don't arrive.",
        f"{_GIBBERISH}; {_ZEROS}; {_INDEX}; perplexity nan",
        when=("several", "model"),
        unless=("one-fails", "half-only", "long"),
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "the GPUs wait for each other for ever, as they do on a broken link.",
        _HANG,
        when=("several",),
        unless=("one-fails",),
        not_at="download|dataloader|pip |tokenizers",
    ),
    Rule(
        "peer-copy", POSSIBLE, "a tensor on another GPU holds zeros.", _ZEROS, when=("several",), unless=("one-fails",)
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "NaN on several GPUs can come from a copy that never arrived.",
        _NAN,
        when=("several",),
        unless=("one-fails", "half-only"),
    ),
    Rule(
        "peer-copy",
        GUESS,
        "a kernel failed on a split model, which a lost copy can cause.",
        f"{_CRASH}; fwd incompatible function arguments",
        when=("several", "model"),
        unless=("one-fails", "labels"),
    ),
    Rule(
        "peer-copy",
        STRONG,
        "direct copies between these GPUs fail.",
        "verification error element; peer access is not supported between; peer mapping resources exhausted;"
        "failed to enable peer access; amd vi event logged io page fault; dmar dma (?:read|write) ... fault;"
        "nccl p2p disable 1 (?:it )?(?:fixes|fixed|works|helps|makes it work|solves); works with nccl p2p disable",
    ),
    Rule(
        "peer-copy",
        GUESS,
        "a collective never finished, as on a broken link.",
        "watchdog caught collective operation timeout",
    ),
    Rule(
        "peer-copy",
        GUESS,
        "the answers are right on one GPU only, so data is probably lost between GPUs.",
        r"outputs?\b; answers?\b; repl(?:y|ies); responses?\b; generations?\b; logits; results?\b; text\b",
        when=("one-works", "several"),
        unless=("failure", "slow"),
    ),
    Rule(
        "split-block",
        STRONG,
        "the device map cut a block in two, so its residual sum spans two GPUs.",
        _DEVICES,
        code=_RESIDUAL,
        not_at=r"cpu|embeds? \+|embeddings? \+|\+ \S{0,12}(?:pos|mask)|loss",
    ),
    Rule(
        "split-block",
        STRONG,
        "the model doesn't say which of its blocks must stay whole.",
        "no split modules attribute; does not support device map",
    ),
    Rule(
        "split-block",
        STRONG,
        "the second half of a block is on another GPU than its first.",
        _DEVICES,
        at=r"self\.(?:post_attention_layernorm|norm2|ln_2|layer_norm2)\(",
        not_at="cpu",
    ),
    Rule(
        "cross-device",
        LIKELY,
        "an operation got tensors from two devices.",
        _DEVICES,
        not_at=r"input type \(torch\.(cuda\.\w+\) and weight type \(torch\.cuda|\w+\) and weight type \(torch\.\w+\))",
    ),
    Rule(
        "wrong-current-device",
        STRONG,
        "a Triton kernel was launched on one GPU with another GPU's tensors.",
        "cannot be accessed from triton",
    ),
    Rule(
        "wrong-current-device",
        STRONG,
        "a custom kernel ran on the current GPU, which doesn't hold its tensors.",
        "illegal memory access; invalid resource handle; invalid device context; context is destroyed",
        at=r"triton|mamba|causal_conv|apex|liger",
        when=("several",),
    ),
    Rule(
        "wrong-current-device",
        LIKELY,
        "a kernel fails on any GPU but the first, which is the current one.",
        "illegal memory access; invalid resource handle",
        when=("first-only",),
    ),
    Rule(
        "wrong-current-device",
        LIKELY,
        "a Triton kernel was launched in another GPU's context.",
        "triton error cuda (?:context is destroyed|invalid device context|invalid resource handle)",
    ),
    Rule(
        "attention-unsupported",
        CERTAIN,
        "this attention kernel can't run on this GPU or with these inputs.",
        "flashattention only supports?; flashattention\\d requires compute capability; only supports ampere;"
        "flashattention (?:forward |backward )?only supports? head; cutlass[fb] no kernel found;"
        "no available kernel aborting; expected is sm[89]0; is sm[89]\\w is sm\\w+ to be true;"
        "does not support flash attention; fa2 is only supported on;"
        "does not support an attention implementation through; flash attention ... is not available on cpu;"
        "cannot use fa version; flashinfer requires (?:gpus with )?sm",
    ),
    Rule(
        "attention-unsupported",
        STRONG,
        "xformers has no kernel for this GPU.",
        "requires device with capability; requires a gpu with compute capability;"
        "no operator found for memory efficient",
        unless=("unbuilt",),
    ),
    Rule(
        "attention-unsupported",
        POSSIBLE,
        "the model insists on flash attention, which it can't use here.",
        "flash attention is not (?:available|supported); flashattention is not (?:available|supported)",
        at="error:",
    ),
    Rule(
        "attention-install",
        STRONG,
        "xformers was built for another PyTorch, or without CUDA.",
        "xformers wasn t buil[dt] with cuda; xformers can t load c extensions; no such operator xformers",
    ),
    Rule(
        "attention-install",
        CERTAIN,
        "the attention package is missing, or was built for another PyTorch or CUDA.",
        f"{_IMPORT}; not found in your environment; failed building wheel; failed to build;"
        "could not build wheels; no package metadata was found",
        at=_ATTENTION,
        not_at="warning|falling back|better performance|from 'transformers",
    ),
    Rule(
        "attention-install",
        STRONG,
        "flash attention was asked for, and isn't installed.",
        "package (?:for )?flash ... seems? (?:to be not|not to be) installed;"
        "package for flashattention\\d ... to be installed; flashattention\\d has been toggled on;"
        "could not find any flash attn implementation; flashattention is only supported on cuda 1",
    ),
    Rule(
        "attention-install",
        LIKELY,
        "the attention package couldn't be built.",
        "cuda home environment variable is not set; metadata generation failed; nvcc was not found",
        when=("building-attention",),
    ),
    Rule(
        "dtype-unsupported",
        CERTAIN,
        "the GPU or the kernel doesn't support this dtype.",
        "bfloat16 is only supported on; bf16 requires target sm; bf16 bf16 requires target;"
        "feature ... bf16 ... requires target; current cuda device does not support bfloat16;"
        "your setup doesn t support bf16;"
        "not implemented for (?:bfloat16|half|float8); fp8e4nv (?:data type is )?not supported;"
        "unsupported scalartype bfloat16; bfloat16 is not supported on; bf16 mixed precision requires;"
        "does not support bfloat16 compilation",
    ),
    Rule(
        "dtype-unsupported",
        STRONG,
        "this GPU has no bfloat16 matrix product.",
        "cublas status (?:not supported|arch mismatch)",
        at="16bf|bfloat16",
    ),
    Rule(
        "fp16-overflow",
        CERTAIN,
        "the numbers are wrong in float16 only, so they outgrow its range.",
        f"{_NAN}; {_GIBBERISH}; {_EMPTY}",
        when=("half-only",),
        unless=("one-works",),
    ),
    Rule(
        "fp16-overflow",
        LIKELY,
        "the model produced inf or NaN, most often by outgrowing float16's range.",
        _NAN,
        when=("model",),
        unless=("one-works",),
    ),
    Rule(
        "fp16-overflow",
        LIKELY,
        "the sampler got inf or NaN, most often because float16 overflowed.",
        "probability tensor contains",
        unless=("one-works",),
    ),
    Rule(
        "fp16-overflow",
        POSSIBLE,
        "the model runs in float16 and its answers are empty or wrong, as after an overflow.",
        f"{_GIBBERISH}; {_EMPTY}",
        when=("half", "model"),
        unless=("one-works",),
    ),
    Rule(
        "fp16-overflow",
        STRONG,
        "this model overflows in float16.",
        "does not support float16 ... numerical instability",
    ),
    Rule(
        "token-range",
        CERTAIN,
        "a token was added to the tokenizer, and the embedding has no row for it.",
        f"{_LOOKUP}; {_INDEX}; device side assert triggered",
        when=("new-tokens",),
        unless=("one-works", "labels"),
    ),
    Rule("token-range", LIKELY, "an id is beyond the last row of the embedding.", _LOOKUP),
    Rule(
        "token-range",
        POSSIBLE,
        "a kernel failed at the embedding, as it does for an id beyond the last row.",
        f"{_CRASH}; {_INDEX}",
        at=r"embed_tokens|wte|word_embeddings|torch\.embedding|in embedding",
        unless=("labels",),
    ),
    Rule(
        "token-range",
        STRONG,
        "a token id is outside the vocabulary.",
        "token id \\d+ is out of vocab; piece id is out of range; padding idx must be within num embeddings",
    ),
    Rule(
        "context-overflow",
        STRONG,
        "a position is beyond the model's table of positions.",
        f"{_LOOKUP}; {_INDEX}",
        at=_POSITIONS,
        unless=("one-works", "several"),
    ),
    Rule(
        "context-overflow",
        STRONG,
        "long inputs fail, so they probably exceed the model's context.",
        f"{_LOOKUP}; {_INDEX}; {_SHAPES}; device side assert triggered",
        when=("long", "model"),
        unless=("one-works", "labels"),
    ),
    Rule(
        "context-overflow",
        LIKELY,
        "the input is longer than a buffer that was sized for the model's context.",
        _SHAPES,
        at=_ROUND,
        when=("model",),
        not_at=r"lora|linear|mlp|norm",
    ),
    Rule(
        "context-overflow",
        STRONG,
        "the prompt and the answer together exceed the context.",
        "maximum context length is; longer than the maximum model length;"
        "exceeds? (?:the )?(?:available )?context (?:size|window|length); requested tokens \\d+ exceed;"
        "is greater than the derived max model len; prompt is too long; input prompt ... is too long;"
        "is longer than the model s context; max new tokens must be \\d+ given;"
        "exceeds? the model s maximum context; total sequence length exceeds cache; context length exceeded;"
        "cannot forward sequence of length",
    ),
    Rule(
        "context-overflow",
        GUESS,
        "the input is longer than the model was made for.",
        "will result in indexing errors; will exceed the model s predefined maximum length",
        when=("failure",),
    ),
    Rule(
        "out-of-memory",
        STRONG,
        "a GPU ran out of memory.",
        "cuda out of memory; hip out of memory; cuda (?:error|failure) (?:\\d+ )?out of memory;"
        "cublas status alloc failed; cudamalloc failed; cudaerrormemoryallocation;"
        "unable to allocate cuda\\d buffer; insufficient vram; torch (?:cuda )?outofmemoryerror;"
        "cuda error \\d+ at ... out of memory; failed to allocate cuda\\d buffer",
    ),
    Rule(
        "out-of-memory",
        STRONG,
        "the weights leave too little GPU memory for the cache.",
        "can be stored in kv cache; no available memory for the cache blocks;"
        "larger than the available kv cache memory; less than desired gpu memory utilization;"
        "not enough memory please try to increase mem fraction",
    ),
    Rule(
        "out-of-memory",
        LIKELY,
        "the model doesn't fit in the memory there is.",
        "offload the whole model to the disk; device map had weights offloaded to the disk;"
        "defaultcpuallocator (?:can t allocate|not enough)",
    ),
    Rule(
        "arch-unsupported",
        STRONG,
        "this build has no kernels for this GPU's architecture.",
        "no kernel image is available; is not compatible with the current pytorch installation;"
        "cudaerrornokernelimagefordevice; pytorch no longer supports this gpu; unsupported gpu architecture;"
        "is too old to be supported by the triton; minimum (?:and maximum )?cuda capability supported by;"
        "is not defined for option gpu name; invalid device function; no device code compatible with cuda arch;"
        "which is of compute capability cc; unknown cuda arch",
    ),
    Rule(
        "driver-mismatch",
        STRONG,
        "the NVIDIA driver doesn't match the CUDA libraries, or isn't loaded.",
        "driver on your system is too old; driver version is insufficient; unsupported display driver;"
        "driver library version mismatch; forward compatibility was attempted;"
        "compiled with an unsupported toolchain; found no nvidia driver; unsatisfied condition cuda;"
        "couldn t communicate with the nvidia driver; unexpected error from cudagetdevicecount;"
        "nvmlerror librmversionmismatch; libcuda so (?:1 )?cannot open; cuda driver initialization failed;"
        "nvrm api mismatch; requires a newer cuda driver",
    ),
    Rule(
        "version-mismatch",
        LIKELY,
        "the model's code was written for another version of transformers.",
        _API,
        at=r"'\w{0,30}cache' "
        r"|for(?:causallm|conditionalgeneration)' object has no attribute '_?(?:gen|ext|sup|val)"
        r"|all_tied_weights_keys|from '?transformers|named 'transformers\."
        r"|'(?:generation|\w{1,30})config' object|tokenizer\w{0,4}' object"
        r"|from '?(?:accelerate|peft|huggingface_hub)"
        r"|module '(?:torch|transformers)[\w.]{0,40}' has no|attribute 'generate'"
        r"|'(?:cache_position|position_embeddings|num_items_in_batch"
        r"|padding_side|seq_len|load_in_[48]bit|num_logits_to_keep)'",
        not_at="nonetype",
    ),
    Rule(
        "version-mismatch",
        POSSIBLE,
        "the model's own code and the installed libraries disagree about an interface.",
        f"{_API}; too many values to unpack; not enough values to unpack; nonetype object is not subscriptable",
        at="transformers_modules",
        not_at=r"no module named|nonetype' object has no attribute '(?!shape|size)",
    ),
    Rule(
        "version-mismatch",
        STRONG,
        "the installed libraries are too old or too new for this model, or for each other.",
        "transformers does not recognize this architecture; rope scaling must be a dictionary with;"
        "untagged enum (?:modelwrapper|pypre); tokenizer class \\w+ does not exist;"
        "is required for a normal functioning of this module; unknown model architecture;"
        "operator torchvision nms does not exist; compiled with different cuda (?:major )?versions;"
        "requires you to upgrade torch; require users to upgrade torch;"
        "model architectures ... are not supported for now; mismatches the version that was used to compile",
    ),
    Rule(
        "version-mismatch",
        LIKELY,
        "this version of transformers doesn't know the model's type.",
        "keyerror",
        code="configuration_auto",
    ),
    Rule(
        "version-mismatch",
        LIKELY,
        "a compiled extension was built for another PyTorch.",
        "undefined symbol (?:zn\\w{1,3}(?:c10|at|torch)|nccl|nvjitlink)",
    ),
    Rule(
        "version-mismatch",
        POSSIBLE,
        "the caller and the installed model code disagree about a method's arguments.",
        "unexpected keyword argument; required positional argument; positional arguments but",
        at=r"(?:rotaryembedding|attention|decoderlayer|forcausallm|cache|mixin|tokenizer)\w{0,8}\.\w{1,60}\(\)|/transformers/",
    ),
    Rule(
        "checkpoint-damaged",
        STRONG,
        "a file of the model is cut short, corrupt, or a Git LFS pointer.",
        "error while deserializing header; metadataincompletebuffer; headertoo(?:large|small);"
        "pytorchstreamreader failed; invalid load key v\\b; unable to load weights from pytorch checkpoint;"
        "without having git lfs installed; file not fully covered; data is not within the file bounds;"
        "invalid magic (?:number|characters); consistency check failed file should be;"
        "unexpected eof expected \\d+ more bytes; model proto parsefromarray; invalidheaderdeserialization",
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
        "cannot cast a (?:bitsandbytes|gptq)",
    ),
    Rule(
        "quantization",
        STRONG,
        "the failure is inside the quantizer.",
        f"{_IMPORT}; has no attribute; no package metadata was found; named symbol not found;"
        "cublas status not supported",
        at=_QUANTIZER + r"|'s?cb'|quant_state|ops\.cu",
        not_at="warning|transformers_modules.{0,200}no attribute",
    ),
    Rule("quantization", GUESS, "bitsandbytes has no GPU code here.", "bitsandbytes was compiled without gpu support"),
    Rule(
        "tp-indivisible",
        CERTAIN,
        "the model's heads or widths can't be shared evenly among this many GPUs.",
        ""
        "divisible by (?:the )?(?:tensor (?:model )?parallel|tp\\b|world size|num shards"
        "|number of (?:gpus|shards|devices));"
        "not aligned with the quantized weight shape; size per partition \\d+ is not divisible;"
        "not divisible by weight quantization block",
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
        "device-assert",
        GUESS,
        "a kernel's check failed, and the log doesn't say why.",
        f"device side assert triggered; {_INDEX}",
        at="cuda|assert",
        when=("model",),
        unless=("labels",),
    ),
)
