"""Ids, contexts and memory that are too large."""

from spanwise.diagnostics.logs.rule import CERTAIN, GUESS, LIKELY, POSSIBLE, STRONG, Rule
from spanwise.diagnostics.logs.rules.symptoms import (
    CRASH,
    INDEX,
    LOOKUP,
    POSITIONS,
    ROUND,
    SHAPES,
)

RULES = (
    Rule(
        "token-range",
        CERTAIN,
        "a token was added to the tokenizer, and the embedding has no row for it.",
        f"{LOOKUP}; {INDEX}; device side assert triggered",
        when=("new-tokens",),
        unless=("one-works", "labels"),
    ),
    Rule("token-range", LIKELY, "an id is beyond the last row of the embedding.", LOOKUP),
    Rule(
        "token-range",
        POSSIBLE,
        "a kernel failed at the embedding, as it does for an id beyond the last row.",
        f"{CRASH}; {INDEX}",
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
        f"{LOOKUP}; {INDEX}",
        at=POSITIONS,
        unless=("one-works", "several"),
    ),
    Rule(
        "context-overflow",
        STRONG,
        "long inputs fail, so they probably exceed the model's context.",
        f"{LOOKUP}; {INDEX}; {SHAPES}; device side assert triggered",
        when=("long", "model"),
        unless=("one-works", "labels"),
    ),
    Rule(
        "context-overflow",
        LIKELY,
        "the input is longer than a buffer that was sized for the model's context.",
        SHAPES,
        at=ROUND,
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
)
