"""Reads text files in the encodings that editors and shells save, and writes them atomically."""

import os
import re
from pathlib import Path

from charset_normalizer import from_bytes

from spanwise.findings import Finding, SpanwiseError, refusal
from spanwise.utils.terminal import show

# Accented letters come one or two at a time. Chinese and Japanese have runs of high bytes, or of kana's lead bytes.
_EAST_ASIAN = re.compile(rb"([\x81-\x9f\xb0-\xf7])(?!\1)[\x80-\x9f\xa1-\xff]{3}|[\x81-\x83].[\x81-\x83]")
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")  # of UTF-16 and UTF-32


def encoding_of(data: bytes) -> str | None:
    """UTF-8 if that is what the bytes are, and otherwise charset-normalizer's choice. None if it makes none."""
    lines = [line for line in data.splitlines() if not line.isascii()]
    is_wide = data.startswith(_BYTE_ORDER_MARKS) or 8 * data.strip(b"\0").count(0) > len(data)
    if not is_wide and _is_utf_8(lines):
        return "utf_8"
    if (is_wide or b"\0" in data) and (best := from_bytes(data, cp_isolation=_WIDE).best()):
        return best.encoding
    if is_wide:
        return "utf_16"
    if not _EAST_ASIAN.search(telling := b"\n".join(lines)):
        return "cp1252"
    best = from_bytes(telling, cp_isolation=["cp1252", "gb18030", "cp932"]).best()
    return best.encoding if best else None


def _is_utf_8(lines: list[bytes]) -> bool:
    """Whether more of these lines, or of their characters, are UTF-8 than chance would make. Some may be damaged."""
    texts = [re.sub(r"[\0-\x7f]+", "", line.decode("utf-8", "surrogateescape")) for line in lines]
    strays = [len(re.findall("[\udc80-\udcff]", text)) for text in texts]
    western = sum(len(re.findall("[\xa0-\xff\u2010-\u20ac]", text)) for text in texts)  # which chance hardly makes
    return 3 * strays.count(0) >= len(lines) or 3 * sum(strays) <= sum(map(len, texts)) + 5 * western


def decode(
    data: bytes, name: object, encoding: str | None = None, *, errors: str = "strict", has_flag: bool = False
) -> str:
    """A file's text, with `\\n` for line ends. An encoding that is only guessed is named in a warning.

    `has_flag` says that the command has an --encoding for this file.
    """
    fix = "name the encoding: --encoding NAME" if has_flag else "save the file as UTF-8"
    used = encoding or encoding_of(data) or "utf_8"
    try:
        text = data.decode(used, errors)
    except LookupError:
        raise refusal("usage", f"there is no encoding called {used!r}.", "use a name such as utf-8 or gbk") from None
    except UnicodeDecodeError as error:
        raise _undecodable(error, name, fix) from error
    if not encoding and used != "utf_8" and not data.startswith(_BYTE_ORDER_MARKS):
        message = f"{name} is not UTF-8. It was read as {used}, which is a guess."
        show(Finding("usage", message, f"if that is wrong, {fix}", "warning"))
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: str | Path, what: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise refusal("usage", f"can't read the {what} {str(path)[:200]}: {error.strerror}.") from error


def read_text(path: str | Path, what: str) -> str:
    return decode(read_bytes(path, what), path)


def write_text(path: str | Path, text: str) -> None:
    """Replace a file in one step, so that a failure leaves the old one whole."""
    target = Path(path).expanduser().resolve()
    temporary = target.parent / f".{target.name}.{os.getpid()}.tmp"
    try:
        try:
            with temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise refusal("usage", f"can't write {path}: {error.strerror}.") from error


def _undecodable(error: UnicodeDecodeError, name: object, fix: str) -> SpanwiseError:
    line = error.object[: error.start].count(b"\n") + 1
    message = f"{name} can't be read as {error.encoding}: line {line} has the byte 0x{error.object[error.start]:02x}."
    return refusal("usage", message, f"mend that line, or {fix}")
