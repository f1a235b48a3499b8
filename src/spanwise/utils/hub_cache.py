"""The layout of the Hugging Face Hub's download cache."""

from pathlib import Path

REPOSITORY_PREFIX = "models--"  # as in models--org--name


def current_snapshot(folder: Path) -> Path | None:
    """The folder that holds a cached repository's files: that of its main branch, or else the newest download.

    Returns None if `folder` is not a cached repository.
    """
    snapshots = {each.name: each for each in folder.glob("snapshots/*")}
    if not snapshots or (folder / "config.json").exists():
        return None
    main = folder / "refs" / "main"
    if main.is_file() and (named := snapshots.get(main.read_text("utf-8-sig", "replace").strip())):
        return named
    if len(snapshots) > 1 and not folder.name.startswith(REPOSITORY_PREFIX):  # a training run's checkpoints, say
        return None
    return max(snapshots.values(), key=lambda each: each.stat().st_mtime)
