"""Checks the tokenizer against the embedding table."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from spanwise.checkpoint.gguf.tokenizer import check_tokenizer
from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.processor import gguf_vocabulary, tokenizer_of
from spanwise.findings import Finding

_RESERVED = re.compile(r"<\|.*\|>")  # tiktoken's tokenizers list these among the ordinary tokens
_FIX = "use the tokenizer that was released with these weights: --tokenizer PATH"


def embedding_rows(model: Any) -> int | None:
    with suppress(NotImplementedError, AttributeError):
        return len(model.get_input_embeddings().weight)
    return None


def check_tokens(checkpoint: Checkpoint, model: Any) -> Iterator[Finding]:
    """Find ids beyond the embedding table. A pad token or an image placeholder is fine: neither is looked up."""
    vocabulary = gguf_vocabulary(checkpoint.source, checkpoint.options)
    if vocabulary and not (checkpoint.options.tokenizer or checkpoint.adapter):
        yield from check_tokenizer(vocabulary)
        if len(vocabulary.tokens) <= (embedding_rows(model) or 0):
            return  # all its ids fit, so it needn't be built
    if checkpoint.processor is None:
        if checkpoint.headers.files:
            yield Finding("token-range", f"{checkpoint.name} has no tokenizer.", "--tokenizer PATH", "note")
        return
    tokenizer, rows = tokenizer_of(checkpoint.processor), embedding_rows(model)
    if rows is None:
        return
    table = f"the embedding has {rows} rows (0 to {rows - 1})"
    special = set(tokenizer.added_tokens_decoder)
    for token in _in_every_prompt(tokenizer):
        if token >= rows and token in special:
            message = f"every prompt carries {tokenizer.convert_ids_to_tokens(token)}, id {token}, but {table}."
            own = getattr(checkpoint.text_config, "bos_token_id", None)
            if token == tokenizer.bos_token_id and own not in (None, token):
                message += (
                    f"\nconfig.json says that bos_token_id is {own}, so the tokenizer is from another conversion."
                )
            yield Finding("token-range", message, _FIX)
            return
    beyond = [name for name, token in tokenizer.get_vocab().items() if token >= rows and token not in special]
    if not all(map(_RESERVED.fullmatch, map(str, beyond))):
        yield Finding("token-range", f"the tokenizer has {len(tokenizer)} tokens, but {table}.", _FIX)
    elif (tokenizer.eos_token_id or 0) >= rows:
        message = (
            f"the token that ends a turn, {tokenizer.eos_token}, has the id {tokenizer.eos_token_id}, but {table}."
        )
        yield Finding("token-range", message, _FIX, "warning")


def _in_every_prompt(tokenizer: Any) -> list[int]:
    tokens = tokenizer("Hello")["input_ids"]
    with suppress(Exception):  # no template, or a faulty one: only chat needs it, and chat reports that
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
        )
        tokens += tokenizer(text, add_special_tokens=False)["input_ids"]
    return tokens
