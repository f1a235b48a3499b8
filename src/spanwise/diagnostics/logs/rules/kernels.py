"""Attention kernels and dtypes."""

from spanwise.diagnostics.logs.rule import CERTAIN, LIKELY, POSSIBLE, STRONG, Rule
from spanwise.diagnostics.logs.rules.symptoms import (
    ATTENTION,
    EMPTY,
    GIBBERISH,
    IMPORT,
    NAN,
)

RULES = (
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
        f"{IMPORT}; not found in your environment; failed building wheel; failed to build;"
        "could not build wheels; no package metadata was found",
        at=ATTENTION,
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
        f"{NAN}; {GIBBERISH}; {EMPTY}",
        when=("half-only",),
        unless=("one-works",),
    ),
    Rule(
        "fp16-overflow",
        LIKELY,
        "the model produced inf or NaN, most often by outgrowing float16's range.",
        NAN,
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
        f"{GIBBERISH}; {EMPTY}",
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
)
