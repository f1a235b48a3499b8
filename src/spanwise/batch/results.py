"""The output file: one line for each row, appended as it ends. It is also the record of what is done."""

import codecs
import errno
import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from spanwise.batch.rows import Row
from spanwise.findings import refusal
from spanwise.utils.textfiles import replacing

VERSION = 1
_OPENING = b'{"version": '

Record = dict[str, Any]


def record_of(row: Row, outcome: Record) -> Record:
    return {"version": VERSION, "line": row.line, "digest": row.digest, **row.identifiers, **outcome}


class Results:
    """An output file, which no other run can write until `close`."""

    def __init__(self, name: str, rows: Sequence[Row], retries_errors: bool = False) -> None:
        """With `retries_errors`, a row that has an error may have been mended since."""
        self._name, self._path = name, Path(name).expanduser()
        self._lines: dict[int, bytes] = {}  # as the file had them, by the input's line
        self.records: dict[int, Record] = {}  # by the input's line. Of one that is added, only an error is kept
        with ExitStack() as files, self._writing():
            self._files = files
            self._file = self._open_locked(self._path)
            self._is_regular = self._path.is_file()  # not a pipe or a terminal
            if self._is_regular:
                self._read(rows, retries_errors)
            self._files = files.pop_all()

    @property
    def failed(self) -> list[int]:
        return [line for line, record in self.records.items() if "error" in record]

    def add(self, row: Row, outcome: Record) -> None:
        record = record_of(row, outcome)
        with self._writing():
            self._write(self._file, json.dumps(record, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n")
        self.records[row.line] = {"error": record["error"]} if "error" in record else {}

    def drop_errors(self) -> None:
        """Replace the file, in one step, with one that has only the answers."""
        if not self.failed:
            return
        for line in self.failed:
            del self.records[line], self._lines[line]
        with self._writing(), replacing(self._path) as temporary:
            file = self._open_locked(temporary)
            self._write(file, b"".join(line + b"\n" for line in self._lines.values()))
        self._file = file

    def close(self) -> None:
        self._files.close()

    def _open_locked(self, path: Path) -> BinaryIO:
        """The lock is on the file itself, so that it holds under every name that the file has."""
        file = self._files.enter_context(path.open("ab", buffering=0))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refusal("usage", f"another run is writing {self._name}.") from None
        return file

    def _read(self, rows: Sequence[Row], retries_errors: bool) -> None:
        content = self._path.read_bytes()
        *lines, last = content.removeprefix(codecs.BOM_UTF8).split(b"\n")
        try:
            whole_last = bool(json.loads(last))  # an editor may drop the last line end
        except ValueError:
            whole_last = False
        digests = {row.line: row.digest for row in rows}
        try:
            for line in filter(bytes.strip, [*lines, last * whole_last]):
                record = json.loads(line)
                if record["version"] > VERSION:
                    raise refusal(
                        "version-mismatch", f"{self._name} was written by a newer Spanwise.", "upgrade Spanwise"
                    )
                if digests.get(record["line"]) != record["digest"] and not (retries_errors and "error" in record):
                    message = f"{self._name} has results for another input: line {record['line']} is not what it was."
                    raise refusal("usage", message, "choose another name, or delete it to start again")
                self.records[record["line"]], self._lines[record["line"]] = record, line
            if not _OPENING.startswith(last[: len(_OPENING)]):
                raise ValueError
        except (ValueError, KeyError, TypeError) as error:
            message = f"{self._name} exists and isn't the output of this command."
            raise refusal("usage", message, "choose another name") from error
        if whole_last:
            self._write(self._file, b"\n")
        else:  # a line that a kill or a full disk has cut short
            self._file.truncate(len(content) - len(last))

    def _write(self, file: BinaryIO, data: bytes) -> None:
        while data:
            data = data[file.write(data) :]
        if self._is_regular:
            os.fsync(file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"can't write {self._name}: {error.strerror}."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise refusal("disk", message, "make room, and run the same command to go on") from error
            raise refusal("usage", message) from error
