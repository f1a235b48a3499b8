from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import tiny
from spanwise.engine.detokenizer import Detokenizer

TOKENIZER = tiny.byte_tokenizer()


@given(st.text("ab é語🙂\n", max_size=20), st.lists(st.text("ab語", min_size=1, max_size=3), max_size=1))
def test_the_pieces_add_up_to_the_text_before_the_stop_string(text, stop):
    stream, shown = Detokenizer(TOKENIZER, stop), ""
    for token in TOKENIZER.encode(text):
        shown += stream.add(token)
        if stream.stopped:
            break
    assert shown + stream.finish() == (text.partition(stop[0])[0] if stop else text)


def byte_fallback_tokenizer():
    """Like Llama 2's: a token's leading space is dropped at the start, and a run of bytes is decoded as a whole."""
    vocabulary = {"▁a": 0, "b": 1, "<0xC3>": 2, "<0xA9>": 3, "<0xFF>": 4}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.transformers4
@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize(
    ("preceding", "tokens", "expected"),
    [
        ([], [0, 0, 2, 3, 1], "a aéb"),
        ([1], [0], " a"),
        ([3], [0], " a"),
        ([], [1, 2], "b\N{REPLACEMENT CHARACTER}"),
        ([], [2, 3, 4, 0, 1], "é" + "\N{REPLACEMENT CHARACTER}" * 2 + " ab"),
    ],
)
def test_spaces_and_broken_characters(in_python, preceding, tokens, expected):
    tokenizer = byte_fallback_tokenizer()
    detokenizer = Detokenizer(SimpleNamespace(decode=tokenizer.decode) if in_python else tokenizer, (), preceding)
    assert "".join(map(detokenizer.add, tokens)) + detokenizer.finish() == expected
