"""What a log says about its circumstances, such as "it works on one GPU"."""

import re
from typing import Literal

from spanwise.diagnostics.logs.parsing import LogEntry
from spanwise.diagnostics.logs.printouts import changed_copy, one_symbol_answer
from spanwise.diagnostics.logs.token_ids import id_beyond_vocabulary

Fact = Literal[
    "one-works",
    "one-fails",
    "several",
    "half",
    "half-only",
    "long",
    "new-tokens",
    "first-only",
    "unbuilt",
    "failure",
    "slow",
    "building-attention",
    "model",
    "labels",
    "mundane",
    "copy",
    "collective",
    "cut-block",
    "set-device",
    "custom-kernel",
    "bfloat16",
    "loading",
    "upgraded",
    "gpu-lost",
    "distributed",
    "port-taken",
    "progressed",
    "first-collective",
    "id-beyond",
    "changed-copy",
    "one-symbol",
    "unknown-type",
    "running",
    "sharded",
    "no-float16",
    "vllm",
    "llama.cpp",
    "ollama",
]

_CARD = r"(?:gpus?|cards?|devices?|(?:rtx|gtx) ?\w{3,5}|[2-5]0[5-9]0(?: ?ti)?s?|[ahlvptk]\d{1,4}g?s?|mi\d{2,3}x?s?)\b"
_WORDS = r"(?:[\w.]{1,12}[ -]){0,3}?"
_PARALLEL = r"(?:tp|tensor[ _-]parallel(?:ism)?)(?:[ _-]size)?['\"]?(?: of)?[ =:]{0,3}"
_ONE = re.compile(
    rf"\b(?:(?:one|single|lone|either|each|1x?|(?:just|only) (?:the )?(?:first|second))[ -]{_WORDS}{_CARD}|1x ?{_CARD}"
    rf"|(?:on|with|using|to) (?:just |only )?(?:one|either|a single one)\b|one of (?:them|the)|{_PARALLEL}1\b"
    rf"|(?:{_CARD}|gpu ?\d|cuda:\d) (?:alone|only|by itself|on its own|individually|separately)|without splitting"
    r"|cuda_visible_devices=['\"]?\d\b(?!,\d)|(?:sm|split-mode) none|unsplit|not split|single-?gpu"
    r"|device_map ?= ?['\"]cuda(?::0)?['\"]|(?:nproc.per.node|num.gpus|world.size)[ =]1\b)|单卡|单张|一张卡|单个 ?gpu"
)
_SEVERAL = (
    rf"\b(?:(?:two|three|four|six|eight|both|several|multi|multiple|dual|quad|pair of|second|more than one|across"
    rf"|between|[2-8])[ -]{_WORDS}{_CARD}|[2-8] ?[x*\u00d7] ?{_WORDS}{_CARD}|{_CARD} ?[x*\u00d7] ?[2-8]\b|multi-?gpu"
    rf"|{_PARALLEL}[2-8]|(?:nranks|world_size)[ =][2-8]|(?:cuda:?|gpu ?|rank ?)[1-7]\b|cuda_visible_devices=.?\d,\d"
    r"|(?:gpu|tensor)[_-]split|split (?:\w{1,10} ){0,2}(?:over|across|between)|(?:on|with|across) (?:two|both)\b"
    r"|the pair\b|sharded (?:over|across)|spread (?:over|across)|all (?:the |my )?(?:gpus|cards)|data ?parallel"
    r"|pipeline[ -]parallel\b(?![ _-]size)|nvlink|between (?:the |my )?(?:gpus|cards)|(?:1\d|32) gpus"
    r"|tensor[ -]parallel\b(?![ _-]size|\W{1,3}1)|(?:sm|split-mode) (?:row|layer))|[多双两四八2-8]张?卡|多 ?gpu"
)
_VERDICT = re.compile(
    r"(?P<neither>\b(?:(?:n[o']t|never|cannot) (?:\w{1,8} )?(?:fit|tr[yi]|test|check)|too (?:big|large)|oom\b"
    r"|out of memory)|(?<=n')t (?:\w{1,8} )?(?:fit|tr[yi]|test|check))"
    r"|(?P<good>(?:\bno|\bwithout|\bnever|n[o']t) (?:any |such |an? |see |get |the |this ){0,3}"
    r"(?:problem|issue|error|trouble|happen|occur|fail|crash|hang|reproduc|nan)"
    r"|\b(?:work(?:s|ed|ing)?|fine|ok(?:ay)?"
    r"|correct(?:ly)?|normal(?:ly)?|perfect(?:ly)?|good|happy|great|(?<!as )well|coherent|sensible|sane"
    r"|succe\w{2,9}|flawless\w{0,2}"
    r"|proper(?:ly)?|alright|all right|reasonabl[ey]|readable|fluent(?:ly)?|smooth(?:ly)?|stable|behaves"
    r"|makes sense|(?:is|are) right|right (?:answer|output|result)s?|completes|finishes|healthy|vanishes|resolves"
    r"|as expected|go(?:es)? away|went away|disappears?|fix(?:es|ed)|solves|passes|clean(?:ly)?)\b|正常|没问题)"
    r"|(?P<bad>(?:n[o']t|never) (?:\w{1,8} )?(?:work|help|fix|fine|ok|correct|go away)|no (?:difference|change)"
    r"|\b(?:fail|crash|same (?!model|script|code|prompt|weights)|too\b|also\b(?! works| fine| runs)"
    r"|even\b|still\b(?! works)|happens|occurs|persists|reproduc|error"
    r"|gibberish|garbage|nonsense|nan\b|broken|breaks|hangs|identical|as well\b|regardless|no matter|no better"
    r"|unchanged)|报错|一样)"
)
_CLAUSE = re.compile(r"[.!?](?: |$)|[;。]|\b(?:but|whereas|while|however|yet|although|though)\b")
_PARTING = re.compile(r",|，| and | then ")  # noqa: RUF001
_WIDE = r"(?:bf16|bfloat16|fp32|float32|full precision)"
_FACTS: dict[Fact, re.Pattern[str]] = {
    "several": re.compile(_SEVERAL),
    "one-works": re.compile(
        rf"\bonly (?:\w{{1,10}} ){{0,4}}(?:with|on|when|in|if) (?:\w{{1,10}} ){{0,4}}(?:{_SEVERAL})"
    ),
    "half": re.compile(
        r"(?<![a-z])(?:fp16|float16|half[ -]precision|half\(\)|dtype[ =]'?\"?half|torch\.half|in half\b)"
    ),
    "half-only": re.compile(
        rf"{_WIDE}[^.,;]{{0,25}}(?<!not )(?<!n't )\b(?:works|fine|ok|fixes|fixed|correct)\b"
        rf"|\b(?:works|fine|ok|goes away|correct) (?:\w{{1,8}} )?(?:in|with|under) (?:torch\.)?{_WIDE}"
        rf"|{_WIDE}[^.,;]{{0,25}}(?<!not )(?<!n't )\b(?:normal|coherent|solves|go away|is good)\b"
        r"|only (?:\w{1,8} )?(?:in|with|under) (?:fp16|float16|half)"
    ),
    "long": re.compile(
        r"\blong(?:er)? (?:\w{1,10} )?(?:prompt|input|context|text|document|sequence|conversation|chat|article)"
        r"|\bshort(?:er)? (?:prompt|input|one|text)|sequence length is longer|exceed the model's predefined"
        r"|(?:than|over|past|beyond|exceeds?|after|reaches) (?:about |~)?\d[\d,k]{1,7} tokens|tokens long"
        r"|\b(?:prompt|input|text|document|conversation|history)s? (?:is|are|gets?|grows?) (?:too |very )?long"
        r"|after (?:many|several|a few) turns"
    ),
    "new-tokens": re.compile(
        r"add_(?:special_)?tokens|\badd(?:ed|ing) (?:\S{1,12} ){0,3}tokens?\b|\[pad\]"
        r"|\b(?:new|extra|custom) (?:special |pad )?tokens?\b(?<!max new tokens)(?<!\d new tokens)"
        r"|extend\w{0,3} (?:the )?vocab"
    ),
    "first-only": re.compile(
        r"(?:works|fine|ok)\b.{0,20}(?:cuda:|gpu ?)0|(?:cuda:|gpu ?)0.{0,12}\b(?:works|fine|ok)\b"
        r"|(?:other than|except|but|not) (?:on )?(?:cuda:|gpu ?|device )0|non-?(?:default|zero) (?:gpu|device|cuda)"
        r"|(?:works|fine|ok) on the first (?:gpu|card)"
    ),
    "unbuilt": re.compile(r"xformers wasn't buil[dt] with cuda"),
    "slow": re.compile(r"slow|faster|speed|throughput|latency|utili[sz]ation"),
    "building-attention": re.compile(r"(?:collecting|install|wheel for) (?:flash[_-]attn|xformers)"),
    "failure": re.compile(r"error:|\bcrash"),
    "model": re.compile(
        r"transformers|modeling_|llama|vllm|sglang|qwen|gemma|mistral|mixtral|vicuna|glm|internvl|gpt|\bllm|\bphi|bert"
        r"|\bmodels?\b|generat(?:e|ion|ing)|token|prompt|logits|perplexity|inference|\b\d{1,3}b\b|answer|repl(?:y|ies)"
        r"|torch|cuda|nccl|gguf|ggml|safetensors|hugging ?face|xinference|unsloth|peft|lora\b|deepseek|deepspeed"
        r"|lmdeploy|llava|minicpm|baichuan|whisper|quantiz|bitsandbytes|awq|causallm|embedding|模型|推理|微调"
    ),
    "labels": re.compile(r"t >= 0 && t < n_classes|input_val >= zero|cur_target >= 0"),
    "mundane": re.compile(
        r"connection ?(?:error|refused)|address already in use|no space left|permission denied|client error"
        r"|\b40[134] (?:not found|unauthorized|forbidden)"
        r"|max retries exceeded|read timed out|name or service not known|\bdownload (?:\w{1,8} )?(?:stuck|hang|stall)"
    ),
    "copy": re.compile(
        r"\.(?:to|cuda)\((?:device=)?['\"]?(?:cuda:)?[1-7]"
        r"|\b(?:cop(?:y|ies|ied|ying)|mov(?:e[sd]?|ing)|transfer\w{0,4}|sen[dt]\w{0,3})\b.{0,40}"
        r"\b(?:between|to|from) (?:\w{1,8} ){0,2}(?:gpu|cuda|card|device)"
    ),
    "collective": re.compile(r"nccl info|using nccl|all_?reduce|p2pbandwidth|simplep2p|gpu p2p access"),
    "cut-block": re.compile(
        r"(?:layers|blocks|\bh)\.\d{1,3}\.\w{1,30}(?:\.\w{1,30})?['\"]: ?\d"
        r"|(?:layer|block) (?:\d{1,3} )?(?:is|was|gets|got) (?:split|cut)|no_split_module"
    ),
    "set-device": re.compile(
        r"(?:set_device|torch\.cuda\.device\().{0,50}\b(?:fix|works|go(?:es)? away|solve|avoid|helps)"
        r"|(?:unless|works|fixed|fine)\b.{0,40}(?:set_device|torch\.cuda\.device\()|current device is"
    ),
    "custom-kernel": re.compile(r"triton|custom (?:cuda )?(?:kernel|op)|cuda extension|fused|mamba|liger"),
    "bfloat16": re.compile(r"bf16|bfloat16|r_16bf"),
    "loading": re.compile(r"loading (?:\w{1,12} )?(?:checkpoint|model|weights)|from_pretrained|load_tensors"),
    "upgraded": re.compile(
        r"(?:upgrad|updat|downgrad)(?:ed|ing) (?:\w{1,8} ){0,2}(?:transformers|accelerate|peft|vllm|torch)"
        r"|work(?:s|ed) (?:\w{1,8} )?(?:with|on|in) (?:transformers[ =v]{0,2}\d|4\.\d\d)"
    ),
    "gpu-lost": re.compile(r"off the bus|determine the device handle|gpu is lost"),
    "distributed": re.compile(r"nccl|gloo|c10d|torch.distributed|vllm|sglang|rank ?\d|deepspeed"),
    "port-taken": re.compile(r"address already in use|eaddrinuse|failed to listen"),
    "progressed": re.compile(r"seqnum=(?:[2-9]|\d\d)|last completed (?:nccl )?work: [1-9]|tokenizer on dataset"),
    "first-collective": re.compile(r"seqnum=1\b"),
    "unknown-type": re.compile(
        r"does not recognize this architecture|update unsloth|your version of ollama|error in inspecting model"
    ),
    "sharded": re.compile(rf"{_PARALLEL}[2-8]|tp_plan"),
    "running": re.compile(r"startup complete|server ready|running on (?:local url|http)"),
    "no-float16": re.compile(r"gemma[ _-]?[23](?!\.?\d?b)|glm-?4.{0,8}0414|\b(?:flan-|m)t5"),
    "vllm": re.compile(r"vllm|gpu_memory_utilization|max_model_len"),
    "llama.cpp": re.compile(r"llama[._-](?:cpp|server|cli|model_load)|ggml"),
    "ollama": re.compile(r"ollama|llama runner|source=\w{1,20}\.go"),
}
_IN_PATHS: tuple[Fact, ...] = ("model", "distributed", "no-float16", "vllm", "llama.cpp")


def circumstances(messages: list[LogEntry]) -> dict[Fact, str]:
    """Each fact that the log states, with the first line that states it."""
    facts: dict[Fact, str] = {}
    for text in dict.fromkeys(message.text for message in messages):
        lower = text.lower()
        stated = [fact for fact, pattern in _FACTS.items() if fact not in facts and pattern.search(lower)]
        for clause in _CLAUSE.split(lower):
            stated += _on_one_gpu(clause)
        for fact in stated:
            facts.setdefault(fact, text)
    paths = "\n".join({frame.path.lower() for message in messages for frame in message.frames})
    for fact in _IN_PATHS:
        if _FACTS[fact].search(paths):
            facts.setdefault(fact, "")
    if "progressed" in facts:
        facts.pop("first-collective", None)
    lines = [message.text for message in messages]
    shown: dict[Fact, str] = {
        "id-beyond": id_beyond_vocabulary(messages),
        "changed-copy": changed_copy(lines),
        "one-symbol": one_symbol_answer(lines),
    }
    facts |= {fact: line for fact, line in shown.items() if line}
    if "one-fails" in facts and "one-works" in facts:
        del facts["one-fails"]  # someone else's failure doesn't undo a comparison
    return facts


def _on_one_gpu(clause: str) -> list[Fact]:
    """The verdict nearest to a mention of one GPU, as in "fails on two, fine on one"."""
    one = _ONE.search(clause)
    if not one or clause[: one.start()].endswith("more than "):
        return []

    def distance(verdict: re.Match[str]) -> int:
        between = clause[min(verdict.end(), one.end()) : max(verdict.start(), one.start())]
        return len(between) + 40 * len(_PARTING.findall(between))

    nearby = list(_VERDICT.finditer(clause, max(one.start() - 100, 0), one.end() + 100))
    if any(verdict["neither"] and distance(verdict) < 40 for verdict in nearby):
        return []  # it wasn't tried there, or doesn't fit
    verdict = min(nearby, key=distance, default=None)
    if verdict is None:
        return ["one-works"] if re.search(r"\b(?:runs|ran)\b", clause) else []
    return ["one-works"] if verdict["good"] else ["one-fails"] if verdict["bad"] else []
