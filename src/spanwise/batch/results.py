"""The output file: one line for each row, appended as it ends. It is also the record of what is done."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from spanwise.batch.rows import Row
from spanwise.findings import refusal

VERSION = 1
_OPENING = b'{"version": '


class Results:
    def __init__(self, file: IO[bytes], name: str, rows: Sequence[Row]) -> None:
        self._file = file
        self.done: set[int] = set()
        self.errors = 0
        digests = {row.line: row.digest for row in rows}
        file.seek(0)
        whole, newline, unfinished = file.read().rpartition(b"\n")
        try:
            records = [json.loads(line) for line in whole.splitlines() if line.strip()]
            if not _OPENING.startswith(unfinished[: len(_OPENING)]) or any(r["version"] > VERSION for r in records):
                raise ValueError
            changed = [record["line"] for record in records if digests.get(record["line"]) != record["digest"]]
        except (ValueError, KeyError, TypeError) as error:
            raise refusal(
                "usage", f"{name} exists and isn't the output of this command.", "choose another name"
            ) from error
        if changed:
            message = f"{name} has results for another input: line {changed[0]} is not what it was."
            raise refusal("usage", message, "choose another name, or delete it to start again")
        file.truncate(len(whole + newline))  # a line that a kill has cut short
        for record in records:
            self._count(record)

    def add(self, row: Row, outcome: dict[str, Any]) -> None:
        record = {"version": VERSION, "line": row.line, "digest": row.digest, "id": row.id, **outcome}
        self._file.write(json.dumps(record, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())
        self._count(record)

    def _count(self, record: dict[str, Any]) -> None:
        self.done.add(record["line"])
        self.errors += "error" in record


@contextmanager
def open_results(name: str, rows: Sequence[Row]) -> Iterator[Results]:
    path = Path(name).expanduser()
    try:
        file = path.open("a+b")
    except OSError as error:
        raise refusal("usage", f"can't write {name}: {error.strerror}.") from error
    lock = FileLock(f"{path}.lock", timeout=0)
    with file:
        try:
            lock.acquire()
        except Timeout:
            raise refusal("usage", f"another run is writing {name}.") from None
        try:
            yield Results(file, name, rows)
        finally:
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)
