import os

import pytest

from spanwise import SpanwiseError
from spanwise.utils.textfiles import decode, read_text, replacing, write_text

KOREAN, POLISH = "프랑스의 수도는 어디입니까?", "Zażółć gęślą jaźń"
UNMARKED = [("cp949", KOREAN), ("cp1250", POLISH), ("cp1252", "café"), ("gbk", "写一首诗"), ("cp1251", "Привет")]


def rows(*texts):
    return "".join(f'{{"prompt": "{text}"}}\n' for text in texts)


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("named", [None, "cp1252"])
def test_a_byte_order_mark_settles_it(encoding, named):
    assert decode(f"\N{BYTE ORDER MARK}{KOREAN}".encode(encoding), "in.jsonl", named) == KOREAN


@pytest.mark.parametrize("text", [KOREAN, "Ã©", "ends in zero\0"])
def test_utf_8_needs_no_mark(text):
    assert decode(rows(text).encode(), "in.jsonl") == rows(text)


@pytest.mark.parametrize(("encoding", "text"), UNMARKED)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_anything_else_must_be_named(encoding, text, newline):
    data = rows("a", "b", text).replace("\n", newline).encode(encoding)
    with pytest.raises(SpanwiseError, match=r"(?s)line 3 has.*--encoding"):
        decode(data, "in.jsonl", has_flag=True)
    assert decode(data, "in.jsonl", encoding) == rows("a", "b", text)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-be"])
def test_wide_text_without_a_mark_is_not_taken_for_utf_8(encoding):
    with pytest.raises(SpanwiseError, match=r"(?s)line 1 has.*--encoding"):
        decode(rows("plain").encode(encoding), "in.jsonl", has_flag=True)


def test_the_line_of_damage_in_utf_16():
    with pytest.raises(SpanwiseError, match="line 2 has"):
        decode("上上\n".encode("utf-16") + b"\x00\xdc", "in.jsonl")  # 上 has a line feed's byte


def test_without_a_flag_the_fix_is_to_save_as_utf_8(tmp_path):
    (tmp_path / "map").write_text(POLISH, "cp1250")
    with pytest.raises(SpanwiseError, match="fix: save the file as UTF-8"):
        read_text(tmp_path / "map", "device map")


def test_an_unknown_encoding():
    with pytest.raises(SpanwiseError, match="no encoding called 'klingon'"):
        decode(b"x", "in.jsonl", "klingon")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o775, 0o400])
def test_saving_keeps_the_mode_and_the_link(tmp_path, mode):
    (target := tmp_path / "chat").write_text("old")
    target.chmod(mode)
    os.utime(target, (0, 0))
    (tmp_path / "link").symlink_to(target)
    write_text(tmp_path / "link", "new")
    assert (target.read_text(), mode_of(target), (tmp_path / "link").is_symlink()) == ("new", mode, True)
    assert target.stat().st_mtime > 0


def test_the_new_file_is_private_until_it_is_whole(tmp_path):
    (target := tmp_path / "chat").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(target) as temporary:
        assert mode_of(temporary) == 0o600
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_first_save_follows_the_umask(tmp_path):
    (tmp_path / "usual").touch()
    write_text(tmp_path / "chat", "new")
    assert mode_of(tmp_path / "chat") == mode_of(tmp_path / "usual")


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SpanwiseError, match="not a regular file"):
        write_text(tmp_path / "pipe", "new")
