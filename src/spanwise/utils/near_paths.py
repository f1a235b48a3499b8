"""What to say of a model's path that doesn't exist."""

from pathlib import Path

from spanwise.findings import closest
from spanwise.utils.textfiles import expanded

_UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", ".download", ".downloadInProgress")
_LIKENESS = 0.75


def absence_of(name: str | Path) -> str:
    path = expanded(name)
    if begun := next((ending for ending in _UNFINISHED if Path(f"{path}{ending}").is_file()), None):
        return f"there is only {name}{begun}: its download hasn't finished."
    kind, near = "file" if path.suffix.lower() == ".gguf" else "folder", near_path(path)
    return f"there is no {kind} {str(name)!r}." + (f" Did you mean {near}?" if near else "")


def near_path(path: Path) -> Path | None:
    """An existing path that is spelled almost like this one, in any of its parts."""
    near = Path()
    try:
        for part in path.parts:
            names = [part] if (near / part).exists() else [entry.name for entry in near.iterdir()]
            if not (found := closest(part, names, _LIKENESS)):
                return None
            near /= found
    except OSError:
        return None
    return None if near == path else near
