import pytest

from spanwise import SpanwiseError
from spanwise.utils.textfiles import decode

CHINESE = "法国的首都是哪里？请用一句话回答。"  # noqa: RUF001
JAPANESE = "フランスの首都はどこですか。一文で答えてください。"


def rows(*texts):
    return "".join(f'{{"prompt": "{text}"}}\n' for text in texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", [CHINESE, "Ã©", "plain"])
def test_what_needs_no_guess(capsys, encoding, text):
    assert decode(rows(text).encode(encoding), "in.jsonl") == rows(text)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", CHINESE),
        ("shift_jis", JAPANESE),
        ("utf-16-le", CHINESE),
        ("utf-16-be", "plain"),
        *(("cp1252", text) for text in ("café", "Größe “zwölf” €", "¿Qué año?", "não é informação", "Blåbær på Ærø")),
    ],
)
def test_a_guess_is_named(capsys, encoding, text):
    assert decode(rows(text).encode(encoding), "in.jsonl", has_flag=True) == rows(text)
    assert "--encoding" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["法国", CHINESE, "é"])
def test_a_stray_byte_is_refused_with_its_line(text):
    with pytest.raises(SpanwiseError, match=r"(?s)line 3 has the byte 0xe9.*--encoding"):
        decode(rows(text, text).encode() + b"\xe9\n", "in.jsonl", has_flag=True)


def test_a_named_encoding_is_used(capsys):
    assert decode("Привет".encode("cp1251"), "in.jsonl", "cp1251") == "Привет"
    assert capsys.readouterr().err == ""
    with pytest.raises(SpanwiseError, match="no encoding called 'klingon'"):
        decode(b"x", "in.jsonl", "klingon")
