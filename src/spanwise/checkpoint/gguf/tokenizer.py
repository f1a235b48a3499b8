"""Builds a GGUF file's tokenizer from its metadata.

Ids are llama.cpp's. Where the file says that the original tokenizer did something else, they are the original's.
transformers' builders aren't used: they pass over most splitting rules and token types, and copy a vocabulary thrice.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from spanwise.checkpoint.chat_template import ChatTemplate
from spanwise.checkpoint.gguf.splitting import SPLITTINGS
from spanwise.checkpoint.gguf.vocabulary import OTHER_TOKENIZER, PLACEHOLDER, Vocabulary
from spanwise.findings import Finding, SpanwiseError, raise_errors, summary

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's spelling of one
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTINELS = 100  # T5's <extra_id_N>, which the converter takes for padding


@dataclass(frozen=True)
class _Pipeline:
    """The stages of a `tokenizers.Tokenizer`, and the tokens that it adds unless the file says otherwise."""

    model: Any
    decoder: Any
    normalizers: list[Any] = field(default_factory=list)
    pre_tokenizers: list[Any] = field(default_factory=list)
    adds_bos: bool = False
    adds_eos: bool = False


def tokenizer_from(metadata: Mapping[str, Any], name: str) -> PreTrainedTokenizerFast:
    """The tokenizer of a file that has one, with its chat template. `name` is the file's, for errors."""
    vocabulary = Vocabulary(metadata, name)
    raise_errors([*check_tokenizer(vocabulary)])
    try:
        return _build(vocabulary)
    except SpanwiseError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise vocabulary.damaged(summary(error).rstrip(".")) from error


def check_tokenizer(vocabulary: Vocabulary) -> Iterator[Finding]:
    """What can be said without building it."""
    name, pre = vocabulary.name, vocabulary.value("pre", str)
    if (model := _model_of(vocabulary)) not in _PIPELINES:
        message = f"the tokenizer of {name} is of the kind {model!r} (tokenizer.ggml.model), which isn't known."
        yield Finding("model-unsupported", message, OTHER_TOKENIZER)
    elif model == "gpt2" and not pre:
        message = f"{name} doesn't say how its tokenizer splits text (tokenizer.ggml.pre), so GPT-2's rule is used."
        yield Finding("unread", message, f"use a newer conversion, or {OTHER_TOKENIZER}", "warning")
    elif model == "gpt2" and pre not in SPLITTINGS:
        message = f"the tokenizer of {name} splits text by the rule {pre!r} (tokenizer.ggml.pre), which isn't known."
        yield Finding("model-unsupported", message, OTHER_TOKENIZER)


def chat_template_from(metadata: Mapping[str, Any]) -> ChatTemplate | None:
    """The file's template, or if it has named ones such as "tool_use", all of them."""
    templates = {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": template
        for key, template in metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(template, str) and template
    }
    return templates["default"] if list(templates) == ["default"] else templates or None


def _model_of(vocabulary: Vocabulary) -> str | None:
    is_like_gemma_4 = vocabulary.model == "gpt2" and vocabulary.value("pre", str) in ("gemma4", "sarvam-moe")
    return "gemma4" if is_like_gemma_4 else vocabulary.model


def _build(vocabulary: Vocabulary) -> PreTrainedTokenizerFast:
    tokens, added = _real_tokens(vocabulary)
    pipeline = _PIPELINES[str(_model_of(vocabulary))](vocabulary, tokens)
    # transformers copies the backend that it is given, by way of JSON. So it gets an empty one, which is then filled.
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()),
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )
    backend = tokenizer.backend_tokenizer
    backend.model, backend.decoder = pipeline.model, pipeline.decoder
    stated = {"nfc": normalizers.NFC(), "lowercase": normalizers.Lowercase()}
    first = [each for key, each in stated.items() if vocabulary.value(f"normalizer.{key}", bool)]
    if steps := first + pipeline.normalizers:
        backend.normalizer = normalizers.Sequence(steps)
    if pipeline.pre_tokenizers:
        backend.pre_tokenizer = pre_tokenizers.Sequence(pipeline.pre_tokenizers)
    backend.add_tokens(_added_tokens(vocabulary, tokens, added))
    for attribute, role in _ROLES.items():
        if (token := vocabulary.id_of(role)) is not None and added.get(token):
            setattr(tokenizer, attribute, tokens[token])
    # Early conversions of Gemma 4 say that it needs no BOS.
    adds_bos = vocabulary.value("add_bos_token", bool, pipeline.adds_bos) or vocabulary.model == "gemma4"
    adds = {"bos": adds_bos, "eos": vocabulary.value("add_eos_token", bool, pipeline.adds_eos)}
    ends = {role: token for role in adds if adds[role] and (token := vocabulary.id_of(role)) is not None}
    backend.post_processor = _post_processor(ends, tokens)
    template = chat_template_from(vocabulary.metadata)
    tokenizer.chat_template = _with_bos(template, tokenizer.bos_token) if template and "bos" in ends else template
    return tokenizer


def _real_tokens(vocabulary: Vocabulary) -> tuple[list[str], dict[int, bool]]:
    """The tokens without the padding at their end, and `Vocabulary.added`, where other placeholders are special."""
    tokens, added = list(vocabulary.tokens), dict(vocabulary.added)
    if len(vocabulary.ids) < len(tokens) or "" in vocabulary.ids or not _is_text("".join(tokens)):
        for token, text in enumerate(tokens):
            if not (text and _is_text(text) and vocabulary.ids[text] == token):
                tokens[token] = f"[PAD{token}]"
    unused = [token for token, text in enumerate(tokens) if text[0] == "[" and PLACEHOLDER.fullmatch(text)]
    added |= dict.fromkeys(unused, True)
    if vocabulary.model == "t5" and len(unused) >= _SENTINELS:
        for number, token in enumerate(unused[:_SENTINELS]):
            tokens[token] = f"<extra_id_{_SENTINELS - 1 - number}>"
    needed = {*map(vocabulary.id_of, _ROLES.values())}
    while tokens and PLACEHOLDER.fullmatch(tokens[-1]) and len(tokens) - 1 not in needed:
        tokens.pop()
        del added[len(tokens)]
    return tokens, added


def _is_text(text: str) -> bool:
    """The header's reader turns bytes that aren't UTF-8 into surrogates."""
    return text.encode(errors="ignore").decode() == text


def _added_tokens(vocabulary: Vocabulary, tokens: list[str], added: dict[int, bool]) -> list[AddedToken]:
    # Phi-3's markers swallow the white space after them, which no key records. Its vocabulary is known by this token.
    strips = vocabulary.model == "llama" and "<|placeholder1|>" in vocabulary.ids
    spared = "<unk>", "<s>", "<|endoftext|>"
    return [
        AddedToken(tokens[token], normalized=False, special=special, rstrip=strips and tokens[token] not in spared)
        for token, special in sorted(added.items())
    ]


def _post_processor(ends: dict[str, int], tokens: list[str]) -> Any:
    """`ends` has the tokens that go around each text, "bos" and "eos", or fewer."""
    first, second = ([part for part in ("bos", text, "eos") if part in (text, *ends)] for text in ("$A", "$B"))
    special = [{"id": role, "ids": [token], "tokens": [tokens[token]]} for role, token in ends.items()]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=special)


def _with_bos(template: ChatTemplate, bos: str | None) -> ChatTemplate:
    """llama.cpp adds the BOS to a chat that lacks it, so some files' templates have had theirs taken out."""
    if isinstance(template, dict):
        return {name: str(_with_bos(each, bos)) for name, each in template.items()}
    return template if not bos or bos in template or "bos_token" in template else "{{ bos_token }}" + template


def _byte_level(vocabulary: Vocabulary, tokens: list[str]) -> _Pipeline:
    splitting, ids = SPLITTINGS[vocabulary.value("pre", str) or "gpt-2"], _ids(vocabulary, tokens)
    model = models.BPE(ids, _stored_merges(vocabulary, ids), ignore_merges=splitting.whole_words)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _Pipeline(model, decoders.ByteLevel(), [], [*splits, to_bytes], splitting.adds_bos)


def _sentencepiece(vocabulary: Vocabulary, tokens: list[str]) -> _Pipeline:
    """BPE on characters, with bytes for those that have no token. A text may get a space before it."""
    ids, unknown, is_classic = _ids(vocabulary, tokens), vocabulary.id_of("unknown"), vocabulary.model == "llama"
    merges = _implied_merges(vocabulary, tokens) if is_classic else _stored_merges(vocabulary, ids)
    fallback = {} if unknown is None else {"unk_token": tokens[unknown], "fuse_unk": True}
    model = models.BPE(ids, merges, byte_fallback=True, **fallback)
    scheme = vocabulary.value("metaspace.prepend_scheme", str)
    prepends = vocabulary.value("add_space_prefix", bool, is_classic or bool(scheme)) and scheme != "never"
    to_text = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*to_text, decoders.Strip(" ", left=1)] if prepends else to_text)
    if prepends and scheme:
        return _Pipeline(model, decoder, [], [pre_tokenizers.Metaspace(_SPACE, scheme, split=False)], is_classic)
    prefix = [normalizers.Prepend(_SPACE)] if prepends else []
    return _Pipeline(model, decoder, [*prefix, normalizers.Replace(" ", _SPACE)], [], is_classic)


def _unigram(vocabulary: Vocabulary, tokens: list[str]) -> _Pipeline:
    scores, unknown = vocabulary.for_each_token("scores", (int, float), 0.0), vocabulary.id_of("unknown")
    model = models.Unigram(list(zip(tokens, map(float, scores), strict=False)), 2 if unknown is None else unknown)
    table = bytes(byte & 0xFF for byte in vocabulary.array("precompiled_charsmap", int))
    steps: list[Any] = [normalizers.Precompiled(table)] if table else []
    if vocabulary.value("remove_extra_whitespaces", bool):
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    scheme = "always" if vocabulary.value("add_space_prefix", bool) else "never"
    words = pre_tokenizers.Metaspace(_SPACE, scheme)
    return _Pipeline(model, decoders.Metaspace(_SPACE, scheme), steps, [words], adds_eos=True)


_PIPELINES: dict[str, Callable[[Vocabulary, list[str]], _Pipeline]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _sentencepiece,
    "t5": _unigram,
}


def _ids(vocabulary: Vocabulary, tokens: list[str]) -> dict[str, int]:
    return vocabulary.ids if tokens == vocabulary.tokens else dict(zip(tokens, range(len(tokens)), strict=True))


def _stored_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """Without those that name a token that the converter has respelled or left out, which `tokenizers` would refuse."""
    if "tokenizer.ggml.merges" not in vocabulary.metadata and len(ids) - len(vocabulary.added) > 256:
        raise vocabulary.damaged("it has no merges")
    pairs = (merge.partition(" ") for merge in vocabulary.array("merges", str))
    return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]


def _implied_merges(vocabulary: Vocabulary, tokens: list[str]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that spell the token with the best score, and the leftmost among equals.

    Preferring a longer left part does the same to a run of spaces. A file that was converted from tokenizer.json has
    one score for all, and then the ids give the order.
    """
    scores = vocabulary.for_each_token("scores", (int, float), 0.0)
    skipped = {TokenType.BYTE, TokenType.UNUSED}
    pieces = {
        text: -score
        for token, (text, score, kind) in enumerate(zip(tokens, scores, vocabulary.types, strict=False))
        if token not in vocabulary.added and kind not in skipped
    }
    if len({*pieces.values()}) == 1:
        pieces = dict(zip(pieces, range(len(pieces)), strict=True))
    ranked = [
        (rank, -cut, left, right)
        for text, rank in pieces.items()
        for cut in range(1, len(text))
        if (left := text[:cut]) in pieces and (right := text[cut:]) in pieces
    ]
    return [(left, right) for _, _, left, right in sorted(ranked)]
