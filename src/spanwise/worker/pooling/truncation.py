"""Tokenizes a text or a pair of texts, and cuts it as transformers' "longest_first" does."""

from collections.abc import Sequence
from typing import Any


def encode(tokenizer: Any, texts: Sequence[str], max_length: int | None) -> dict[str, list[int]]:
    """The model's inputs, with a value for each token.

    A fast tokenizer isn't asked to cut a pair. It would join each piece that it cuts from one text with each from the
    other, which for two long texts takes gigabytes.
    """
    is_pair = len(texts) == 2
    batch = [tuple(texts) if is_pair else texts[0]]  # outside a batch, an empty second text would be taken for none
    if not (max_length and is_pair and tokenizer.is_fast):
        encoded = tokenizer(batch, truncation=bool(max_length), max_length=max_length)
        return {name: rows[0] for name, rows in encoded.items()}
    encoded = tokenizer(batch, verbose=False)
    kept = _kept(encoded.sequence_ids(0), max_length, from_end=tokenizer.truncation_side == "left")
    return {name: [rows[0][position] for position in kept] for name, rows in encoded.items()}


def _kept(owners: list[int | None], max_length: int, from_end: bool) -> list[int]:
    """The positions of the tokens that stay. `owners` has each token's text, 0 or 1, or None for a special token."""
    special, first, second = ([at for at, owner in enumerate(owners) if owner == each] for each in (None, 0, 1))
    shorter, longer = sorted((first, second), key=len)
    if from_end:
        shorter, longer = shorter[::-1], longer[::-1]
    room = max(max_length - len(special), 0)
    shorter = shorter[: room // 2]
    return sorted(special + shorter + longer[: room - len(shorter)])
