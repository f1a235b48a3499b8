"""Copies between GPUs that never arrive."""

from spanwise.diagnostics.logs.rule import CERTAIN, GUESS, LIKELY, POSSIBLE, STRONG, Rule
from spanwise.diagnostics.logs.rules.symptoms import CRASH, EMPTY, GIBBERISH, HANG, INDEX, LOOKUP, NAN, QUANTIZER, ZEROS

RULES = (
    Rule(
        "peer-copy",
        CERTAIN,
        "a size or an index is really old memory, so a copy between GPUs never arrived.",
        "; ".join(rf"{digit}\d{{17,19}}\b" for digit in range(1, 10)),
        unless=("one-fails",),
        stale=True,
    ),
    Rule(
        "peer-copy",
        STRONG,
        "a tensor has other values after a copy to another GPU, so that copy never arrived.",
        "tensor",
        when=("changed-copy",),
        shows="changed-copy",
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "the model is split over GPUs and answers with one symbol over and over, as when copies don't arrive.",
        "onesymbol; othersymbol",
        when=("several", "one-symbol"),
        unless=("one-fails", "half", "half-only", "long"),
        shows="one-symbol",
        confirm="`spanwise doctor` tests every link. If they pass, try float32: an overflow in float16 looks the same.",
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
        not_at="triton|" + QUANTIZER,
        when=("one-works",),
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
        not_at="download|dataloader|pip |tokenizers",
        when=("several",),
        unless=("one-fails", "mundane", "progressed"),
        confirm="a rank that is slow or dead looks the same. `spanwise doctor` tests every link: if they pass, "
        "look at each rank with `py-spy dump`.",
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "a tensor on another GPU holds zeros.",
        ZEROS,
        when=("several",),
        unless=("one-fails",),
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
        STRONG,
        "direct copies between these GPUs fail.",
        "verification error element; peer access is not supported between; peer mapping resources exhausted;"
        "failed to enable peer access; amd vi event logged io page fault; dmar dma (?:read|write) ... fault;"
        "nccl p2p disable 1 (?:it )?(?:fixes|fixed|works|helps|makes it work|solves); works with nccl p2p disable;"
        r"out of bounds values [1-9]\d* failed; unless ... nccl p2p disable;"
        "nccl p2p disable 1 ... (?:fixes|fixed|solved|resolve[sd]|goes away|workaround|gets past);"
        r"disabling (?:the )?(?:iommu|acs|p2p|peer \w+|vt d) ... (?:fix|solve|resolve|works|helps);"
        "iommu (?:off|pt) (?:fix|solve|resolve); doesn t support faster communication broadband via p2p;"
        "cudaerrorpeeraccessunsupported; cudaerrortoomanypeers; invalid access of peer gpu memory",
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
        r"values? (?:\w+ ){0,2}(?:chang|differ|wrong|corrupt|lost); different (?:values|numbers|data|contents);"
        r"data (?:is |gets )?(?:corrupt|lost|wrong|chang); corrupts?\b; corrupted; corruption;"
        "changes (?:it|its|the values); not equal; doesn t match; does not match; mismatched elements;"
        f"tensor false; {ZEROS}",
        not_at="(?:=|: )false",
        when=("copy", "several"),
        unless=("failure", "one-fails"),
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "the model is split over GPUs and its answers are empty, as when copies don't arrive.",
        EMPTY,
        not_at="warn|error|loss|grad|!{12}",
        when=("several", "model"),
        unless=("one-fails", "half", "half-only", "mundane"),
    ),
    Rule(
        "peer-copy",
        GUESS,
        "the GPUs fail only when they have to exchange data.",
        "nccl error; ncclunhandledcudaerror; unhandled cuda error; cuda error; custom all reduce cuh",
        not_at="ordinal|duplicate gpu|invalid usage",
        when=("one-works",),
        unless=("mundane", "labels"),
    ),
    Rule(
        "peer-copy",
        GUESS,
        "the run stops where the GPUs first exchange data.",
        f"{HANG}; timed out; timeout",
        not_at="timeout[=:]|timeout_|request|asyncio|store|socket|rendezvous|download|dataloader",
        when=("collective",),
        unless=("one-fails", "mundane", "progressed"),
    ),
    Rule(
        "peer-copy",
        POSSIBLE,
        "the first collective never finished, as on a broken link.",
        "watchdog caught collective operation timeout",
        when=("first-collective",),
        confirm="a rank that is late or dead looks the same. `spanwise doctor` tests every link: if they pass, "
        "read each rank's log.",
    ),
    Rule(
        "peer-copy",
        STRONG,
        "direct copies between these GPUs fail.",
        r"p2p (?:is |access )?(?:broken|fails|not working); transport p2p cc \d+ nccl warn; cudaipcopenmemhandle;"
        "cuda failure 217; io page fault domain",
    ),
)
