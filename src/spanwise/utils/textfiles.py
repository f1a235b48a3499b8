"""Reads text files in the encodings that editors and shells save, and writes them atomically."""

import codecs
import os
from pathlib import Path

from spanwise.findings import refusal

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark, or else Windows' code page. Line ends become `\\n`."""
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8-sig" else encoding, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | Path, what: str) -> str:
    try:
        return decode(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise refusal("usage", f"can't read the {what} {path}: {error.strerror}.") from error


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
