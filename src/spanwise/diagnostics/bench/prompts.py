"""Prompts of random words, no two alike, for any tokenizer."""

import random
from collections.abc import Callable
from typing import Any

from spanwise.findings import refusal

_COMMON_TOKENS = 4096  # a vocabulary starts with its commonest
_ATTEMPTS = 8


def word_tokens(tokenizer: Any) -> list[int]:
    """Common tokens that are plain words."""
    ordinary = sorted(set(range(min(len(tokenizer), _COMMON_TOKENS))) - set(tokenizer.added_tokens_decoder))
    tokens = [token for token in ordinary if (word := tokenizer.decode([token]).strip()).isascii() and word.isalnum()]
    if not tokens:
        raise refusal("model-unsupported", "the tokenizer has no words to make prompts of.", "--tokenizer PATH")
    return tokens


def prompt_maker(tokenizer: Any) -> Callable[[int], str]:
    """The result makes a text of so many tokens, special ones included. A few tokenizers make some texts shorter."""
    words = [tokenizer.decode([token]).strip() for token in word_tokens(tokenizer)]
    chance, special = random.Random(0), len(tokenizer("")["input_ids"])

    def cut_to(count: int) -> str:
        tokens = tokenizer(" ".join(chance.choices(words, k=count)), add_special_tokens=False)["input_ids"]
        return tokenizer.decode(tokens[:count])

    def prompt(length: int) -> str:
        room = length - special
        texts = (cut_to(room) for _ in range(_ATTEMPTS))
        return next((text for text in texts if len(tokenizer(text)["input_ids"]) == length), None) or cut_to(room // 2)

    return prompt
