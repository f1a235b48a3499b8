"""Sorts the GGUF files of a folder or a repository: which are models, and which projector or MTP head is whose."""

from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from spanwise.checkpoint.gguf.filenames import is_draft_head, kind_by_name, model_of, stem_of, tag_of, whole_files
from spanwise.checkpoint.gguf.header import peek
from spanwise.checkpoint.source import Source

NOT_MODELS = {"mmproj": "a projector", "imatrix": "an importance matrix", "adapter": "an adapter"}  # by `general.type`
_OTHER_WEIGHTS = (".safetensors", ".bin", ".index.json")
_PRECISIONS = ("BF16", "F16", "FP16", "F32", "FP32")  # of a projector, the preferred first


def kind_of(filename: str, general: dict[str, Any]) -> str:
    """A key of `NOT_MODELS`, or "model". Without the header's `general.` keys, the name must tell."""
    if not general:
        return kind_by_name(filename)
    if general.get("general.architecture") == "clip":  # older projectors have no type
        return "mmproj"
    return kind if (kind := str(general.get("general.type"))) in NOT_MODELS else "model"


class Contents:
    """Each file goes by the name of its first part. On the Hub only names are looked at, which takes no request."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @cached_property
    def files(self) -> list[str]:
        """With those of subfolders, since a large model's quantizations each have one."""
        if not (folder := self.source.folder):
            return whole_files(self.source.filenames)
        below = (f"{path.parent.name}/{path.name}" for path in folder.glob("[!.]*/*.[gG][gG][uU][fF]"))
        return [name for name in whole_files([*self.source.filenames, *below]) if not (folder / name).is_dir()]

    @cached_property
    def models(self) -> list[str]:
        return [name for name in self._of_kind("model") if not is_draft_head(name)]

    @cached_property
    def projectors(self) -> list[str]:
        return self._of_kind("mmproj")

    @property
    def are_the_weights(self) -> bool:
        """Whether the source's own name means a GGUF file. Publishers often put the original's config beside them."""
        names = self.source.filenames
        has_config = not names.isdisjoint({"config.json", "adapter_config.json"})
        has_others = any(name.endswith(_OTHER_WEIGHTS) and "/" not in name for name in names)
        return not (has_config and has_others) and bool(self.models if has_config or has_others else self.files)

    def projector_of(self, filename: str) -> str | None:
        """A folder may hold many models, and another's projector could load, and describe pictures wrongly."""
        folders = PurePosixPath(filename).parents
        if not (projectors := [name for name in self.projectors if PurePosixPath(name).parent in folders]):
            return None
        model, title = model_of(filename), self._title(filename)

        def has_its_name(name: str) -> bool:
            return bool(model) and model_of(name) == model

        def has_its_title(name: str) -> bool:
            return bool(title) and self._title(name) == title

        def is_of_its_repository(name: str) -> bool:
            """llama.cpp's older cache is one folder of files that are named owner_repository_file."""
            prefix = stem_of(name).partition("mmproj")[0]
            return prefix.endswith("_") and prefix.count("_") > 1 and stem_of(filename).startswith(prefix)

        def is_nobody_elses(name: str) -> bool:
            neighbours = (each for each in self.models if PurePosixPath(each).parent in folders)
            is_alone, own = all(model_of(each) == model or has_its_title(each) for each in neighbours), model_of(name)
            return is_alone or not own if self.source.repository else is_alone and (own in model or model in own)

        for belongs in (has_its_name, is_of_its_repository, has_its_title, is_nobody_elses):
            if found := [*filter(belongs, projectors)]:
                return min(found, key=lambda name: (-name.count("/"), [*_PRECISIONS, tag_of(name)].index(tag_of(name))))
        return None

    def mtp_head_of(self, filename: str) -> str | None:
        """The `mtp-` file that has the model's name, or none. Of several, the one of its quantization, or Q8_0."""
        folders, model = PurePosixPath(filename).parents, model_of(filename)
        heads = [
            name
            for name in self.files
            if stem_of(name).lower().startswith("mtp-")
            and PurePosixPath(name).parent in folders
            and model.startswith(model_of(name).removeprefix("mtp"))  # the converter may leave out the size
        ]
        tags = tag_of(filename), "Q8_0"
        return min(
            heads, key=lambda name: (-len(model_of(name)), [*tags, tag_of(name)].index(tag_of(name))), default=None
        )

    @cached_property
    def _general(self) -> dict[str, dict[str, Any]]:
        return {name: peek(self.source, name) for name in self.files} if self.source.folder else {}

    def _of_kind(self, kind: str) -> list[str]:
        return [name for name in self.files if kind_of(name, self._general.get(name, {})) == kind]

    def _title(self, filename: str) -> Any:
        """The converter gives a model and its projector the same."""
        return self._general.get(filename, {}).get("general.name")
