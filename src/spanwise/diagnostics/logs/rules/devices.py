"""Tensors that don't reach the right GPU."""

from spanwise.diagnostics.logs.rule import CERTAIN, GUESS, LIKELY, POSSIBLE, STRONG, Rule
from spanwise.diagnostics.logs.rules.symptoms import (
    CRASH,
    DEVICES,
    EMPTY,
    GIBBERISH,
    HANG,
    INDEX,
    LOOKUP,
    NAN,
    QUANTIZER,
    RESIDUAL,
    ZEROS,
)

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
        f"{NAN}; {GIBBERISH}; {EMPTY}; {ZEROS}; {LOOKUP}; {INDEX}; {HANG}",
        when=("one-works",),
    ),
    Rule(
        "peer-copy",
        LIKELY,
        "a kernel fails only on several GPUs, so its input was probably lost between them.",
        f"{CRASH}; fwd incompatible function arguments",
        when=("one-works",),
        not_at="triton|" + QUANTIZER,
    ),
    Rule(
        "peer-copy",
        LIKELY,
        "the model is split over GPUs and its numbers are wrong, as when copies don't arrive.",
        f"{GIBBERISH}; {ZEROS}; {INDEX}; perplexity nan",
        when=("several", "model"),
        unless=("one-fails", "half-only", "long"),
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "the GPUs wait for each other for ever, as they do on a broken link.",
        HANG,
        when=("several",),
        unless=("one-fails", "mundane"),
        not_at="download|dataloader|pip |tokenizers",
    ),
    Rule(
        "peer-copy", POSSIBLE, "a tensor on another GPU holds zeros.", ZEROS, when=("several",), unless=("one-fails",)
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "NaN on several GPUs can come from a copy that never arrived.",
        NAN,
        when=("several",),
        unless=("one-fails", "half-only"),
    ),
    Rule(
        "peer-copy",
        GUESS,
        "a kernel failed on a split model, which a lost copy can cause.",
        f"{CRASH}; fwd incompatible function arguments",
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
        f"{ZEROS}",
        when=("copy", "several"),
        unless=("failure", "one-fails"),
        not_at=r"(?:=|: )false",
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "the model is split over GPUs and its answers are empty, as when copies don't arrive.",
        f"{EMPTY}",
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
        f"{HANG}; timed out; timeout",
        when=("collective",),
        unless=("one-fails", "mundane"),
        not_at=r"timeout[=:]|timeout_|request|asyncio|store|socket|rendezvous|download|dataloader",
    ),
    Rule(
        "split-block",
        STRONG,
        "the device map cut a block in two, so its residual sum spans two GPUs.",
        DEVICES,
        code=RESIDUAL,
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
        DEVICES,
        at=r"self\.(?:post_attention_layernorm|norm2|ln_2|layer_norm2)\(",
        not_at="cpu",
    ),
    Rule(
        "split-block",
        STRONG,
        "the device map puts parts of one block on different GPUs.",
        f"{DEVICES}",
        when=("cut-block",),
        not_at=r"cpu",
    ),
    Rule(
        "split-block",
        STRONG,
        "the two branches of a feed-forward layer are on different GPUs.",
        f"{DEVICES}",
        code=r"gate_proj\(.{0,40}\* |\* self\.(?:up_proj|w3|ls[12]|gamma)|\b(?:x|h|hidden_states) \+= |\b(?:x"
        r"|h) \+ self\.",
        not_at=r"cpu|embed|pos",
    ),
    Rule(
        "cross-device",
        LIKELY,
        "an operation got tensors from two devices.",
        DEVICES,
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
        f"{CRASH}; invalid resource handle; cuda error invalid argument; triton error; {ZEROS}; {NAN}",
        when=("set-device",),
    ),
    Rule(
        "wrong-current-device",
        STRONG,
        "a custom kernel fails on any GPU but the first, which is the current one.",
        f"{CRASH}; triton error; cuda error invalid argument; {ZEROS}; {NAN}; {GIBBERISH}",
        when=("first-only", "custom-kernel"),
    ),
)
