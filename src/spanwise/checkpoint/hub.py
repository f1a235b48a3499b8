"""A repository on the Hugging Face Hub, with its copy in the download cache. A failure is never taken for absence."""

import errno
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from spanwise.findings import Finding, SpanwiseError, refusal, summary
from spanwise.utils.units import format_size

NOT_FOUND_FIX = "check the name; for a private or gated model, log in with `hf auth login`"
_ELSEWHERE = "or put the cache elsewhere with HF_HOME or cache_dir"
_HTTP_LIBRARY = re.compile(r"httpx|httpcore|requests|urllib3")  # each release of huggingface_hub has its own
_PATIENCE = 6  # a question may take several requests, each within HF_HUB_DOWNLOAD_TIMEOUT
_THREADS = 8


class Repository:
    """Lists its files once. If the Hub is off or fails, the cache stands in for it, as far as that is complete."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name = name
        self._options = {key: options[key] for key in ("proxies", "token") if options.get(key) is not None}
        self._revision = options.get("revision") or "main"
        self._cache = Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        self._failure: Finding | None = None
        self._downloaded: dict[str, Path] = {}  # so that a file which is opened for each tensor is asked about once
        self._commit: str | None = None  # the latest that is known, once `check_cache` has asked
        self.is_offline = bool(options.get("local_files_only") or constants.HF_HUB_OFFLINE)
        listed = None
        try:
            with self._naming_failures():
                listed = None if self.is_offline else self._answer(_file_sizes)
        except SpanwiseError as error:
            self._failure, self.is_offline = error.findings[0], True
        self.sizes: dict[str, int] = self._cached_sizes() if listed is None else listed
        self.files = frozenset(self.sizes)  # those that can be had
        if self.is_offline and not self.files:
            raise self.not_cached("it")
        self._listed = self._cached_listing() if listed is None else self.files

    def ask(self, question: Callable[..., Any], *args: Any) -> Any:
        """Call a huggingface_hub function. Returns None if the Hub is off, or if its answer can't be understood."""
        with self._naming_failures():
            try:
                return None if self.is_offline else self._answer(question, *args)
            except Exception as error:
                if isinstance(error, TimeoutError) or access_failure(error, self.name):
                    raise
                return None

    def _answer(self, question: Callable[..., Any], *args: Any) -> Any:
        """huggingface_hub sets no time limit for listings and headers."""
        answer: Future[Any] = Future()

        def call() -> None:
            try:
                answer.set_result(question(self.name, *args, revision=self._revision, token=self._options.get("token")))
            except Exception as error:
                answer.set_exception(error)

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        thread.join(seconds := _PATIENCE * constants.HF_HUB_DOWNLOAD_TIMEOUT)
        if not answer.done():
            raise TimeoutError(f"no answer within {seconds:g} seconds")
        return answer.result()

    def cached(self, filename: str) -> Path | None:
        found = self._look_up(filename)
        is_outdated = self._commit not in (None, self._snapshot.name)
        return Path(found) if isinstance(found, str) and not is_outdated else None

    def check_cache(self, filename: str) -> None:
        """If the Hub has a later commit than this file's cached copy, take nothing for cached until a download."""
        if not (self.is_offline or self._commit) and self.cached(filename):
            with self._naming_failures():
                self._commit = self._metadata(filename).commit_hash

    def file(self, filename: str) -> Path | None:
        """Download a file, unless it is cached. None if the repository isn't known to have it."""
        if filename in self.files:
            with self._naming_failures():
                return self.cached(filename) if self.is_offline else self._download(filename)
        if filename in (self._listed or ()):
            raise self.not_cached(filename)
        return None

    def read(self, filename: str, start: int, stop: int) -> bytes:
        """Fetch a range of a file's bytes."""
        if self.is_offline:
            raise self.not_cached(filename)
        with self._naming_failures():
            return self._answer(_file_range, filename, start, stop)

    def is_known_absent(self, filename: str) -> bool:
        """Whether the cache has a record that the repository lacks a file."""
        return not isinstance(self._look_up(filename), str | None)

    def settle(self, filename: str, is_expected: bool) -> None:
        """Make sure that a file is either in the cache or not in the repository.

        Where the user has turned the Hub off and the cache can't tell, only a file that `is_expected` is missed.
        """
        if self.file(filename) or self.is_known_absent(filename):
            return
        # Only a download of everything brings .gitattributes. Its last files are missing if it was cut short.
        is_whole = ".gitattributes" in self.files and not filename.startswith("tokenizer")
        if not self.is_offline:
            with suppress(Exception):  # the listing has settled it: this only leaves a record, for later runs offline
                self._download(filename)
        elif self._listed is None and not is_whole and (is_expected or self._failure):
            raise self.not_cached(filename)

    def download(self, filenames: Sequence[str]) -> None:
        """Download large files, if the disk has room for those that aren't cached."""
        wanted = [name for name in filenames if not self.cached(name)]
        if wanted and self.is_offline:
            raise self.not_cached(wanted[0])
        if not wanted:
            return
        with self._naming_failures(), ThreadPoolExecutor(_THREADS) as threads:
            needed = sum(dict(threads.map(self._missing_blob, wanted)).values())
            free = shutil.disk_usage(next(each for each in (self._blobs, *self._blobs.parents) if each.exists())).free
            if needed > free:
                sizes = f"needs {format_size(needed)} more in {self._cache}, where {format_size(free)} is free"
                raise refusal("disk", f"the download of {self.name} {sizes}.", f"make room, {_ELSEWHERE}")
            list(threads.map(self._download, wanted))

    @property
    def _folder(self) -> Path:
        return self._cache / repo_folder_name(repo_id=self.name, repo_type="model")

    @property
    def _blobs(self) -> Path:
        return self._folder / "blobs"

    @property
    def _snapshot(self) -> Path:
        branch = self._folder / "refs" / self._revision
        return self._folder / "snapshots" / (branch.read_text().strip() if branch.is_file() else self._revision)

    def _cached_sizes(self) -> dict[str, int]:
        snapshot = self._snapshot
        files = (path for path in snapshot.rglob("*") if path.is_file())
        return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}

    def _cached_listing(self) -> frozenset[str] | None:
        """All the repository's files, if the cache knows them."""
        with suppress(Exception):  # only newer releases of huggingface_hub keep a listing, and only of some downloads
            tree = huggingface_hub.get_cached_repo_tree(self.name, revision=self._revision, cache_dir=self._cache)
            return frozenset(entry.path for entry in tree)
        return None

    def _look_up(self, filename: str) -> object:
        return huggingface_hub.try_to_load_from_cache(self.name, filename, self._cache, self._revision)

    def _download(self, filename: str) -> Path:
        place: dict[str, Any] = {"revision": self._revision, "cache_dir": self._cache}
        if filename not in self._downloaded:
            path = huggingface_hub.hf_hub_download(self.name, filename, **place, **self._options)
            self._downloaded[filename] = Path(path)
            self._commit = self._commit and self._snapshot.name  # the cache has caught up
        return self._downloaded[filename]

    def _metadata(self, filename: str) -> huggingface_hub.HfFileMetadata:
        url = huggingface_hub.hf_hub_url(self.name, filename, revision=self._revision)
        return huggingface_hub.get_hf_file_metadata(url, **self._options)

    def _missing_blob(self, filename: str) -> tuple[str | None, int]:
        """A file's hash, and the bytes of it that are still to come. Another revision may have brought them."""
        found = self._metadata(filename)
        blobs = (self._blobs / f"{found.etag}{ending}" for ending in ("", ".incomplete"))
        return found.etag, (found.size or 0) - max((blob.stat().st_size for blob in blobs if blob.exists()), default=0)

    def not_cached(self, what: str) -> SpanwiseError:
        lack = f"cache in {self._cache} doesn't have {what}."
        own = f"; or to go on with only the cached files, give their folder: {self._snapshot}" if self.files else ""
        if failure := self._failure:
            return refusal(failure.cause, f"{failure.message}\nThe {lack}", failure.fix + own)
        message = f"{self.name} can't be fetched while the Hub is turned off, and the {lack}"
        return refusal("model-missing", message, f"load it once without HF_HUB_OFFLINE and local_files_only{own}")

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except SpanwiseError:
            raise
        except Exception as error:
            raise SpanwiseError(access_failure(error, self.name) or _unreachable(error, self.name)) from error


def _file_sizes(name: str, **access: Any) -> dict[str, int]:
    tree = huggingface_hub.list_repo_tree(name, recursive=True, **access)
    return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def _file_range(name: str, filename: str, start: int, stop: int, revision: str, token: str | None) -> bytes:
    headers = build_hf_headers(token=token) | {"Range": f"bytes={start}-{stop - 1}"}
    response = get_session().get(huggingface_hub.hf_hub_url(name, filename, revision=revision), headers=headers)
    hf_raise_for_status(response)
    return response.content if response.status_code == 206 else response.content[start:stop]  # a mirror may send all


def _not_found(name: str) -> str:
    return f"{name!r} is not a folder here, and no such model can be had from the Hugging Face Hub."


def access_failure(error: BaseException, name: str) -> Finding | None:
    """The finding for an error that comes from the disk, the network or the Hub, and not from what is in a file."""
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    for each in causes:
        number = getattr(each, "errno", None)
        if number in (errno.ENOSPC, errno.EDQUOT) or re.search("No space left on device|quota exceeded", str(each)):
            message = f"the disk is full, so {name} can't be stored. {summary(each)}"
            return Finding("disk", message, f"make room, {_ELSEWHERE}")
        if number in (errno.EACCES, errno.EPERM, errno.EROFS) and getattr(each, "filename", None):
            message = f"this user has no permission for a file or folder of {name}. {summary(each)}"
            return Finding("disk", message, f"change its permissions, {_ELSEWHERE}")
        if isinstance(each, errors.HFValidationError):
            return Finding("model-missing", f"{_not_found(name)}\n{summary(each)}", NOT_FOUND_FIX)
        if status := getattr(getattr(each, "response", None), "status_code", None):
            return _refused(each, status, name)
    lost = (each for each in causes if _HTTP_LIBRARY.match(type(each).__module__))
    return next((_unreachable(each, name) for each in lost), None)


def _refused(error: BaseException, status: int, name: str) -> Finding:
    if isinstance(error, errors.RevisionNotFoundError):
        message, fix = f"{name} has no such revision on the Hub.", "name one of its branches, tags or commits"
    elif isinstance(error, errors.GatedRepoError) or status == 403:
        message = (
            f"the Hub denies access to {name} (HTTP {status}): it is gated, or the token isn't allowed to read it."
        )
        fix = "accept the licence on the model's page, then run `hf auth login` or set HF_TOKEN"
    elif isinstance(error, errors.EntryNotFoundError):
        message, fix = f"{name} lacks a file on the Hub.", "use another revision"
    elif status in (401, 404):
        message, fix = _not_found(name), NOT_FOUND_FIX
    elif status == 429:
        message = f"the Hub's rate limit was reached (HTTP 429) while fetching {name}."
        fix = "try again in a few minutes; logging in with `hf auth login` raises the limit"
    else:
        message, fix = f"the Hub failed (HTTP {status}) while fetching {name}.", "try again later"
    return Finding("model-missing", f"{message}\n{summary(error)}", fix)


def _unreachable(error: BaseException, name: str) -> Finding:
    message = f"{name!r} is not a folder here, and the connection to the Hub failed.\n{summary(error)}"
    return Finding("model-missing", message, "try again, or check the network, HTTPS_PROXY and HF_ENDPOINT")
