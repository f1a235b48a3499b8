"""Where a model's files are: in a local folder, or on the Hub."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from spanwise.findings import SpanwiseError, refusal, summary


@dataclass(frozen=True)
class Source:
    name: str  # as `from_pretrained` takes it
    hub: dict[str, Any]  # revision, token and the like

    @classmethod
    def locate(cls, name_or_path: str | os.PathLike[str], hub: dict[str, Any]) -> "Source":
        name = os.fspath(name_or_path)
        path = Path(name).expanduser()
        if name and path.is_dir():
            return cls(str(path), hub)
        if path.is_file():
            raise refusal("model-missing", f"{name} is a file.", f"give the model's folder: {path.parent}")
        if not name or name.count("/") > 1 or name.startswith((".", "/", "~")) or "\\" in name:
            raise refusal("model-missing", f"there is no folder {name!r}.", "give a model's folder or its Hub name")
        return cls(name, hub)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    def file(self, filename: str) -> Path | None:
        """A small file's path, once downloaded. None if the model has no such file."""
        if self.is_local:
            path = Path(self.name, self.hub.get("subfolder") or "", filename)
            return path if path.is_file() else None
        options = {name: value for name, value in self.hub.items() if name != "code_revision"}
        try:
            found = cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False, **options)
        except (OSError, ValueError) as error:
            raise self._unreachable(error) from error
        return Path(found) if found else None

    def _unreachable(self, error: Exception) -> SpanwiseError:
        return refusal(
            "model-missing",
            f"{self.name!r} is not a folder here, and can't be had from the Hugging Face Hub.\n{summary(error)}",
            "check the name; for a private or gated model, log in with `hf auth login`",
        )
