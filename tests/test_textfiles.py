import pytest

from spanwise import SpanwiseError
from spanwise.utils.textfiles import decode

CHINESE = "法国的首都是哪里？请用一句话回答。"  # noqa: RUF001
JAPANESE = "フランスの首都はどこですか。一文で答えてください。"


def rows(*texts):
    return "".join(f'{{"prompt": "{text}"}}\n' for text in texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", [CHINESE, "Ã©", "plain", "ends in zero\0"])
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
        ("gbk", "写一首诗"),
        *(("cp1252", text) for text in ("Traduis «\xa0liberté\xa0»\xa0:", "Was bedeutet „Gruß“?", "©®™€")),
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


def test_one_line_with_one_accent_and_one_stray_byte_is_refused():
    with pytest.raises(SpanwiseError, match="line 1"):
        decode("Café".encode() + b"\x92", "in.jsonl")


def test_utf_8_with_a_line_of_windows_1252_is_refused():
    with pytest.raises(SpanwiseError, match="line 2"):
        decode(rows("法国").encode() + rows("“a” “test”").encode("cp1252"), "in.jsonl")


def test_a_named_encoding_is_used(capsys):
    assert decode("Привет".encode("cp1251"), "in.jsonl", "cp1251") == "Привет"
    assert capsys.readouterr().err == ""
    with pytest.raises(SpanwiseError, match="no encoding called 'klingon'"):
        decode(b"x", "in.jsonl", "klingon")
