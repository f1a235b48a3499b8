"""How each byte-level BPE vocabulary splits a text into words. A GGUF file only names that: `tokenizer.ggml.pre`.

The patterns are those of the original tokenizers, which llama.cpp approximates.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it has left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
    adds_bos: bool = False  # where the file doesn't say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or the sign before a word
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (  # as DeepSeek's first tokenizer lists them
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _by_case(ending: str = "", only: str = "") -> str:
    """Words, of which a capital after a small letter begins another."""
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _like_gpt_4(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}|{_SIGNS}[\r\n]*|{_SPACES}"


def _like_gpt_4o(number: str, ending: str = "") -> str:
    return rf"{_by_case(ending)}|{number}|{_SIGNS}[\r\n/]*|{_SPACES}"


_GPT_2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_GPT_4, _GPT_4O = _like_gpt_4(_DIGITS), _like_gpt_4o(_DIGITS, f"{_CONTRACTION}?")
_QWEN_35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # digits in threes, from the right
_KIMI = "|".join([r"\p{Han}+", _by_case(f"{_CONTRACTION}?", r"&&[^\p{Han}]"), _DIGITS, rf"{_SIGNS}[\r\n]*", _SPACES])
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_1 = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)

_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": Splitting((_GPT_2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT_2)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Splitting((_GPT_4,), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_GPT_4,)),
    "glm4 glm5": Splitting((_GPT_4,), whole_words=True),
    "minicpm5": Splitting((_DIGITS, _like_gpt_4(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge": Splitting(
        (_like_gpt_4(_DIGIT),)
    ),
    "bailingmoe bailingmoe2 llada-moe": Splitting((_like_gpt_4(_DIGIT),)),
    "qwen35": Splitting((_QWEN_35,)),
    "seed-coder": Splitting((rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}|{_SPACES}",)),
    "tekken pixtral": Splitting((_like_gpt_4o(_DIGIT),), True, True),
    "tekken-num3": Splitting((_like_gpt_4o(_THOUSANDS),), True, True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": Splitting((_GPT_4O,)),
    "inkling2": Splitting((_GPT_4O,), whole_words=True),
    "kimi-k2": Splitting((_KIMI,)),
    "deepseek-llm": Splitting(_DEEPSEEK_1),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Splitting(_DEEPSEEK_3),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
