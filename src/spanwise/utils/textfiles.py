"""Reads text files, and replaces files atomically."""

import codecs
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spanwise.findings import refusal

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, which it begins with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def decode(
    data: bytes, name: object, encoding: str | None = None, *, errors: str = "strict", has_flag: bool = False
) -> str:
    """A file's text, with `\\n` for line ends: as its byte-order mark says, or else in `encoding` or UTF-8.

    `has_flag` says that the command has an --encoding for this file.
    """
    used = next((codec for mark, codec in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), encoding or "utf-8")
    fix = "name its encoding with --encoding NAME, or save it as UTF-8" if has_flag else "save the file as UTF-8"
    try:
        text = data.decode(used, errors)
    except LookupError:
        raise refusal("usage", f"there is no encoding called {used!r}.", "use a name such as utf-8 or gbk") from None
    except UnicodeDecodeError as error:
        line = _with_newlines(data[: error.start].decode(used, "replace")).count("\n") + 1
        message = f"{name} can't be read as {used}: line {line} has the byte 0x{error.object[error.start]:02x}."
        raise refusal("usage", message, fix) from error
    if errors == "strict" and "\0" in text[:2]:  # UTF-16 without a mark can be valid UTF-8
        raise refusal("usage", f"{name} can't be read as {used}: line 1 has the byte 0x00.", fix)
    return _with_newlines(text.removeprefix("\N{BYTE ORDER MARK}"))


def expanded(path: str | Path) -> Path:
    """With a home folder for its `~`. Where there is no such user it stays as it is; `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_bytes(path: str | Path, what: str) -> bytes:
    try:
        return expanded(path).read_bytes()
    except OSError as error:
        raise refusal("usage", f"can't read the {what} {str(path)[:200]}: {error.strerror}.") from error


def read_text(path: str | Path, what: str) -> str:
    return decode(read_bytes(path, what), path)


def write_text(path: str | Path, text: str) -> None:
    """Replace a file in one step, so that a failure leaves the old one whole."""
    try:
        with (
            replacing(Path(path)) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
    except OSError as error:
        raise refusal("usage", f"can't write {path}: {error.strerror}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file that takes the place of `path`, or of a link's target, when the block ends.

    It gets the old file's permissions, and until then only this user can open it.
    """
    target = path.expanduser().resolve()
    if (exists := target.exists()) and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    temporary.touch(0o600 if exists else 0o666, exist_ok=False)
    try:
        yield temporary
        if exists:
            _copy_permissions(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """Its group, mode, access list and owner, as far as this user and the file system allow. Never more access."""
    old, new = source.stat(), target.stat()
    with suppress(OSError):
        target.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)  # in case the group can't be kept
        if new.st_gid != old.st_gid:
            os.chown(target, -1, old.st_gid)
        shutil.copystat(source, target)
        os.utime(target)  # copystat has set the old date
        if new.st_uid != old.st_uid:
            os.chown(target, old.st_uid, -1)


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
