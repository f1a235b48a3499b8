"""Builds, drivers and library versions."""

from spanwise.diagnostics.logs.rule import GUESS, LIKELY, POSSIBLE, STRONG, Rule
from spanwise.diagnostics.logs.rules.symptoms import (
    API,
    SHAPES,
)

RULES = (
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
        API,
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
        f"{API}; too many values to unpack; not enough values to unpack; nonetype object is not subscriptable",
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
        f"{API}; {SHAPES}; values to unpack; keyerror; typeerror; cache only has \\d+ layers",
        when=("upgraded",),
        unless=("mundane",),
    ),
)
