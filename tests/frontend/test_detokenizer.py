import random
from copy import copy
from functools import partial
from itertools import product
from os.path import commonprefix
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import tiny
from spanwise.frontend.detokenizer import BROKEN, Detokenizer, Echo, spelling_of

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


LETTERS = ["a", "b", " ", " a", ".", "é", "中", "文", "살", "😀", "\n"]


def with_byte_tokens():
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "文"]
    vocabulary = {name: number for number, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = byte_fallback_tokenizer().backend_tokenizer.decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def byte_level():
    """Some of its tokens have the end of one character and the start of the next."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.model = models.BPE(
        {name: number for number, name in enumerate([*sorted(alphabet), "Ńæ", "Ńä", "Ġa", "ĩä"])},
        [("Ń", "æ"), ("Ń", "ä"), ("Ġ", "a"), ("ĩ", "ä")],
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def without_rust(tokenizer):
    return SimpleNamespace(decode=tokenizer.decode, convert_ids_to_tokens=tokenizer.convert_ids_to_tokens)


def decoded(tokenizer, tokens):
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.mark.transformers4
@pytest.mark.parametrize(
    ("make", "wrap"),
    [*product([with_byte_tokens, byte_level], [copy, without_rust]), (ByT5Tokenizer, without_rust)],
)
def test_an_answer_is_what_decode_adds_to_its_prompt_wherever_that_ends(make, wrap):
    tokenizer, chance = make(), random.Random(0)
    special, wrapped = tokenizer.all_special_ids[0], wrap(tokenizer)
    for _ in range(25 if tokenizer.is_fast else 3):
        text = "".join(chance.choices([*LETTERS, "中文", BROKEN], k=7))
        tokens = tokenizer.encode(text, add_special_tokens=False)
        tokens.insert(chance.randrange(len(tokens)), special)
        whole = decoded(tokenizer, tokens)
        for cut in range(1, len(tokens)):
            prompt, answer = tokens[:cut], tokens[cut:]
            shown = max((decoded(tokenizer, prompt[:end]) for end in range(cut + 1)), key=partial(shared, whole))
            plain, echoed = (Detokenizer(wrapped, (), prompt, None, echoes) for echoes in (False, True))
            if BROKEN not in text:  # which can't be told from a part of a character
                assert "".join(map(plain.add, answer)) + plain.finish() == whole[shared(whole, shown) :]
            [echo] = Echo(prompt, None, wrapped, {}, is_scored=False).deltas()
            assert echo.text + "".join(map(echoed.add, answer)) + echoed.finish() == whole


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (with_byte_tokens, ["<0xEF>", "<0xBF>", "<0xBD>"]),  # U+FFFD itself
        (with_byte_tokens, ["<0xFF>"]),
        (with_byte_tokens, ["<s>"]),
        (byte_level, ["Ńä", "\N{CEDILLA}"]),  # each 中 ends within a token
    ],
)
def test_a_long_run_without_a_whole_character_is_not_decoded_whole_at_each_step(make, names):
    tokenizer, lengths = make(), []
    counting = SimpleNamespace(decode=lambda tokens, **_: lengths.append(len(tokens)) or decoded(tokenizer, tokens))
    tokens = tokenizer.convert_tokens_to_ids(["b", *names * 600, "a"])
    detokenizer = Detokenizer(counting)
    assert "".join(map(detokenizer.add, tokens)) + detokenizer.finish() == decoded(tokenizer, tokens)
    assert max(lengths) < 300


def shared(text, other):
    return len(commonprefix([text, other]))  # noqa: RUF071 (they are no paths)


@pytest.mark.parametrize("make", [with_byte_tokens, byte_level])
def test_a_replacement_character_in_a_prompt_stays_there(make):
    tokenizer = make()
    prompt, both = (tokenizer.encode(f"a{BROKEN * 20}{end}", add_special_tokens=False) for end in ("", "中 a"))
    detokenizer = Detokenizer(tokenizer, (), prompt)
    assert "".join(map(detokenizer.add, both[len(prompt) :])) == "中 a"


@pytest.mark.transformers4
@pytest.mark.parametrize(("make", "start"), [(with_byte_tokens, " "), (byte_level, "")])
def test_the_bytes_of_logprobs_add_up_to_the_text(make, start):
    tokenizer, text = make(), "b a  中文 .😀é"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(spelling_of(tokenizer, token)[1] for token in tokens).decode() == start + text
    assert spelling_of(tokenizer, tokenizer.bos_token_id) == ("<s>", b"<s>")


@pytest.mark.parametrize("make", [with_byte_tokens, byte_level])
def test_an_echo_is_cut_where_its_tokens_begin(make):
    tokenizer, text = make(), "b<s>b ab"
    tokens = [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
    echo = Echo(tokens, text, tokenizer, {tokenizer.bos_token_id: "<s>"}, is_scored=True)
    echo.logprobs *= len(tokens)
    assert [delta.text for delta in echo.deltas() if delta.text] == ["b", "<s>", "b", " a", "b"]
