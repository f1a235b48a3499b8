"""The tokens that a GGUF file lists, and which of them are markers, begin a prompt or end an answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gguf.constants import TokenType

from spanwise.findings import SpanwiseError, refusal

OTHER_TOKENIZER = "name the original model's tokenizer: --tokenizer PATH"
PLACEHOLDER = re.compile(r"\[PAD\d+\]")  # the converter's name for a row of the embedding that has no token
_MARKUP = re.compile(r"<.+>|\[.+\]")
# A file has room for few of its model's end tokens, so llama.cpp also knows them by their spellings.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_SPELLINGS = frozenset(
    {
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
        *("<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|ifm|im_end|>", "<EOT>", "_<EOT>"),
        *("[EOT]", "[e~[", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),  # these end a completion of code
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    }
)
# Gemma 4's are special in the original. The converter hides that, because llama.cpp's parser wouldn't see them.
_SHOWN_MARKERS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    '<|"|>',
)


@dataclass(frozen=True)
class Vocabulary:
    """Reads the `tokenizer.ggml.` keys, and refuses a value of the wrong type."""

    metadata: Mapping[str, Any]
    name: str  # of the file, for errors

    def value(self, key: str, kind: type, default: Any = None) -> Any:
        found = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if found is not default and not isinstance(found, kind):
            raise self.damaged(f"tokenizer.ggml.{key} is no {kind.__name__}")
        return found

    def array(self, key: str, kind: type | tuple[type, ...]) -> list[Any]:
        """Empty if there is no such key. The elements of an array all have one type."""
        found = self.value(key, list, [])
        if found and not isinstance(found[0], kind):
            raise self.damaged(f"tokenizer.ggml.{key} has values of the wrong type")
        return found

    def for_each_token(self, key: str, kind: type | tuple[type, ...], default: Any) -> list[Any]:
        found = self.array(key, kind) or [default] * len(self.tokens)
        if len(found) < len(self.tokens):
            raise self.damaged(f"tokenizer.ggml.{key} has {len(found):,} values for {len(self.tokens):,} tokens")
        return found[: len(self.tokens)]

    def damaged(self, problem: str) -> SpanwiseError:
        return refusal("checkpoint-damaged", f"can't load the tokenizer of {self.name}: {problem}.", OTHER_TOKENIZER)

    @property
    def model(self) -> str | None:
        """llama.cpp's name for the kind of tokenizer. None if the file has none."""
        model = self.value("model", str)
        return model if self.tokens and model not in ("none", "no_vocab") else None

    @cached_property
    def tokens(self) -> list[str]:
        return self.array("tokens", str)

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    @cached_property
    def types(self) -> list[int]:
        return self.for_each_token("token_type", int, TokenType.NORMAL)

    def id_of(self, role: str) -> int | None:
        """The token with a role such as "bos", if there is one. Old SentencePiece files leave the usual ones out."""
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if self.model == "llama" else None
        candidates = self.value(f"{role}_token_id", int), usual
        return next((each for each in candidates if each is not None and 0 <= each < len(self.tokens)), None)

    @cached_property
    def end_tokens(self) -> list[int]:
        """Those that end an answer, with the EOS first."""
        spellings = {*_END_SPELLINGS}
        if "<|return|>" in self.ids or "<|flush|>" in self.ids:
            spellings.remove("<|end|>")  # in gpt-oss's format, it ends the reasoning
        if "</blockquote>" in self.ids:
            spellings.remove("</s>")  # the Gemmas have a token for each tag of HTML
        found = [*map(self.id_of, _END_ROLES), *sorted(self.ids[each] for each in spellings if each in self.ids)]
        return [each for each in dict.fromkeys(found) if each is not None]

    @cached_property
    def added(self) -> dict[int, bool]:
        """The tokens that are found in a text before it is split, each with whether it is special.

        A special token is left out of a decoded text, and a user's text never becomes one.
        """
        tokens, ordinary = self.tokens, {TokenType.UNUSED, TokenType.NORMAL, TokenType.BYTE, 0}
        added = {token: kind != TokenType.USER_DEFINED for token, kind in enumerate(self.types) if kind not in ordinary}
        # Older files give many markers an ordinary type. Qwen's "</s>" is truly ordinary.
        ends = [token for token in self.end_tokens if tokens[token] != "</s>"]
        markers = [*ends, *map(self.id_of, ("bos", "eos", "unknown", "padding")), *map(self.ids.get, _SHOWN_MARKERS)]
        return added | {token: True for token in markers if token is not None and _MARKUP.fullmatch(tokens[token])}
