"""The rules, by cause. `phrases.py` gives the notation of what they say, and `rule.py` their conditions."""

from spanwise.logs.rule import CERTAIN, GUESS, LIKELY, POSSIBLE, STRONG, Rule

# Symptoms that have several causes.
_NAN = (
    "probability tensor contains; perplexity (?:is |of )?(?:nan|inf)\\b; ppl (?:is )?nan\\b;"
    "logits (?:are |is |become |contains? )?(?:all )?nans?\\b;"
    "nans? (?:values )?(?:in (?:the )?)?(?:logits|outputs?|hidden|perplexity|probabilit);"
    "outputs? (?:is |are |contains? )(?:all )?nan\\b; hidden states ... nans?\\b; returns nan\\b;"
    "produces nan\\b; invalid multinomial distribution; out of range float values are not json;"
    "tensor with all nans;"
    "tensor nan nan; logprobs? (?:is |are )?nan\\b; scores (?:are )?nan\\b;"
    "embeddings? (?:is |are |contains? )(?:all )?nan\\b; nan nan nan; gives nans?\\b; full of nans?\\b;"
    "detected nans?\\b; nans? (?:was |is )?detected; input 0 0 failed;"
    "assertion probs; perplexity ... nan\\b"
)
_GIBBERISH = (
    "gibberish; jibberish; garbage(?! collect); garbled; nonsens; incoherent; incomprehensible;"
    "unreadable (?:text|output); word salad; gobbledygook; meaningless; mojibake; junk\\b; rubbish;"
    "unintelligible; scrambled; makes? no sense; random (?:characters|symbols|tokens|words|letters|text);"
    "corrupt(?:ed)? (?:output|text|answer); unk unk unk;"
    "same (?:token|word|character) (?:over|again|repeated|forever);"
    "repeats? (?:the same|one|a single) (?:token|word|char); exclamation (?:marks|points);"
    "wrong (?:outputs?|answers?|results?)\\b;"
    "sameword; gibb?e?rish; babbl; drivel; gobbledegook; token (?:soup|salad); word soup; jumbled?\\b; mangled;"
    "illegible; trash (?:output|text|token);"
    "random (?:\\w+ )?(?:characters|symbols|tokens|words|strings?|unicode|noise|output);"
    "weird (?:characters|symbols|tokens|output|text); strange (?:characters|symbols|tokens|output|text);"
    "messy (?:code|output|text); mix(?:ture)? of (?:\\w+ )?(?:languages|symbols); mixed languages; degenerate;"
    "repeated (?:tokens?|characters?|symbols?|words?); repeats? (?:itself|endlessly|forever);"
    "repeating (?:the same|one|a single|characters|tokens); endless repetition; broken (?:output|text|answers?);"
    "incorrect (?:outputs?|results?|values);"
    "outputs? (?:is|are|gets?|becomes?) (?:\\w+ )?(?:wrong|corrupt|broken|noise|random|incorrect|abnormal);"
    "answers? (?:is|are) (?:wrong|corrupt|broken|noise|random); question marks; replacement characters;"
    "unknown tokens; only unk\\b"
)
_EMPTY = (
    "onesymbol;"  # what `ranking.py` calls a long run of exclamation marks
    "empty (?:output|response|answer|string|repl|completion); content null ... finish reason length;"
    "pad pad pad; comes? back (?:empty|blank); outputs? (?:is|are) (?:empty|blank); only pad\\b; black image;"
    "loss (?:is |becomes )?nan\\b;"
    "blank (?:output|response|answer|repl); nan loss; grad norm nan; empty text;"
    "responses? (?:is|are) (?:empty|blank); repl(?:y|ies) (?:is|are) (?:empty|blank); generates nothing;"
    "outputs nothing; returns nothing; pad tokens only; nothing but pad; token ids 0 0 0 0"
)
_ZEROS = (
    "all zeros?\\b; tensors? of zeros; returns? zeros; arrives? as zeros; becomes? zeros?\\b;"
    "tensor 0 0 ... cuda [1-7];"
    "zeroed\\b; full of zeros; filled with zeros; turns? (?:in)?to zeros?\\b; only zeros;"
    "comes? (?:out|back) (?:as )?zeros?\\b; gives zeros"
)
_HANG = (
    "sits (?:at|there|on) ... for(?: )?ever; waits? for(?: )?ever; blocks? for(?: )?ever; no progress;"
    "hangs?\\b; hanging; hung\\b; stalls?\\b; stalled; stuck\\b; freezes; frozen at; deadlock(?:ed)?\\b;"
    "never (?:finishes|returns|completes); watchdog caught collective operation timeout;"
    "no available shared memory broadcast;"
    "never (?:gets?|goes|moves) (?:past|beyond|further); never (?:starts|responds|proceeds|progresses|ends|answers);"
    "freeze\\b(?! (?:the|all|layer|vi|weight|param)); freezing; froze\\b; locks? up\\b; locked up; soft lockup;"
    "nothing (?:more |else |further )?(?:happens|is printed); no further (?:output|progress|logs?);"
    "stops (?:here|at this|after this|responding); unresponsive; spins? for(?: )?ever; sits? at 100; pinned at 100;"
    "pegged at 100; stays? at 100; waits? indefinitely; blocks? indefinitely; rpc call to \\w+ timed out"
)
_LOOKUP = "srcindex srcselectdimsize; index out of range in self; vectorized gather kernel index out of bounds"
_INDEX = "index out of bounds failed; sizes i index sizes i; index \\d+ is out of bounds for dimension"
_CRASH = (
    "device side assert triggered; cublas status (?:execution failed|not initialized|internal error);"
    "illegal memory access; unspecified launch failure;"
    "cuda error (?:misaligned address|an illegal instruction|the launch timed out);"
    "cudnn status (?:execution failed|mapping error); cublas status mapping error"
)
_DEVICES = (
    "expected all tensors to be on the same device; indices should be either on cpu or on the same device;"
    "tensors to be on (?:the )?same device; must be on (?:the )?same device;"
    "tensors are not at the same device; is on cuda \\d+ different from other tensors;"
    "tensor on device \\w+ ... is not on the expected device;"
    "input type torch (?:cuda )?\\w+ and weight type torch (?:cuda )?\\w+ should be the same;"
    "expected all tensors to be on the same gpu; input tensors need to be on the same gpu;"
    "inputs? (?:must|should) be on the same (?:cuda )?device; not on the same device;"
    "found (?:at least )?two (?:different )?devices; expected (?:\\w+ ){1,3}to be on (?:device )?cuda \\d;"
    "but found one of them on device; expected device cuda \\d+ but got;"
    "does not equal \\d+ while checking arguments; is on cpu but expected it to be on gpu;"
    "arguments are located on different gpus; attempted to set the storage of a tensor on device;"
    "input type \\w+ and weight type torch \\w+ should be the same; device type for generator but found"
)
_SHAPES = (
    "size of tensor a \\d+ must match the size; expanded size of the tensor \\d+ must match;"
    "attention mask should be of size; exceeds dimension size; could not broadcast input array"
)
_IMPORT = (
    "no module named; undefined symbol; dll load failed; cannot open shared object; cannot import name;"
    "glibc \\d+ \\d+ not found;"
    "glibcxx \\d+ \\d+ \\d+ not found; cxxabi \\d+ \\d+ \\d+ not found; symbol not found; is not installed"
)
_API = "has no attribute; unexpected keyword argument; cannot import name; required positional argument;no module named"

_RAISED = "runtimeerror; valueerror; assertionerror; typeerror; keyerror; nameerror; notimplementederror; importerror"

_ATTENTION = r"flash[_-]?attn|xformers|flashinfer|sageattention|flash[ _-]?attention"
_QUANTIZER = r"bitsandbytes|gptq|awq|marlin|torchao|quanto|hqq|compressed.tensors|aqlm|eetq|exllama_?\w{0,3}kernels"
_RESIDUAL = (
    r"residual|shortcut|\b(\w{1,30}) = \1 \+ |forward: \w{1,30} = \w{1,30} \+ \w{1,30}$"
    r"|(?:mlp|attn|attention|ffn)\w{0,12} \+ |\+ (?:self\.)?(?:mlp|attn|attention|drop_path|ffn)"
)
_POSITIONS = r"wpe|position|rotary|cos\[|rope"
_ROUND = r"\((?:77|512|514|1024|2048|2050|4096|8192|16384|32768|65536|131072)\)"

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
        unless=("one-fails", "mundane"),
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
        "nccl p2p disable 1 (?:it )?(?:fixes|fixed|works|helps|makes it work|solves); works with nccl p2p disable;"
        "out of bounds values [1-9]\\d* failed; unless ... nccl p2p disable;"
        "nccl p2p disable 1 ... (?:fixes|fixed|solved|resolve[sd]|goes away|workaround|gets past);"
        "disabling (?:the )?(?:iommu|acs|p2p|peer \\w+|vt d) ... (?:fix|solve|resolve|works|helps);"
        "iommu (?:off|pt) (?:fix|solve|resolve); doesn t support faster communication broadband via p2p;"
        "cudaerrorpeeraccessunsupported; cudaerrortoomanypeers; invalid access of peer gpu memory",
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
        "peer-copy",
        LIKELY,
        "a tensor changed on its way from one GPU to another.",
        "values? (?:\\w+ ){0,2}(?:chang|differ|wrong|corrupt|lost); different (?:values|numbers|data|contents);"
        "data (?:is |gets )?(?:corrupt|lost|wrong|chang); corrupts?\\b; corrupted; corruption;"
        "changes (?:it|its|the values); not equal; doesn t match; does not match; mismatched elements; tensor false;"
        f"{_ZEROS}",
        when=("copy", "several"),
        unless=("failure", "one-fails"),
        not_at=r"(?:=|: )false",
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "the model is split over GPUs and its answers are empty, as when copies don't arrive.",
        f"{_EMPTY}",
        when=("several", "model"),
        unless=("one-fails", "half", "half-only", "mundane"),
        not_at=r"warn|error|loss|grad|!{12}",
    ),
    Rule(
        "peer-copy",
        GUESS,
        "the GPUs fail only when they have to exchange data.",
        "nccl error; ncclunhandledcudaerror; unhandled cuda error; cuda error; custom all reduce cuh",
        when=("one-works",),
        unless=("mundane", "labels"),
        not_at=r"ordinal|duplicate gpu|invalid usage",
    ),
    Rule(
        "peer-copy",
        GUESS,
        "the run stops where the GPUs first exchange data.",
        f"{_HANG}; timed out; timeout",
        when=("collective",),
        unless=("one-fails", "mundane"),
        not_at=r"timeout[=:]|timeout_|request|asyncio|store|socket|rendezvous|download|dataloader",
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
        "split-block",
        STRONG,
        "the device map puts parts of one block on different GPUs.",
        f"{_DEVICES}",
        when=("cut-block",),
        not_at=r"cpu",
    ),
    Rule(
        "split-block",
        STRONG,
        "the two branches of a feed-forward layer are on different GPUs.",
        f"{_DEVICES}",
        code=r"gate_proj\(.{0,40}\* |\* self\.(?:up_proj|w3|ls[12]|gamma)|\b(?:x|h|hidden_states) \+= |\b(?:x"
        r"|h) \+ self\.",
        not_at=r"cpu|embed|pos",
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
        "wrong-current-device",
        STRONG,
        "a kernel fails unless its GPU is made the current one.",
        f"{_CRASH}; invalid resource handle; cuda error invalid argument; triton error; {_ZEROS}; {_NAN}",
        when=("set-device",),
    ),
    Rule(
        "wrong-current-device",
        STRONG,
        "a custom kernel fails on any GPU but the first, which is the current one.",
        f"{_CRASH}; triton error; cuda error invalid argument; {_ZEROS}; {_NAN}; {_GIBBERISH}",
        when=("first-only", "custom-kernel"),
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
        "cannot use fa version; flashinfer requires (?:gpus with )?sm;"
        "flash attention (?:\\d )?(?:only supports?|requires (?:ampere|sm|compute|a gpu));"
        "flashattention (?:\\d )?(?:requires (?:ampere|sm|a gpu)|does not support);"
        "flashattention backward for head dim; does not support (?:the )?(?:sdpa|flex attention|flash attn);"
        "sinks are only supported in flashattention; flash attention build does not support;"
        "flash attn ... not supported (?:on|for) (?:this|your|turing|volta); fa3 is only supported;"
        "flashattention3 (?:is only|only supports); head size \\d+ is not supported by; no valid attention backend;"
        "no available kernel; requires (?:a )?gpu with sm\\d+ ... flash; requires a specific type of gpu",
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
        "attention-unsupported",
        LIKELY,
        "this attention kernel needs more than this GPU has.",
        "out of resource shared memory; only supports? (?:gpu architectures|sm\\d); unsupported (?:cuda )?arch;"
        "requires (?:ampere|hopper|sm\\d); not supported on (?:this|your) (?:gpu|device); no device code compatible",
        at=r"attention|attn|flash|fmha",
        not_at=r"warning|disabled|cannot use",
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
        not_at=r"warning|falling back|better performance|from 'transformers"
        r"|^(?!.{0,2000}error).{0,200}is not installed",
    ),
    Rule(
        "attention-install",
        STRONG,
        "flash attention was asked for, and isn't installed.",
        "package (?:for )?flash ... seems? (?:to be not|not to be) installed;"
        "package for flashattention\\d ... to be installed; flashattention\\d has been toggled on;"
        "could not find any flash attn implementation; flashattention is only supported on cuda 1;"
        "requires flash attn (?:version|to be);"
        "requires flash attention \\d (?:version|to be); you need flash attn package version;"
        "flash attention 2 is not available; flash attn package is required; xformers is not available make sure;"
        "how to install xformers; requires xformers to be; vllm flash attn is not (?:built|installed)",
    ),
    Rule(
        "attention-install",
        LIKELY,
        "the attention package couldn't be built.",
        "cuda home environment variable is not set; metadata generation failed; nvcc was not found;"
        "no module named (?:torch|packaging|wheel); subprocess exited with error; error compiling objects;"
        "ninja build stopped; mismatches the version that was used to compile",
        when=("building-attention",),
    ),
    Rule(
        "attention-install",
        STRONG,
        "the attention package didn't import, so its functions are missing.",
        "is not defined; nonetype object is not callable; has no attribute; please install",
        at=r"(?:name|module) '_?(?:flash_?att|xformers|xops|index_first_axis|(?:un)?pad_input)"
        r"|flash_attn\w{0,24}func\(.{0,400}\n.{0,20}'nonetype' object is not call|error: .{0,200}install (?:flash"
        r"|xformers)",
    ),
    Rule(
        "attention-install",
        LIKELY,
        "the attention package is missing or has the wrong version.",
        "is not installed; not installed; is required; requires flash; not a supported wheel",
        at=r"error: .{0,200}(?:flash[ _-]?att|xformers)",
    ),
    Rule(
        "attention-install",
        LIKELY,
        "the model insists on flash attention, which didn't import.",
        "flash attention is not available but is needed",
        not_at="gpu",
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
        "does not support bfloat16 compilation;"
        "bf16 (?:is )?(?:not supported|unsupported|requires (?:ampere|sm|compute|a gpu));"
        "bfloat16 (?:is )?(?:not supported|unsupported|requires (?:ampere|sm|compute|a gpu));"
        "unsupported (?:dtype|data type) (?:torch )?(?:bfloat16|bf16|float8|half);"
        "type fp8\\w+ not supported; conversion from to f8e4m3nv; scaled mm is only supported on;"
        "fp8 (?:is )?(?:only supported on|not supported on); required for fp8 execution;"
        "unsupported conversion from (?:bf16|f16); intrinsic llvm nvvm \\w+ bf16;"
        "fp16 mixed precision requires a gpu; do not support efficient \\w+ computation; tf32 requires ampere",
    ),
    Rule(
        "dtype-unsupported",
        STRONG,
        "this GPU has no bfloat16 matrix product.",
        "cublas status (?:not supported|arch mismatch)",
        at="16bf|bfloat16",
    ),
    Rule(
        "dtype-unsupported",
        LIKELY,
        "the GPU doesn't support this dtype.",
        "does not support (?:torch )?(?:bfloat16|bf16|fp8|float8);"
        "doesn t support (?:torch )?(?:bfloat16|bf16|fp8|float8); no bf16 support",
        at=r"error",
        not_at=r"falling back|warning",
    ),
    Rule(
        "dtype-unsupported",
        POSSIBLE,
        "this GPU has no kernel for bfloat16.",
        "cublas status (?:not supported|arch mismatch); unable to find an engine; cudnn status not supported;"
        "ptx assembly aborted",
        when=("bfloat16",),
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
        "fp16-overflow",
        LIKELY,
        "values outgrew float16's range.",
        "loss scale already at minimum; minimum loss scale reached;"
        "cannot be converted to type (?:at |c10 )?half without overflow; type of model is not supported with float16;"
        "not enough precision to represent; using float16 precision for \\w+ won t work",
    ),
    Rule(
        "fp16-overflow",
        POSSIBLE,
        "the numbers are inf or NaN in float16, as after an overflow.",
        "nans?\\b; infs?\\b; overflows?\\b; onesymbol",
        when=("half",),
        unless=("one-works", "mundane"),
        at=r"!{12}[^! ]{0,3}$|logit|activation|hidden|loss|output|tensor\(|embedding|score",
        not_at=r"warn|stack|=inf|no nan",
    ),
    Rule(
        "fp16-overflow",
        POSSIBLE,
        "the answer is wrong on one GPU too, and NaN logits give this token.",
        "onesymbol",
        when=("one-fails",),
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
        "token id \\d+ is out of vocab; piece id is out of range; padding idx must be within num embeddings;"
        "out of vocabulary token id;"
        "token ids? ... (?:exceeds?|larger than|greater than|outside|beyond) (?:the )?(?:model s )?vocab;"
        "token id \\d+ is out of (?:range|bounds); contains out of vocab; invalid token \\d+ \\d+;"
        "out of range piece id; id is out of range for (?:the )?vocab",
    ),
    Rule(
        "token-range",
        LIKELY,
        "the tokenizer has more tokens than the embedding has rows.",
        "size mismatch for; trying to set a tensor of shape; vocab size mismatch; assert loaded weight shape",
        at=r"embed_tokens|lm_head|wte|word_embeddings|vocab",
        when=("new-tokens",),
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
        "cannot forward sequence of length;"
        "exceeds? (?:the )?(?:model s )?max(?:imum)? (?:context|seq\\w*|model|position|input) (?:len|size|window|emb);"
        "longer than the maximum (?:allowed|context) length;"
        "input is too long for (?:the |this )?(?:requested )?(?:model|context);"
        "inputs must have less than \\d+ tokens; input length \\d+ (?:tokens )?exceeds;"
        "input length of input ids is \\d+ but;"
        "prompt (?:length |of )?(?:\\d+ )?(?:tokens )?(?:is )?(?:too long|exceeds);"
        "context (?:window|length|size) (?:is full|exceeded|has been exceeded|overflow); exceed context window;"
        "context the overflows; failed to find (?:a )?kv cache slot; could not find a kv slot;"
        "exceed context size error; max tokens must be at least 1 got \\d;"
        "max tokens or max completion tokens is too large; is greater than the derived context length;"
        "maximum sequence length (?:is|of) \\d+ (?:but|however); is too long and exceeds",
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
        "cuda error \\d+ at ... out of memory; failed to allocate cuda\\d buffer;"
        "cuda error memory allocation; cuda error out of memory; triton error cuda out of memory;"
        "cuda runtime error (?:2 )?out of memory; cudnn status alloc failed; cusolver status alloc failed;"
        "failed to allocate (?:buffer for kv cache|compute (?:pp )?buffers); erroroutofdevicememory;"
        "mps backend out of memory; xpu out of memory; oom when allocating tensor;"
        "allocation on device ... out of memory; failed to cuda calloc; not enough (?:gpu memory|vram);"
        "out of (?:vram|gpu memory); tried to allocate \\d+ \\d+ [gm]ib; cuda oom\\b; memoryerror cuda",
    ),
    Rule(
        "out-of-memory",
        STRONG,
        "the weights leave too little GPU memory for the cache.",
        "can be stored in kv cache; no available memory for the cache blocks;"
        "larger than the available kv cache memory; less than desired gpu memory utilization;"
        "not enough memory please try to increase mem fraction;"
        "insufficient memory for (?:the )?kv cache; not enough memory to handle \\d+ prefill;"
        "kv cache is needed which is larger; model requires more system memory; model does not fit",
    ),
    Rule(
        "out-of-memory",
        LIKELY,
        "the model doesn't fit in the memory there is.",
        "offload the whole model to the disk; device map had weights offloaded to the disk;"
        "defaultcpuallocator (?:can t allocate|not enough)",
    ),
    Rule(
        "out-of-memory",
        POSSIBLE,
        "the process ran out of memory while it loaded the model.",
        "killed\\b; sigkill; exit code 137; exitcode 9\\b; oomkilled; cannot allocate memory; std bad alloc;"
        "paging file is too small; memoryerror",
        when=("loading",),
        unless=("mundane",),
        not_at=r"\b(?:i|we) killed",
    ),
    Rule(
        "arch-unsupported",
        STRONG,
        "this build has no kernels for this GPU's architecture.",
        "no kernel image is available; is not compatible with the current pytorch installation;"
        "cudaerrornokernelimagefordevice; pytorch no longer supports this gpu; unsupported gpu architecture;"
        "is too old to be supported by the triton; minimum (?:and maximum )?cuda capability supported by;"
        "is not defined for option gpu name; invalid device function; no device code compatible with cuda arch;"
        "which is of compute capability cc; unknown cuda arch;"
        "is not compatible with (?:the |this )?(?:current )?pytorch; cuda error no binary for gpu; no binary for gpu;"
        "sm \\d+a? is not a recognized processor; cuda capability sm \\d+ is not; triton only supports devices of;"
        "was not compiled for (?:this |your )?(?:gpu|cuda arch|compute); invalid target architecture;"
        "ptx version \\d+ \\d+ does not support target; not a recognized processor for this target;"
        "hiperrornobinaryforgpu; invalid value for gpu architecture; no compiled cutlass scaled mm for;"
        "device kernel image is invalid; detected \\w+ ... gpu which is not (?:yet )?supported",
    ),
    Rule(
        "arch-unsupported",
        POSSIBLE,
        "this GPU is older than the kernels need.",
        "compute capability; requires target sm; unsupported (?:sm|compute|architecture); requires sm\\d",
        at=r"error.{0,300}(?:requir|at least|support|minimum|or higher)",
        not_at=r"bf16|bfloat|fp8|flash|quantiz",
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
        "nvrm api mismatch; requires a newer cuda driver;"
        "cudaerrorinsufficientdriver; cudaerrorunsupportedptxversion; cudaerrorsystemdrivermismatch;"
        "cuda error (?:system driver mismatch|unsupported ptx version|compat not supported);"
        "please update your (?:gpu |nvidia )?driver; does not match dso version;"
        "nvidia driver (?:is )?(?:too old|not loaded); nvml error driver not loaded; driver not loaded;"
        "libnvidia ml so (?:1 )?cannot open; api call is not supported in the installed cuda driver;"
        "error 802 system not yet; cuda driver is a stub library;"
        "undefined symbol (?:cu(?:tensormap|launchkernelex|getprocaddress)|nvmldevice);"
        "unsupported version \\d+ \\d+ current version is; cuda unknown error this may be due",
    ),
    Rule(
        "driver-mismatch",
        POSSIBLE,
        "a package was built for a CUDA release that isn't installed.",
        "libcu(?:dart|blas|blaslt|sparse|dnn|pti) so (?:\\d+ ){0,3}cannot open; libnvrtc so (?:\\d+ ){0,3}cannot open",
        not_at=r"warning|dlerror",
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
        r"|logits_to_keep|past_key_values?|use_auth_token|evaluation_strategy|dispatch_batches|standardize_cache_format"
        r"|padding_side|seq_len|load_in_[48]bit|num_logits_to_keep)'",
        not_at="nonetype|dataparallel' object",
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
        "model architectures ... are not supported for now; mismatches the version that was used to compile;"
        "requires (?:transformers|accelerate|tokenizers|peft|torch) \\d+ \\d+ ... (?:but|found|you have);"
        "please (?:upgrade|update) (?:your )?(?:transformers|accelerate|peft);"
        "requires (?:a newer|the latest) version of (?:transformers|accelerate);"
        "is already used by a transformers config; compiled using numpy 1 x cannot; numpy dtype size changed;"
        "couldn t load custom c ops; unknown pre tokenizer type; unknown rope scaling type;"
        "unrecognized configuration class; could not import module \\w+ are this object s;"
        "does not have a generate method; weights only load failed; no longer supported ... (?:ggml|gguf);"
        "ggufv1 is no longer supported; wrong number of tensors expected; has no transformers implementation",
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
        at=r"(?:rotaryembedding|attention|decoderlayer|forcausallm|cache|mixin|tokenizer)\w{0,8}\.\w{1,60}\(\)"
        r"|/transformers/",
    ),
    Rule(
        "version-mismatch",
        GUESS,
        "a library lacks something that its caller expects of it.",
        "cannot import name; has no attribute; unexpected keyword argument; undefined symbol",
        at=r"(?:from|module) '(?:torch|triton|vllm|tokenizers|trl|diffusers|timm|deepspeed)|/(?:peft|accelerate"
        r"|vllm|trl)/.{0,600}(?:keyword|symbol)",
        not_at=r"nonetype|dataparallel' object|circular",
    ),
    Rule(
        "version-mismatch",
        GUESS,
        "it broke when a library's version changed.",
        f"{_API}; {_SHAPES}; values to unpack; keyerror; typeerror; cache only has \\d+ layers",
        when=("upgraded",),
        unless=("mundane",),
    ),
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
        f"{_IMPORT}; has no attribute; no package metadata was found; named symbol not found;"
        "cublas status not supported",
        at=_QUANTIZER + r"|'s?cb'|quant_state|ops\.cu",
        not_at="warning|transformers_modules.{0,200}no attribute",
    ),
    Rule("quantization", GUESS, "bitsandbytes has no GPU code here.", "bitsandbytes was compiled without gpu support"),
    Rule(
        "quantization",
        POSSIBLE,
        "the failure is inside the quantizer.",
        f"{_RAISED}",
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
        f"device side assert triggered; {_INDEX}",
        at="cuda|assert",
        when=("model",),
        unless=("labels",),
    ),
)
