"""The file that says what was launched, so that it comes back after a restart."""

import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from spanwise.findings import SpanwiseError, refusal, summary
from spanwise.server.launching.settings import LaunchSettings
from spanwise.utils.textfiles import read_text, write_text

VERSION = 1
_RETRY_SECONDS = 2


class Place(BaseModel):
    """Where a model ran."""

    model_config = ConfigDict(strict=True, frozen=True)

    gpus: list[int] = Field(min_length=1)  # the main device first
    needs: list[NonNegativeInt]  # the bytes on each


class Entry(NamedTuple):
    settings: LaunchSettings
    place: Place | None = None


class StateFile:
    """The state file, locked for one server until `close`."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, FileLock(f"{path}.lock", thread_local=False)
        self._writing = threading.RLock()
        self._unwritten: Mapping[str, Entry] | None = None  # while the file is out of date
        fix = "name another file: --state FILE"
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise refusal("usage", f"another server is keeping its launches in {path}.", fix) from None
        except OSError as error:
            raise refusal("usage", f"can't keep the launches in {path}: {error.strerror}.", fix) from error

    def read(self) -> dict[str, Entry]:
        """Each launch by its uid, in the order of launching."""
        if not self._path.exists():
            return {}
        try:
            content = json.loads(read_text(self._path, "state file"))
            if content["version"] != VERSION:
                message = f"{self._path} has format {content['version']!r}, and this Spanwise reads format {VERSION}."
                raise refusal("version-mismatch", message, "upgrade Spanwise, or name another file: --state FILE")
            return {str(each["uid"]): _entry(each) for each in content["launches"]}
        except (ValueError, LookupError, TypeError) as error:
            message = f"{self._path} is not a state file that can be read. {summary(error)}"
            raise refusal("usage", message, "mend it, or delete it and launch the models again") from error

    def write(self, launches: Mapping[str, Entry]) -> None:
        entries = [
            {"uid": uid, "settings": settings.chosen, **({"place": place.model_dump()} if place else {})}
            for uid, (settings, place) in launches.items()
        ]
        with self._writing:
            write_text(self._path, json.dumps({"version": VERSION, "launches": entries}, indent=2) + "\n")
            self._unwritten = None

    def write_until_done(self, launches: Mapping[str, Entry]) -> None:
        """If that fails, as on a full disk, raise, and keep trying in the background."""
        with self._writing:
            try:
                self.write(launches)
            except SpanwiseError:
                self._unwritten = launches
                retry = threading.Timer(_RETRY_SECONDS, self._retry, [launches])
                retry.daemon = True
                retry.start()
                raise

    def close(self) -> None:
        with self._writing, suppress(SpanwiseError):
            launches, self._unwritten = self._unwritten, None
            if launches is not None:
                self.write(launches)
        self._lock.release()

    def _retry(self, launches: Mapping[str, Entry]) -> None:
        with self._writing, suppress(SpanwiseError):
            if self._unwritten is launches:
                self.write_until_done(launches)


def _entry(fields: dict[str, Any]) -> Entry:
    place = Place.model_validate(fields["place"]) if "place" in fields else None
    return Entry(LaunchSettings.model_validate(fields["settings"]), place)
