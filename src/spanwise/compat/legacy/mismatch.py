"""Turns an exception in a model's own code into a finding that names a transformers release to try."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from packaging.version import InvalidVersion, Version

from spanwise.findings import refusal, summary

OLDEST = "4.48.0"  # that Spanwise runs on


@contextmanager
def explained_mismatch(saved_with: str | None) -> Iterator[None]:
    """`saved_with` is the config's `transformers_version`."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if "transformers_modules" in frame.filename]
        release = _release_for(saved_with)
        other_package = isinstance(error, ModuleNotFoundError) and "transformers" not in (error.name or "")
        if not own or other_package or release == transformers.__version__:
            raise
        message = (
            f"the model's own code doesn't run on transformers {transformers.__version__}.\n"
            f"{Path(own[-1].filename).name}, line {own[-1].lineno}: {summary(error)}"
        )
        raise refusal("version-mismatch", message, f'pip install "transformers=={release}"') from error


def _release_for(saved_with: str | None) -> str:
    try:
        release = Version(saved_with or OLDEST).base_version
    except InvalidVersion:
        return OLDEST
    # A model that was converted with this release says nothing of the one that its code was written for.
    return OLDEST if release == transformers.__version__ else max(release, OLDEST, key=Version)
